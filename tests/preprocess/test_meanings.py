"""A dataset's own names and splits are followed."""

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from robostage.core import SettingsError, open_dataset
from robostage.preprocess import PreprocessSettings
from robostage.preprocess.reading.mapping import choose_mapping
from robostage.preprocess.reading.plan import check_first_episode
from robostage.preprocess.reading.suites import open_suites, plan_jobs
from robostage.preprocess.writing.pending import prepare_episode
from tests.core.odd_datasets import TASKS, rows_of, state_of, write_lerobot, write_rlds, write_robomimic
from tests.core.refusals import assert_refused_without_torch
from tests.preprocess.support import libero_states

STATE = state_of(0).astype(np.float64)


def named(root, names, state=STATE):
    def edit(info, _):
        info["features"]["observation.state"]["names"] = {"motors": names.split()}

    rows = [rows_of(episode, **{"observation.state": state.tolist()}) for episode in range(2)]
    return write_lerobot(root, "v2.1", rows=rows, pngs=True, edit=edit)


def states(root, **flags):
    source = open_dataset(root)
    return choose_mapping(source, PreprocessSettings(**flags), 20).states(source[0])


def jobs_of(source, out):
    settings = PreprocessSettings(rlds_dir=source, output_dir=out)
    return plan_jobs(open_suites({"toy": source}, settings)[0][0], settings), settings


@pytest.mark.parametrize(
    ("names", "dims"),
    [
        ("x y z roll pitch yaw pad gripper", [0, 1, 2, 3, 4, 5, 7]),
        ("gripper.pos unused ee.x ee.y ee.z ee.wx ee.wy ee.wz", [2, 3, 4, 5, 6, 7, 0]),
        ("eef_rot_x eef_rot_y eef_rot_z eef_pos_x eef_pos_y eef_pos_z gripperWidth force", [3, 4, 5, 0, 1, 2, 6]),
    ],
)
def test_the_state_follows_its_names(tmp_path, names, dims):
    np.testing.assert_array_equal(states(named(tmp_path, names)), STATE[:, dims])


@pytest.mark.parametrize(
    "names",
    ["x y z axis_angle1 axis_angle2 axis_angle3 gripper gripper", " ".join(f"motor_{place}" for place in range(8))],
)
def test_two_fingers_and_placeholders_read_as_liberos(tmp_path, names):
    raw = libero_states(0, len(STATE))
    np.testing.assert_allclose(states(named(tmp_path, names, raw)), np.c_[raw[:, :6], 2 * raw[:, 6]])


@pytest.mark.parametrize(
    "names",
    [
        "j1 j2 j3 j4 j5 j6 j7 gripper",
        "x y z rx ry rz gripper_width gripper_force",
        "x y z roll pitch yaw lift jaw",
        "x y z roll pitch yaw gripper left_elbow",
    ],
)
def test_other_names_are_written_whole_even_if_the_last_two_mirror(tmp_path, names):
    raw = libero_states(0, len(STATE))
    np.testing.assert_array_equal(states(named(tmp_path, names, raw)), raw)
    np.testing.assert_array_equal(states(tmp_path, state_dims=tuple(range(7))), raw[:, :7])


def test_a_named_quaternion_is_reordered_and_must_be_one(tmp_path):
    state = np.c_[STATE[:, :3], Rotation.from_rotvec(STATE[:, 3:6]).as_quat(scalar_first=True), STATE[:, 7]]
    found = states(named(tmp_path / "true", "x y z qw qx qy qz gripper", state))
    np.testing.assert_allclose(found, STATE[:, [0, 1, 2, 3, 4, 5, 7]])
    with pytest.raises(SettingsError, match="not of unit length"):
        check_first_episode(*jobs_of(named(tmp_path / "false", "x y z rx ry rz rw gripper"), tmp_path / "out"))


def test_a_mistake_is_refused_before_torch_is_imported(tmp_path):
    good = named(tmp_path / "good", "x y z roll pitch yaw pad gripper")
    mistakes = [
        (good, ["--val-ratio", 2], "--val-ratio"),
        (good, ["--device", "gpu"], "'gpu' is not a device"),
        (good, ["--svd-path", tmp_path / "svd"], "svd does not exist"),
        (good, ["--cameras", "side"], "side"),
        (good, ["--state-dims", 40], "--state-dims"),
        (good, ["--state-dims", "*_arm"], "names none of the numbers"),
        (named(tmp_path / "joints", "j1 j2 j3 j4 j5 j6 j7 gripper"), ["--preset", "droid"], "needs one hand's pose"),
        (tmp_path, ["--suites", "good", "joints"], "gives 8 numbers"),
        (good, ["--episodes", 9], "no episode 9"),
        (tmp_path / "nowhere", [], "nowhere does not exist"),
        (named(tmp_path / "false", "x y z rx ry rz rw gripper"), [], "not of unit length"),
        (write_rlds(tmp_path / "rlds", TASKS), ["--state-column", "absent"], "absent"),
    ]
    run = ["preprocess", "run", "--output-dir", tmp_path / "out", "--svd-path", "stand-in", "--dataset"]
    assert_refused_without_torch([([*run, source, *flags], message) for source, flags, message in mistakes])
    assert not (tmp_path / "out").exists()


def test_masks_give_the_splits_unless_the_output_was_begun_without_them(tmp_path):
    source = write_robomimic(tmp_path / "demo.hdf5")
    begun = jobs_of(source, tmp_path / "begun")[0][0].entry.annotation
    begun.parent.mkdir(parents=True)
    begun.write_text("{}")
    with h5py.File(source, "a") as file:
        file["mask/train"], file["mask/valid"] = [b"demo_1", b"demo_2"], [b"demo_0"]
    assert [job.entry.split for job in jobs_of(source, tmp_path / "new")[0]] == ["val", "train", "train"]
    assert [job.entry.split for job in jobs_of(source, tmp_path / "begun")[0]] == ["train", "train", "val"]


def test_an_empty_instruction_in_a_later_episode_is_reported(tmp_path, capsys):
    jobs, settings = jobs_of(write_rlds(tmp_path / "toy", [TASKS[0], "", TASKS[2]]), tmp_path / "out")
    for job in jobs:
        prepare_episode(job, job.open(), settings, legacy=False)
    assert "episode 1 in" in capsys.readouterr().err.partition("has no instruction")[0]
