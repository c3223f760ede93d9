"""`robostage convert --speeds`, read back by lerobot and compared with the source's own rows."""

import numpy as np
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from robostage.core import open_dataset
from robostage.core.writers import write_dataset
from tests.review.support import robostage, write_labels
from tests.train.synthetic import (
    AGENT_VIEW,
    ARM_NAMES,
    arm_episodes,
    episodes_of,
    libero_episodes,
    name_columns,
)


def written(folder, episodes, video=False):
    write_dataset(folder / "source", episodes, format="lerobot", video=video, fps=20)
    return folder / "source"


def converted(source, *flags):
    robostage("convert", source, source.with_name("out"), "--leave-out=none", *flags)
    return open_dataset(source.with_name("out"))


def rows_of(episode):
    return episode.column("observation.state")[:, -1].astype(int)


@pytest.mark.parametrize("video", [False, True])
def test_copies_keep_the_path_the_pictures_and_every_start(tmp_path, video):
    episodes = libero_episodes(2, 40)
    for episode in episodes:
        done = np.arange(len(episode.columns["action"])) == len(episode.columns["action"]) - 1
        episode.columns.update({"next.done": done, "intended_action": episode.columns["action"]})
    source = written(tmp_path, episodes, video)
    out = converted(source, "--speeds", 0.5, 2, "--action-limit=5")
    assert len(out) == 2 * (1 + 2) and "intended_action" not in out.columns
    slow, fast, shifted = list(out)[:3]
    whole = episodes[0].columns["action"]
    for copy, speed in ((slow, 0.5), (fast, 2)):
        np.testing.assert_allclose(copy.column("action")[:, :6].sum(axis=0), whole[:, :6].sum(axis=0), atol=1e-4)
        assert copy.task == f"Perform the task at {speed:g}x speed. {episodes[0].task}"
        assert set(copy.column("speed").ravel()) == {speed} and copy.column("next.done").ravel()[-1]
        shown, own = copy.frames(AGENT_VIEW).astype(int), open_dataset(source)[0].frames(AGENT_VIEW, rows_of(copy))
        assert np.abs(shown - own).mean() <= 2 * video
    assert slow.length == 80 and fast.length < 30
    assert len({*rows_of(fast), *rows_of(shifted)}) >= 36
    assert len(LeRobotDataset("local/out", out.path, video_backend="pyav")) == out.listed_steps()
    assert "already complete" in robostage(
        "convert", source, out.path, "--leave-out=none", "--speeds", 0.5, 2, "--action-limit=5"
    )
    robostage("convert", source, out.path, "--leave-out=none", "--speeds", 0.5, 2, fails=True)
    assert "already at" in robostage(
        "convert", out.path, tmp_path / "again", "--leave-out=none", "--speeds", 2, fails=True
    )


def test_deltas_stay_in_their_range_unless_told_otherwise(tmp_path):
    episodes = libero_episodes(2, 40)
    for episode in episodes:
        episode.columns["action"][:, 0] = 0.9
    out = converted(written(tmp_path, episodes), "--speeds", 3)
    assert max(np.abs(each.column("action")).max() for each in out) <= 1 and out[0].task == episodes[0].task


def test_auto_slows_at_the_gripper_and_where_a_person_marked(tmp_path):
    source = name_columns(written(tmp_path, arm_episodes(3, 120)), ARM_NAMES)
    write_labels(source, {"episode": 0, "precise": [[80, 100]]})
    first = converted(source, "--speeds", "auto:2")[0]
    states = arm_episodes(3, 120)[0].columns["observation.state"]
    rows = np.abs(first.column("observation.state")[:, None] - states).sum(axis=2).argmin(axis=1)
    assert set(range(81, 100)) | {28, 29, 30} <= set(rows) and len(set(rows) & set(range(45, 75))) <= 16
    assert first.column("auto_speed").all()


def test_unclear_actions_are_asked_about(tmp_path):
    rng = np.random.default_rng(0)
    source = written(tmp_path, episodes_of(list(rng.normal(size=(2, 30, 5))), list(rng.normal(size=(2, 30, 5)))))
    said = robostage("convert", source, tmp_path / "out", "--leave-out=none", "--speeds", 2, fails=True)
    assert "--robot-file" in said and "--data." not in said and not (tmp_path / "out").exists()
