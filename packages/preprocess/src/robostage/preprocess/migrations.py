"""Everything that `preprocess` does for outputs of earlier releases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core import open_dataset
from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError
from robostage.core.files import write_json
from robostage.core.progress import say, track
from robostage.preprocess.layout import (
    POSE,
    POSE_WIDTH,
    SOURCE_KEY,
    Entry,
    Manifest,
    annotated_entries,
    episode_id,
    repeat_rows,
    split_id,
)
from robostage.preprocess.reading.mapping import SourceMapping, state_names
from robostage.preprocess.reading.panda import moves_like_a_panda, with_flange_poses


def began_without_masks(
    root: Path, suite: str, source: EpisodeSource, by_mask: Sequence[str], by_ratio: Sequence[str]
) -> bool:
    """Release 0.1 ignored robomimic's masks, and the splits that it made must stay."""
    began = source.format == "hdf5" and any(
        mask != ratio and Entry(root, ratio, episode_id(suite, number)).annotation.exists()
        for number, mask, ratio in zip(source.indices, by_mask, by_ratio, strict=True)
    )
    if began:
        say(f"Note: {root} was begun without the masks of {source.path}, so it is split by --val-ratio.")
    return began


def began_as_a_pose(record: Mapping[str, Any] | None) -> bool:
    """Earlier releases took any eight numbers, and any pose among a state's names, for one hand. That must stay."""
    return record is not None and record["recipe"]["rotation"] is not None


def recorded_state_names(record: Mapping[str, Any], width: int) -> list[str]:
    """Earlier releases recorded no names, so the suite's source is asked for them.

    If it has gone, all that is known is that it had at most seven numbers. It is then given the `width` that is wanted.
    """
    try:
        return state_names(SourceMapping(**record["recipe"]), open_dataset(record["path"]))
    except (DatasetError, LookupError):
        return [""] * min(width, POSE_WIDTH)


def has_source_frame_poses(manifest: Manifest | None) -> bool:
    """With `--preset droid`, manifest version 1 left the poses in the source's frame."""
    return manifest is not None and manifest["version"] == 1 and manifest["settings"].get("preset") == "droid"


def move_poses_to_the_flange(root: Path, manifest: Manifest) -> None:
    """Rewrite the annotations from their own joints, and complete the suites' records in `manifest`.

    It covers suites that this run leaves out, since the statistics span them all. After a kill, it can be done again.
    """
    entries, moved = annotated_entries(root), 0
    for entry in track(entries, "Mending poses", len(entries), "episodes"):
        record = manifest["suites"].get(split_id(entry.id)[0])
        if record and record["recipe"]["joints_column"]:
            moved += _mend(entry, record["recipe"], manifest["settings"]["down_sample"])
    for record in manifest["suites"].values():
        record["recipe"].setdefault("flange", False)
    if moved:
        say(
            f"Moved the poses of {moved} episodes from the source's frame to DROID's, with no encoding. "
            "A model that learnt the old poses needs training again."
        )


def _mend(entry: Entry, recipe: dict[str, object], down_sample: int) -> bool:
    try:
        annotation = entry.read_annotation()
        states, joints = np.array(annotation["states"], float), np.array(annotation["joints"], float)[:, :7]
        is_panda = moves_like_a_panda(states, joints)
    except (DatasetError, KeyError, ValueError, IndexError):
        return False  # damaged, so it is converted again
    if not recipe.setdefault("flange", is_panda):
        return False
    if is_panda:
        states = with_flange_poses(states, joints)
        annotation |= {"states": states.tolist(), POSE: repeat_rows(states[:, :6], down_sample).tolist()}
    else:
        annotation.pop(SOURCE_KEY, None)  # takes it off the sample lists, which must not mix poses of two frames
    write_json(entry.annotation, annotation, indent=None)
    return is_panda
