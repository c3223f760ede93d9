"""Every check that can be made before the model is built, so that a mistake costs seconds."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from robostage.core.devices import choose_device
from robostage.core.errors import SettingsError
from robostage.core.fingerprints import bytes_fingerprint, to_jsonable
from robostage.core.outputs import require_same_settings
from robostage.train.checkpoint import Checkpoint, migrations, saved_steps
from robostage.train.checkpoint.episode_record import listed_held_out, recorded_held_out, require_same_videos
from robostage.train.checkpoint.published import tokenizer_beside
from robostage.train.configs import TrainConfig
from robostage.train.configs.options import RunOptions
from robostage.train.configs.presets import find_preset
from robostage.train.data import Demonstrations, Loader, Statistics, Transforms
from robostage.train.data.profiles import examples_fingerprint
from robostage.train.model import BaseWeights, check_base_weights
from robostage.train.model.config import STAND_IN
from robostage.train.objectives import objective_class
from robostage.train.objectives.base import Objective
from robostage.train.objectives.preference import LOSS_VERSION
from robostage.train.tokenizer import Tokenizer, load_tokenizer
from robostage.train.tracks import CalibrationSet, read_calibrations
from robostage.train.training.run_data import RunData

_SAMPLED_PLACES, _SAMPLED_BYTES = 64, 4096
_BETA_OF_THE_LOOSE_CAP = 10  # the default while errors were in other units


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

    def identity(self) -> dict[str, Any]:
        """What makes this the same run as one that saved a checkpoint."""
        digests = {
            "dataset": self.demos.fingerprint(),
            "statistics": self.statistics.fingerprint(),
            "tokenizer": self.tokenizer.fingerprint(),
            "base_weights": self.base and _sampled_fingerprint(self.base.file),
        }
        if self.config.data.max_speed:
            digests["speed_profiles"] = examples_fingerprint(self.demos)
        return to_jsonable(self.config.learning_settings() | digests | self.objective.identity())

    def require_same_run(self, checkpoint: Checkpoint) -> list[str]:
        """Raise unless this continues the run of `checkpoint`. Return what the user should know of any change."""
        data, dataset, identity = checkpoint.config.data, dict(checkpoint.identity["dataset"]), self.identity()
        notes: list[str] = []
        if checkpoint.from_first_release:
            data, dataset, notes = migrations.corrected_run(data, dataset, self.demos)
        if migrations.has_guessed_parts(data) and (robot := self.config.data.robot):
            # `open_run_data` has kept them, or has said that they are corrected.
            data = replace(data, robot=robot, action_space=robot.action_space, gripper_columns=robot.gripper_columns)
        if (now := self.config.data).excluded and now.excluded != data.excluded:
            # `check_inputs` has compared the other episodes one by one.
            data = replace(data, exclude_episodes=now.exclude_episodes, selection=now.selection)
            dataset = identity["dataset"]
            notes.append("The run goes on without the excluded episodes, with its own statistics and a new order.")
        config = checkpoint.config
        is_loosely_capped = LOSS_VERSION in identity and LOSS_VERSION not in checkpoint.identity
        if is_loosely_capped and config.pairs.beta == _BETA_OF_THE_LOOSE_CAP:
            config = config.updated({"pairs": {"beta": self.config.pairs.beta}})
        # Settings are read back through the config, so that one added since the save counts as its default.
        saved = {**checkpoint.identity, **replace(config, data=data).learning_settings(), "dataset": dataset}
        if is_loosely_capped:
            saved[LOSS_VERSION] = identity[LOSS_VERSION]
            notes.append(
                "The run began with a preference loss whose cap was far too loose. It goes on with the corrected one, "
                f"and a beta of {self.config.pairs.beta:g}. Starting again is likely to give a better policy."
            )
        if identity["base_weights"] is None:
            saved["base_weights"] = None  # a run that has begun has no more need of them
        remedy = (
            "It cannot be resumed like this. Undo the change, choose another --exp-name or --project-root, or start "
            "again with --overwrite (for ablate, --train-mode overwrite)."
        )
        require_same_settings(checkpoint.path, saved, identity, remedy)
        return notes

    def notes(self) -> list[str]:
        """What the user should know of this run before it starts."""
        config, base, split = self.config, self.base, self.loader.split
        twins = _twins(self.demos)
        notes = [
            f"Data: {self.demos.describe()}",
            f"Episodes held out: {len(split.held_out)}. Speed integration: {config.model.speed_integration}. "
            f"State input: {'on' if config.model.state_input else 'off'}.",
            *([f"{twins} episodes repeat others. None is held out while its twin is trained on."] if twins else []),
            *([f"Speed of the retimed data: {self.loader.data_speeds.describe()}"] if config.data.retimes else []),
            *self.objective.notes(),
            _describe_warmup(config),
            *(f"Warning: {warning}" for warning in self.loader.warnings),
        ]
        if config.model.is_stand_in:
            notes.append(f"{config.name} is {STAND_IN}.")
        if len(config.data.speeds) > 1 and config.model.speed_integration == "none":
            notes.append("Warning: the samples have several speeds, and no --data.speed-integration tells the model.")
        if len(set(config.model.speed_limits or ())) > 1 and len(config.data.speeds) == 1:
            notes.append("Warning: the soft prompt has several speeds, and --data.online-sliding-speeds does not.")
        if base is not None:
            notes.append(f"Base weights: {base.file} ({base.layout} layout)")
            for names, fate in ((base.fresh, "Not in that file, so fresh"), (base.dropped, "In that file, but unused")):
                if names:
                    notes.append(f"{fate}: {', '.join(sorted({name.split('.')[0] for name in names}))}")
        return notes


def _describe_warmup(config: TrainConfig) -> str:
    warmup, steps = config.lr_schedule.warmup_steps, config.num_train_steps
    usual = (find_preset(config.preset_name) or config).lr_schedule.warmup_steps
    if warmup >= steps:
        return f"Warning: the run's {steps} steps end within its warm-up of {warmup} (--lr-schedule.warmup-steps)."
    changed = "" if usual == warmup else f", in place of the config's {usual}"
    return f"Warm-up: {warmup} of {steps} steps{changed}."


def training_device(config: TrainConfig, options: RunOptions) -> str:
    """Either "cpu" or "cuda"."""
    device = choose_device(options.device).type
    if device == "cpu" and options.device == "auto" and config.model.is_large:
        raise SettingsError(
            f"{config.name} is the full-size PI0.5, and torch {torch.__version__} finds no GPU here.",
            "`robostage doctor` says why. Use pi05_tiny on a CPU, or insist with --device cpu.",
        )
    return device


def _twins(demos: Demonstrations) -> int:
    return len(demos.episodes) - len(set(demos.motions().values()))


def check_batch(config: TrainConfig, processes: int) -> None:
    if config.batch_size % processes:
        fitting = processes * max(config.batch_size // processes, 1)
        raise SettingsError(
            f"--batch-size is {config.batch_size}, which {processes} processes cannot share evenly.",
            f"Use a multiple of {processes}, such as {fitting}.",
        )


def check_inputs(data: RunData, options: RunOptions, statistics: Statistics) -> Inputs:
    config, demos, saved, base = replace(data.config, data=data.demos.config), data.demos, data.resumed, None
    if saved is not None:
        require_same_videos(saved, demos)
    if path := options.pytorch_weight_path:
        base = check_base_weights(config.model, Checkpoint.open(path).weights_path if saved_steps(path) else path)
    found = (tokenizer_beside(saved.path) if saved else None) or (tokenizer_beside(base.file.parent) if base else None)
    tokenizer = load_tokenizer(config.model, options.tokenizer or found)
    held_out = recorded_held_out(saved, demos) if saved and config.data.excluded else None
    if saved and held_out is None and _twins(demos):
        held_out = listed_held_out(saved, demos)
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
    return Inputs(config, demos, statistics, tokenizer, loader, base, calibrations, objective)


def _sampled_fingerprint(path: Path) -> str:
    """A digest from places all over a file that is too large to read at every start."""
    size, parts = path.stat().st_size, []
    with path.open("rb") as file:
        for place in range(_SAMPLED_PLACES):
            file.seek(size * place // _SAMPLED_PLACES)
            parts.append(file.read(_SAMPLED_BYTES))
    return bytes_fingerprint(str(size).encode(), *parts)
