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
from robostage.train.checkpoint.files import EPISODES_FILE
from robostage.train.data import Demonstrations
from robostage.train.data.split import split_episodes

if TYPE_CHECKING:
    from robostage.train.data import Loader


def _checksums(demos: Demonstrations) -> dict[str, int]:
    return {
        str(one.number): zlib.crc32(
            one.states.tobytes() + one.actions.tobytes() + one.prompt.encode(errors="replace"), one.pictures
        )
        for one in demos.stored_episodes
    }


def episode_record(loader: "Loader") -> dict[str, Any]:
    return {"held_out": loader.split.held_out, "checksums": _checksums(loader.demos), "motions": loader.demos.motions()}


def write_episode_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / EPISODES_FILE, record, indent=None)


def listed_held_out(checkpoint: Checkpoint, demos: Demonstrations) -> list[int]:
    """The episodes that the run held out of `demos`, which are its own. The first release did not list them."""
    if (checkpoint.path / EPISODES_FILE).is_file():
        return read_json(checkpoint.path / EPISODES_FILE)["held_out"]
    data, prompts = checkpoint.config.data, {episode.number: episode.prompt for episode in demos.episodes}
    return list(split_episodes(prompts, data.held_out_share or 0, data.held_out_seed).held_out)


def trained_on(checkpoint: Checkpoint, demos: Demonstrations) -> set[int]:
    """The episodes of any dataset that are copies of those that the run was trained on."""
    if not (checkpoint.path / EPISODES_FILE).is_file():
        return set()
    record = read_json(checkpoint.path / EPISODES_FILE)
    # The checksums of an older record also cover the prompt and the videos, so they find only exact copies.
    saved, found = (
        (record["motions"], demos.motions()) if "motions" in record else (record["checksums"], _checksums(demos))
    )
    held_out = set(record["held_out"])
    trained = {digest for number, digest in saved.items() if int(number) not in held_out}
    return {int(number) for number, digest in found.items() if digest in trained}


def require_same_videos(checkpoint: Checkpoint, demos: Demonstrations) -> None:
    """Name the episodes whose videos were replaced, where nothing else about the dataset has changed."""
    recorded, found = checkpoint.identity["dataset"], demos.fingerprint()
    changed = [name for name in recorded if recorded[name] != found.get(name)]
    if changed == ["pictures"] and (checkpoint.path / EPISODES_FILE).is_file():
        saved = read_json(checkpoint.path / EPISODES_FILE)["checksums"]
        numbers = [int(number) for number, checksum in _checksums(demos).items() if saved.get(number) != checksum]
        raise SettingsError(
            f"{checkpoint.path} cannot be resumed: in {demos.source.path}, the pictures of {name_episodes(numbers)} "
            "are not those that it was trained on.",
            "Put the same videos back, or add those episodes to --data.exclude-episodes.",
        )


def recorded_held_out(checkpoint: Checkpoint, demos: Demonstrations) -> list[int]:
    """The episodes that the run held out. `demos` must be the run's own, less those that are now excluded."""
    if not (checkpoint.path / EPISODES_FILE).is_file():
        raise CheckpointError(
            f"{checkpoint.path} is from a release that did not record its episodes, so none can be left out of it.",
            f"Mend the file, or start a new run from these weights: --pytorch-weight-path {checkpoint.path}",
        )
    record, excluded, found = (
        read_json(checkpoint.path / EPISODES_FILE),
        demos.config.excluded,
        _checksums(demos),
    )
    kept = {number: checksum for number, checksum in record["checksums"].items() if int(number) not in excluded}
    if changed := sorted({int(number) for number, _ in kept.items() ^ found.items()}):
        raise SettingsError(
            f"{checkpoint.path} cannot be resumed, since these episodes are new, missing or changed:{abridge(changed)}",
            "Restore them, or add them to --data.exclude-episodes.",
        )
    return record["held_out"]
