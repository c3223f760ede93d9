"""The commands that take a checkpoint take a published folder too."""

import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from robostage.core import open_dataset
from robostage.sim import RendererError, check_renderer
from robostage.train import Checkpoint
from robostage.train.commands import eval, improve, open_loop, record, report
from robostage.train.evaluation import EvalSettings, Evaluation
from robostage.train.evaluation.environments import find_tasks
from robostage.train.policy.info import PolicyInfo
from tests.train.published import folders


def invoke(module, *words):
    return CliRunner().invoke(module.command, list(map(str, words)))


@pytest.fixture
def renderer():
    try:
        check_renderer()
    except RendererError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("library", ["openpi", "lerobot"])
def test_a_libero_policy_is_evaluated_and_reported(library, paligemma, renderer, real_data, tmp_path):
    if library == "openpi":
        folder, name = folders.openpi_folder(tmp_path / "pi05_libero"), "pi05_libero"
    else:
        folder, name = folders.lerobot_folder(tmp_path / "job/checkpoints/0300/pretrained_model"), "job-0300"
    suites = [
        task.name.partition(":")[0] for task in find_tasks(EvalSettings(), PolicyInfo.of(Checkpoint.open(folder)))
    ]
    assert suites == [f"libero_{suite}" for suite in ("spatial", "object", "goal", "10") for _ in range(10)]

    flags = ["--tasks", "libero_10:2", "--starts", 1, "--max-steps", 6, "--image-size", 32, "--videos", 0]
    flags += ["--workers", 0, "--libero-assets", real_data / "libero_assets", "--project-root", tmp_path]
    result = invoke(eval, folder, "--tokenizer", paligemma, *flags)
    assert result.exit_code == 0 and f"{library}'s layout" in result.output, result.output
    assert "this run has a batch" not in result.output
    [outcome] = Evaluation.open(tmp_path / "evaluations" / library / name / "0-stock").outcomes
    assert (outcome.steps, outcome.speed, outcome.crash) == (6, 1, None)

    result = invoke(report, "--project-root", tmp_path)
    assert result.exit_code == 0, result.output
    assert name in (tmp_path / "report/report.html").read_text()
    (folder / "robostage.json").write_text('{"model": {"sampling_steps": 2}}')
    assert "other settings" in invoke(eval, folder, "--tokenizer", paligemma, *flags).output


def test_rollouts_are_recorded(pieces, renderer, tmp_path):
    flags = ["--tasks", "lift", "--starts", 1, "--steps", 3, "--image-size", 32, "--workers", 0, "--tokenizer", pieces]
    result = invoke(
        record, "--checkpoint", folders.openpi_folder(tmp_path / "a"), "--output-dir", tmp_path / "b", *flags
    )
    assert result.exit_code == 0, result.output
    assert len(open_dataset(tmp_path / "b")) == 1


def test_open_loop_needs_a_dataset_of_the_same_robot(paligemma, libero_dataset, tmp_path):
    folder = folders.lerobot_folder(tmp_path / "policy")
    flags = ["--project-root", tmp_path, "--chunks", 2, "--tokenizer", paligemma]
    assert "--test-repo-id" in invoke(open_loop, folder, *flags).output
    flags += ["--test-repo-id", libero_dataset]
    result = invoke(open_loop, folder, *flags)
    assert result.exit_code == 0, result.output
    assert list(tmp_path.glob("open_loop/lerobot/policy/0-demos/*.png"))
    assert "one robot" in invoke(open_loop, folders.droid_folder(tmp_path / "droid"), *flags).output


def test_droid_is_served_as_velocities_and_not_simulated(pieces, tmp_path):
    folder = folders.droid_folder(tmp_path / "pi05_droid")
    assert "deltas of 7" in invoke(eval, folder, "--project-root", tmp_path).output
    assert "Fine-tune it" in invoke(improve, "--policy", folder, "--project-root", tmp_path / "loop").output
    command = [sys.executable, "-m", "robostage.core", "train", "serve", folder, "--port", "0", "--tokenizer", pieces]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        started = server.stdout.readline()
        server.send_signal(signal.SIGTERM)
        said = server.stderr.read()
    assert started.startswith("Serving on ws://127.0.0.1:") and "joint velocities" in said, said
