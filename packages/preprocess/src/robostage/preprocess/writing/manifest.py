"""The manifest of a run that is starting, checked against what its output already holds."""

from collections.abc import Sequence
from typing import Any

from robostage.core.errors import DatasetError
from robostage.core.fingerprints import to_jsonable
from robostage.core.outputs import require_same_settings
from robostage.preprocess.encoding.vae import Vae
from robostage.preprocess.layout import POSE_WIDTH, Manifest
from robostage.preprocess.manifest import FORMAT, manifest_path, read_manifest
from robostage.preprocess.reading.suites import Suite
from robostage.preprocess.settings import PreprocessSettings


def next_manifest(settings: PreprocessSettings, suites: Sequence[Suite], vae: Vae, in_use: set[str]) -> Manifest:
    """The manifest of the run that is starting, unless its settings contradict what the output holds.

    `in_use` names the suites that have episodes in the output. Only their records are compared, so a run that
    finished nothing can be repeated with other flags.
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
        # With a preset, each suite's stride follows from its frame rate, and is in that suite's record.
        "frame_stride": None if settings.preset else settings.frame_stride or 1,
        "down_sample": settings.rows_per_frame,
    }
    if (width := max((len(suite.state_names) for suite in suites), default=0)) > POSE_WIDTH:
        shared["action_dim"] = width
    records = dict(saved["suites"]) if saved else {}
    if saved and (used := {name: record["recipe"] for name, record in records.items() if name in in_use}):
        before, now = dict(saved["settings"]), dict(shared)
        changed = {name for name in shared if before.get(name) != shared[name]}  # named once, not for every suite
        for suite in suites:
            mapping = {name: value for name, value in to_jsonable(suite.mapping).items() if name not in changed}
            # What an earlier release did not record cannot be compared.
            earlier = mapping | (used.get(suite.name) or _cameras_in_use(suite, used))
            before[f"suite {suite.name}"] = {name: earlier[name] for name in mapping}
            now[f"suite {suite.name}"] = mapping
        require_same_settings(root, before, now, "Use the same settings again, or another --output-dir.")
    for suite in suites:
        legacy = records[suite.name]["adopted"] if suite.name in records else suite.name in in_use
        records[suite.name] = {
            "path": str(suite.source.path),
            "recipe": to_jsonable(suite.mapping),
            "adopted": legacy,
            "state_names": suite.state_names,
        }
    meta_dir = str(settings.meta_dir) if settings.meta_dir else saved and saved.get("meta_dir")
    return {
        "format": FORMAT,
        "version": 3 if width > POSE_WIDTH else 2 if settings.preset else 1,
        "svd_path": vae.name,
        "stand_in": vae.stand_in,
        "settings": shared,
        "suites": dict(sorted(records.items())),
        "meta_dir": meta_dir,
        "finished": False,
        "failures": [],
    }


def _cameras_in_use(suite: Suite, used: dict[str, Any]) -> dict[str, Any]:
    """An earlier suite's cameras, if this new one has them too. Using others then suggests a forgotten --cameras."""
    shared = [mapping["cameras"] for mapping in used.values() if set(mapping["cameras"]) <= set(suite.source.cameras)]
    return {"cameras": shared[0]} if shared else {}
