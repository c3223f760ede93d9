"""Finding the runs under a project root by the names that users know them by."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from robostage.core.errors import RobostageError, SettingsError, abridge, choices_hint
from robostage.core.retime.chunks import RESAMPLED_SPEEDS
from robostage.core.robot.speeds import Auto
from robostage.train.checkpoint import Checkpoint, CheckpointError, saved_steps
from robostage.train.configs.files import config_name
from robostage.train.evaluation.settings import EvalSettings, RunSelection
from robostage.train.experiments import EXPERIMENTS, SHARED_NORM_CONTROLS, seeded_name, split_seed
from robostage.train.policy.info import PolicyInfo

_EXPERIMENT_OF_RUN = {one.exp_name: one.name for one in (*EXPERIMENTS, *SHARED_NORM_CONTROLS)}


def short_name(run: str) -> str:
    """The experiment's name if the run is one of the ablation's, else the run's own. A seed in it stays."""
    name, seed = split_seed(run)
    return _EXPERIMENT_OF_RUN.get(run, run) if seed is None else seeded_name(_EXPERIMENT_OF_RUN.get(name, name), seed)


def _names(folder: Path) -> tuple[str, str]:
    """The two names that select a run: its experiment's, which selects every seed, and its own."""
    return split_seed(short_name(folder.name))[0], short_name(folder.name)


def select_runs(folders: Iterable[Path], where: Path, selection: RunSelection) -> list[Path]:
    """Those of the `<config>/<run name>` folders, found under `where`, that `selection` picks out."""
    folders, train_config = sorted(folders), selection.train_config and config_name(selection.train_config)
    present = [f"{short_name(folder.name)} ({folder.parent.name})" for folder in folders]
    remedy = f"It has:{abridge(present)}" if present else "Train first, with `make train` or `robostage train ablate`."
    known = dict.fromkeys([*_EXPERIMENT_OF_RUN.values(), *(name for folder in folders for name in _names(folder))])
    wanted, unwanted = ([short_name(name) for name in names or ()] for names in (selection.only, selection.exclude))
    for name in (*wanted, *unwanted):
        if name not in known:
            raise SettingsError(f"There is no experiment or run named {name!r}.", choices_hint(name, known))

    folders = [folder for folder in folders if train_config in (None, folder.parent.name)]
    of_config = f" with the config {train_config}" if train_config else ""
    for name in wanted:
        if name not in unwanted and all(name not in _names(folder) for folder in folders):
            raise SettingsError(f"{where} has no run of {name}{of_config}.", remedy)
    chosen = [
        folder
        for name in dict.fromkeys(wanted or known)
        for folder in folders
        if name in _names(folder) and set(unwanted).isdisjoint(_names(folder))
    ]
    if not chosen:
        raise SettingsError(f"{where} has no run{of_config}{' but those excluded' if unwanted else ''}.", remedy)
    return list(dict.fromkeys(chosen))


def find_trained_runs(project_root: Path, selection: RunSelection) -> list[Path]:
    """The folders of the selected runs that have a checkpoint."""
    where = project_root.expanduser().absolute() / "checkpoints"
    folders = [folder for folder in where.glob("*/*") if saved_steps(folder)]
    return select_runs(folders, where, selection)


def resampled_baselines(checkpoints: Iterable[Path], settings: EvalSettings) -> list[tuple[Path, EvalSettings]]:
    """Those that were trained at 1x alone, each to be evaluated with resampled chunks at all the others' speeds."""
    infos = {}
    for path in checkpoints:
        with contextlib.suppress(RobostageError):  # its own evaluation says what is wrong
            infos[path] = PolicyInfo.of(Checkpoint.open(path))
    at_1x = [path for path, info in infos.items() if info.data.speeds == (1,) and not info.data.max_speed]
    studied = [
        speed for path, info in infos.items() if path not in at_1x for speed in settings.speeds or info.eval_speeds
    ]
    slowest, fastest = RESAMPLED_SPEEDS
    speeds = {speed for speed in studied if not isinstance(speed, Auto) and slowest <= speed <= fastest}
    if settings.resample_chunks or not speeds - {1}:
        return []
    resampled = replace(settings, speeds=tuple(speeds), resample_chunks=True)
    return [(path, resampled) for path in at_1x if infos[path].can_be_resampled]


def checkpoint_at(path: Path, step: int | None) -> Path:
    """The folder of `step` in a run, or of its newest step. A step's own folder stands for itself."""
    checkpoint = Checkpoint.open(path)
    if step in (None, checkpoint.step):
        return checkpoint.path
    if step not in (steps := saved_steps(path)):
        held = ", ".join(map(str, steps or [checkpoint.step]))
        raise CheckpointError(f"{path} has no step {step}.", f"It has: {held}.")
    return path / str(step)
