"""Checks of the data against the model that need no weights, so that they come before the model loads."""

from collections.abc import Iterable

import numpy as np

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.robot.speeds import Speed
from robostage.train.data.config import DataConfig
from robostage.train.data.conventions import ungripped_warnings
from robostage.train.data.demonstrations import Demonstrations
from robostage.train.data.points import POINT_DIM
from robostage.train.data.transforms import Transforms
from robostage.train.tokenizer import TokenizerError

_ALARMING_TARGET = 100.0


def check_model_fits(demos: Demonstrations, transforms: Transforms) -> None:
    data, model = demos.config, transforms.model
    if data.shared_prefix and model.speed_integration != "modulation":
        raise SettingsError(
            f"A shared prefix needs a prefix that is the same at every speed, which {model.speed_integration!r} "
            "conditioning does not train.",
            "Add --data.speed-integration modulation, or drop --data.shared-prefix.",
        )
    if model.track_head_dim != (width := POINT_DIM if data.include_track_targets else 0):
        raise SettingsError(
            f"The track head does not fit the data's track targets: expected {model.track_head_dim} numbers a step, "
            f"actual {width}.",
            f"A config has both data.include_track_targets and a model.track_head_dim of {POINT_DIM}, or neither.",
        )
    data.require("image_resize", data.image_resize != "lerobot_0.4", "lerobot in training, whose bars are black")
    widths = (transforms.state_dim, transforms.action_dim)
    if widths != (demos.state_dim, demos.action_dim):
        raise DatasetError(
            f"The statistics are for states and actions of widths {widths}, and those of {demos.source.path} are "
            f"{(demos.state_dim, demos.action_dim)}.",
            "Make them again with `robostage train norm-stats --force`.",
        )


def longest_speeds(config: DataConfig) -> tuple[Speed, ...]:
    """Speeds among which is the one that takes the most tokens to spell."""
    between = map(config.speed_at, (0.9, 0.97, 0.99)) if config.speed_range else ()
    return (*config.speeds, *between, *(map(config.draw_speed, (0.2, 0.23, 0.24, 0.4)) if config.max_speed else ()))


def check_prompts(demos: Demonstrations, transforms: Transforms, speeds: Iterable[Speed]) -> list[int]:
    """The most tokens that each episode's prompt can take at any of `speeds`, or an error if that is too many."""
    examples = {episode.prompt: episode.number for episode in reversed(demos.episodes)}
    speeds, lengths = set(speeds), {}
    for prompt, number in examples.items():
        try:
            lengths[prompt] = transforms.longest_encoding(prompt, speeds)
        except TokenizerError as error:
            where = f"In episode {number} of {demos.source.path}"
            raise TokenizerError(f"{where}: {error.problem}", error.remedy) from None
    return [lengths[episode.prompt] for episode in demos.episodes]


def meaning_warnings(demos: Demonstrations, transforms: Transforms) -> list[str]:
    """Where the data, or the model, does not fit what the actions are taken to mean."""
    return ungripped_warnings(demos.config.robot) + _state_warnings(demos, transforms)


def _state_warnings(demos: Demonstrations, transforms: Transforms) -> list[str]:
    if demos.config.action_space != "absolute" or transforms.model.state_input or transforms.relative:
        return []
    return [
        "The actions are absolute targets, and the model does not read the robot's state, so it must guess where the "
        "joints are from the images alone. Add --model.state-input, or use the config pi05."
    ]


def scale_warnings(demos: Demonstrations, transforms: Transforms) -> list[str]:
    """A line for each action column whose targets would dwarf the rest of the loss."""
    config, statistics = demos.config, transforms.statistics.actions
    states, actions = demos.recording().states, demos.recording().actions
    actions = actions - transforms.origins(states, actions)
    extremes = np.stack([actions.min(axis=0), actions.max(axis=0)])
    if config.action_space == "delta":
        scales = np.array([min(config.speeds), max(config.speeds)])[:, None, None].repeat(demos.action_dim, axis=2)
        scales[..., list(config.gripper_columns or ())] = 1
        extremes = np.concatenate(scales * extremes)
    largest = np.abs(statistics.normalize(extremes)).max(axis=0)
    return [
        f"Action column {column} reaches {largest[column]:.3g} once normalised, since its q01 is "
        f"{statistics.q01[column]:.3g} and its q99 {statistics.q99[column]:.3g}. Such targets can swamp the loss: "
        "widen that range in norm_stats.json, or leave out the episodes that exceed it."
        for column in np.flatnonzero(largest > _ALARMING_TARGET)
    ]
