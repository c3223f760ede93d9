"""Checks every experiment, then trains them one after another and accounts for each."""

import os
import subprocess
import time
from collections.abc import Mapping, Sequence

from robostage.core.errors import RobostageError
from robostage.core.files import write_json
from robostage.core.progress import say
from robostage.train.ablation import jobs as commands
from robostage.train.ablation.jobs import Job, Machine
from robostage.train.ablation.prepare import open_data, prepare
from robostage.train.ablation.settings import AblationSettings
from robostage.train.checkpoint import Checkpoint
from robostage.train.configs.resolve import is_chosen
from robostage.train.training.result import RunResult
from robostage.train.training.run_folder import step_folders
from robostage.train.training.signals import PARENT_VARIABLE, StopRequest, deferred_stop

__all__ = ["AblationSettings", "SweepError", "run_ablation"]

MANIFEST_FILE = "online_sliding_ablation_manifest.json"
_MANIFEST_VERSION = 1
_POLL_SECONDS = 0.25

_NOT_STARTED, _SKIPPED, _FINISHED, _FAILED, _STOPPED = "not started", "skipped", "finished", "failed", "stopped"


class SweepError(RobostageError):
    """Some experiments failed or were stopped. `stop_signal` is the signal that stopped the sweep, or 0."""

    stop_signal = 0


def run_ablation(settings: AblationSettings) -> dict[str, str]:
    """Carry out the sweep, and return each experiment's status. One that fails does not stop those after it."""
    jobs = commands.make_jobs(settings)
    if len({job.run_dir for job in jobs}) < len(jobs):
        raise RobostageError(f"Several experiments would train in {jobs[0].run_dir}.", "With --exp-name, run just one.")
    status = {job.name: _NOT_STARTED for job in jobs}
    to_train = [] if settings.stage == "norm" else [job for job in jobs if not _is_skipped(settings, job)]
    if settings.stage != "norm":
        status |= {job.name: _SKIPPED for job in jobs if job not in to_train}
    if settings.dry_run:
        _print_commands(settings, jobs, to_train, commands.find_machine(settings, jobs[0]))
        return status

    data = open_data(jobs, to_train)
    machine = commands.find_machine(settings, jobs[0])
    prepare(settings, jobs, data, to_train, machine)
    del data  # each trainer reads its own
    _write_manifest(settings, jobs, machine, status)
    changes = commands.environment_changes(settings, machine)
    with deferred_stop() as stop:
        for number, job in enumerate(to_train, 1):
            if stop.number:
                break
            say(f"\n[{number}/{len(to_train)}] {job.name}, logging to {job.log_dir(settings)}")
            code = _run(commands.train_command(settings, job, machine), changes, stop)
            status[job.name] = _FINISHED if code == 0 else _STOPPED if stop.number else _FAILED
            _write_manifest(settings, jobs, machine, status)
    _account(settings, to_train, status, stop.number)
    return status


def _is_skipped(settings: AblationSettings, job: Job) -> bool:
    if settings.train_mode not in ("skip-existing", "fail-if-exists") or not (folders := step_folders(job.run_dir)):
        return False
    if settings.train_mode == "fail-if-exists":
        raise RobostageError(
            f"{job.run_dir} already has checkpoints, and --train-mode is fail-if-exists.",
            "Use --train-mode resume, skip-existing or overwrite.",
        )
    saved = None if is_chosen("num_train_steps", job.config, job.options) else Checkpoint.newest(job.run_dir)
    step, last = int(folders[-1].name), (saved or job).config.num_train_steps
    warning = f" Warning: it is unfinished, at step {step} of {last}. --train-mode resume continues it."
    say(f"Skipping {job.name}, since {job.run_dir} exists.{warning if step < last else ''}")
    return True


def _print_commands(settings: AblationSettings, jobs: Sequence[Job], to_train: Sequence[Job], machine: Machine) -> None:
    if settings.stage != "train":
        for job in {job.config.data.asset_id: job for job in jobs}.values():
            print(commands.shell_line(commands.statistics_command(settings, job), {}))
    changes = commands.environment_changes(settings, machine)
    for job in to_train:
        print(commands.shell_line(commands.train_command(settings, job, machine), changes))


def _run(command: list[str], changes: Mapping[str, str | None], stop: StopRequest) -> int:
    environment = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
    environment[PARENT_VARIABLE] = str(os.getpid())
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as child:
        while child.poll() is None and not stop.number:
            time.sleep(_POLL_SECONDS)
        if stop.number and child.poll() is None:
            say("Stopping once the current step is saved.")
            # A terminal or a scheduler may have signalled it too. After this pause it is already stopping.
            time.sleep(_POLL_SECONDS)
            child.send_signal(stop.number)
        return child.wait()


def _write_manifest(
    settings: AblationSettings, jobs: Sequence[Job], machine: Machine, status: Mapping[str, str]
) -> None:
    config, options = jobs[0].config, jobs[0].options
    manifest = {
        "format_version": _MANIFEST_VERSION,
        "train_config": config.name,
        "stand_in": config.model.is_stand_in,
        "data_root": config.data.repo_id,
        "pi05_base": options.pytorch_weight_path and str(options.pytorch_weight_path),
        "num_gpus": machine.processes,
        "device": "cuda" if machine.gpus else "cpu",
        "cuda_devices": settings.cuda_devices and ",".join(settings.cuda_devices),
        "batch_size": config.batch_size,
        "num_workers": options.loader_workers(on_gpu=machine.gpus > 0, processes=machine.processes),
        "num_train_steps": config.num_train_steps,
        "train_mode": settings.train_mode,
        "experiments": [
            {
                "name": job.experiment.name,
                "speeds": job.config.data.speeds,
                "speed_range": job.config.data.speed_range,
                "seed": job.config.seed,
                "asset_id": job.config.data.asset_id,
                "exp_name": job.options.exp_name,
                "status": status[job.name],
            }
            for job in jobs
        ],
    }
    write_json(settings.log_dir / MANIFEST_FILE, manifest)


def _account(settings: AblationSettings, trained: Sequence[Job], status: Mapping[str, str], stop_signal: int) -> None:
    say(f"\nManifest: {settings.log_dir / MANIFEST_FILE}")
    for job in trained:
        if status[job.name] == _FINISHED:
            say(f"{job.name}:\n  " + RunResult.read(job.run_dir).describe().replace("\n", "\n  "))
    if all(status[job.name] == _FINISHED for job in trained):
        return
    groups = {
        state: ", ".join(name for name in status if status[name] == state)
        for state in (_FAILED, _STOPPED, _FINISHED, _SKIPPED, _NOT_STARTED)
    }
    groups[_FINISHED] = groups[_FINISHED] or "none"
    again = "--train-mode resume" if settings.train_mode != "resume" else "The same command"
    error = SweepError(
        " ".join(f"{state.capitalize()}: {names}." for state, names in groups.items() if names),
        f"The logs are in {settings.log_dir / 'torchrun'}. {again} continues from what was saved.",
    )
    error.stop_signal = stop_signal
    raise error
