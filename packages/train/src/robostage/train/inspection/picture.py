"""A picture of a batch: each sample's views with its tracks, its prompt and its chunk of actions.

Everything is drawn from the tensors that the model would get, taken back to the data's units.
"""

import textwrap
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robostage.core.errors import SettingsError
from robostage.core.files import atomic_file
from robostage.core.robot.speeds import spell_speed
from robostage.train.data import Batch, Loader
from robostage.train.data.images import fitted_shape, padding_offset
from robostage.train.data.points import POINTS_BY_VIEW
from robostage.train.tracks.columns import NUM_POINTS, WRIST_GRID_POINTS

_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")
_MOST_ROWS = 16
_PANEL_INCHES = 2.8
_GRID_COLOUR, _GRIPPER_COLOUR = "#00e5ff", "#ff2d95"
_GRIPPER_LINE: dict[str, Any] = {"color": "black", "linestyle": "--", "drawstyle": "steps-mid"}


def check_picture_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise SettingsError(f"--picture {path} is not a picture's name.", f"End it in one of {', '.join(_SUFFIXES)}.")


def save_picture(path: Path, loader: Loader, batch: Batch) -> None:
    """Draw the batch's first samples, one a row. With a shared prefix, row i shows its chunk at the i-th speed."""
    samples, views, transforms = batch.samples[:_MOST_ROWS], batch.observation.images, loader.transforms
    widths = [1] * len(views) + [1.7]
    figure = Figure((_PANEL_INCHES * sum(widths), (_PANEL_INCHES + 0.6) * len(samples)), layout="constrained")
    strips = figure.subfigures(len(samples), squeeze=False)[:, 0]
    for row, (sample, strip) in enumerate(zip(samples, strips, strict=True)):
        place = row % len(sample.speeds)
        targets = batch.targets[row : row + 1]
        if transforms.data.shared_prefix:
            targets = targets.map(itemgetter((slice(None), place)))
        speed = sample.speeds[place]
        prompt = textwrap.shorten(transforms.tokenizer.prompt(sample.episode.prompt, speed), 220) or "(no prompt)"
        title = f"episode {sample.episode.number}, frame {sample.frame}, at {spell_speed(speed)}\n"
        title += textwrap.fill(prompt, 110)
        strip.suptitle(title, x=0.01, ha="left", fontsize=9, parse_math=False)
        *panels, plot = strip.subplots(1, len(widths), width_ratios=widths)

        tracks = np.empty((0, NUM_POINTS, 2))
        if targets.tracks is not None and targets.track_mask is not None:
            tracks = transforms.raw_tracks(targets.tracks.numpy(), sample.state[None])[0]
            tracks[~targets.track_mask[0].numpy().reshape(tracks.shape)] = np.nan
        for view, (panel, (name, images)) in enumerate(zip(panels, views.items(), strict=True)):
            _draw_view(panel, name, images[row].numpy())
            if transforms.data.query_points and view < len(POINTS_BY_VIEW):
                paths = np.concatenate([sample.state.reshape(1, NUM_POINTS, 2), tracks])
                _draw_points(panel, _in_pixels(paths, loader, view), view)
        actions = transforms.raw_actions(targets.actions[0].numpy(), sample.state)
        _draw_chunk(plot, actions, int(targets.action_mask.sum()), transforms.data.gripper_columns or ())
    with atomic_file(path) as partial:
        figure.savefig(partial, dpi=110)


def _draw_view(panel: Axes, name: str, image: np.ndarray) -> None:
    size = len(image)
    panel.imshow(image, extent=(0, size, size, 0), interpolation="nearest")
    panel.set(xlim=(0, size), ylim=(size, 0), xticks=[], yticks=[])
    panel.set_xlabel(name, fontsize=8)


def _in_pixels(points: np.ndarray, loader: Loader, view: int) -> np.ndarray:
    """Image points as pixels of the model's padded square."""
    size, camera = loader.transforms.model.image_size, (loader.demos.config.cameras or ())[view]
    height, width = fitted_shape(*loader.demos.source.cameras[camera], size)
    top, left = padding_offset(height, width, size)
    return points * (width, height) + (left, top)


def _draw_points(panel: Axes, paths: np.ndarray, view: int) -> None:
    """A dot for each query point of this view, and a line along its unmasked targets."""
    points = range(NUM_POINTS)
    for point in points[POINTS_BY_VIEW[view]]:
        colour = _GRID_COLOUR if point in points[WRIST_GRID_POINTS] else _GRIPPER_COLOUR
        panel.plot(*paths[:, point].T, color=colour, linewidth=1, marker="o", markersize=2.5, markevery=[0])


def _draw_chunk(plot: Axes, actions: np.ndarray, valid_steps: int, grippers: tuple[int, ...]) -> None:
    for column, values in enumerate(actions.T):
        label, style = (f"{column} (gripper)", _GRIPPER_LINE) if column in grippers else (str(column), {})
        plot.plot(values[:valid_steps], marker=".", linewidth=1, label=label, **style)
    if valid_steps < len(actions):
        plot.axvspan(valid_steps - 0.5, len(actions) - 0.5, color="0.9", label="padding")
    plot.set_xlim(-0.5, len(actions) - 0.5)
    plot.set_xlabel("step of the chunk", fontsize=8)
    plot.set_ylabel("action", fontsize=8)
    plot.locator_params(axis="x", integer=True)
    plot.tick_params(labelsize=7)
    plot.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=7, frameon=False, ncols=1 + actions.shape[1] // 12)
