"""Reading every state and action, and refusing before step 0 what would stop or spoil a run later."""

import numpy as np

from robostage.core.episodes import EpisodeSource
from robostage.core.errors import DatasetError, abridge, name_episodes
from robostage.core.fingerprints import bytes_fingerprint
from robostage.core.limits import require_within
from robostage.core.retime.demonstration import Demonstration, scanned_demonstrations
from robostage.core.scan import Scan, scan_dataset
from robostage.train.data.config import DataConfig

# Every rank holds all the states and actions. DROID's are 0.4 billion numbers.
MOST_NUMBERS = 1 << 34
_HELD_OUT_SPLITS = ("val", "valid", "validation", "eval", "test")


def prompt_of(task: str, config: DataConfig) -> str:
    return task if task.strip() else config.default_prompt or ""


def read_episodes(source: EpisodeSource, config: DataConfig) -> tuple[list[Demonstration], np.ndarray]:
    """The episodes that have steps, and all their states end to end, of which each episode's are a view."""
    assert config.state_column and config.action_column
    columns = {config.action_column: "--data.action-column", config.state_column: "--data.state-column"}
    for name, flag in columns.items():
        if not source.width(name):
            raise DatasetError(f"Column {name!r} of {source.path} holds no numbers.", f"Name another with {flag}.")
    width = sum(map(source.width, columns))
    require_within(MOST_NUMBERS, source.listed_steps() * width, "numbers in its states and actions", source.path)
    scan = scan_dataset(source, (config.action_column, config.state_column), config.cameras or ())
    if scan.faults:
        source.require_files(config.cameras)
        raise DatasetError(
            f"{source.path} cannot be trained on as it is, because of {name_episodes(list(scan.faults))}:"
            + abridge(list(dict.fromkeys(scan.faults.values()))),
            "Download or export those files again, or leave the episodes out with --data.exclude-episodes.",
        )
    if not scan.numbers:
        raise DatasetError(f"{source.path} has no frames to train on.", "Choose a dataset with recorded episodes.")
    ends = np.cumsum(scan.lengths)
    _require_finite(source, scan, ends, (config.action_column, config.state_column))
    episodes = scanned_demonstrations(scan, {task: prompt_of(task, config) for task in set(scan.tasks)})
    if broken := [episode.number for episode in episodes if episode.gaps]:
        source.note(
            "gaps", f"In {source.path}, the timestamps of {name_episodes(broken)} have gaps. No chunk spans one."
        )
    return episodes, scan.columns[1]


def motion_digest(episode: Demonstration) -> str:
    """The same for every copy of an episode, whatever its number, its prompt or the encoding of its pictures."""
    return bytes_fingerprint(episode.states.tobytes(), episode.actions.tobytes())[:16]


def note_own_splits(source: EpisodeSource) -> None:
    """Training draws its own held-out episodes, so a dataset's are trained on unless they are left out."""
    if not source.format.startswith("lerobot") and (own := [e.index for e in source if e.split in _HELD_OUT_SPLITS]):
        message = f"{source.path} marks {name_episodes(own)} as held out. Training uses them like the others"
        source.note("splits", f"{message}, unless --data.episodes or --data.exclude-episodes leaves them out.")


def _require_finite(source: EpisodeSource, scan: Scan, ends: np.ndarray, names: tuple[str, str]) -> None:
    faults = []
    for name, values in zip(names, scan.columns, strict=True):
        if not (np.isfinite(values.min()) and np.isfinite(values.max())):
            rows = np.flatnonzero(~np.isfinite(values).all(axis=1))
            places, firsts = np.unique(ends.searchsorted(rows, side="right"), return_index=True)
            faults += [
                f"episode {scan.numbers[place]}, step {row - ends[place] + scan.lengths[place]}, column {name!r}"
                for place, row in zip(places, rows[firsts], strict=True)
            ]
    if faults:
        raise DatasetError(
            f"{source.path} has NaN or infinite values, which would ruin the loss. They start at:{abridge(faults)}",
            "Repair those episodes, or leave them out with --data.exclude-episodes.",
        )
