"""Checks of the data against the model that need no weights, so that they come before the model loads."""

from collections.abc import Iterable

import numpy as np

from robostage.core.errors import DatasetError, SettingsError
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
    widths = (transforms.state_dim, transforms.action_dim)
    if widths != (demos.state_dim, demos.action_dim):
        raise DatasetError(
            f"The statistics are for states and actions of widths {widths}, and those of {demos.source.path} are "
            f"{(demos.state_dim, demos.action_dim)}.",
            "Make them again with `robostage train norm-stats --force`.",
        )


def check_prompts(demos: Demonstrations, transforms: Transforms, speeds: Iterable[float]) -> list[int]:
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


def state_warnings(demos: Demonstrations, transforms: Transforms) -> list[str]:
    if demos.config.action_space != "absolute" or transforms.model.state_input:
        return []
    return [
        "The actions are absolute targets, and the model does not read the robot's state, so it must guess where the "
        "joints are from the images alone. Add --model.state-input, or use the config pi05."
    ]


def scale_warnings(demos: Demonstrations, transforms: Transforms) -> list[str]:
    """A line for each action column whose targets would dwarf the rest of the loss."""
    config, statistics = demos.config, transforms.statistics.actions
    actions = np.concatenate([episode.actions for episode in demos.episodes])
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


def wrapping_warnings(demos: Demonstrations) -> list[str]:
    """A line for each absolute column that looks like an angle and jumps by a turn, which interpolation would cross."""
    config = demos.config
    if config.action_space != "absolute" or config.speeds == (1,):
        return []
    largest = np.max([np.abs(episode.actions).max(axis=0) for episode in demos.episodes], axis=0)
    jumps = np.max([np.abs(np.diff(e.actions, axis=0)).max(axis=0, initial=0) for e in demos.episodes], axis=0)
    return [
        f"Action column {column} jumps by {jumps[column]:.3g} in one step, as an angle does where it wraps. Retiming "
        "interpolates through such a jump: unwrap the column, or list it in --data.gripper-columns to have it copied."
        for column in np.flatnonzero((jumps > 1.5 * np.pi) & (largest <= 2.01 * np.pi))
        if column not in (config.gripper_columns or ())
    ]
