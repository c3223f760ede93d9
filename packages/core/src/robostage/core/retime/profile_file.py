"""The file in which a search keeps what it found: for each task, the speeds along one of its episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from robostage.core.errors import DatasetError
from robostage.core.files import write_json
from robostage.core.fingerprints import to_jsonable
from robostage.core.outputs import read_versioned
from robostage.core.retime.demonstration import Demonstration
from robostage.core.retime.profiles import Example, Span
from robostage.core.robot.speeds import check_speed

PROFILE_FILE = "profile.json"
_VERSION = 1


@dataclass(frozen=True)
class SearchedProfile:
    episode: int
    steps: int
    spans: Sequence[Span]

    @classmethod
    def read_all(cls, path: Path) -> list[Self]:
        path = path / PROFILE_FILE if path.is_dir() else path
        try:
            return [
                cls(int(each["episode"]), int(each["steps"]), [_span(*span) for span in each["spans"]])
                for each in read_versioned(path, _VERSION)["profiles"]
            ]
        except (KeyError, TypeError, ValueError) as error:
            raise DatasetError(
                f"{path} is not a speed profile ({error!r}).", "Make it again with `robostage train profile --search`."
            ) from error

    def example(self, where: Path, episodes: Mapping[int, Demonstration]) -> Example:
        if (one := episodes.get(self.episode)) is None or len(one.actions) != self.steps:
            raise DatasetError(
                f"{where} describes an episode {self.episode} of {self.steps} steps, and the data in use has none.",
                "Search again on this data, with the same episodes and labels.",
            )
        return Example(one.prompt, one.states, one.actions, self.spans, is_searched=True)


def write_profiles(path: Path, profiles: Sequence[SearchedProfile]) -> None:
    write_json(path, {"format_version": _VERSION, "profiles": to_jsonable(list(profiles))})


def _span(start: int, end: int, speed: float) -> Span:
    return Span(int(start), int(end), check_speed(speed))
