"""The trainer's checks for every job, before the first one trains, so that the last cannot fail days later."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robostage.core.errors import SettingsError
from robostage.train.ablation.jobs import Job, Machine
from robostage.train.ablation.settings import AblationSettings
from robostage.train.training.recorded import as_recorded
from robostage.train.training.run_folder import checkpoint_to_resume

if TYPE_CHECKING:
    from robostage.train.data import DataConfig, Demonstrations, Statistics


def prepare(settings: AblationSettings, jobs: Sequence[Job], to_train: Sequence[Job], machine: Machine) -> None:
    """Check the jobs that will train, and only then write statistics, so that a refusal replaces none."""
    from robostage.train.data import ensure_statistics, require_statistics, statistics_path
    from robostage.train.data.assets import compute_statistics, usable_statistics
    from robostage.train.training.adoption import adopt

    for job in to_train:
        _check_machine(job, machine)
    opened: dict[tuple[Any, ...], Demonstrations] = {}
    to_write: dict[Path, Demonstrations] = {}
    for job in jobs:
        if trains := job in to_train:
            job = replace(job, config=as_recorded(job.config, job.options))
        demos = _demonstrations(job.config.data, job.options.project_root, opened)
        if trains:
            adopted = adopt(job.config, job.options, demos)
            job, demos = replace(job, config=adopted.config), adopted.demos
            if adopted.statistics is not None:
                _check_inputs(job, demos, adopted.statistics)
                continue
        path = statistics_path(job.options.project_root, job.config.name, demos.config)
        if settings.stage == "train":
            statistics = require_statistics(demos, path)
        else:
            stored = None if settings.force_norm else usable_statistics(demos, path)
            statistics = stored or compute_statistics(demos)
            # Those of other data are left for the trainer to replace, once nothing can refuse its run.
            if stored is None and (settings.force_norm or settings.stage == "norm" or not path.exists()):
                to_write[path] = demos
        if trains:
            _check_inputs(job, demos, statistics)
    for path, demos in to_write.items():
        ensure_statistics(demos, path, force=True)


def _demonstrations(
    config: "DataConfig", project_root: Path, opened: dict[tuple[Any, ...], "Demonstrations"]
) -> "Demonstrations":
    """Jobs that read the same data share one reading of it."""
    from robostage.train.data.demonstrations import READ_WITH, Demonstrations

    key = tuple(getattr(config, name) for name in READ_WITH)
    if key not in opened:
        opened[key] = Demonstrations.open(config, project_root)
        return opened[key]
    return opened[key].with_config(replace(config, **{name: getattr(opened[key].config, name) for name in READ_WITH}))


def _check_machine(job: Job, machine: Machine) -> None:
    from robostage.train.training import preflight

    if not machine.gpus:
        preflight.training_device(job.config, job.options)
    preflight.check_batch(job.config, machine.processes)


def _check_inputs(job: Job, demos: "Demonstrations", statistics: "Statistics") -> None:
    from robostage.train.training import preflight

    inputs = preflight.check_inputs(job.config, job.options, demos, statistics)
    if job.options.overwrite:
        return
    try:
        checkpoint_to_resume(job.run_dir, inputs.identity_to_resume())
    except SettingsError as error:
        remedy = (
            "It cannot be resumed like this. Undo the change, start again with --train-mode overwrite, or keep both: "
            "with another --project-root, or as two experiments of a --study file."
        )
        raise SettingsError(error.problem, remedy) from error
