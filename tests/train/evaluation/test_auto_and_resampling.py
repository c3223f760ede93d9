"""The speed auto, and the 1x policy with resampled chunks, through every command that takes a speed."""

import json

import numpy as np
import pytest

from robostage.core import open_dataset
from robostage.core.client import PolicyClient
from robostage.core.errors import RobostageError
from robostage.core.recorded_policy import recorded_speeds
from robostage.core.robot.speeds import Auto
from robostage.train import Policy
from robostage.train.evaluation import EvalSettings, evaluate
from robostage.train.serving import PolicyServer
from tests.review.support import robostage
from tests.train.model.support import random_request

REQUEST = random_request(size=32) | {"simulated": True, "seed": 1}
BRIEFLY = ("--data.action-space=delta", "--batch-size=2", "--num-train-steps=2", "--no-wandb-enabled")
BRIEFLY += ("--data.held-out-share=0", "--num-workers=0")


@pytest.fixture(scope="module")
def project(tmp_path_factory, filmed_recording):
    root = tmp_path_factory.mktemp("auto")
    for name, speeds in (("plain", ()), ("chooses", ("--data.online-sliding-speeds", 1, 2, "auto:3"))):
        place = (f"--exp-name={name}", f"--project-root={root}", f"--data.assets.asset-id={name}")
        robostage("train", "run", "pi05_tiny", *place, f"--data.repo-id={filmed_recording}", *BRIEFLY, *speeds)
    return root


def test_a_sweep_is_evaluated_with_auto_and_beside_the_resampled_baseline(project):
    robostage("train", "eval", f"--project-root={project}", "--starts=2", "--max-steps=12", "--workers=0")
    robostage("train", "report", f"--project-root={project}")
    report = json.loads((project / "report/report.json").read_text())
    found = [(row["run"], row["tag"], row["speed"]) for row in report["results"] if row["task"] == "all"]
    assert found == [
        *(("chooses", "", speed) for speed in (1, 2, "auto:3")),
        ("plain", "", 1),
        *(("plain", "resampled", speed) for speed in (1, 2)),
    ]
    [at_2x] = [row for row in report["differences"] if row["speed"] == 2]
    assert (at_2x["experiment"], at_2x["baseline"]) == ("chooses, widened", "plain, resampled, widened")
    assert "auto up to 3x" in (project / "report/report.html").read_text()
    assert (project / "report/figures/time_robostage.png").is_file()


def test_any_policy_is_resampled_and_told_only_1x(filmed_recording, tmp_path):
    class Rising:
        told = []  # noqa: RUF012

        def infer(self, request):
            self.told.append((request["speed"], request["observation/state"][2]))
            return {"actions": np.tile([0, 0, 0.1, 0, 0, 0, -1], (10, 1))}

    settings = EvalSettings(tasks=("lift",), speeds=(3,), starts=1, max_steps=16, videos=0, resample_chunks=True)
    assert evaluate(Rising(), settings, project_root=tmp_path, workers=0, name="rising").tag == "resampled"
    speeds, heights = np.transpose(Rising.told)
    # At 1x it is asked every 5 steps. At 3x a chunk lasts for 3.
    assert set(speeds) == {1} and len(speeds) == 4 + 6
    assert (heights[-1] - heights[4]) / (heights[3] - heights[0]) == pytest.approx(3, rel=0.1)


def test_the_server_takes_auto_under_a_ceiling(project):
    policy = Policy.load(project / "checkpoints/pi05_tiny/chooses")
    with PolicyServer(policy, port=0) as server, PolicyClient(server.url) as client:
        top, lower = (client.infer(REQUEST | {"speed": "auto"} | more) for more in ({}, {"max_speed": 2}))
        assert (top["speed"], lower["speed"]) == ("auto:3", "auto:2")
        assert not np.array_equal(lower["actions"], client.infer(REQUEST | {"speed": 2})["actions"])
        with pytest.raises(RobostageError, match="up to 3x"):
            client.infer(REQUEST | {"speed": "auto:4"})


def test_the_server_resamples_a_1x_policys_chunks(project):
    run = project / "checkpoints/pi05_tiny/plain"
    usual = Policy.load(run).infer(REQUEST)["actions"]
    with PolicyServer(Policy.load(run, resample_chunks=True), port=0) as server, PolicyClient(server.url) as client:
        slow = client.infer(REQUEST | {"speed": 0.5})["actions"]
        np.testing.assert_allclose(slow[:, :6], usual[:5, :6].repeat(2, axis=0) / 2, atol=1e-4)
        joined = client.infer(REQUEST | {"speed": 0.5, "prev_chunk_left_over": slow[2:], "inference_delay": 4})
        np.testing.assert_allclose(joined["actions"][:4, :6], slow[2:6, :6], atol=1e-3)
        with pytest.raises(RobostageError, match="not learnt to choose"):
            client.infer(REQUEST | {"speed": "auto"})


def test_rollouts_and_open_loop_errors_under_auto_say_so(project, filmed_recording, libero_dataset, tmp_path):
    run = project / "checkpoints/pi05_tiny/chooses"
    robostage(
        "train",
        "record",
        f"--checkpoint={run}",
        f"--output-dir={tmp_path / 'rollouts'}",
        "--speeds",
        2,
        "auto",
        "--starts=2",
        "--steps=6",
        "--workers=0",
    )
    assert [recorded_speeds(each) for each in open_dataset(tmp_path / "rollouts")] == [[2], [Auto(3)]]
    flags = (f"--test-repo-id={tmp_path / 'rollouts'}", f"--project-root={tmp_path}", "--chunks=4", "--speeds=auto")
    assert "when told auto up to 3x" in robostage("train", "open-loop", run, *flags)


def test_a_searched_profile_is_drawn_and_trained_on(tmp_path, filmed_recording):
    said = robostage(
        "train", "profile", filmed_recording, f"--project-root={tmp_path}", "--search", "--data.action-space=delta"
    )
    folder = tmp_path / "profiles/demos"
    [found] = json.loads((folder / "profile.json").read_text())["profiles"]
    assert max(speed for *_, speed in found["spans"]) > 1.5 and (folder / "searched.png").is_file()
    flags = (f"--project-root={tmp_path}", f"--data.repo-id={filmed_recording}", f"--data.auto.profile={folder}")
    trained = robostage(
        "train", "run", "pi05_tiny", "--exp-name=x", *flags, "--data.online-sliding-speeds", 1, "auto", *BRIEFLY
    )
    assert said.partition("Speed of the retimed data: ")[2].partition("\n")[0] in trained
