"""Ctrl-World's dataset format: where each file lies, and what its loader takes for granted."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.files import read_json

type Manifest = dict[str, Any]

SPLITS = ("train", "val")
VIEWS = (0, 1, 2)
CAMERA_VIEWS = (0, 2, 1)  # the views that the first, second and third camera fill
LATENT_SHAPE = (4, 24, 40)
POSE_NAMES = ("x", "y", "z", "rotation x", "rotation y", "rotation z", "gripper")
POSE_WIDTH = len(POSE_NAMES)  # the `action_dim` of the released checkpoint
FUTURE_FRAMES = 4
JOINT_ROWS_PER_FRAME = 3  # fixed in the code of Ctrl-World's loader, whatever its `down_sample`
MIN_VAL_SAMPLES = 20
_ROLLOUT_EPISODES = 3

POSE = "observation.state.cartesian_position"
GRIPPER = "observation.state.gripper_position"
JOINT_POSITION = "observation.state.joint_position"
# Our own key: a digest of the source episode. The annotation is written last, so it also marks the episode as finished.
_SET_ASIDE = ".left_out"
TRIM_KEY = "robostage_trim"
SOURCE_KEY = "source_fingerprint"


@dataclass(frozen=True)
class Entry:
    """The paths of one episode in a Ctrl-World dataset. The `_name` ones are relative, as annotations hold them."""

    root: Path
    split: str
    id: str

    @property
    def annotation(self) -> Path:
        return self.root / "annotation" / self.split / f"{self.id}.json"

    def latent_name(self, view: int) -> str:
        return f"latent_videos/{self.split}/{self.id}/{view}.pt"

    def video_name(self, view: int) -> str:
        return f"videos/{self.split}/{self.id}/{view}.mp4"

    def set_aside(self) -> None:
        """Take the episode out of the dataset, but keep what was paid for. Only annotated episodes are listed."""
        with contextlib.suppress(FileNotFoundError):
            self.annotation.rename(self.annotation.with_suffix(_SET_ASIDE))

    def list_again(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.annotation.with_suffix(_SET_ASIDE).rename(self.annotation)

    def latent_path(self, view: int) -> Path:
        return self.root / self.latent_name(view)

    def video_path(self, view: int) -> Path:
        return self.root / self.video_name(view)

    def read_annotation(self) -> dict[str, Any]:
        annotation = read_json(self.annotation)
        if not isinstance(annotation, dict):
            raise DatasetError(f"{self.annotation} does not hold a JSON object.", "Repair or restore the file.")
        return annotation


def episode_id(suite: str, number: int) -> str:
    return f"{suite}_{number:04d}"


def split_id(text: str) -> tuple[str, int]:
    """The suite's name and the episode's number. The name is empty for an id of another form."""
    match = re.fullmatch(r"(.+)_(\d{4,})", text)
    return (match[1], int(match[2])) if match else ("", 0)


def annotated_entries(root: Path) -> list[Entry]:
    return [
        Entry(root, split, file.stem)
        for split in SPLITS
        for file in sorted((root / "annotation" / split).glob("[!.]*.json"))
    ]


def started_entries(root: Path) -> list[Entry]:
    """The episodes that have an annotation or a folder of latents."""
    encoded = [Entry(root, split, path.name) for split in SPLITS for path in root.glob(f"latent_videos/{split}/[!.]*")]
    return list(dict.fromkeys(annotated_entries(root) + encoded))


def sample_count(frames: int) -> int:
    """How many of an episode's frames start a sample."""
    return max(1, frames - FUTURE_FRAMES)


def repeat_rows(values: np.ndarray, rows_per_frame: int) -> np.ndarray:
    """K(N - 1) + 1 rows with frame k at row Kk. The loader never reads the rows between, which repeat it."""
    return np.repeat(values, rows_per_frame, axis=0)[: rows_per_frame * (len(values) - 1) + 1]


def make_annotation(
    entry: Entry, text: str, states: np.ndarray, joints: np.ndarray | None, down_sample: int, *, videos: bool
) -> dict[str, Any]:
    poses = repeat_rows(states, down_sample)
    angles = np.zeros((len(states), 7)) if joints is None else joints
    annotation = {
        "texts": [text],
        "episode_id": entry.id,
        "video_length": len(states),
        "latent_videos": [{"latent_video_path": entry.latent_name(view)} for view in VIEWS],
        "videos": [{"video_path": entry.video_name(view)} for view in VIEWS] if videos else [],
        "states": states.tolist(),
        # The loader appends the one gripper number to rows of any width, so it gets any state back whole.
        POSE: poses[:, :-1].tolist(),
        GRIPPER: poses[:, -1].tolist(),
        JOINT_POSITION: repeat_rows(angles, JOINT_ROWS_PER_FRAME).tolist(),
    }
    # The replay script, which is what the videos are for, requires this key and uses none of its values.
    if joints is not None or videos:
        annotation["joints"] = np.column_stack([angles, states[:, -1]]).tolist()
    return annotation


def config_lines(root: Path, meta_dir: Path, cfg: str, down_sample: int, action_dim: int) -> list[str]:
    """The assignments that point Ctrl-World's config.py at the dataset."""
    values = {
        "dataset_root_path": str(root.parent),
        "dataset_names": root.name,
        "dataset_cfgs": cfg,
        "dataset_meta_info_path": str(meta_dir),
        "down_sample": down_sample,
        "action_dim": action_dim,
    }
    return [f"{key} = {value!r}" for key, value in values.items()]


def rollout_lines(root: Path, statistics: Path, val_ids: Iterable[str]) -> list[str]:
    """The assignments for its rollout scripts, which read only `val`. `__post_init__` overwrites any made elsewhere."""
    ids = list(itertools.islice(val_ids, _ROLLOUT_EPISODES))
    values = {
        "val_dataset_dir": str(root),
        "val_id": ids,
        "start_idx": [0] * len(ids),
        # The scripts zip this with the ids, so its length matters even to those that read the text elsewhere.
        "instruction": [Entry(root, "val", one).read_annotation()["texts"][0] for one in ids],
        "data_stat_path": str(statistics),
    }
    return [f"self.{key} = {value!r}" for key, value in values.items()] if ids else []
