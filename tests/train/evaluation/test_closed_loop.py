import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from robostage.core import open_dataset
from robostage.core.errors import RobostageError, SettingsError
from robostage.core.video import iter_video
from robostage.sim import Env, RendererError, SimulatorError, make_env, recorded_start
from robostage.sim.expert import Expert
from robostage.train import Checkpoint, Policy
from robostage.train.commands.eval import command
from robostage.train.evaluation import EvalSettings, Evaluation, evaluate
from robostage.train.evaluation.environments import find_tasks
from robostage.train.policy.info import PolicyInfo
from robostage.train.report import ReportSettings
from robostage.train.report.project import read_project
from robostage.train.retime import retime_episode
from robostage.train.tracks import label_tracks

BRIEF = EvalSettings(speeds=(2,), starts=1, max_steps=5, videos=0)


class Scripted:
    """Stands in for `Policy`: `act(request)` gives a chunk. It keeps the requests."""

    device = torch.device("cpu")

    def __init__(self, monkeypatch, act=lambda request: np.zeros((10, 7))):
        self.act, self.requests = act, []
        monkeypatch.setattr("robostage.train.policy.local.Policy", lambda *args, **kwargs: self)

    def infer_batch(self, requests, seeds):
        self.requests += requests
        return [{"actions": self.act(request)} for request in requests]


def tasks_for(checkpoint):
    return find_tasks(EvalSettings(), PolicyInfo.of(checkpoint))


def watch_requests(monkeypatch):
    requests, infer = [], Policy.infer_batch
    monkeypatch.setattr(Policy, "infer_batch", lambda self, *args: requests.extend(args[0]) or infer(self, *args))
    return requests


def run(*arguments):
    return CliRunner().invoke(command, [*map(str, arguments), "--workers", "0"])


def test_a_policy_that_obeys_its_speed_is_measured_so(checkpoint, tmp_path, monkeypatch):
    with make_env("lift") as env:
        env.reset(env.start(0, seed=7))
        expert, actions, successes = Expert(np.random.default_rng(0)), [], []
        while not expert.done:
            actions.append(expert.act(env.state(), env.object_poses(), env.reward()))
            successes.append(env.step(actions[-1]))
    plans = {speed: retime_episode(actions, speed) for speed in (1, 1.5)}

    def follow_plan(request):
        chunk, plans[request["speed"]] = plans[request["speed"]][:10], plans[request["speed"]][5:]
        return chunk

    policy = Scripted(monkeypatch, follow_plan)
    evaluation = evaluate(checkpoint, EvalSettings(speeds=(1.5,), starts=1), project_root=tmp_path, workers=0)
    usual, fast = evaluation.scores()
    assert (usual.success_rate, usual.mean_steps_to_success) == (1, successes.index(True) + 1)
    assert fast.realised_speed == pytest.approx(1.5, rel=0.06)
    assert (evaluation.controller, evaluation.tasks, fast.clipped_share) == ("widened", ["lift"], 0)
    assert policy.requests[0]["observation/wrist_image"].shape == (32, 32, 3)  # as it was recorded
    frames = list(iter_video(evaluation.path / "videos/lift/start0_1.5x.mp4"))
    assert len(frames) == 1 + -(-fast.mean_steps_to_success // 2)


def test_another_number_of_flow_steps_reaches_the_policy_and_keeps_its_results_apart(checkpoint, tmp_path, monkeypatch):
    steps, infer = [], Policy.infer_batch
    monkeypatch.setattr(
        Policy, "infer_batch", lambda p, *args: steps.append(p.metadata["flow_steps"]) or infer(p, *args)
    )
    brief = (checkpoint, "--project-root", tmp_path, "--speeds", 1, "--starts", 1, "--max-steps", 5, "--videos", 0)
    assert run(*brief).exit_code == run(*brief, "--flow-steps", 7).exit_code == 0
    assert steps == [2, 7]
    assert sorted(folder.name for folder in tmp_path.glob("evaluations/*/*/*")) == ["2-widened", "2-widened-flow7"]
    assert run(*brief, "--tag", "flow7").exit_code == 1


def test_it_renders_only_when_the_policy_looks_and_stretches_the_cap_below_1x(checkpoint, tmp_path, monkeypatch):
    policy = Scripted(monkeypatch, lambda request: np.tile([[0, 0, 1.5, 0, 0, 0, 2], [0] * 7], (5, 1)))
    renders, render = [], Env.render
    monkeypatch.setattr(Env, "render", lambda env, *args: renders.append(args) or render(env, *args))
    settings = dataclasses.replace(BRIEF, speeds=(0.5, 2), max_steps=6, replan_steps=4, controller="stock")
    evaluation = evaluate(checkpoint, settings, project_root=tmp_path, workers=0)
    assert [(one.speed, one.steps, one.clipped_steps) for one in evaluation.outcomes] == [
        (0.5, 12, 6),
        (1, 6, 3),
        (2, 6, 3),
    ]
    assert [request["speed"] for request in policy.requests] == [0.5] * 3 + [1] * 2 + [2] * 2
    assert len(renders) == 2 * len(policy.requests)
    summary = json.loads((evaluation.path / "summary.json").read_text())
    assert (summary["controller"], summary["tasks"]["lift"][0]["clipped_share"]) == ("stock", 0.5)


@pytest.mark.parametrize("rtc", [True, False])
def test_with_a_delay_the_old_chunk_runs_on_until_the_new_one_is_due(rtc, checkpoint, tmp_path, monkeypatch):
    def numbered(request):
        return np.pad([[len(policy.requests), step] for step in range(10)], ((0, 0), (0, 5))) / 100

    policy, played, step = Scripted(monkeypatch, numbered), [], Env.step
    monkeypatch.setattr(Env, "step", lambda env, action: played.append(action) or step(env, action))
    settings = dataclasses.replace(BRIEF, speeds=(1,), max_steps=13, delay_steps=3, rtc=rtc)
    evaluate(checkpoint, settings, project_root=tmp_path, workers=0)
    expected = [(1, step) for step in range(8)] + [(2, step) for step in range(3, 8)]
    np.testing.assert_allclose(np.array(played)[-13:, :2] * 100, expected)
    assert [request.get("inference_delay") for request in policy.requests] == [None, *[3 if rtc else None] * 2]
    assert not rtc or policy.requests[2]["prev_chunk_left_over"][0, :2].tolist() == [0.02, 0.05]
    with pytest.raises(RobostageError, match="delay_steps"):
        evaluate(checkpoint, dataclasses.replace(settings, delay_steps=0), project_root=tmp_path, workers=0)


def test_workers_and_an_interruption_do_not_change_an_episode(checkpoint, tmp_path):
    def evaluated(root, starts, workers):
        settings = dataclasses.replace(BRIEF, starts=starts, videos=2, max_steps=10)
        return evaluate(checkpoint, settings, project_root=tmp_path / root, workers=workers)

    whole, half = evaluated("whole", 2, workers=2), evaluated("resumed", 1, workers=0)
    with (half.path / "episodes.jsonl").open("a") as episodes:
        episodes.write('{"task": "li')
    resumed = evaluated("resumed", 2, workers=0)
    assert resumed.outcomes == whole.outcomes
    assert len((resumed.path / "episodes.jsonl").read_text().splitlines()) == 4
    videos = [[video.read_bytes() for video in sorted(one.path.rglob("*.mp4"))] for one in (whole, resumed)]
    assert videos[0] == videos[1]
    assert len(set(videos[0])) >= 2


def test_a_crash_is_no_failure_and_is_tried_again(checkpoint, tmp_path, monkeypatch):
    policy, step = Scripted(monkeypatch), Env.step

    def crash_at_2x(env, action):
        if policy.requests[-1]["speed"] == 2:
            raise SimulatorError("The physics broke down.")
        return step(env, action)

    arguments = (checkpoint, "--project-root", tmp_path, "--speeds", 2, "--starts", 1, "--max-steps", 5, "--videos", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Env, "step", crash_at_2x)
        result = run(*arguments)
    assert result.exit_code == 1
    assert "crashed in 1 episodes" in result.output
    [folder] = tmp_path.glob("evaluations/pi05_tiny/*/2-widened")
    assert [(one.episodes, one.crashes) for one in Evaluation.open(folder).scores()] == [(1, 0), (0, 1)]
    assert run(*arguments).exit_code == 0
    assert [request["speed"] for request in policy.requests] == [1, 2, 2]
    assert [(one.episodes, one.crashes) for one in Evaluation.open(folder).scores()] == [(1, 0), (1, 0)]


def test_another_protocol_is_never_mixed_in(checkpoint, tmp_path, monkeypatch):
    Scripted(monkeypatch)
    where = {"project_root": tmp_path, "workers": 0}
    first = evaluate(checkpoint, BRIEF, **where)
    other = dataclasses.replace(BRIEF, seed=8, speeds=(1,))
    with pytest.raises(SettingsError, match="seed: was 7, now 8"):
        evaluate(checkpoint, other, **where)
    assert evaluate(checkpoint, dataclasses.replace(other, tag="seed8"), **where).path.name == "2-widened-seed8"
    assert Evaluation.open(first.path) == first
    assert len(evaluate(checkpoint, other, overwrite=True, **where).outcomes) == 1


def test_no_renderer_is_said_before_anything_is_loaded_or_written(checkpoint, tmp_path, monkeypatch):
    def refuse():
        raise RendererError("Camera images cannot be drawn.", "Install OSMesa.")

    monkeypatch.setattr("robostage.sim.rendering.check_renderer", refuse)
    result = run(checkpoint, "--project-root", tmp_path)
    assert (result.exit_code, "Install OSMesa" in result.output) == (1, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("column", ["state", "joint_state", "object_poses", "state_with_objects"])
def test_the_policy_is_shown_what_the_recording_holds(filmed_recording, train_briefly, tmp_path, column, monkeypatch):
    saved = Checkpoint.open(train_briefly(tmp_path, filmed_recording, state_column=f"observation.{column}"))
    episode = open_dataset(filmed_recording)[0]
    monkeypatch.setattr("robostage.sim.envs.tabletop.TabletopEnv.start", lambda *_: recorded_start(episode)[1])
    policy = Scripted(monkeypatch)
    evaluate(saved.path, BRIEF, workers=0)
    request = policy.requests[0]
    np.testing.assert_array_equal(request["observation/state"], episode.column(f"observation.{column}")[0])
    for view in ("image", "wrist_image"):
        assert np.array_equal(request[f"observation/{view}"], episode.frames(f"observation.images.{view}", [0])[0])


def test_a_track_policy_gets_the_query_points_of_its_labels(filmed_recording, train_briefly, tmp_path, monkeypatch):
    labelled = label_tracks(filmed_recording, tmp_path / "labelled", workers=0)
    path = train_briefly(tmp_path, labelled, "pi05_tiny_stage2p5_joint", online_sliding_speeds=())
    episode = open_dataset(labelled)[0]
    monkeypatch.setattr("robostage.sim.envs.tabletop.TabletopEnv.start", lambda *_: recorded_start(episode)[1])
    requests = watch_requests(monkeypatch)
    evaluation = evaluate(path, dataclasses.replace(BRIEF, speeds=None), workers=0)
    assert evaluation.path.is_relative_to(tmp_path / "evaluations")  # the checkpoint's own project
    assert [(one.speed, one.steps, one.crash) for one in evaluation.outcomes] == [(1, 5, None)]
    expected = episode.column("track_targets_raw")[0, 0].ravel()
    np.testing.assert_allclose(requests[0]["observation/query_state"], expected, atol=1e-6)


def test_runs_are_found_by_experiment_and_one_failure_spares_the_rest(checkpoint, tmp_path, monkeypatch):
    Scripted(monkeypatch)
    for name in ("a_broken_run", checkpoint.parent.name):
        shutil.copytree(checkpoint.parent, tmp_path / "checkpoints/pi05_tiny" / name)
    (tmp_path / "checkpoints/pi05_tiny/a_broken_run/2/norm_stats.json").unlink()
    brief = ("--project-root", tmp_path, "--starts", 1, "--max-steps", 1, "--videos", 0)
    result = run(*brief, "--only", "a_broken_run,range_mid_pilot")
    assert (result.exit_code, "1 of 2 checkpoints" in result.output) == (1, True)
    [folder] = tmp_path.glob("evaluations/*/*/*")
    assert [score.speed for score in Evaluation.open(folder).scores()] == [0.75, 1, 1.25]
    for arguments, message in [
        (("--only", "range_wid"), "Did you mean 'range_wide'"),
        (("--only", "range_wide"), "no run of range_wide"),
        (("--train-config", "pi05_libero"), "no run with the config pi05_libero"),
        (("--only", "range_mid_pilot", "--step", 9), "no step 9"),
        (("--only", "range_mid_pilot", "--tasks", "stack"), "no task 'stack'"),
        (("--only", "range_mid_pilot", "--replan-steps", 11), "plans 10 steps"),
        (("--only", "range_mid_pilot", "--tasks", "libero_10", "--starts", 51), "50 stored starts"),
        (("--tag", "../x"), "--tag"),
        (("--speeds", -1), "speed of -1"),
    ]:
        result = run(*brief, *arguments)
        assert (result.exit_code, message in result.output) == (1, True), result.output


def test_tasks_follow_the_training_instructions(checkpoint, real_data):
    [listing] = (real_data / "libero_meta").rglob("tasks.jsonl")
    prompts = tuple(json.loads(line)["task"] for line in listing.read_text().splitlines())
    saved = Checkpoint.open(checkpoint)
    suites = [task.name.partition(":")[0] for task in tasks_for(dataclasses.replace(saved, prompts=prompts))]
    assert suites == [f"libero_{name}" for name in ("spatial", "object", "goal", "10") for _ in range(10)]
    with pytest.raises(SettingsError, match="--tasks"):
        tasks_for(dataclasses.replace(saved, prompts=("fold the shirt",)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action_space": "absolute"}, "takes deltas"),
        ({"state_column": "forces"}, "does not give"),
        ({"cameras": ("left", "right")}, "one fixed and one wrist"),
    ],
)
def test_a_policy_for_another_robot_is_refused(checkpoint, change, message):
    saved = Checkpoint.open(checkpoint)
    config = dataclasses.replace(saved.config, data=dataclasses.replace(saved.config.data, **change))
    with pytest.raises(SettingsError, match=message):
        tasks_for(dataclasses.replace(saved, config=config))


def test_the_real_libero_task_runs_in_the_training_datas_conventions(checkpoint, real_data, tmp_path, monkeypatch):
    requests = watch_requests(monkeypatch)
    assets = str(real_data / "libero_assets")
    settings = dataclasses.replace(BRIEF, tasks=("libero_10:2",), speeds=(1,), controller="stock", libero_assets=assets)
    [outcome] = evaluate(checkpoint, settings, project_root=tmp_path, workers=0).outcomes
    assert (outcome.crash, outcome.steps) == (None, 5)
    [request] = requests
    assert request["prompt"] == "turn on the stove and put the moka pot on it"
    for key in ("observation/image", "observation/wrist_image"):
        assert (request[key].shape, request[key].dtype) == ((256, 256, 3), np.uint8)
    # After settling, the hand points down above the table and the fingers are open.
    state = request["observation/state"]
    np.testing.assert_allclose(state[3:6], [np.pi, 0, 0], atol=0.2)
    np.testing.assert_allclose(state[6:], [0.039, -0.039], atol=0.002)


def test_robosuites_loop_is_recorded_apart_and_compared_with_openpi(checkpoint, real_data, tmp_path, monkeypatch):
    policy = Scripted(monkeypatch)
    monkeypatch.setattr(Checkpoint, "stand_in", False)
    flags = ["--speeds", 1, "--starts", 1, "--max-steps", 1, "--videos", 0, "--image-size", 32, "--loop", "robosuite"]
    flags += [checkpoint, "--project-root", tmp_path, "--libero-assets", real_data / "libero_assets"]
    result = run(*flags, "--tasks", "libero_10:2")
    assert "batch of 2 " in result.output and "pi05_libero has a batch of 256" in result.output, result.output
    [folder] = tmp_path.glob("evaluations/*/*/2-widened-robosuite")
    assert Evaluation.open(folder).protocol["loop"] == "robosuite" and len(policy.requests) == 1
    assert "run is stepped by the robosuite loop" in read_project(tmp_path, ReportSettings()).notes[-1]
    shutil.copytree(next(up for up in checkpoint.parents if up.name == "checkpoints"), tmp_path / "checkpoints")
    assert "run has a batch of 2 and" in read_project(tmp_path, ReportSettings()).notes[-1]
    assert "Only LIBERO's tasks" in run(*flags, "--tasks", "lift").output


def test_episodes_that_a_release_drew_too_dark_are_set_aside(checkpoint, tmp_path, monkeypatch):
    policy = Scripted(monkeypatch)
    folder = evaluate(checkpoint, BRIEF, project_root=tmp_path, workers=0).path
    description, lines = json.loads((folder / "evaluation.json").read_text()), (folder / "episodes.jsonl").read_text()
    del description["protocol"]["loop"]
    (folder / "evaluation.json").write_text(json.dumps(description))
    (folder / "episodes.jsonl").write_text(lines + lines.replace("lift", "libero_object:0"))
    assert evaluate(checkpoint, BRIEF, project_root=tmp_path, workers=0).tasks == ["lift"]
    assert len(policy.requests) == 2 and "libero_object:0" in (folder / "darkened-episodes.jsonl").read_text()
