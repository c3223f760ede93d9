"""manifest.json: how an output was made, so that a later run cannot add episodes with other settings.

A suite's record has its `SourceMapping` as "recipe", and "adopted" if the older preprocess_libero.py began it. Its
"state_names" lie outside the recipe, where an earlier release would not accept them.
"""

from pathlib import Path
from typing import Any

from robostage.core.errors import DatasetError
from robostage.core.files import read_json, write_json
from robostage.core.outputs import check_version
from robostage.preprocess.layout import POSE_WIDTH, Manifest, annotated_entries, split_id

_NAME = "manifest.json"
FORMAT = "robostage-ctrl-world"
# An output gets the lowest version that describes it, so that earlier releases read all that they can. Version 2 has
# the poses of --preset droid in DROID's frame, and version 3 has states of more than seven numbers.
_VERSION = 3
_KEYS = {"settings": dict, "suites": dict, "svd_path": str, "stand_in": bool, "finished": bool, "failures": list}


def manifest_path(root: Path) -> Path:
    return root / _NAME


def read_manifest(root: Path) -> Manifest | None:
    """The manifest of `root`, or None if another tool wrote that dataset."""
    path = manifest_path(root)
    if not path.exists():
        return None
    manifest = read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    check_version(path, manifest.get("version"), _VERSION)
    if damaged := [key for key, kind in _KEYS.items() if not isinstance(manifest.get(key), kind)]:
        raise DatasetError(f"{path} has no valid {damaged[0]!r}.", "Restore the file.")
    return manifest


def action_dim(manifest: Manifest) -> int:
    return manifest["settings"].get("action_dim", POSE_WIDTH)


def begun_suites(root: Path) -> dict[str, Any]:
    """The records of the suites that have finished episodes in `root`, by name."""
    if (manifest := read_manifest(root)) is None:
        return {}
    names = {split_id(entry.id)[0] for entry in annotated_entries(root)}
    return {name: record for name, record in manifest["suites"].items() if name in names}


def write_manifest(root: Path, manifest: Manifest) -> None:
    write_json(manifest_path(root), manifest)
