"""Where a dataset's labels lie, and reading and writing them."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.files import read_json, write_text
from robostage.core.labels.marks import Label, Preference
from robostage.core.outputs import check_version
from robostage.core.sample import is_sample
from robostage.core.toml_files import errors_in

SUFFIX = ".labels.json"
FOLDER_VARIABLE = "ROBOSTAGE_LABELS"
NO_LABELS = "none"
_USUAL_FOLDER = "outputs/labels"  # as Make sets it
_VERSION = 1
_KEYS = {"version", "episodes", "pairs"}


def find_labels(dataset: Path, given: str | Path | None = None) -> Path | None:
    """The file that was given, else the one beside the dataset, else the one in the labels folder, if there is one."""
    if given is None:
        return next((file for file in _usual_files(dataset) if os.path.isfile(file)), None)
    if str(given) == NO_LABELS:
        return None
    if not (file := Path(given).expanduser().absolute()).is_file():
        raise DatasetError(
            f"There are no labels at {file}.", "Check its spelling, or make them with `robostage review`."
        )
    return file


def labels_to_write(dataset: Path) -> Path:
    """New labels go beside the dataset, unless that cannot be written or a labels folder is set."""
    beside, in_folder = _usual_files(dataset)
    can_lie_beside = (
        os.access(beside.parent, os.W_OK) and not is_sample(dataset) and not os.environ.get(FOLDER_VARIABLE)
    )
    return find_labels(dataset) or (beside if can_lie_beside else in_folder)


def _usual_files(dataset: Path) -> tuple[Path, Path]:
    dataset = Path(os.path.abspath(dataset))
    folder = Path(os.environ.get(FOLDER_VARIABLE) or _USUAL_FOLDER).expanduser().absolute()
    name = f"{'sample-' if is_sample(dataset) else ''}{dataset.name}{SUFFIX}"
    return dataset.parent / name, folder / name


@dataclass(frozen=True)
class LabelsFile:
    episodes: Sequence[Label] = ()
    pairs: Sequence[Preference] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path)
        check_version(path, content.get("version") if isinstance(content, dict) else None, _VERSION)
        lists = [content.get(key, []) for key in ("episodes", "pairs")]
        if content.keys() - _KEYS or not all(isinstance(each, list) for each in lists):
            raise SettingsError(
                f"{path} is not a file of labels.", "It takes `version`, and lists of `episodes` and `pairs`."
            )
        episodes, pairs = [], []
        for place, entry in enumerate(lists[0], 1):
            with errors_in(f"{path}, entry {place} of the episodes"):
                episodes.append(Label.from_dict(entry))
        for place, entry in enumerate(lists[1], 1):
            with errors_in(f"{path}, entry {place} of the pairs"):
                pairs.append(Preference.from_dict(entry))
        return cls(episodes, pairs)

    def write(self, path: Path) -> None:
        """One line for each episode and pair, so that a person can edit it, and a diff shows what changed."""
        episodes = [
            label.stored() for label in sorted(self.episodes, key=lambda one: one.episode) if not label.is_empty
        ]
        sections = [
            f'  "{name}": [' + ",".join(f"\n    {json.dumps(entry)}" for entry in entries) + "\n  ]"
            for name, entries in (("episodes", episodes), ("pairs", [pair.to_dict() for pair in self.pairs]))
        ]
        write_text(path, f'{{\n  "version": {_VERSION},\n' + ",\n".join(sections) + "\n}\n")
