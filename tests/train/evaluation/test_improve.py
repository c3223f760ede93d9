"""Recording a policy's rollouts, and the loop of rounds around it, in the simulator."""

import json
import shlex

import numpy as np
import pytest
import timm
from click.testing import CliRunner
from safetensors.torch import save_file

from robostage.core import SettingsError, open_dataset
from robostage.core.main import main
from robostage.core.writers import LeRobotWriter
from robostage.sim import Supervisor, make_env
from robostage.sim.expert import Expert
from robostage.sim.starts import recorded_start
from robostage.train import Checkpoint
from robostage.train.evaluation.recording import record_rollouts
from robostage.train.evaluation.settings import RolloutSettings
from robostage.train.improve.loop import advance
from robostage.train.improve.settings import ImproveSettings
from tests.train.training.support import contents

SETTINGS = RolloutSettings(starts=2, repeats=2, speeds=(1, 1.5), noise=0.5, steps=8, video=False)


def robostage(*words):
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def rollouts(checkpoint, tmp_path_factory):
    return record_rollouts(checkpoint, tmp_path_factory.mktemp("rollouts") / "rollouts", SETTINGS, workers=0)


def test_a_rollout_is_what_its_actions_do_from_its_start(rollouts):
    episodes = list(open_dataset(rollouts))
    assert [(one.length, one.column("speed")[0]) for one in episodes] == [(8, 1), (8, 1), (8, 1.5), (8, 1.5)]
    starts = [recorded_start(one)[1] for one in episodes]
    assert starts[0] == starts[1] != starts[2] == starts[3]
    assert not np.allclose(episodes[0].column("action"), episodes[1].column("action"))
    with make_env("lift", controller="widened") as env:
        env.reset(starts[3])
        for step, action in enumerate(episodes[3].column("action")):
            np.testing.assert_array_equal(env.state(), episodes[3].column("observation.state")[step])
            np.testing.assert_array_equal(
                env.render("wrist", 32), episodes[3].frames("observation.images.wrist_image")[step]
            )
            assert env.step(action) == episodes[3].column("next.success")[step]
            assert np.float32(env.reward()) == episodes[3].column("next.reward")[step]


def test_noise_moves_the_arm_and_not_the_gripper_and_success_ends_nothing(checkpoint, rollouts, tmp_path, monkeypatch):
    monkeypatch.setattr("robostage.sim.envs.lift.LiftEnv.success", lambda env: True)
    settings = SETTINGS.updated({"noise": 0, "starts": 1, "repeats": 1})
    [quiet], noisy = open_dataset(record_rollouts(checkpoint, tmp_path, settings, workers=0)), open_dataset(rollouts)[0]
    assert quiet.length == 8 and quiet.metadata["success"] and not noisy.metadata["success"]
    differs = quiet.column("action")[0] != noisy.column("action")[0]
    assert differs[:3].all() and not differs[6]


def test_a_stopped_recording_goes_on_in_parallel_to_the_same_files(checkpoint, rollouts, tmp_path, monkeypatch):
    append = LeRobotWriter.append

    def stop_at_the_second(writer, episode):
        if writer.count == 1:
            raise KeyboardInterrupt
        append(writer, episode)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(LeRobotWriter, "append", stop_at_the_second)
        record_rollouts(checkpoint, tmp_path, SETTINGS.updated({"starts": 1}), workers=0)
    with pytest.raises(SettingsError, match=r"noise: was 0\.5"):
        record_rollouts(checkpoint, tmp_path, SETTINGS.updated({"noise": 0.1}), workers=0)
    record_rollouts(checkpoint, tmp_path, SETTINGS, workers=2)
    ours, whole = ({str(k.relative_to(root)): v for k, v in contents(root).items()} for root in (tmp_path, rollouts))
    assert ours == whole


@pytest.mark.parametrize("task", ["lift", "pick_place", "insert"])
def test_the_expert_takes_over_from_a_policy_that_is_lost_and_finishes(checkpoint, tmp_path, task):
    settings = RolloutSettings(tasks=(task,), starts=1, corrections=True, video=False)
    [episode] = open_dataset(record_rollouts(checkpoint, tmp_path, settings, workers=0))
    helped = episode.column("intervention").ravel()
    assert episode.metadata["success"] and helped[helped.argmax() :].all()


@pytest.mark.parametrize("task", ["lift", "pick_place"])
@pytest.mark.parametrize("mistake", [None, "miss", "stall", "drop"])
def test_the_supervisor_leaves_a_good_policy_alone_and_rescues_each_mistake(task, mistake):
    with make_env(task, controller="widened") as env:
        env.reset(env.start(1))
        rng, helped = np.random.default_rng(0), False
        policy, supervisor = Expert(rng, mistake=mistake), Supervisor(env, rng)
        for _ in range(300):
            action = policy.act(env.state(), env.object_poses(), env.reward())
            correction = supervisor.correct(action)
            helped |= correction is not None
            if env.step(action if correction is None else correction):
                break
        assert env.success() and helped == (mistake is not None)


def test_a_round_of_corrections_needs_no_labels(checkpoint, tmp_path):
    flags = {"record_starts": 1, "rollout_steps": 40, "train_steps": 2, "controls": ()}
    steps = advance(tmp_path, ImproveSettings(policy=checkpoint, method="corrections", rounds=1, **flags))
    record, train = (step.arguments for step in steps if not step.name.startswith("eval"))
    assert "The expert took over in 1 of them" in robostage(*record, "--workers=0")
    robostage(*train)
    assert Checkpoint.open(tmp_path / "checkpoints/pi05_tiny/corrections-1").config.objective == "clone_rollouts"


def test_preprocess_takes_failed_rollouts_as_they_are(rollouts, tmp_path):
    robostage("preprocess", "run", "--rlds-dir", rollouts, "--output-dir", tmp_path, "--svd-path", "stand-in")
    assert len(list(tmp_path.glob("annotation/*/*.json"))) == 4


def test_rounds_run_from_recording_to_the_report_and_none_runs_twice(checkpoint, rollouts, tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "encoder.safetensors")
    root = tmp_path / "a loop, quoted"
    settings = ImproveSettings(
        policy=checkpoint,
        data_root=rollouts,  # as demonstrations, since the policy has only one and pairs need several
        rounds=1,
        method="clone_winners",
        controls=("demonstrations", "advantage"),
        encoder="timm:test_resnet",
        label_args=shlex.join([f"--encoder-weights={weights}", f"--cache-dir={tmp_path / 'cache'}", "--scorer=dtw"]),
        record_starts=1,
        repeats=2,
        frame_stride=1,
        rollout_steps=8,
        segment_steps=4,
        pairs=20,
        train_steps=2,
        starts=1,
        selection_starts=1,
        speed_starts=1,
    )
    quick = {"eval": ["--workers=0", "--max-steps=2"], "record": ["--workers=0"]}

    def finish(settings):
        ran = []
        # Planning again after every step is what follows a kill at that point.
        while isinstance(steps := advance(root, settings), list):
            robostage(*steps[0].arguments, *quick.get(steps[0].arguments[1], ()))
            assert steps[0].name not in ran
            ran.append(steps[0].name)
        return ran, steps

    ran, results = finish(settings)
    assert [name for name in ran if not name.startswith("eval")] == [
        *("record-start", "label-start-video", "label-start-video-demonstrations", "train-clone_winners-1"),
        "train-demonstrations-1",
        "train-advantage-1",
    ]
    assert results.verdict[0].startswith("No round helped") and results.policy == str(checkpoint)
    page = (root / "report.html").read_text()
    assert page.count("<video") == 2 and "No round helped" in page and "tiny stand-in" in page
    first_rounds = [arm["rounds"][1] for arm in json.loads((root / "summary.json").read_text())["arms"]]
    assert first_rounds[0]["label_accuracy"] is not None
    assert [one["rollouts"] for one in first_rounds] == [2, None, 2]
    assert {one.metadata["start_number"] for one in open_dataset(root / "rollouts/start")} == {2}

    ran, _ = finish(settings.updated({"rounds": 2, "controls": ()}))
    assert ran == [
        "record-clone_winners-1",
        "label-clone_winners-1-video",
        "label-clone_winners-1-video-demonstrations",
        "train-clone_winners-2",
        "eval-clone_winners-2",
    ]
    second = Checkpoint.open(root / "checkpoints/pi05_tiny/clone_winners-2")
    assert len(second.config.pairs.folders) == 4
    assert second.norm_stats_path.read_bytes() == (checkpoint / "norm_stats.json").read_bytes()
    with pytest.raises(SettingsError, match="noise: was"):
        advance(root, settings.updated({"noise": 1}))
