"""Every check that can be made before the model is built, so that a mistake costs seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from robostage.core.devices import choose_device
from robostage.core.errors import SettingsError
from robostage.core.fingerprints import bytes_fingerprint, to_jsonable
from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.checkpoint.published import tokenizer_beside
from robostage.train.configs import CONFIG_NAMES, TrainConfig, get_config
from robostage.train.data import Demonstrations, Loader, Statistics, Transforms
from robostage.train.model import BaseWeights, check_base_weights
from robostage.train.objectives import objective_class
from robostage.train.objectives.base import Objective
from robostage.train.tokenizer import Tokenizer, load_tokenizer
from robostage.train.tracks import CalibrationSet, read_calibrations
from robostage.train.training.episode_record import recorded_held_out, require_same_videos
from robostage.train.training.options import RunOptions
from robostage.train.training.recorded import checkpoint_to_resume

_SAMPLED_PLACES, _SAMPLED_BYTES = 64, 4096
_WARMUP_PARTS = 3  # the LIBERO presets warm up for a third of their own length, the most of any


@dataclass(frozen=True)
class Inputs:
    """What a run starts from, all checked. `config` has the dataset's own columns and conventions filled in."""

    config: TrainConfig
    demos: Demonstrations
    statistics: Statistics
    tokenizer: Tokenizer
    loader: Loader
    base: BaseWeights | None
    calibrations: CalibrationSet | None
    objective: Objective[Any]
    narrows: Checkpoint | None = None
    """The checkpoint from which the run goes on with more episodes excluded, if it does."""
    recorded_dataset: Mapping[str, Any] | None = None

    def identity(self) -> dict[str, Any]:
        """What makes this the same run as one that saved a checkpoint."""
        digests = {
            "dataset": self.demos.fingerprint(),
            "statistics": self.statistics.fingerprint(),
            "tokenizer": self.tokenizer.fingerprint(),
            "base_weights": self.base and _sampled_fingerprint(self.base.file),
        }
        return to_jsonable(self.config.learning_settings() | digests | self.objective.identity())

    def identity_to_resume(self) -> dict[str, Any]:
        """What a checkpoint must match. Where episodes are newly excluded, the others were compared one by one."""
        identity = self.identity()
        if self.recorded_dataset and "pictures" not in self.recorded_dataset:
            # Release 0.1 had no digest of the videos, and its digest of the files counted depth as a camera.
            del identity["dataset"]["pictures"]
            identity["dataset"]["files"] = self.recorded_dataset["files"]
        if self.narrows is not None:
            identity["dataset"] = self.narrows.identity["dataset"]
            identity["data"]["exclude_episodes"] = list(self.narrows.config.data.exclude_episodes)
        return identity

    def notes(self) -> list[str]:
        """What the user should know of this run before it starts."""
        config, base, split = self.config, self.base, self.loader.split
        notes = [
            f"Data: {self.demos.describe()}",
            f"Episodes held out: {len(split.held_out)}. Speed integration: {config.model.speed_integration}. "
            f"State input: {'on' if config.model.state_input else 'off'}.",
            *([f"Speed of the retimed data: {self.loader.data_speeds.describe()}"] if config.data.retimes else []),
            *self.objective.notes(),
            _describe_warmup(config),
            *(f"Warning: {warning}" for warning in self.loader.warnings),
        ]
        if self.narrows is not None:
            notes.append("The run goes on without the excluded episodes, with its own statistics and a new order.")
        if config.model.is_tiny:
            notes.append(f"Stand-in: {config.name} is a tiny model for CPUs and tests. It is not PI0.5.")
        if len(config.data.speeds) > 1 and config.model.speed_integration == "none":
            notes.append("Warning: the samples have several speeds, and no --data.speed-integration tells the model.")
        if len(config.model.soft_prompt_speeds) > 1 and len(config.data.speeds) == 1:
            notes.append("Warning: the soft prompt has several speeds, and --data.online-sliding-speeds does not.")
        if base is not None:
            notes.append(f"Base weights: {base.file} ({base.layout} layout)")
            for names, fate in ((base.fresh, "Not in that file, so fresh"), (base.dropped, "In that file, but unused")):
                if names:
                    notes.append(f"{fate}: {', '.join(sorted({name.split('.')[0] for name in names}))}")
        return notes


def _preset_warmup(config: TrainConfig) -> int | None:
    return get_config(config.preset_name).lr_schedule.warmup_steps if config.preset_name in CONFIG_NAMES else None


def _describe_warmup(config: TrainConfig) -> str:
    warmup, steps, preset = config.lr_schedule.warmup_steps, config.num_train_steps, _preset_warmup(config)
    if warmup >= steps:
        return f"Warning: the run's {steps} steps end within its warm-up of {warmup} (--lr-schedule.warmup-steps)."
    changed = "" if preset in (None, warmup) else f", in place of the config's {preset}"
    return f"Warm-up: {warmup} of {steps} steps{changed}."


def _fitted_warmup(config: TrainConfig, options: RunOptions, recorded: TrainConfig | None) -> TrainConfig:
    """A warm-up that the user left to the preset shrinks to fit a short new run. A resumed run keeps its own."""
    schedule = config.lr_schedule
    if not options.fit_warmup or schedule.warmup_steps != _preset_warmup(config):
        return config
    fitted = min(schedule.warmup_steps, config.num_train_steps // _WARMUP_PARTS)
    steps = recorded.lr_schedule.warmup_steps if recorded else fitted
    return replace(config, lr_schedule=replace(schedule, warmup_steps=steps))


def training_device(config: TrainConfig, options: RunOptions) -> str:
    """Either "cpu" or "cuda"."""
    device = choose_device(options.device).type
    if device == "cpu" and options.device == "auto" and not config.model.is_tiny:
        raise SettingsError(
            f"{config.name} is the full-size PI0.5, and torch {torch.__version__} finds no GPU here.",
            "`robostage doctor` says why. Use pi05_tiny on a CPU, or insist with --device cpu.",
        )
    return device


def check_batch(config: TrainConfig, processes: int) -> None:
    if config.batch_size % processes:
        fitting = processes * max(config.batch_size // processes, 1)
        raise SettingsError(
            f"--batch-size is {config.batch_size}, which {processes} processes cannot share evenly.",
            f"Use a multiple of {processes}, such as {fitting}.",
        )


def check_inputs(config: TrainConfig, options: RunOptions, demos: Demonstrations, statistics: Statistics) -> Inputs:
    run_dir = run_folder(options.project_root, config.name, options.exp_name)
    saved = checkpoint_to_resume(run_dir, options.overwrite)
    recorded_dataset = saved.identity["dataset"] if saved else None
    if saved is not None:
        demos = demos.with_recorded_prompts(saved.identity["dataset"])
        require_same_videos(saved, demos)
    config = _fitted_warmup(replace(config, data=demos.config), options, saved.config if saved else None)
    base = _base_weights(config, options, run_dir, resumable=saved is not None)
    found = (tokenizer_beside(saved.path) if saved else None) or (tokenizer_beside(base.file.parent) if base else None)
    tokenizer = load_tokenizer(config.model, options.tokenizer or found)
    held_out, narrows = None, None
    if saved is not None and config.data.exclude_episodes:
        statistics, held_out = saved.statistics(), recorded_held_out(saved, demos)
        narrows = saved if saved.config.data.exclude_episodes != config.data.exclude_episodes else None
    loader = Loader(
        demos,
        Transforms(config.data, config.model, statistics, tokenizer),
        batch_size=config.batch_size,
        seed=config.seed,
        eval_speeds=config.eval_speeds,
        held_out_episodes=held_out,
    )
    calibrations = read_calibrations(demos.source.path) if config.data.query_points else None
    objective = objective_class(config.objective_name)(config, loader)
    objective.check_base(base)
    return Inputs(
        config, demos, statistics, tokenizer, loader, base, calibrations, objective, narrows, recorded_dataset
    )


def _base_weights(config: TrainConfig, options: RunOptions, run_dir: Path, resumable: bool) -> BaseWeights | None:
    path = options.pytorch_weight_path
    if path is None:
        if resumable or config.model.is_tiny:
            return None
        raise SettingsError(
            f"{config.name} starts from PI0.5's weights, and none were given.",
            "Name their folder with --pytorch-weight-path (for ablate, --pi05-base; for Make, PI05_BASE).",
        )
    if path.resolve().is_relative_to(run_dir.resolve()):
        raise SettingsError(
            f"The base weights {path} are inside this run's own folder, where old checkpoints are deleted.",
            "Choose another --exp-name, or drop --pytorch-weight-path to resume.",
        )
    return check_base_weights(config.model, Checkpoint.open(path).weights_path if saved_steps(path) else path)


def _sampled_fingerprint(path: Path) -> str:
    """A digest from places all over a file that is too large to read at every start."""
    size, parts = path.stat().st_size, []
    with path.open("rb") as file:
        for place in range(_SAMPLED_PLACES):
            file.seek(size * place // _SAMPLED_PLACES)
            parts.append(file.read(_SAMPLED_BYTES))
    return bytes_fingerprint(str(size).encode(), *parts)
