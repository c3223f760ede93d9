"""Whether Ctrl-World can train on a dataset, whoever wrote it."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robostage.core.devices import usable_cores
from robostage.core.errors import DatasetError, SettingsError, abridge
from robostage.core.files import read_json
from robostage.core.prefetch import prefetch
from robostage.core.progress import track
from robostage.preprocess.checking.episode import (
    Finding,
    check_episode,
    finite_rows,
    implied_down_sample,
    implied_width,
)
from robostage.preprocess.encoding.vae import STAND_IN_NOTICE
from robostage.preprocess.layout import (
    MIN_VAL_SAMPLES,
    POSE_WIDTH,
    SPLITS,
    Entry,
    Manifest,
    annotated_entries,
    config_lines,
)
from robostage.preprocess.manifest import action_dim, manifest_path, read_manifest
from robostage.preprocess.migrations import has_source_frame_poses
from robostage.preprocess.writing.meta import STATISTICS, sample_list_path, state_percentiles

_EPISODES_TO_POLL = 25
_MAX_THREADS = 8
# A dataset's own percentiles clip 2% of it. Ctrl-World uses a whole set's for its subsets, so some more is normal.
_CLIPPED_TO_WARN, _CLIPPED_TO_FAIL = 0.1, 0.5


@dataclass(frozen=True)
class Verdict:
    """What `verify` found. Its text is what the command prints."""

    root: Path
    episodes: int
    frames: int
    samples: dict[str, int]
    findings: tuple[Finding, ...]
    config: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not any(finding.fatal for finding in self.findings)

    def __str__(self) -> str:
        groups: dict[tuple[bool, str], list[str]] = {}
        for finding in sorted(self.findings, key=lambda finding: not finding.fatal):
            groups.setdefault((finding.fatal, finding.rule), []).append(finding.detail)
        samples = " and ".join(f"{count} {split}" for split, count in self.samples.items())
        lines = [f"{self.root}: {self.episodes} episodes, {self.frames} frames, {samples} samples."]
        for (fatal, rule), details in groups.items():
            lines.append(f"{'FAILED' if fatal else 'Warning'}, {rule}:{abridge(details, 8).rstrip()}")
        if self.ok:
            lines += ["It passes the loader's rules with these in config.py:", *(f"    {line}" for line in self.config)]
        return "\n".join(lines)


def open_output(root: str | Path) -> tuple[Path, list[Entry], Manifest | None]:
    """A Ctrl-World dataset's absolute path, its episodes, and its manifest if it is ours."""
    root = Path(os.path.abspath(os.path.expanduser(root)))
    if not (entries := annotated_entries(root)):
        cause = "has no annotation/train/*.json or annotation/val/*.json" if root.exists() else "does not exist"
        raise DatasetError(f"{root} {cause}.", "Give the folder of a Ctrl-World dataset.")
    return root, entries, read_manifest(root)


def find_meta_dir(root: Path, manifest: Manifest | None) -> Path:
    """The meta folder that our run used, else ours by default, else the one in a checkout of Ctrl-World."""
    recorded = [Path(manifest["meta_dir"])] if manifest and manifest.get("meta_dir") else []
    places = [*recorded, root / "meta_info", root.parent.parent / "dataset_meta_info"]
    return next((place for place in places if (place / root.name).is_dir()), places[0])


def find_width(entries: list[Entry], manifest: Manifest | None) -> int:
    """The dataset's `action_dim`: the one that our run recorded, else that of most episodes."""
    return action_dim(manifest) if manifest else _usual(implied_width, entries) or POSE_WIDTH


def read_statistics(path: Path, width: int) -> np.ndarray:
    """`state_01` and `state_99`, as (2, width)."""
    saved = read_json(path)
    bounds = [finite_rows(saved if isinstance(saved, dict) else {}, key, (), path) for key in ("state_01", "state_99")]
    if any(len(bound) != width for bound in bounds) or np.any(bounds[0] > bounds[1]):
        raise DatasetError(f"{path} does not hold {width} values of state_01, each at most its state_99.")
    return np.stack(bounds)


def verify(
    root: str | Path,
    *,
    meta_dir: str | Path | None = None,
    dataset_cfg: str | None = None,
    down_sample: int | None = None,
) -> Verdict:
    """Check every file that Ctrl-World would read. `down_sample` defaults to the one that the data was made for."""
    if down_sample is not None and down_sample < 1:
        raise SettingsError(f"--down-sample is {down_sample}.", "Give 1 or more.")
    root, entries, manifest = open_output(root)
    meta = Path(os.path.abspath(meta_dir)) if meta_dir else find_meta_dir(root, manifest)
    cfg = dataset_cfg or root.name
    width = find_width(entries, manifest)
    rows = down_sample or (manifest["settings"]["down_sample"] if manifest else None)
    rows = rows or _usual(lambda entry: implied_down_sample(entry, width), entries) or 1

    findings: list[Finding] = []
    starts: dict[Entry, list[int]] = {}
    for split in SPLITS:
        try:
            starts |= _read_samples(root, split, sample_list_path(meta / cfg, split))
        except DatasetError as error:
            findings.append(Finding("files", f"{error.problem} If the meta files lie elsewhere, give --meta-dir."))
    samples = {split: sum(len(found) for entry, found in starts.items() if entry.split == split) for split in SPLITS}
    if not findings:
        findings += _check_lists(entries, starts, samples)

    checked = list(starts) if starts else entries
    frames, training, threads = 0, [], min(_MAX_THREADS, usable_cores())
    results = prefetch(
        lambda entry: check_episode(entry, starts.get(entry, []), rows, width),
        checked,
        workers=threads,
        ahead=2 * threads,
    )
    for entry, result in track(zip(checked, results, strict=True), "Checking", len(checked), "episodes"):
        findings += result.findings
        frames += result.frames or 0
        if entry.split == "train" and result.states is not None and entry in starts:
            training.append(result.states[np.clip(starts[entry], 0, len(result.states) - 1)])
    exact = manifest is not None and cfg == root.name and not any(finding.fatal for finding in findings)
    findings += _check_statistics(meta / root.name / STATISTICS, width, training, exact=exact)
    findings += _check_manifest(root, manifest) if manifest else []
    if has_source_frame_poses(manifest):
        detail = "The poses are in the source's frame, not DROID's. A rerun of preprocess mends them, with no encoding."
        findings.append(Finding("preset", detail, fatal=False))
    config = config_lines(root, meta, cfg, rows, width)
    return Verdict(root, len(checked), frames, samples, tuple(findings), tuple(config))


def _usual(implied: Callable[[Entry], int | None], entries: list[Entry]) -> int | None:
    polled = entries[:: max(1, len(entries) // _EPISODES_TO_POLL)]
    votes = Counter(filter(None, map(implied, polled)))
    return votes.most_common(1)[0][0] if votes else None


def _read_samples(root: Path, split: str, path: Path) -> dict[Entry, list[int]]:
    samples = read_json(path)
    if not isinstance(samples, list):
        raise DatasetError(f"{path} does not hold a list.")
    starts: dict[str, list[int]] = {}
    for number, sample in enumerate(samples):
        match sample:
            case {"episode_id": str() | int() as episode_id, "frame_ids": [int(start), *_]}:
                starts.setdefault(str(episode_id), []).append(start)
            case _:
                raise DatasetError(f"Sample {number} of {path} lacks an episode_id or a list of frame_ids.")
    return {Entry(root, split, episode_id): starts[episode_id] for episode_id in sorted(starts)}


def _check_lists(entries: list[Entry], starts: dict[Entry, list[int]], samples: dict[str, int]) -> Iterator[Finding]:
    if not samples["train"]:
        yield Finding("samples", "There are no train samples.")
    if samples["val"] < MIN_VAL_SAMPLES:
        detail = f"There are {samples['val']} val samples, and Ctrl-World's validation fails below {MIN_VAL_SAMPLES}."
        yield Finding("samples", detail, fatal=False)
    if twice := [episode_id for episode_id, count in Counter(entry.id for entry in starts).items() if count > 1]:
        yield Finding("samples", f"{len(twice)} episodes, such as {twice[0]}, are in both splits.", fatal=False)
    if unused := [entry for entry in entries if entry not in starts]:
        yield Finding("samples", f"{len(unused)} episodes, such as {unused[0].id}, are in no sample.", fatal=False)


def _check_statistics(path: Path, width: int, training: list[np.ndarray], *, exact: bool) -> Iterator[Finding]:
    try:
        low, high = bounds = read_statistics(path, width)
    except DatasetError as error:
        yield Finding("statistics", error.problem)
        return
    if len(flat := np.flatnonzero(low == high)):
        detail = f"State columns {flat.tolist()} have no range in {path}, so the model learns nothing from them."
        yield Finding("statistics", detail, fatal=False)
    if not training:
        return
    states = np.concatenate(training)
    if np.allclose(bounds, state_percentiles(states), atol=1e-6):
        return
    clipped = ((states < low - 1e-6) | (states > high + 1e-6)).mean(axis=0)
    detail = (
        f"{path} does not hold the percentiles of the train samples. "
        f"It clips up to {clipped.max():.0%} of a state column (number {clipped.argmax()})."
    )
    if exact or clipped.max() > _CLIPPED_TO_WARN:
        yield Finding("statistics", detail, fatal=bool(clipped.max() > _CLIPPED_TO_FAIL))


def _check_manifest(root: Path, manifest: Manifest) -> Iterator[Finding]:
    if manifest["stand_in"]:
        yield Finding("manifest", f"This dataset was made with {STAND_IN_NOTICE}.", fatal=False)
    if not manifest["finished"]:
        yield Finding("manifest", "The last run has not finished; if it was stopped, run it again.", fatal=False)
    if manifest["failures"]:
        detail = f"The last run had {len(manifest['failures'])} failures, which {manifest_path(root)} lists."
        yield Finding("manifest", detail, fatal=False)
