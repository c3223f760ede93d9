"""The speed ablation's experiments, and the names of what each one writes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from robostage.core.errors import SettingsError, choices_hint

__all__ = ["EXPERIMENTS", "SHARED_NORM_CONTROLS", "Experiment", "select_experiments"]

_SPEEDS = {
    "range_base": (1.0,),
    "range_mid_pilot": (0.75, 1.0, 1.25),
    "range_mid": (0.75, 1.0, 1.25, 1.5),
    "range_wide": (0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0),
    "stride_0p5": (0.75, 1.0, 1.5),
    "stride_0p125": (0.75, 0.875, 1.0, 1.125, 1.25, 1.375, 1.5),
}


@dataclass(frozen=True)
class Experiment:
    """One set of speeds to train at. Its statistics belong to `norm_speeds`, where that is another set.

    A study's own experiment has no `speeds` here: they are among its `changes` to the config, or in the study's.
    """

    name: str
    speeds: tuple[float, ...]
    asset_id: str
    norm_speeds: tuple[float, ...] | None = None
    changes: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def exp_name(self) -> str:
        """The name of the run's folder."""
        return f"pi05_online_sliding_{self.name}_text" if self.speeds else self.name


EXPERIMENTS = tuple(Experiment(name, speeds, f"online_sliding_{name}_pi05") for name, speeds in _SPEEDS.items())
SHARED_NORM_CONTROLS = tuple(
    Experiment(f"{name}_shared_norm", _SPEEDS[name], "online_sliding_shared_wide_norm_pi05", _SPEEDS["range_wide"])
    for name in ("range_base", "range_mid", "range_wide")
)


def seeded_name(name: str, seed: int) -> str:
    return f"{name}_seed{seed}"


def split_seed(name: str) -> tuple[str, int | None]:
    """A run's name without the seed that a sweep added to it, and that seed."""
    match = re.fullmatch(r"(.+)_seed(\d{1,19})", name)
    return (match[1], int(match[2])) if match else (name, None)


def _own_experiment(name: str, changes: Mapping[str, Any], built_in: Mapping[str, Experiment]) -> Experiment:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name) or split_seed(name)[1] is not None:
        raise SettingsError(
            f"An experiment cannot be called {name!r}.",
            "Its name is a folder's: use letters, digits, dots and dashes, and leave `_seed1` for the sweep to add.",
        )
    return replace(built_in.get(name) or Experiment(name, (), name), changes=changes)


def select_experiments(
    only: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    include_controls: bool = False,
    study: Mapping[str, Mapping[str, Any]] | None = None,
) -> tuple[Experiment, ...]:
    """The experiments in `only`, in its order, or else all of them; less those in `exclude`.

    "All" takes in the shared-norm controls only with `include_controls`. `only` can always name them. A `study`, which
    gives each experiment's changes by its name, takes the place of the built-in ones.
    """
    known = {experiment.name: experiment for experiment in (*EXPERIMENTS, *SHARED_NORM_CONTROLS)}
    if study:
        known = {name: _own_experiment(name, changes, known) for name, changes in study.items()}
    for name in (*(only or ()), *(exclude or ())):
        if name not in known:
            raise SettingsError(f"There is no experiment named {name!r}.", choices_hint(name, known))
    if only is None:
        only = list(known) if include_controls or study else list(_SPEEDS)
    chosen = tuple(known[name] for name in dict.fromkeys(only) if name not in (exclude or ()))
    if not chosen:
        raise SettingsError("--only and --exclude leave no experiment to run.", choices_hint("", known))
    return chosen
