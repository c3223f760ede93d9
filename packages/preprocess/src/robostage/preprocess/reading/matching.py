"""Making each number of the state mean the same in every suite of one output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from robostage.core.errors import SettingsError
from robostage.preprocess.manifest import begun_suites
from robostage.preprocess.migrations import recorded_state_names
from robostage.preprocess.reading.suites import Suite


def match_states(suites: Sequence[Suite], root: Path) -> Iterator[Suite]:
    """`suites`, with their states in the order of the suites that `root` holds, or else of the first one."""
    begun = begun_suites(root)
    # A suite keeps the order that it was begun in. The manifest's check reports any other change to it.
    kept = {one.name: _in_order(one, begun[one.name].get("state_names", ())) for one in suites if one.name in begun}
    known = {name: record["state_names"] for name, record in begun.items() if "state_names" in record}
    known = {name: suite.state_names for name, suite in kept.items()} | known
    for suite in suites:
        if suite.name not in kept:
            for name in sorted(begun.keys() - known.keys()):
                known[name] = recorded_state_names(begun[name], len(suite.state_names))
            for name, names in known.items():
                suite = _in_order(suite, names)
                _require_same_state(suite, f"suite {name} of {root}", names)
            known[suite.name] = suite.state_names
        yield kept.get(suite.name, suite)


def _in_order(suite: Suite, names: Sequence[str]) -> Suite:
    own = suite.state_names
    if own == list(names) or sorted(own) != sorted(names) or len(set(own)) < len(own):
        return suite
    dims = suite.mapping.state_dims or range(len(own))
    suite.source.note(
        "order", f"The state of {suite.source.path} is reordered by name, to match the rest of the output."
    )
    return replace(suite, mapping=replace(suite.mapping, state_dims=tuple(dims[own.index(name)] for name in names)))


def _require_same_state(suite: Suite, other: str, names: Sequence[str]) -> None:
    own, state = suite.state_names, f"The state of {suite.source.path}"
    remedy = "Convert it into another --output-dir, or choose the same numbers with --state-dims."
    if len(own) != len(names):
        raise SettingsError(f"{state} gives {len(own)} numbers, and {other} has {len(names)}.", remedy)
    for place, name in enumerate(own):
        if name and name != names[place] and name in names:
            raise SettingsError(
                f"{state} has {name!r} as number {place}, and {other} has it as number {names.index(name)}.", remedy
            )
    if own != list(names):
        suite.source.note("order", f"{state} is not named as in {other}, so their numbers are matched by place.")
