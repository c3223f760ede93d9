"""Which episodes a run has, so that it can go on without one whose file has gone bad.

Leaving an episode out changes the dataset's digest, its statistics and the draw of the held-out episodes. With this
record, the run checks that the other episodes are the same, and keeps the statistics and the held-out ones that it had.
"""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robostage.core.errors import SettingsError, abridge, name_episodes
from robostage.core.files import read_json, write_json
from robostage.train.checkpoint import Checkpoint, CheckpointError
from robostage.train.data import Demonstrations

if TYPE_CHECKING:
    from robostage.train.data import Loader

_FILE = "episodes.json"


def _checksums(demos: Demonstrations) -> dict[str, int]:
    return {
        str(one.number): zlib.crc32(
            one.states.tobytes() + one.actions.tobytes() + one.prompt.encode(errors="replace"), one.pictures
        )
        for one in demos.stored_episodes
    }


def episode_record(loader: "Loader") -> dict[str, Any]:
    return {"held_out": loader.split.held_out, "checksums": _checksums(loader.demos)}


def write_episode_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / _FILE, record, indent=None)


def require_same_videos(checkpoint: Checkpoint, demos: Demonstrations) -> None:
    """Name the episodes whose videos were replaced, where nothing else about the dataset has changed."""
    recorded, found = checkpoint.identity["dataset"], demos.fingerprint()
    changed = [name for name in recorded if recorded[name] != found.get(name)]
    if changed == ["pictures"] and (checkpoint.path / _FILE).is_file():
        saved = read_json(checkpoint.path / _FILE)["checksums"]
        numbers = [int(number) for number, checksum in _checksums(demos).items() if saved.get(number) != checksum]
        raise SettingsError(
            f"{checkpoint.path} cannot be resumed: in {demos.source.path}, the pictures of {name_episodes(numbers)} "
            "are not those that it was trained on.",
            "Put the same videos back, or add those episodes to --data.exclude-episodes.",
        )


def recorded_held_out(checkpoint: Checkpoint, demos: Demonstrations) -> list[int]:
    """The episodes that the run held out. `demos` must be the run's own, less those that are now excluded."""
    if not (checkpoint.path / _FILE).is_file():
        raise CheckpointError(
            f"{checkpoint.path} is from a release that did not record its episodes, so none can be left out of it.",
            f"Mend the file, or start a new run from these weights: --pytorch-weight-path {checkpoint.path}",
        )
    record, excluded, found = read_json(checkpoint.path / _FILE), demos.config.exclude_episodes, _checksums(demos)
    kept = {number: checksum for number, checksum in record["checksums"].items() if int(number) not in excluded}
    if changed := sorted({int(number) for number, _ in kept.items() ^ found.items()}):
        raise SettingsError(
            f"{checkpoint.path} cannot be resumed, since these episodes are new, missing or changed:{abridge(changed)}",
            "Restore them, or add them to --data.exclude-episodes.",
        )
    return record["held_out"]
