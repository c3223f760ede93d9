"""manifest.json: how an output was made, so that a later run cannot add episodes with other settings.

A suite's record has its `SourceMapping` as "recipe", and "adopted" if the older preprocess_libero.py began it.
"""

from pathlib import Path

from robostage.core.errors import DatasetError
from robostage.core.files import read_json, write_json
from robostage.core.outputs import check_version
from robostage.preprocess.layout import Manifest

_NAME = "manifest.json"
FORMAT = "robostage-ctrl-world"
VERSION = 2  # the same as version 1, except that the poses of --preset droid are in DROID's frame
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
    check_version(path, manifest.get("version"), VERSION)
    if damaged := [key for key, kind in _KEYS.items() if not isinstance(manifest.get(key), kind)]:
        raise DatasetError(f"{path} has no valid {damaged[0]!r}.", "Restore the file.")
    return manifest


def write_manifest(root: Path, manifest: Manifest) -> None:
    write_json(manifest_path(root), manifest)
