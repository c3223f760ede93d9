"""Training on RLDS, which cannot give one frame without reading its whole episode, through a copy that can."""

import re
from collections.abc import Sequence
from pathlib import Path

import filelock

from robostage.core import open_dataset
from robostage.core.cache import cache_folder
from robostage.core.conversion.run import INFO_FILE, convert_source
from robostage.core.conversion.settings import ConvertSettings
from robostage.core.episodes import EpisodeSource
from robostage.core.fingerprints import fingerprint
from robostage.core.progress import say
from robostage.core.readers.rlds import RldsSource


def random_access_copy(source: RldsSource, cameras: Sequence[str], project_root: Path | None) -> EpisodeSource:
    """The selected episodes, with their own numbers, names and JPEGs, from a LeRobot copy that is made only once.

    The copy is named after the records' checksums, so a source that moves keeps it, and one that changes gets another.
    """
    parent = cache_folder("converted") if project_root is None else Path(project_root).absolute() / "converted"
    name = re.sub(r"-[^-]+\.tfrecord.*", "", source.entries[0].shard.name)

    def folder_of(numbers: Sequence[int]) -> Path:
        records = [(number, source.record_checksum(number)) for number in sorted(numbers)]
        return parent / f"{name}-{fingerprint([records, sorted(cameras), sorted(source.columns)])[:12]}"

    wanted = list(source.indices)
    # A copy of all the episodes serves any selection of them.
    options = (folder_of(range(len(source.entries))), folder_of(wanted))
    out = next((folder for folder in options if (folder / INFO_FILE).is_file()), options[1])
    if not (out / INFO_FILE).is_file():
        parent.mkdir(parents=True, exist_ok=True)
        source.indices = sorted(wanted)
        # Other ranks wait on the lock, and not in a collective, which would time out during a long conversion.
        with filelock.FileLock(parent / f".{out.name}.lock"):
            if not (out / INFO_FILE).is_file():
                say("Training needs single frames, which RLDS cannot give, so the dataset is converted once.")
                convert_source(source, out, ConvertSettings(cameras=tuple(sorted(cameras)), verbatim=True))
    return open_dataset(out, wanted)
