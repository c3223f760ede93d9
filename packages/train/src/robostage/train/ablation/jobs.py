"""Each experiment as the commands that carry it out."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robostage.core.devices import usable_cores
from robostage.core.errors import SettingsError
from robostage.core.progress import say
from robostage.core.settings import declared_settings
from robostage.core.toml_files import errors_in
from robostage.train.ablation.settings import AblationSettings
from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.configs import TrainConfig, get_config
from robostage.train.configs.files import ConfigFile, is_config_file
from robostage.train.configs.flags import parse_run_flags
from robostage.train.configs.options import RunOptions
from robostage.train.configs.resolve import handed_over, merged, resolve_experiment, resolve_options
from robostage.train.configs.suited import AUTO, suited_preset
from robostage.train.experiments import Experiment, seeded_name, select_experiments, split_seed

_WANDB_KEYS = ("WANDB_API_KEY", "WANDB_API_KEY_FILE")
_WANDB_SERVICE_WAIT = "300"
_MOST_THREADS_BESIDE_A_GPU = 8


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    config: TrainConfig
    options: RunOptions

    @property
    def name(self) -> str:
        """The experiment's, with the seed if the run has it in its name."""
        seed = split_seed(self.options.exp_name)[1]
        return self.experiment.name if seed is None else seeded_name(self.experiment.name, seed)

    @property
    def run_dir(self) -> Path:
        return run_folder(self.options.project_root, self.config.name, self.options.exp_name)

    def log_dir(self, settings: AblationSettings) -> Path:
        return settings.log_dir / "torchrun" / self.options.exp_name


@dataclass(frozen=True)
class Machine:
    gpus: int
    processes: int


def make_jobs(settings: AblationSettings) -> list[Job]:
    """A job for each selected experiment and seed. All experiments have their first seed before any has its second."""
    if settings.train_config == AUTO:
        data = merged({"data": settings.data}, settings.config, _extra_flags(settings)["changes"])["data"]
        settings = replace(
            settings, train_config=suited_preset(data | {"repo_id": settings.data_root}, settings.project_root)
        )
    file = ConfigFile.read(settings.train_config) if is_config_file(settings.train_config) else None
    with errors_in(file.path) if file and file.experiments else nullcontext():
        experiments = select_experiments(
            settings.only, settings.exclude, settings.include_shared_norm_controls, file.experiments if file else None
        )
    given = merged(_shorthands(settings, TrainConfig), settings.config, _extra_flags(settings)["changes"]).get("seed")
    if given is not None and settings.seeds:
        raise SettingsError("--seed and --seeds contradict each other.", "Give one of them.")
    seeds = settings.seeds or (file.seeds if file else ())
    if not seeds:
        return [_apart_from_other_seeds(make_job(settings, experiment, file)) for experiment in experiments]
    chosen = dict.fromkeys(seeds) if given is None else [given]
    return [make_job(settings, experiment, file, seed) for seed in chosen for experiment in experiments]


def make_job(
    settings: AblationSettings, experiment: Experiment, file: ConfigFile | None = None, seed: int | None = None
) -> Job:
    own = {
        "repo_id": settings.data_root,
        "asset_id": experiment.asset_id,
        "online_sliding_speeds": experiment.speeds or None,
        "norm_speeds": experiment.norm_speeds,
    }
    launch = {
        "exp_name": experiment.exp_name,
        **(file.options if file else {}),
        **({"pytorch_weight_path": settings.pi05_base} if settings.pi05_base else {}),
        "overwrite": settings.train_mode == "overwrite",
        "wandb_enabled": settings.wandb,
    }
    extra = _extra_flags(settings)
    earlier = [file.changes if file else {}, _shorthands(settings, TrainConfig)]
    later = [experiment.changes, settings.config, extra["changes"]]
    options = merged(_shorthands(settings, RunOptions), launch, settings.options, extra["options"])
    if seed is not None:
        later.append({"seed": seed})
        options["exp_name"] = seeded_name(options["exp_name"], seed)
    of_the_experiment = {"data": {name: value for name, value in own.items() if value is not None}}
    with errors_in(f"{file.path}, experiment {experiment.name!r}") if file else nullcontext():
        preset = file.preset if file else get_config(settings.train_config)
        config = resolve_experiment(preset, *earlier, of_the_experiment, *later)
        # The user did not choose the experiment's folder of statistics, so a published base's are still preferred.
        return Job(experiment, config, resolve_options(options, *earlier, *later, resume=extra["resume"]))


def _shorthands(settings: AblationSettings, cls: type) -> dict[str, Any]:
    return {name: value for name in declared_settings(cls) if (value := getattr(settings, name, None)) is not None}


def _extra_flags(settings: AblationSettings) -> dict[str, Any]:
    return parse_run_flags([word for argument in settings.extra_train_args for word in _words(argument)])


def _apart_from_other_seeds(job: Job) -> Job:
    """The first seed of an experiment has the plain run name, which scripts rely on. Later ones add theirs to it."""
    apart = replace(job, options=replace(job.options, exp_name=seeded_name(job.options.exp_name, job.config.seed)))
    if job.options.exp_name != job.experiment.exp_name:
        return job
    if saved_steps(apart.run_dir):
        return apart
    saved = None if job.options.overwrite else Checkpoint.newest(job.run_dir)
    if saved is None or (first := saved.config.seed) == job.config.seed:
        return job
    say(f"{job.run_dir} has the seed {first}, so the seed {job.config.seed} trains in {apart.run_dir.name}.")
    return apart


def _words(extra: str) -> list[str]:
    """A flag quoted together with its value, as in "--seed 1", is split. Anything else is one word."""
    try:
        return shlex.split(extra) if re.match(r"--[\w.-]+\s", extra) else [extra]
    except ValueError as error:
        raise SettingsError(
            f"--extra-train-arg {extra!r} cannot be split: {error}.", "Write it as --flag=value."
        ) from error


def find_machine(settings: AblationSettings, job: Job) -> Machine:
    """How many processes to start. A dry run may be for another machine, so it takes the flags at their word."""
    if job.options.device == "cpu" or settings.stage == "norm":
        return Machine(0, settings.num_gpus or 1)
    asked = settings.num_gpus or len(settings.cuda_devices or ())
    if asked and settings.dry_run:
        return Machine(asked, asked)
    gpus = _visible_gpus(settings)
    if asked > gpus and (gpus or settings.cuda_devices):
        raise SettingsError(
            f"{asked} GPUs were asked for, and {gpus} are visible.",
            "Check --num-gpus and --cuda-devices; `robostage doctor` lists the GPUs.",
        )
    return Machine(gpus, asked or gpus or 1)


def _visible_gpus(settings: AblationSettings) -> int:
    if not settings.cuda_devices:
        import torch

        return torch.cuda.device_count()
    # CUDA reads the variable once a process, so another process has to look.
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(settings.cuda_devices)}
    return int(subprocess.run(probe, env=environment, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def statistics_command(settings: AblationSettings, job: Job) -> list[str]:
    return [
        *(sys.executable, "-m", "robostage.core", "train", "norm-stats"),
        *(f"--config-name={job.config.preset_name}", f"--project-root={job.options.project_root}"),
        f"--resolved={json.dumps(handed_over(job.config))}",
        *(["--force"] if settings.force_norm else []),
    ]


def train_command(settings: AblationSettings, job: Job, machine: Machine) -> list[str]:
    return [
        *(sys.executable, "-m", "robostage.train.training.torchrun"),
        # Port 0 is any free port, so that sweeps can share a machine.
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        f"--rdzv-id={job.name}",
        f"--nproc-per-node={machine.processes}",
        f"--log-dir={job.log_dir(settings)}",
        "--tee=3",
        *("-m", "--", "robostage.core", "train", "run", job.config.preset_name),
        f"--resolved={json.dumps(handed_over(job.config, job.options))}",
    ]


def environment_changes(settings: AblationSettings, machine: Machine) -> dict[str, str | None]:
    """The trainer's variables where they differ from this process's. None drops one."""
    changes: dict[str, str | None] = {} if settings.keep_wandb_env else dict.fromkeys(_WANDB_KEYS)
    inherited = os.environ.get("WANDB__SERVICE_WAIT") or _WANDB_SERVICE_WAIT
    changes["WANDB__SERVICE_WAIT"] = str(settings.wandb_service_wait or inherited)
    if settings.cuda_devices:
        changes["CUDA_VISIBLE_DEVICES"] = ",".join(settings.cuda_devices)
    defaults = {}
    if machine.processes > 1:
        threads = max(usable_cores() // machine.processes, 1)  # torchrun would make it 1
        defaults["OMP_NUM_THREADS"] = str(min(threads, _MOST_THREADS_BESIDE_A_GPU) if machine.gpus else threads)
    if machine.gpus:
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return changes | {name: value for name, value in defaults.items() if name not in os.environ}


def shell_line(command: list[str], changes: dict[str, str | None]) -> str:
    dropped = [word for name, value in changes.items() if value is None for word in ("-u", name)]
    assigned = [f"{name}={value}" for name, value in changes.items() if value is not None]
    return shlex.join(["env", *dropped, *assigned, *command] if changes else command)
