"""The record of how an output was made, which keeps two settings out of one dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robostage.core.errors import DatasetError, SettingsError, abridge
from robostage.core.files import read_json, write_json
from robostage.core.fingerprints import differences, to_jsonable
from robostage.preprocess.settings import PreprocessSettings
from robostage.preprocess.suites import Suite
from robostage.preprocess.vae import Vae

type Manifest = dict[str, Any]

_NAME = "manifest.json"
_FORMAT = "robostage-ctrl-world"
_VERSION = 1
_KEYS = {"settings": dict, "suites": dict, "svd_path": str, "stand_in": bool, "finished": bool, "failures": list}


def manifest_path(root: Path) -> Path:
    return root / _NAME


def read_manifest(root: Path) -> Manifest | None:
    """The manifest of `root`, or None if another tool wrote that dataset."""
    path = manifest_path(root)
    if not path.exists():
        return None
    manifest = read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        return None
    if manifest.get("version") != _VERSION:
        raise DatasetError(
            f"{path} has version {manifest.get('version')}, and this robostage reads version {_VERSION}.",
            "Upgrade robostage.",
        )
    if damaged := [key for key, kind in _KEYS.items() if not isinstance(manifest.get(key), kind)]:
        raise DatasetError(f"{path} has no valid {damaged[0]!r}.", "Restore the file.")
    return manifest


def write_manifest(root: Path, manifest: Manifest) -> None:
    write_json(manifest_path(root), manifest)


def next_manifest(settings: PreprocessSettings, suites: Sequence[Suite], vae: Vae, in_use: set[str]) -> Manifest:
    """The manifest of the run that is starting, unless its settings contradict what the output holds.

    `in_use` names the suites that have episodes in the output. The others' records bind nobody, so a run that
    finished nothing can be repeated with better flags.
    """
    root = settings.output_dir
    saved = read_manifest(root)
    if saved is None and manifest_path(root).exists():
        raise DatasetError(f"{manifest_path(root)} belongs to something else.", "Choose another --output-dir.")
    shared = {
        "svd_path": vae.fingerprint,
        "seed": settings.seed,
        "val_ratio": settings.val_ratio,
        "fit": settings.fit,
        "preset": settings.preset,
        # A preset fixes the rate, and each suite's stride follows from its own.
        "frame_stride": None if settings.preset else settings.frame_stride or 1,
        "down_sample": settings.rows_per_frame,
    }
    records = dict(saved["suites"]) if saved else {}
    binding = {name: record for name, record in records.items() if name in in_use}
    changes = differences(saved["settings"], shared) if saved and binding else []
    for suite in suites:
        changes += _suite_changes(suite, binding, known=changes)
    if changes:
        raise SettingsError(
            f"{root} was made with other settings:{abridge(changes)}",
            "Use the same settings again, or another --output-dir.",
        )
    for suite in suites:
        adopted = records[suite.name]["adopted"] if suite.name in records else suite.name in in_use
        records[suite.name] = {
            "path": str(suite.source.path),
            "recipe": to_jsonable(suite.recipe),
            "adopted": adopted,
        }
    meta_dir = str(settings.meta_dir) if settings.meta_dir else saved and saved.get("meta_dir")
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "svd_path": vae.name,
        "stand_in": vae.stand_in,
        "settings": shared,
        "suites": dict(sorted(records.items())),
        "meta_dir": meta_dir,
        "finished": False,
        "failures": [],
    }


def _suite_changes(suite: Suite, records: dict[str, Any], known: list[str]) -> list[str]:
    if suite.name in records:
        changes = differences(records[suite.name]["recipe"], suite.recipe)
        return [f"{change} (suite {suite.name})" for change in changes if change not in known]
    # A new suite may name its cameras otherwise. If it has the ones in use, another choice is a forgotten flag.
    for name, record in records.items():
        cameras = record["recipe"]["cameras"]
        if set(cameras) <= set(suite.source.cameras):
            return [
                f"{change} (suites {name} and {suite.name})"
                for change in differences(cameras, suite.recipe.cameras, "cameras")
            ]
    return []
