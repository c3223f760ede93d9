"""Each experiment as the commands that carry it out."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robostage.core.devices import usable_cores
from robostage.core.errors import SettingsError
from robostage.core.progress import say
from robostage.core.settings import declared_settings
from robostage.train.ablation.settings import AblationSettings
from robostage.train.checkpoint import run_folder, saved_steps
from robostage.train.config_files import ConfigFile, is_config_file
from robostage.train.configs import TrainConfig, extended_preset, get_config
from robostage.train.experiments import Experiment, seeded_name, select_experiments, split_seed
from robostage.train.flags import changes_from, merged, parse_run_flags, resolve_run, setting_names
from robostage.train.toml_files import blaming
from robostage.train.training.options import RunOptions
from robostage.train.training.recorded import checkpoint_to_resume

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

    def handed_over(self, *parts: str) -> str:
        """The flag that gives another process the "config" or the "options", as their changes from the defaults."""
        defaults = {"config": get_config(self.config.preset_name).to_dict(), "options": RunOptions("-").to_dict()}
        defaults["options"]["project_root"] = None  # the other process may have another working folder
        changes = {part: changes_from(defaults[part], getattr(self, part).to_dict()) for part in parts}
        return f"--resolved={json.dumps(changes)}"

    def log_dir(self, settings: AblationSettings) -> Path:
        return settings.log_dir / "torchrun" / self.options.exp_name


@dataclass(frozen=True)
class Machine:
    gpus: int
    processes: int


def make_jobs(settings: AblationSettings) -> list[Job]:
    """A job for each selected experiment and seed. All experiments have their first seed before any has its second."""
    file = ConfigFile.read(settings.train_config, TrainConfig) if is_config_file(settings.train_config) else None
    with blaming(file.path) if file and file.experiments else nullcontext():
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
    preset = extended_preset(file) if file else get_config(settings.train_config)
    own = {
        "repo_id": settings.data_root,
        "asset_id": experiment.asset_id,
        "online_sliding_speeds": experiment.speeds or None,
        "norm_speeds": experiment.norm_speeds,
    }
    launch = {
        "exp_name": experiment.exp_name,
        "pytorch_weight_path": settings.pi05_base,
        "overwrite": settings.train_mode == "overwrite",
        "wandb_enabled": settings.wandb,
    }
    extra = _extra_flags(settings)
    of_the_experiment = {"data": {name: value for name, value in own.items() if value is not None}}
    layers = (
        file.changes if file else {},
        _shorthands(settings, TrainConfig),
        of_the_experiment,
        experiment.changes,
        settings.config,
        extra["changes"],
    )
    changes = merged(*map(_with_one_kind_of_speeds, layers))
    options = merged(_shorthands(settings, RunOptions), launch, settings.options, extra["options"])
    if seed is not None:
        changes["seed"], options["exp_name"] = seed, seeded_name(options["exp_name"], seed)
    with blaming(f"{file.path}, experiment {experiment.name!r}") if file else nullcontext():
        names = changes["data"].keys() & {"online_sliding_speeds", "speed_range"}
        speeds = preset.data.updated({name: changes["data"][name] for name in names}).speeds
        changes = merged({"eval_speed_set": speeds, "model": _conditioning(preset, speeds, changes, options)}, changes)
        config, resolved = resolve_run(preset, changes, options, resume=extra["resume"])
    # Every experiment has a folder for statistics, which is no reason to prefer them to those of a published base.
    chosen = setting_names(*(layer for layer in layers if layer is not of_the_experiment))
    return Job(experiment, config, replace(resolved, chosen_settings=tuple(sorted(chosen))))


def _shorthands(settings: AblationSettings, cls: type) -> dict[str, Any]:
    return {name: value for name in declared_settings(cls) if (value := getattr(settings, name, None)) is not None}


def _extra_flags(settings: AblationSettings) -> dict[str, Any]:
    return parse_run_flags([word for argument in settings.extra_train_args for word in _words(argument)])


def _with_one_kind_of_speeds(layer: Mapping[str, Any]) -> Mapping[str, Any]:
    """A set of speeds takes the place of an earlier layer's range, and a range that of its set."""
    if layer.get("data", {}).keys() & {"online_sliding_speeds", "speed_range"}:
        return merged({"data": {"online_sliding_speeds": (), "speed_range": None}}, layer)
    return layer


def _apart_from_other_seeds(job: Job) -> Job:
    """The first seed of an experiment has the plain run name, which scripts rely on. Later ones add theirs to it."""
    apart = replace(job, options=replace(job.options, exp_name=seeded_name(job.options.exp_name, job.config.seed)))
    if job.options.exp_name != job.experiment.exp_name:
        return job
    if saved_steps(apart.run_dir):
        return apart
    saved = checkpoint_to_resume(job.run_dir, job.options.overwrite)
    if saved is None or (first := saved.config.seed) == job.config.seed:
        return job
    say(f"{job.run_dir} has the seed {first}, so the seed {job.config.seed} trains in {apart.run_dir.name}.")
    return apart


def _conditioning(
    preset: TrainConfig, speeds: tuple[float, ...], changes: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """The preset's own way of telling the model the speed, or text if it has none."""
    integration = preset.model.speed_integration
    run_dir = run_folder(options["project_root"], preset.name, options["exp_name"])
    if integration == "soft_prompt" and (saved := checkpoint_to_resume(run_dir, options["overwrite"])):
        # Sweeps of the first release used text under every preset, and their runs resume as they began.
        integration = saved.config.model.speed_integration
    integration = changes.get("model", {}).get("speed_integration", "text" if integration == "none" else integration)
    own_speeds = integration == "soft_prompt" and "speed_integration" not in changes.get("model", {})
    return {"speed_integration": integration} | ({"soft_prompt_speeds": speeds} if own_speeds else {})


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
        job.handed_over("config"),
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
        *("-m", "--", "robostage.core", "train", "run", job.config.preset_name, job.handed_over("config", "options")),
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
