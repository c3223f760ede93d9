"""The bundled sample: scripted Panda demonstrations and mixed rollouts, recorded by `robostage sim record`."""

import shutil
from pathlib import Path

from robostage.core.errors import SettingsError, choices_hint
from robostage.core.files import atomic_folder

SAMPLE_PARTS = ("demos", "rollouts")
_FOLDER = Path(__file__).resolve().parent / "sample_data"


def sample_path(part: str = "demos") -> Path:
    """The LeRobot dataset that holds one part of the sample: "demos" or "rollouts"."""
    if part not in SAMPLE_PARTS:
        raise SettingsError(f"The sample has no part {part!r}.", choices_hint(part, SAMPLE_PARTS))
    return _FOLDER / part


def is_sample(path: str | Path) -> bool:
    return Path(path).resolve().is_relative_to(_FOLDER)


def export_sample(out: Path, format: str, part: str) -> Path:
    """Write a copy of the sample in another place and format, and return the copy's path."""
    from robostage.core.conversion.plan import BOOKKEEPING
    from robostage.core.readers import open_dataset
    from robostage.core.writers import EpisodeData, write_dataset

    if format == "lerobot":
        with atomic_folder(out) as partial:
            shutil.copytree(sample_path(part), partial, dirs_exist_ok=True, copy_function=shutil.copyfile)
        return out
    if format == "hdf5" and out.suffix not in (".hdf5", ".h5"):
        out /= f"{part}.hdf5"
    source = open_dataset(sample_path(part))
    episodes = (
        EpisodeData(
            episode.task,
            {name: episode.column(name) for name in source.columns if name not in BOOKKEEPING},
            {name: episode.frames(name) for name in source.cameras},
            episode.metadata,
        )
        for episode in source
    )
    write_dataset(out, episodes, format, fps=source.fps or 20)
    return out
