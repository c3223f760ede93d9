"""The trainer's checks for every job, before the first one trains, so that the last cannot fail days later."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from robostage.core.errors import SettingsError
from robostage.train.ablation.jobs import Job, Machine
from robostage.train.ablation.settings import AblationSettings
from robostage.train.data import Demonstrations, Statistics, ensure_statistics, require_statistics, statistics_path
from robostage.train.data.assets import compute_statistics, usable_statistics
from robostage.train.data.demonstrations import DatasetCache
from robostage.train.training.run_data import RunData, open_run_data
from robostage.train.training.run_folder import newest_checkpoint


def open_data(jobs: Sequence[Job], to_train: Sequence[Job]) -> dict[str, RunData]:
    """Each job's data, by its name. This needs no torch, so it comes first."""
    datasets = DatasetCache()
    return {
        job.name: open_run_data(job.config, job.options, datasets)
        if job in to_train
        else RunData(job.config, datasets.open(job.config.data, job.options.project_root))
        for job in jobs
    }


def prepare(
    settings: AblationSettings,
    jobs: Sequence[Job],
    data: Mapping[str, RunData],
    to_train: Sequence[Job],
    machine: Machine,
) -> None:
    """Check the jobs that will train, and only then write statistics, so that a refusal replaces none."""
    to_write: dict[Path, Demonstrations] = {}
    statistics: dict[str, Statistics] = {}
    for job in jobs:
        name, each = job.name, data[job.name]
        path = statistics_path(job.options.project_root, each.config.name, each.demos.config)
        if each.statistics is not None:
            statistics[name] = each.statistics
        elif settings.stage == "train":
            statistics[name] = require_statistics(each.demos, path)
        else:
            stored = None if settings.force_norm else usable_statistics(each.demos, path)
            statistics[name] = stored or compute_statistics(each.demos)
            # A stored file that belongs to other data stays for now. The trainer replaces it once its checks pass.
            if stored is None and (settings.force_norm or settings.stage == "norm" or not path.exists()):
                to_write[path] = each.demos
    for job in to_train:
        _check_job(job, machine, data[job.name], statistics[job.name])
    for path, demos in to_write.items():
        ensure_statistics(demos, path, force=True)


def _check_job(job: Job, machine: Machine, data: RunData, statistics: Statistics) -> None:
    from robostage.train.training import preflight

    if not machine.gpus:
        preflight.training_device(job.config, job.options)
    preflight.check_batch(job.config, machine.processes)
    inputs = preflight.check_inputs(data, job.options, statistics)
    if job.options.overwrite or not (saved := newest_checkpoint(job.run_dir)):
        return
    try:
        inputs.require_same_run(saved)
    except SettingsError as error:
        remedy = (
            "It cannot be resumed like this. Undo the change, start again with --train-mode overwrite, or keep both: "
            "with another --project-root, or as two experiments of a --study file."
        )
        raise SettingsError(error.problem, remedy) from error
