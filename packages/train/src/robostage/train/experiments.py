"""The speed ablation's experiments, and the names of what each one writes."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    """One set of speeds to train at. Its statistics belong to `norm_speeds`, where that is another set."""

    name: str
    speeds: tuple[float, ...]
    asset_id: str
    norm_speeds: tuple[float, ...] | None = None

    @property
    def exp_name(self) -> str:
        """The name of the run's folder."""
        return f"pi05_online_sliding_{self.name}_text"


EXPERIMENTS = tuple(Experiment(name, speeds, f"online_sliding_{name}_pi05") for name, speeds in _SPEEDS.items())
SHARED_NORM_CONTROLS = tuple(
    Experiment(f"{name}_shared_norm", _SPEEDS[name], "online_sliding_shared_wide_norm_pi05", _SPEEDS["range_wide"])
    for name in ("range_base", "range_mid", "range_wide")
)


def select_experiments(
    only: Sequence[str] | None = None, exclude: Sequence[str] | None = None, include_controls: bool = False
) -> tuple[Experiment, ...]:
    """The experiments in `only`, in its order, or else all of them; less those in `exclude`.

    "All" takes in the shared-norm controls only with `include_controls`. `only` can always name them.
    """
    known = {experiment.name: experiment for experiment in (*EXPERIMENTS, *SHARED_NORM_CONTROLS)}
    for name in (*(only or ()), *(exclude or ())):
        if name not in known:
            raise SettingsError(f"There is no experiment named {name!r}.", choices_hint(name, known))
    if only is None:
        only = list(known) if include_controls else list(_SPEEDS)
    chosen = tuple(known[name] for name in dict.fromkeys(only) if name not in (exclude or ()))
    if not chosen:
        raise SettingsError("--only and --exclude leave no experiment to run.", choices_hint("", known))
    return chosen
