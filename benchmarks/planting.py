"""Copies of a LeRobot v2.1 dataset with videos, in which some episodes have a known fault."""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core import open_dataset
from robostage.core.files import read_json_lines
from robostage.core.readers.lerobot import LeRobotSource
from robostage.core.video import write_video

_STATE, _ACTION = "observation.state", "action"


@dataclass
class Draft:
    """An episode as it will be written: `rows` of the original, with these states, actions and frames."""

    source: LeRobotSource
    rows: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    frames: dict[str, np.ndarray]
    ticks: np.ndarray
    rng: np.random.Generator

    @classmethod
    def of(cls, source: LeRobotSource, number: int, rng: np.random.Generator) -> "Draft":
        episode = source[number]
        columns = (np.array(episode.column(name)) for name in (_STATE, _ACTION))
        rows, frames = np.arange(episode.length), {camera: episode.frames(camera) for camera in source.cameras}
        return cls(source, rows, *columns, frames, rows, rng)

    def steps(self, least_seconds: float, most_seconds: float) -> int:
        return round(self.rng.uniform(least_seconds, most_seconds) * (self.source.fps or 1))

    def take(self, rows: np.ndarray) -> None:
        self.rows, self.states, self.actions = self.rows[rows], self.states[rows], self.actions[rows]
        self.frames, self.ticks = {camera: each[rows] for camera, each in self.frames.items()}, np.arange(len(rows))

    def span(self, least_seconds: float, most_seconds: float) -> slice:
        """Anywhere in the episode but its first and last tenth, where the robot may be at rest."""
        length = len(self.rows)
        size = min(self.steps(least_seconds, most_seconds), int(0.8 * length) - 1)
        start = int(self.rng.integers(length // 10, int(0.9 * length) - size + 1))
        return slice(start, start + size)

    def camera(self) -> np.ndarray:
        return self.frames[str(self.rng.choice(list(self.frames)))]

    def joint(self, span: slice = slice(None)) -> int:
        """The number of the state that moves most."""
        return int(np.ptp(self.states[span], axis=0).argmax())


def _black(draft: Draft) -> None:
    draft.camera()[slice(None) if draft.rng.random() < 0.5 else draft.span(2, 6)] = 0


def _frozen(draft: Draft) -> None:
    frames, span = draft.camera(), draft.span(3, 8)
    frames[span] = frames[span.start]


def _swapped(draft: Draft) -> None:
    draft.frames = dict(zip(draft.frames, reversed(draft.frames.values()), strict=True))


def _idle_start(draft: Draft) -> None:
    draft.take(np.concatenate([np.zeros(draft.steps(3, 6), int), draft.rows]))


def _dropped_rows(draft: Draft) -> None:
    draft.take(kept := np.delete(draft.rows, draft.span(0.1, 0.5)))
    draft.ticks = kept


def _jump(draft: Draft) -> None:
    joint = draft.joint()
    draft.states[draft.span(0.05, 0.2), joint] += draft.rng.uniform(0.5, 1) * np.ptp(draft.states[:, joint])


def _jerk(draft: Draft) -> None:
    span = draft.span(2, 4)
    for values in (draft.states, draft.actions):
        values[span] += draft.rng.normal(0, draft.rng.uniform(0.03, 0.06), values[span].shape) * np.ptp(values, axis=0)


def _disagreement(draft: Draft) -> None:
    """A motor stops, and stays where it is."""
    span = slice(draft.span(2, 4).start, None)
    joint = draft.joint(span)
    draft.states[span, joint] = draft.states[span.start, joint]


def _odd_length(draft: Draft) -> None:
    length = len(draft.rows)
    draft.take(draft.rows[: length // 4] if draft.rng.random() < 0.5 else np.tile(draft.rows, 3))


def _odd_ending(draft: Draft) -> None:
    draft.take(draft.rows[: int(draft.rng.uniform(0.5, 0.7) * len(draft.rows))])


def _unfinished(draft: Draft) -> None:
    """The robot goes half way, and then back."""
    half = draft.rows[: int(draft.rng.uniform(0.4, 0.55) * len(draft.rows))]
    draft.take(np.concatenate([half, half[::-1]]))


FAULTS: dict[str, Callable[[Draft], None]] = {
    "black": _black,
    "frozen": _frozen,
    "swapped": _swapped,
    "idle start": _idle_start,
    "dropped rows": _dropped_rows,
    "jump": _jump,
    "jerk": _jerk,
    "disagreement": _disagreement,
    "odd length": _odd_length,
    "odd ending": _odd_ending,
    "unfinished": _unfinished,
    "duplicate": lambda _: None,
}


def plant(dataset: Path, out: Path, faults: Mapping[int, str], seed: int = 0) -> Path:
    """`faults` names the fault of some episodes. A duplicate copies the last sound episode before it."""
    shutil.copytree(dataset, out, copy_function=shutil.copyfile)
    source, listing = open_dataset(dataset), read_json_lines(out / "meta/episodes.jsonl")
    assert isinstance(source, LeRobotSource) and source.fps
    for number, kind in faults.items():
        original = max(set(range(number)) - set(faults)) if kind == "duplicate" else number
        FAULTS[kind](draft := Draft.of(source, original, np.random.default_rng([seed, number])))
        table = pq.read_table(source.file_name("data_path", original, "data")).take(draft.rows)
        changed = {
            _STATE: draft.states.tolist(),
            _ACTION: draft.actions.tolist(),
            "timestamp": draft.ticks / source.fps,
        }
        changed |= {"frame_index": np.arange(len(table)), "episode_index": np.full(len(table), number)}
        for name, values in changed.items():
            field = table.schema.field(name)
            table = table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))
        pq.write_table(table, out / Path(source.file_name("data_path", number, "data")).relative_to(source.path))
        for camera, frames in draft.frames.items():
            video = Path(source.file_name("video_path", number, "videos", camera)).relative_to(source.path)
            write_video(out / video, frames, source.fps)
        listing[number] |= {"length": len(table), "tasks": listing[original]["tasks"]}
    (out / "meta/episodes.jsonl").write_text("".join(json.dumps(line) + "\n" for line in listing))
    return out
