"""One episode's predicted chunks, drawn over the true ones."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from robostage.core.files import atomic_file
from robostage.core.robot.description import Robot
from robostage.train.retime import Retimed

_MOST_PANELS, _PANELS_ACROSS = 12, 3
_STYLES = {
    "true": {"color": "black", "linewidth": 1.6},
    "baseline": {"color": "0.6", "linewidth": 1.0, "linestyle": "--"},
    "predicted": {"color": "#d55e00", "linewidth": 1.1},
}


def save_plot(
    path: Path, title: str, robot: Robot, chunks: Sequence[Retimed], predicted: np.ndarray, baseline: np.ndarray
) -> None:
    """`predicted` and `baseline` are (chunks, steps, action width)."""
    curves = {"true": np.stack([chunk.actions for chunk in chunks]), "baseline": baseline, "predicted": predicted}
    # A step of padding after each chunk lifts the pen.
    times = np.stack([np.append(np.where(chunk.valid, chunk.times[1:], np.nan), np.nan) for chunk in chunks]).ravel()
    shown = _liveliest_columns(robot, curves["true"].reshape(-1, baseline.shape[-1]))
    across = min(len(shown), _PANELS_ACROSS)
    down = math.ceil(len(shown) / across)
    figure = Figure((max(4 * across, 8), 2 * down + 1), layout="constrained")
    for place, (column, part) in enumerate(shown):
        axes = figure.add_subplot(down, across, place + 1)
        for name, values in curves.items():
            axes.plot(times, np.pad(values[..., column], ((0, 0), (0, 1))).ravel(), label=name, **_STYLES[name])  # type: ignore[arg-type]
        name = robot.action_names[column] if robot.action_names else f"column {column}"
        axes.set_title(f"{part}: {name}", fontsize=9, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("Recorded frame", fontsize=9)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    with atomic_file(path) as partial:
        figure.savefig(partial, dpi=100)


def _liveliest_columns(robot: Robot, actions: np.ndarray) -> list[tuple[int, str]]:
    """The columns to draw, each with its part: every part's widest first, then their second widest, and so on."""
    spans = np.ptp(actions, axis=0)
    ranked = sorted(
        (not spans[column], rank, column, part.name)
        for part in robot.parts
        for rank, column in enumerate(sorted(part.columns, key=lambda column: -spans[column]))
    )
    return sorted((column, name) for *_, column, name in ranked[:_MOST_PANELS])
