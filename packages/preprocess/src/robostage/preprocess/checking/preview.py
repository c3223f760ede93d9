"""A page of source frames beside what their latents decode to, with the state curves."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robostage.core import open_dataset
from robostage.core.devices import choose_device
from robostage.core.episodes import evenly_spread
from robostage.core.errors import DatasetError, SettingsError, choices_hint
from robostage.core.html import figure_uri, image_uri, render_page
from robostage.core.progress import track
from robostage.core.video import iter_video, video_index
from robostage.preprocess.checking.dataset import find_meta_dir, find_width, open_output, read_statistics
from robostage.preprocess.checking.episode import finite_rows, view_paths
from robostage.preprocess.encoding.vae import STAND_IN_NOTICE, Vae, load_vae
from robostage.preprocess.latents import read_latents
from robostage.preprocess.layout import POSE_NAMES, POSE_WIDTH, Entry, Manifest, split_id
from robostage.preprocess.reading.geometry import fit_frame
from robostage.preprocess.reading.mapping import SourceMapping
from robostage.preprocess.reading.suites import find_suites
from robostage.preprocess.writing.meta import STATISTICS

_POSE_PANELS = (0, 1, 2, 4, 5, 6, 3)  # puts the position in one row and the rotation in the next
_MAX_FRAMES = 400  # episodes times frames: the page holds every picture


def preview(
    root: str | Path,
    out: str | Path | None = None,
    *,
    ids: Sequence[str] | None = None,
    count: int = 3,
    frames: int = 3,
    svd_path: str | None = None,
    rlds_dir: str | Path | None = None,
    device: str = "auto",
) -> Path:
    """Write one HTML page for the episodes `ids`, or for `count` spread over the dataset, and return its path."""
    if min(count, frames) < 1 or len(ids or range(count)) * frames > _MAX_FRAMES:
        raise SettingsError(
            f"{len(ids or ()) or count} episodes of {frames} frames cannot be shown.",
            f"Give 1 or more of each, and at most {_MAX_FRAMES} frames in all.",
        )
    root, entries, manifest = open_output(root)
    chosen = _choose(entries, ids, count)
    vae = load_vae(svd_path or (manifest["svd_path"] if manifest else None))
    if manifest and vae.fingerprint != manifest["settings"]["svd_path"]:
        raise SettingsError(
            f"{root} was not encoded with the VAE of {vae.name}.", f"Give --svd-path a copy of {manifest['svd_path']}."
        )
    vae.model.to(choose_device(device))
    width = find_width(entries, manifest)
    try:
        bounds = read_statistics(find_meta_dir(root, manifest) / root.name / STATISTICS, width)
    except DatasetError:
        bounds = None
    episodes = [
        _draw_episode(entry, frames, vae, manifest, rlds_dir, width, bounds)
        for entry in track(chosen, "Decoding", len(chosen), "episodes")
    ]
    page = Path(out) if out else root / "preview.html"
    render_page(
        page,
        "robostage.preprocess",
        "preview.html",
        title=f"Ctrl-World dataset {root.name}",
        total=len(entries),
        vae=vae.name,
        stand_in=STAND_IN_NOTICE if vae.stand_in else None,
        has_bounds=bounds is not None,
        episodes=episodes,
    )
    return page


def _choose(entries: list[Entry], ids: Sequence[str] | None, count: int) -> list[Entry]:
    if not ids:
        return [entries[position] for position in evenly_spread(len(entries), count)]
    known = {entry.id: entry for entry in entries}
    for episode_id in ids:
        if episode_id not in known:
            hint = choices_hint(episode_id, known).partition("Choose from")[0]
            raise SettingsError(
                f"{entries[0].root} has no episode {episode_id!r}.", f"{hint}The ids are the names under annotation/."
            )
    return [known[episode_id] for episode_id in ids]


def _draw_episode(
    entry: Entry,
    count: int,
    vae: Vae,
    manifest: Manifest | None,
    rlds_dir: str | Path | None,
    width: int,
    bounds: np.ndarray | None,
) -> dict[str, Any]:
    annotation = entry.read_annotation()
    states = finite_rows(annotation, "states", (width,), entry.annotation)
    shown = evenly_spread(len(states), count)
    views, notes = [], set()
    for view, path in enumerate(view_paths(entry, annotation, "latent_videos")):
        latents = read_latents(path, len(states))
        if not latents.any():
            continue
        try:
            label, originals = _source_frames(entry, states, view, shown, manifest, rlds_dir)
        except DatasetError as error:
            label, originals = _video_frames(entry, annotation, view, shown)
            notes.add(error.problem)
        pairs = [
            {"frame": frame, "decoded": image_uri(_decode(vae, latents[frame])), "source": None} for frame in shown
        ]
        for pair, original in zip(pairs, originals, strict=False):
            pair["source"] = image_uri(original)
        views.append({"number": view, "label": label, "pairs": pairs})
    return {
        "entry": entry,
        "text": "".join(map(str, annotation.get("texts", [])[:1])),
        "length": len(states),
        "views": views,
        "notes": sorted(notes),
        "curves": _draw_states(states, _state_names(entry, manifest, width), shown, bounds),
    }


def _source_frames(
    entry: Entry,
    states: np.ndarray,
    view: int,
    shown: list[int],
    manifest: Manifest | None,
    rlds_dir: str | Path | None,
) -> tuple[str, list[np.ndarray]]:
    name, number = split_id(entry.id)
    if manifest is None or name not in manifest["suites"]:
        raise DatasetError("Another tool wrote this episode, and its source is not recorded.")
    record = manifest["suites"][name]
    path = Path(record["path"])
    if rlds_dir is not None:
        found = find_suites(Path(rlds_dir), None)
        named = [place for suite, place in found.items() if suite.removesuffix("_no_noops") == name]
        path = (named or list(found.values()))[0]
    mapping = SourceMapping(**record["recipe"])
    episode = open_dataset(path, [number])[0]
    steps = [frame * mapping.frame_stride for frame in shown]
    found_states = mapping.states(episode)
    if view not in mapping.views or found_states.shape != states.shape or not np.allclose(found_states, states):
        raise DatasetError(f"{entry.id} was not made from {episode}.")
    camera = mapping.views[view]
    return f"camera {camera}", [fit_frame(frame, mapping.fit) for frame in episode.frames(camera, steps)]


def _video_frames(
    entry: Entry, annotation: dict[str, Any], view: int, shown: list[int]
) -> tuple[str, list[np.ndarray]]:
    try:
        path = view_paths(entry, annotation, "videos")[view]
        if len(video_index(path)) > shown[-1]:
            return "the dataset's own video", list(iter_video(path, shown))
    except DatasetError:
        pass
    return "no source frames", []


@torch.no_grad()
def _decode(vae: Vae, latent: torch.Tensor) -> np.ndarray:
    # One frame at a time, since the temporal decoder would blend frames that are far apart in the episode.
    picture = vae.model.decode(latent[None].float().to(vae.model.device) / vae.scaling_factor, num_frames=1).sample[0]
    return ((picture.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy()


def _state_names(entry: Entry, manifest: Manifest | None, width: int) -> Sequence[str]:
    """The names that our run recorded. Without them, seven numbers are taken for Ctrl-World's usual pose."""
    record = manifest["suites"].get(split_id(entry.id)[0], {}) if manifest else {}
    return record.get("state_names") or (POSE_NAMES if width == POSE_WIDTH else [""] * width)


def _draw_states(states: np.ndarray, names: Sequence[str], shown: list[int], bounds: np.ndarray | None) -> str:
    """One panel for each number, since they differ in unit and range. More numbers make the figure taller."""
    from matplotlib.figure import Figure

    across, font_size, letters = (4, 10, 30) if len(names) <= 16 else (6, 8, 26)
    down = -(-len(names) // across)
    figure = Figure(figsize=(11, 0.4 + down * 6.4 / across), layout="constrained")
    for column, name in enumerate(names):
        panel = _POSE_PANELS[column] if tuple(names) == POSE_NAMES else column
        axes = figure.add_subplot(down, across, panel + 1)
        if bounds is not None:
            axes.axhspan(*bounds[:, column], color="#e8eef6")
        axes.plot(states[:, column], color="#1f5fa8", marker="o", markersize=4, markevery=shown)
        axes.set_title(textwrap.fill(name or f"number {column}", letters), fontsize=font_size, parse_math=False)
        axes.locator_params(nbins=4)
        axes.tick_params(labelsize=8)
    figure.supxlabel("frame", fontsize=9)
    return figure_uri(figure, dpi=100)
