"""A page that shows how far a preference dataset's labels can be trusted."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from robostage.core.episodes import evenly_spread
from robostage.core.html import data_uri, figure_uri, image_uri, render_page
from robostage.core.pairs import Arrays
from robostage.pbrl.episodes.buffers import ReplayBuffer
from robostage.pbrl.episodes.pools import distinct
from robostage.pbrl.labelling.pairs import TRUTHS, Queries
from robostage.pbrl.report.summary import summary
from robostage.pbrl.saving.storage import REPORT, PairsFolder
from robostage.pbrl.segments import selection

_CURVES_PER_POOL, _CURVE_COLUMNS = 12, 6
_BLUE, _ORANGE, _GREY = "#1f6fb5", "#d9730d", "#9aa4b1"
_VISIBLE_PROGRESS = 0.05


def write_report(folder: str | Path, out: str | Path | None = None) -> Path:
    """Write the page for the dataset in `folder`, by default as report.html inside it, and return its path."""
    saved = PairsFolder.open(folder)
    manifest, queries, previews = saved.manifest, saved.queries(), saved.arrays("previews.npz")
    video, buffers = manifest["settings"]["video"], saved.buffers()
    target = video["target"] if video else "level"
    judged = any(found["percent"] is not None for found in (manifest["training"]["agreement"] or {}).values())
    path = saved.folder / REPORT if out is None else Path(out).expanduser()
    render_page(
        path,
        "robostage.pbrl.report",
        "report.html",
        title=f"Preference pairs: {manifest['task_name']}" if manifest["task_name"] else "Preference pairs",
        manifest=manifest,
        summary=summary(manifest),
        video=video,
        truth=TRUTHS[target],
        retention=figure_uri(_retention_figure(queries, target)) if judged else None,
        gaps=figure_uri(_gap_figure(queries)),
        curves=[
            figure_uri(_curve_figure(side, buffers[side], manifest["pools"][side]["episodes"], previews))
            for side in range(len(distinct(buffers)))
        ],
        clips=[_clip(name, manifest, previews) for name in previews if name.startswith("clip/")],
        groups={
            name.removeprefix("rows/"): [_pair(row, queries, manifest, previews, target) for row in rows]
            for name, rows in previews.items()
            if name.startswith("rows/")
        },
    )
    return path


def accuracy_by_retention(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of pairs kept, clearest first, and the agreement among them, both in percent."""
    order = selection.clearest_first(scores)
    order = order[selection.labels(scores[order]) != selection.TIE]
    true_labels = selection.labels(truth[order])
    right, decided = np.cumsum(selection.labels(scores[order]) == true_labels), np.cumsum(true_labels != selection.TIE)
    known = np.flatnonzero(decided)
    return 100 * (known + 1) / len(scores), 100 * right[known] / decided[known]


def _retention_figure(queries: Queries, target: str) -> Figure:
    figure = Figure(figsize=(5.2, 3.3))
    axes = figure.subplots()
    lowest = 50.0
    for name, label in TRUTHS.items():
        truth = queries.truth(name)
        assert truth is not None
        retention, accuracy = accuracy_by_retention(queries.scores, truth)
        shown = np.flatnonzero(retention >= 1)[:: max(len(retention) // 1000, 1)]
        axes.plot(retention[shown], accuracy[shown], color=_BLUE if name == target else _GREY, label=label)
        lowest = accuracy[shown].min(initial=lowest)
    axes.axvline(100 * queries.kept.mean(), color=_ORANGE, linestyle="--", label="kept here")
    axes.set(xlabel="pairs kept, clearest first (%)", ylabel="agreement (%)", xlim=(0, 100), ylim=(lowest - 2, 101))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower left")
    return figure


def _gap_figure(queries: Queries) -> Figure:
    figure = Figure(figsize=(5.2, 3.3))
    axes, gaps = figure.subplots(), selection.gaps(queries.scores)
    label = "gap between a pair's two scores"
    if 0 < np.median(gaps) < 1e-3 * gaps.max():
        gaps, label = np.log10(np.maximum(gaps, gaps[gaps > 0].min())), f"log10 of the {label}"
    parts = [gaps[queries.kept], gaps[~queries.kept]]
    spread = (gaps.min(), gaps.max()) if np.ptp(gaps) > 1e-9 * np.abs(gaps).max() else (gaps[0] - 1, gaps[0] + 1)
    axes.hist(parts, bins=50, range=spread, stacked=True, color=[_BLUE, _GREY], label=["kept", "dropped"])
    axes.set(xlabel=label, ylabel="pairs")
    axes.legend(frameon=False)
    return figure


def _curve_figure(side: int, buffer: ReplayBuffer, numbers: Sequence[int], previews: Arrays) -> Figure:
    places = [place for place in range(len(buffer)) if f"curve/{side}/{place}" in previews] or list(range(len(buffer)))
    places = [places[i] for i in evenly_spread(len(places), _CURVES_PER_POOL)]
    rows = -(-len(places) // _CURVE_COLUMNS)
    figure = Figure(figsize=(11, 0.3 + 1.6 * rows), layout="constrained")
    grid = figure.subplots(rows, _CURVE_COLUMNS, squeeze=False, sharey=True).ravel()
    rewards = [buffer.episodes[place]["reward"].astype(float) for place in places] if buffer.has_rewards else []
    known = np.concatenate([[], *(reward[np.isfinite(reward)] for reward in rewards)])
    low, span = (known.min(), np.ptp(known) or 1.0) if len(known) else (0.0, 1.0)
    for number, (place, axes) in enumerate(zip(places, grid, strict=False)):
        title = f"episode {numbers[place]}"
        if rewards:
            scaled = (rewards[number] - low) / span
            axes.fill_between(range(len(scaled)), scaled, color=_GREY, alpha=0.55, lw=0)
        if (curve := previews.get(f"curve/{side}/{place}")) is not None:
            if 0 < curve.max() < _VISIBLE_PROGRESS:  # orca's coverage, which would be a flat line
                curve, title = curve / curve.max(), f"{title}, peak {curve.max():.0e}"
            axes.plot(curve, color=_BLUE)
        axes.set_title(title, fontsize=9)
        axes.tick_params(labelsize=8)
    for axes in grid[len(places) :]:
        axes.set_axis_off()
    return figure


def _clip(name: str, manifest: dict[str, Any], previews: Arrays) -> dict[str, Any]:
    side, place = map(int, name.split("/")[1:])
    pool, curve = manifest["pools"][side], previews[f"curve/{side}/{place}"]
    heights = np.interp(np.linspace(0, len(curve) - 1, 201), np.arange(len(curve)), curve.clip(0, 1))
    return {
        "pool": side + 1,
        "episode": _episode_name(pool, place),
        "task": pool["tasks"][place],
        "steps": len(curve),
        "peak": curve.max(),
        "end": curve[-1],
        "points": " ".join(f"{across},{100 - 100 * height:.1f}" for across, height in enumerate(heights)),
        "video": data_uri("video/mp4", previews[name].tobytes()),
    }


def _episode_name(pool: dict[str, Any], place: int) -> str:
    return f"{pool['episodes'][place]}" + (f" ({pool['files'][place]})" if "files" in pool else "")


def _pair(row: int, queries: Queries, manifest: dict[str, Any], previews: Arrays, target: str) -> dict[str, Any]:
    truth, label = queries.truth(target), selection.labels(queries.scores[row, None])[0]
    sides = []
    for side, pool in enumerate(manifest["pools"]):
        place, start = queries.indices[row, 2 * side : 2 * side + 2]
        strip = previews.get(f"strip/{side}/{row}")
        sides.append(
            {
                "episode": _episode_name(pool, place),
                "task": pool["tasks"][place],
                "start": start,
                "score": queries.scores[row, side],
                "truth": None if truth is None else truth[row, side],
                "preferred": label == side,
                "strip": None if strip is None else image_uri(strip),
            }
        )
    return {"sides": sides}
