"""Mending an output of `--preset droid` from manifest version 1, whose poses stayed in the source's frame."""

from pathlib import Path

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.files import write_json
from robostage.core.progress import say, track
from robostage.preprocess.layout import POSE, SOURCE_KEY, Entry, annotated_entries, repeat_rows
from robostage.preprocess.reading.panda import moves_like_a_panda, with_flange_poses
from robostage.preprocess.reading.suites import split_id
from robostage.preprocess.writing.manifest import Manifest


def has_source_frame_poses(manifest: Manifest | None) -> bool:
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
