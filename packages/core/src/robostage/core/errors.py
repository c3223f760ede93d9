"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class RobostageError(Exception):
    """A fault in the user's input or machine: what is wrong and where, then what to do about it."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        gap = "" if self.problem.endswith("\n") else " "
        return f"{self.problem}{gap}{self.remedy}".strip()


class DatasetError(RobostageError):
    """A dataset, or one episode of it, is missing, damaged or of the wrong shape."""


class SettingsError(RobostageError, ValueError):
    """A flag or an argument has a value that cannot work."""


class MissingDependencyError(RobostageError, ImportError):
    """An optional package is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra (such as `core[rlds]`) provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"{purpose} needs the package {error.name!r}, which is not installed.",
            f"From a checkout of robostage, run `make setup` or `uv pip install './packages/{extra}'`.",
        ) from error


def choices_hint(name: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not among `known`: the nearest one, and all of them."""
    names = list(known)
    if not names:
        return "There are none to choose from."
    nearest = difflib.get_close_matches(name, names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names)}."


def abridge(items: Sequence[object], limit: int = 12) -> str:
    """`items` as an indented list, one a line, with a count in place of those past `limit`."""
    lines = [f"\n  {item}" for item in items[:limit]]
    if len(items) > limit:
        lines.append(f"\n  ... and {len(items) - limit} more")
    return "".join(lines) + "\n"


def name_episodes(numbers: Sequence[int], limit: int = 8) -> str:
    """Such as "episode 3" or "episodes 3 5 8 and 20 more", with the numbers as a flag takes them."""
    more = f" and {len(numbers) - limit} more" if len(numbers) > limit else ""
    return f"{'episode' if len(numbers) == 1 else 'episodes'} {' '.join(map(str, numbers[:limit]))}{more}"
