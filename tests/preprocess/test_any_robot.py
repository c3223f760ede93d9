"""States that are not one hand's pose, from the source to what Ctrl-World's loader gives back."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from robostage.core import EpisodeData, SettingsError, write_dataset
from robostage.core.main import main
from robostage.preprocess import PreprocessSettings, preview, verify
from robostage.preprocess.checking import preview as previewing
from robostage.preprocess.reading.plan import make_plan
from tests.preprocess.ctrl_world_loader import Loader
from tests.preprocess.support import annotation, convert, libero_states, pictures

STEPS = 6
ARM = ["waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper"]
TWO_ARMS = [f"{side}_{joint}" for side in ("left", "right") for joint in ARM]


def numbers(width):
    return (np.random.default_rng(width).uniform(size=(STEPS, width)) + np.arange(width)).astype(np.float32)


def write(path, state, names=None, groups=None, column="observation.state", **columns):
    episode = EpisodeData("fold", {column: state, **columns}, {"front": pictures(0, STEPS, (32, 32))})
    write_dataset(path, [episode] * 2, video=False)
    info = json.loads((path / "meta/info.json").read_text())
    info["features"][column]["names"] = names
    (path / "meta/info.json").write_text(json.dumps(info))
    if groups:
        parts = {name: {"start": start, "end": end} for name, (start, end) in groups.items()}
        (path / "meta/modality.json").write_text(json.dumps({"state": parts}))
    return path


def planned(source, **flags):
    """The states that a run would write for the last episode."""
    job = make_plan(PreprocessSettings(rlds_dir=source, output_dir=source.parent / "out", **flags))[0][-1]
    return job.suite.mapping.states(job.open())


def as_an_earlier_release_left_it(out):
    manifest = json.loads((out / "manifest.json").read_text())
    for record in manifest["suites"].values():
        del record["state_names"]
    (out / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(("width", "action_dim", "version"), [(6, 7, 1), (8, 8, 3), (14, 14, 3), (44, 44, 3)])
def test_the_loader_gives_back_the_whole_state(tmp_path, width, action_dim, version):
    source, out = write(tmp_path / "robot", numbers(width)), tmp_path / "out"
    summary = convert(source, out, down_sample=3, videos=True)
    expected, loader = np.pad(numbers(width), ((0, 0), (0, action_dim - width))), Loader(summary.config, "train")
    assert loader.config["action_dim"] == action_dim and ("released checkpoint" in str(summary)) == (width > 7)
    for sample in loader.samples:
        item = loader.load(sample, 1)
        np.testing.assert_array_equal(item["state"], expected[item["frames"]])
    np.testing.assert_allclose([loader.low, loader.high], np.percentile(expected[:2], [1, 99], axis=0), rtol=1e-6)
    assert np.shape(annotation(out, "robot_0000")["joints"]) == (STEPS, 8)  # the replay script asserts this
    assert convert(source, out, down_sample=3).kept == 2
    assert json.loads((out / "manifest.json").read_text())["version"] == version
    assert (verdict := verify(out)).ok and verdict.config == summary.config
    (out / "manifest.json").unlink()
    assert (verdict := verify(out)).ok and verdict.config == summary.config


def test_verify_finds_an_episode_and_statistics_of_another_width(tmp_path):
    for name, width in (("wide", 14), ("narrow", 7)):
        convert(write(tmp_path / name / "robot", numbers(width)), tmp_path / name / "out")
    for file in ("annotation/val/robot_0001.json", "meta_info/out/stat.json"):
        shutil.copy(tmp_path / "narrow/out" / file, tmp_path / "wide/out" / file)
    report = str(verify(tmp_path / "wide/out"))
    assert "not rows of 13 numbers" in report and "does not hold 14 values" in report


def test_eight_unnamed_numbers_are_a_pose_only_if_they_end_in_two_fingers(tmp_path):
    pose = libero_states(0, STEPS)
    assert planned(write(tmp_path / "metres", pose)).shape == (STEPS, 7)
    assert planned(write(tmp_path / "millimetres", 1000 * pose)).shape == (STEPS, 7)
    np.testing.assert_array_equal(planned(tmp_path / "metres", whole_state=True), pose)
    np.testing.assert_array_equal(planned(write(tmp_path / "joints", pose, column="qpos")), pose)

    wrist_and_gripper = np.c_[pose[:, :6], [(-0.8, 1)] * STEPS].astype(np.float32)
    with pytest.raises(SettingsError, match="doubtful has 8 numbers.*--rotation.*--whole-state"):
        planned(write(tmp_path / "doubtful", wrist_and_gripper))
    np.testing.assert_array_equal(planned(tmp_path / "doubtful", whole_state=True), wrist_and_gripper)
    np.testing.assert_allclose(planned(tmp_path / "doubtful", rotation="euler")[:, 6], -1.8)


@pytest.mark.parametrize("hands", [1, 2])
def test_one_quaternion_is_asked_about_and_two_hands_are_written_whole(tmp_path, hands):
    state = np.tile(np.c_[numbers(3), [(0, 0.6, 0, 0.8)] * STEPS, numbers(2)], hands).astype(np.float32)
    source = write(tmp_path / "robot", state)
    if hands == 1:
        with pytest.raises(SettingsError, match="seems to hold a quaternion.*--whole-state"):
            planned(source)
    np.testing.assert_array_equal(planned(source, whole_state=hands == 1), state)


@pytest.mark.parametrize(
    ("words", "dims"),
    [
        ((3, np.int64(0), 0), [3, 0, 0]),
        (("7-13", 0), [*range(7, 14), 0]),
        (("right_*", "left_gripper"), [*range(7, 14), 6]),
        (("second",), [*range(7, 14)]),
    ],
)
def test_state_dims_takes_numbers_ranges_names_patterns_and_groups(tmp_path, words, dims):
    source = write(tmp_path / "robot", numbers(14), TWO_ARMS, {"first": (0, 7), "second": (7, 14)})
    np.testing.assert_array_equal(planned(source, state_dims=words)[:, : len(dims)], numbers(14)[:, dims])


def test_state_dims_on_the_command_line_counts_through_joined_columns(tmp_path):
    source = write(tmp_path / "robot", numbers(14), TWO_ARMS, base=numbers(3))
    run = f"preprocess run --svd-path stand-in --device cpu --dataset {source} --output-dir {tmp_path}/out".split()
    flags = ["--state-column", "base", "observation.state", "--state-dims", "2 0", "4-5", "*_gripper,left_waist", "1"]
    result = CliRunner().invoke(main, run + flags)
    assert result.exit_code == 0 and "action_dim = 8" in result.stdout
    expected = np.c_[numbers(3), numbers(14)][:, [2, 0, 4, 5, 9, 16, 3, 1]]
    np.testing.assert_array_equal(annotation(tmp_path / "out", "robot_0000")["states"], expected)


@pytest.mark.parametrize("runs", [["ab", "ba", "b"], ["a", "b", "ba"]])
def test_suites_are_matched_by_name(tmp_path, runs):
    write(tmp_path / "a", numbers(14), TWO_ARMS)
    write(tmp_path / "b", np.roll(numbers(14), 3, axis=1), np.roll(TWO_ARMS, 3).tolist())
    for suites in runs:
        convert(tmp_path, tmp_path / "out", suites=tuple(suites))
    for episode_id in ("a_0000", "b_0000"):
        np.testing.assert_array_equal(annotation(tmp_path / "out", episode_id)["states"], numbers(14))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (TWO_ARMS, ARM, "b gives 7 numbers, and suite a of .*out has 14"),
        (ARM, ARM[1:], "b gives 6 numbers, and suite a of .*out has 7"),
        (ARM, [*ARM[1:], "lift"], "b has 'shoulder' as number 0, and suite a of .*out has it as number 1"),
    ],
)
def test_suites_that_cannot_be_matched_are_refused(tmp_path, first, second, message):
    a, b = write(tmp_path / "a", numbers(len(first)), first), write(tmp_path / "b", numbers(len(second)), second)
    with pytest.raises(SettingsError, match=message):
        convert(tmp_path, tmp_path / "out", suites=("a", "b"))
    convert(a, tmp_path / "out")
    with pytest.raises(SettingsError, match=message):
        convert(b, tmp_path / "out")


def test_an_earlier_output_that_took_joints_for_fingers_resumes_as_it_began(tmp_path, capsys):
    source, out = write(tmp_path / "robot", numbers(8)), tmp_path / "out"
    convert(source, out, rotation="axis-angle", episodes=(0,))  # as earlier releases did with no flag
    as_an_earlier_release_left_it(out)
    capsys.readouterr()
    assert [convert(source, out).kept for _ in range(2)] == [1, 2] and "--whole-state" in capsys.readouterr().err
    assert annotation(out, "robot_0001")["states"] == annotation(out, "robot_0000")["states"] and verify(out).ok
    with pytest.raises(SettingsError, match="action_dim: was None, now 8"):
        convert(source, out, whole_state=True)


def test_a_suite_added_to_an_earlier_output_is_matched_to_its_source(tmp_path):
    convert(write(tmp_path / "a", numbers(7), ARM), tmp_path / "out")
    as_an_earlier_release_left_it(tmp_path / "out")
    np.testing.assert_array_equal(planned(write(tmp_path / "b", numbers(7)[:, ::-1], ARM[::-1])), numbers(7))
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(SettingsError, match="gives 14 numbers"):
        planned(write(tmp_path / "c", numbers(14)))


@pytest.mark.parametrize(
    ("names", "groups", "titles"),
    [
        (ARM[1:], None, ARM[1:]),
        (
            [f"motor_{place}" for place in range(9)],
            {"lift": (0, 1), "arm": (1, 8)},
            ["lift", *(f"arm {place}" for place in range(7)), "number 8"],
        ),
    ],
)
def test_the_preview_labels_each_curve_with_its_own_name(tmp_path, monkeypatch, names, groups, titles):
    figures = []
    monkeypatch.setattr(previewing, "figure_uri", lambda figure, dpi: figures.append(figure))
    convert(write(tmp_path / "robot", numbers(len(names)), names, groups), tmp_path / "out")
    assert "camera front" in preview(tmp_path / "out", count=1, frames=1).read_text()
    assert [axes.get_title() for axes in figures[0].axes] == titles
    np.testing.assert_array_equal([axes.lines[0].get_ydata() for axes in figures[0].axes], numbers(len(names)).T)
