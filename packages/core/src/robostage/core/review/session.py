"""All that the page shows, as plain values."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from robostage.core import trials
from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.fingerprints import fingerprint, to_jsonable
from robostage.core.labels.file import labels_to_write
from robostage.core.labels.selection import standing_flags
from robostage.core.pairs import SavedPairs
from robostage.core.readers import open_dataset
from robostage.core.recorded_policy import POLICY_COLUMN
from robostage.core.review import media
from robostage.core.review.comparing import ScoredPairs, Shown, roughly_scored_pairs
from robostage.core.review.datasets import ReviewedDataset
from robostage.core.review.settings import ReviewSettings
from robostage.core.roles import choose_column

_PAIRS_AT_ONCE = 50


class Session:
    """`datasets` are those that are listed. Saved pairs may bring another, of which only clips are shown."""

    def __init__(self, paths: Sequence[str | Path], settings: ReviewSettings) -> None:
        settings.require("labels", settings.labels is None or len(paths) == 1, "left out with several datasets")
        self._opened: dict[Path, ReviewedDataset] = {}
        self.datasets = list(dict.fromkeys(self._open(path, settings) for path in paths))
        self._scored = None
        if settings.pairs is not None:
            saved = SavedPairs.open(settings.pairs)
            pools = [self._open(pool["path"], ReviewSettings()) for pool in saved.manifest["pools"]]
            if not set(pools) & set(self.datasets):
                raise SettingsError(f"The pairs in {saved.folder} are of other datasets.", "Review one of those.")
            self._scored = ScoredPairs(saved, pools)
        has_policies = any(POLICY_COLUMN in dataset.source.columns for dataset in self.datasets)
        self.is_blind = has_policies if settings.blind is None else settings.blind
        self._places = {id_: (each, number) for each in self._opened.values() for number, id_ in each.ids.items()}
        self._rough_pairs = functools.cache(roughly_scored_pairs)

    def find(self, id_: str) -> tuple[ReviewedDataset, int]:
        if id_ not in self._places:
            raise DatasetError("There is no such episode.", "Reload the page.")
        return self._places[id_]

    def listing(self) -> dict[str, Any]:
        """From the metadata alone, so that it is quick."""
        rows = [
            {"id": dataset.ids[episode.index], "name": self._name(dataset, episode), **_listed(episode)}
            for dataset in self.datasets
            for episode in dataset.source
        ]
        return {
            "title": "Trials" if self.is_blind else ", ".join(dataset.source.path.name for dataset in self.datasets),
            "blind": self.is_blind,
            "files": [str(dataset.store.file) for dataset in self.datasets],
            "episodes": sorted(rows, key=lambda row: row["id"]) if self.is_blind else rows,
        }

    def version(self) -> str:
        return fingerprint([(dataset.version, dataset.store.stamp()) for dataset in self.datasets])

    def state(self) -> dict[str, Any]:
        """The marks and the flags, which change while the page is open."""
        state: dict[str, Any] = {
            "version": self.version(),
            "labels": {},
            "flags": {},
            "tasks": {},
            "notes": [],
            "stale": 0,
        }
        for dataset in self.datasets:
            labels, found, ids = dataset.store.labels(), dataset.findings, dataset.ids
            standing = standing_flags(found, labels).flags
            state["labels"] |= {ids[n]: label.stored() for n, label in labels.episodes.items() if n in ids}
            state["flags"] |= {
                ids[number]: [vars(flag) | {"stands": flag in standing.get(number, ())} for flag in own]
                for number, own in found.flags.items()
            }
            state["tasks"] |= {ids[number]: task for number, task in dataset.tasks.items()}
            state["notes"] += found.notes
            state["stale"] += len(labels.stale)
        state["checked"] = sum(dataset.checked for dataset in self.datasets)
        return state | {"finished": all(dataset.is_finished for dataset in self.datasets)}

    def episode(self, id_: str) -> dict[str, Any]:
        dataset, number = self.find(id_)
        episode, survey = dataset.survey.episode(number), dataset.survey
        shown = {
            "length": episode.length,
            "fps": survey.rate,
            "cameras": survey.cameras,
            "sheetFrames": media.SHEET_FRAMES,
        }
        try:
            return shown | {"task": episode.task, "plots": media.plots(episode, *survey.columns)}
        except DatasetError:  # its flag says why, and its cameras may still play
            return shown | {"task": episode.listed_task if episode.source.random_access else "", "plots": []}

    def progress(self, id_: str) -> dict[str, Any]:
        dataset, number = self.find(id_)
        scored = self._scored.progress(dataset, number, dataset.survey.episode(number).length) if self._scored else None
        curve = dataset.rough_progress(number) if scored is None else scored
        name = "progress, roughly" if scored is None else "progress, by the scorer"
        return {"name": name, "values": None if curve is None else media.points(curve)}

    def sheet(self, id_: str, camera: int, number: int) -> bytes:
        dataset, index = self.find(id_)
        episode, cameras = dataset.survey.episode(index), dataset.survey.cameras
        if camera >= len(cameras) or number * media.SHEET_FRAMES >= episode.length:
            raise DatasetError("There are no such frames.", "Reload the page.")
        return media.sheet(episode, cameras[camera], number)

    def pairs(self, skip: int) -> list[dict[str, Any]]:
        """The next pairs that nobody has judged. `owner` is an episode of the dataset whose labels get the answer."""
        drawn: Iterable[tuple[Shown, Shown]]
        if self._scored is not None:
            drawn = self._scored.pairs()
        else:
            drawn = itertools.chain(*(self._rough_pairs(each) for each in self.datasets if each.is_finished))
        judged = {pair.clips for dataset in self.datasets for pair in dataset.store.labels().pairs}

        def is_open(pair: tuple[Shown, Shown]) -> bool:
            clips = frozenset(each.clip().identity for each in pair)
            is_dropped = any(each.dataset.store.labels().of(each.number).keep is False for each in pair)
            return len(clips) == 2 and clips not in judged and not is_dropped

        return [
            {
                "owner": next(each.dataset.ids[each.number] for each in pair if each.dataset in self.datasets),
                "sides": [{"id": each.dataset.ids[each.number], "clip": to_jsonable(each.clip())} for each in pair],
            }
            for pair in itertools.islice(filter(is_open, drawn), skip, skip + _PAIRS_AT_ONCE)
        ]

    def results(self) -> dict[str, Any]:
        """Withheld while a blind trial is unmarked, since each mark would show whose trial it was."""
        found = [trial for each in self.datasets for trial in trials.read_trials(each.source, each.store.labels())]
        scores = trials.score_trials(found)
        if (unmarked := sum(score.unmarked for score in scores)) and self.is_blind:
            return {"unmarked": unmarked}
        return {
            "header": trials.HEADER,
            "rows": [score.cells() for score in scores],
            "verdicts": trials.verdicts(scores),
        }

    def _open(self, path: str | Path, settings: ReviewSettings) -> ReviewedDataset:
        source = open_dataset(path, settings.episodes)
        if (key := source.path.resolve()) not in self._opened:
            source.require_cameras(settings.cameras or ())
            state = settings.state_column and choose_column(source, "state", settings.state_column, "--state-column")
            action = settings.action_column and choose_column(
                source, "action", settings.action_column, "--action-column"
            )
            file = settings.labels.expanduser().absolute() if settings.labels else labels_to_write(source.path)
            if any(file == other.store.file for other in self._opened.values()):
                raise SettingsError(
                    f"Two datasets would share the labels {file}.", "Give their folders different names."
                )
            self._opened[key] = ReviewedDataset(source, file, settings.cameras, (state, action))
        return self._opened[key]

    def _name(self, dataset: ReviewedDataset, episode: Episode) -> str:
        if self.is_blind:
            return f"trial {dataset.ids[episode.index][:5]}"
        file = f" {episode.metadata['file']}" if dataset.source.format == "videos" else ""
        return f"{f'{dataset.source.path.name} ' if len(self.datasets) > 1 else ''}{episode.index}{file}"


def _listed(episode: Episode) -> dict[str, Any]:
    try:
        return {"length": episode.weight, "task": episode.listed_task} if episode.source.random_access else {}
    except DatasetError:
        return {}
