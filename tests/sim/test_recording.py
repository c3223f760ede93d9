import dataclasses

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.spatial.transform import Rotation

from robostage.core import open_dataset
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.main import main
from robostage.core.sample import sample_path
from robostage.core.writers import EpisodeData, LeRobotWriter, write_dataset
from robostage.sim import RecordSettings, record, recorded_start
from robostage.sim.recording import record_episode

BLIND = RecordSettings(episodes=2, cameras=())


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return record(tmp_path_factory.mktemp("demos"), BLIND, workers=0)


def test_demonstrations_follow_liberos_conventions(demos):
    source = open_dataset(demos)
    assert source.fps == 20
    assert [episode.metadata["task_name"] for episode in source] == ["lift", "pick_place"] * 2
    for episode in source:
        actions, state, reward = (episode.column(name) for name in ("action", "observation.state", "next.reward"))
        assert 80 <= episode.length <= 155
        assert episode.metadata["success"] is True
        assert episode.metadata["failure"] is None
        assert 0.8 < np.abs(actions[:, :3]).max() < 1
        assert actions[0, 6] == -1
        assert set(actions[:, 6]) == {-1, 1}
        assert np.abs(state[:, 3] - np.pi).max() < 0.2  # and so no jump in sign
        np.testing.assert_allclose(state[0, 6:], [0.04, -0.04])
        assert episode.column("observation.joint_state").shape == (episode.length, 7)
        assert reward[0] < 0.25
        assert reward[-1] == 1
        assert np.diff(reward).min() > -0.005


def test_a_recording_replays_bit_for_bit(demos, envs):
    for episode in open_dataset(demos):
        name, start = recorded_start(episode)
        env = envs[name]
        env.reset(start)
        for state, action in zip(episode.column("observation.state"), episode.column("action"), strict=True):
            assert np.array_equal(env.state(), state)
            env.step(action)
        assert env.success()


@pytest.mark.parametrize("part", ["demos", "rollouts"])
def test_the_bundled_sample_shows_this_simulator(part, envs, renderer):
    for episode in open_dataset(sample_path(part), episodes=[2, 3]):
        name, start = recorded_start(episode)
        env = envs[name]
        env.reset(start)
        assert (
            np.abs(env.render("agent", 128) - episode.frames("observation.images.image", [0])[0].astype(int)).mean() < 8
        )
        for action in episode.column("action"):
            env.step(action)
        assert env.success() == episode.metadata["success"]


def test_evaluation_never_starts_where_a_recording_did(demos, envs):
    recorded = [recorded_start(episode)[1] for episode in open_dataset(demos)]
    assert not any(env.start(number, BLIND.seed) in recorded for env in envs.values() for number in range(10))


@pytest.mark.parametrize("task", ["lift", "pick_place"])
def test_the_reward_tells_each_mistake(task):
    settings = RecordSettings.rollouts(tasks=(task,), cameras=())
    episodes = {e.metadata["failure"]: e for e in (record_episode(settings, index) for index in range(4))}
    reward = {kind: episode.columns["next.reward"] for kind, episode in episodes.items()}
    assert {kind: e.metadata["success"] for kind, e in episodes.items()} == {
        None: True,
        "drop": False,
        "stall": False,
        "miss": False,
    }
    assert reward["drop"].max() - reward["drop"][-1] > 0.2
    assert np.ptp(reward["stall"][-25:]) < 0.05
    assert reward["miss"].max() < 0.45
    tremor = episodes[None].columns["action"] - episodes[None].columns["intended_action"]
    assert 0.02 < tremor[:, :3].std() < settings.noise
    assert not tremor[:, 6].any()
    heights = episodes["drop"].columns["observation.object_poses"][:, 2]
    assert heights.max() - heights[-1] > 0.02


def test_a_stopped_recording_resumes_to_the_same_bytes(demos, tmp_path, monkeypatch):
    append = LeRobotWriter.append

    def stop_at_third(writer, episode):
        if writer.count == 2:
            raise KeyboardInterrupt
        append(writer, episode)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LeRobotWriter, "append", stop_at_third)
        record(tmp_path, BLIND, workers=0)
    with pytest.raises(DatasetError):
        open_dataset(tmp_path)
    assert contents(record(tmp_path, BLIND, workers=0)) == contents(demos)


def test_extending_in_two_processes_gives_the_same_bytes(demos, tmp_path):
    record(tmp_path, dataclasses.replace(BLIND, episodes=1))
    assert contents(record(tmp_path, BLIND, workers=2)) == contents(demos)


def test_other_settings_never_mix_into_a_recording(demos):
    before = contents(demos)
    with pytest.raises(SettingsError, match="seed: was 0, now 1"):
        record(demos, dataclasses.replace(BLIND, seed=1))
    with pytest.raises(SettingsError, match="already holds 4 episodes"):
        record(demos, dataclasses.replace(BLIND, episodes=1))
    assert contents(demos) == before


def test_the_command_records_what_the_cameras_see(tmp_path, envs, renderer):
    arguments = ["sim", "record", str(tmp_path), "--tasks", "lift", "--episodes", "1", "--image_size", "32"]
    result = CliRunner().invoke(main, [*arguments, "--no-video", "--object-state"])
    assert result.exit_code == 0, result.output
    episode, env = open_dataset(tmp_path)[0], envs["lift"]
    env.reset(recorded_start(episode)[1])
    for action in episode.column("action")[:20]:
        env.step(action)
    assert np.array_equal(episode.column("observation.state_with_objects")[20], [*env.state(), *env.object_poses()])
    for camera, column in (("agent", "image"), ("wrist", "wrist_image")):
        assert np.array_equal(episode.frames(f"observation.images.{column}", [20])[0], env.render(camera, 32))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "libero_10"], "Choose from: lift, pick_place"),
        (["--cameras", "top"], "Choose from: agent, wrist"),
        (["--episodes", "0"], "--episodes is 0"),
        (["--noise", "nan"], "--noise is nan"),
        (["--image-size", "65"], "even size"),
        (["--workers", "-1"], "--workers is -1"),
    ],
)
def test_bad_flags_get_one_message_and_write_nothing(tmp_path, flags, message):
    result = CliRunner().invoke(main, ["sim", "record", str(tmp_path / "out"), *flags])
    assert result.exit_code == 1
    assert message in result.output
    assert not list(tmp_path.iterdir())


def test_a_dataset_without_states_cannot_be_replayed(tmp_path):
    write_dataset(tmp_path, [EpisodeData("task", {"action": np.zeros((3, 7), np.float32)})])
    with pytest.raises(DatasetError, match="no simulator state"):
        recorded_start(open_dataset(tmp_path)[0])


def errors_at_the_grip(**aim):
    """For four episodes: how far off the hand is in x and y (mm) and in yaw (degrees), and what it means to do."""
    errors, intentions = [], []
    for index in range(4):
        columns = record_episode(dataclasses.replace(BLIND, tasks=("lift",), **aim), index).columns
        step = np.argmax(columns["action"][:, 6] > 0) - 1
        hand, cube = columns["observation.state"][step], columns["observation.object_poses"][step]
        turns = Rotation.from_rotvec(hand[3:6]), Rotation.from_quat(cube[3:7], scalar_first=True)
        askew = turns[0].as_euler("xyz", degrees=True)[2] - turns[1].as_euler("xyz", degrees=True)[2]
        errors.append([*(1000 * (hand[:2] - cube[:2])), (askew + 45) % 90 - 45])
        intentions.append(columns.get("intended_action", columns["action"])[step, [0, 1, 5]])
    return np.array(errors), np.array(intentions)


def test_a_bad_aim_shows_in_the_grip_and_its_correction_in_the_intended_action():
    assert np.abs(errors_at_the_grip()[0]).max() < 5
    errors, intentions = errors_at_the_grip(twist=25, off_centre=10)
    assert 8 < np.abs(errors[:, :2]).max() < 15
    assert 10 < np.abs(errors[:, 2]).max() < 32
    assert (np.sign(intentions) == -np.sign(errors))[np.abs(errors) > 3].all()
