"""A PI0.5 policy as lerobot's `save_pretrained` writes it, with its processors. lerobot is not imported."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from robostage.core.files import read_json, refuse_lfs_pointer
from robostage.train.checkpoint.files import CheckpointError
from robostage.train.checkpoint.published import (
    ONLY_WEIGHTS,
    Changes,
    Notes,
    Published,
    action_settings,
    published_config,
    tokenizer_beside,
    understood,
)
from robostage.train.data.statistics import LerobotStatistics, Statistics
from robostage.train.tokenizer import TOKENIZER_FILE

_STATE, _ACTION = "observation.state", "action"
_PREPROCESSOR, _POSTPROCESSOR = "policy_preprocessor.json", "policy_postprocessor.json"
_RENAME, _RELATIVE, _ABSOLUTE = (
    f"{name}_processor" for name in ("rename_observations", "relative_actions", "absolute_actions")
)
_NORMALIZE, _UNNORMALIZE, _TOKENIZE = "normalizer_processor", "unnormalizer_processor", "tokenizer_processor"
_STATE_IN_PROMPT = "pi05_prepare_state_tokenizer_processor_step"
_EARLIER_NAMES = {"delta_actions_processor": _RELATIVE}  # of lerobot 0.5.1
_WITHOUT_EFFECT = ("to_batch_processor", "device_processor")
_NORMALIZER_SETTINGS = {"eps", "features", "norm_map", "normalize_observation_keys"}
# The steps that are reproduced here, in the order in which they are, each with the settings that it may have.
_STEPS = {
    _PREPROCESSOR: {
        _RENAME: {"rename_map"},
        _RELATIVE: {"enabled", "exclude_joints", "action_names"},
        _NORMALIZE: _NORMALIZER_SETTINGS,
        _STATE_IN_PROMPT: {"max_state_dim", "task_key"},
        _TOKENIZE: {"tokenizer_name", "max_length", "task_key", "padding", "padding_side", "truncation"},
    },
    _POSTPROCESSOR: {_UNNORMALIZE: _NORMALIZER_SETTINGS, _ABSOLUTE: {"enabled"}},
}
_RANGES = {"QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90"), "MIN_MAX": ("min", "max")}
_FIXED_SETTINGS = {"type": "pi05", "min_period": 4e-3, "max_period": 4.0}
_USE_LEROBOT = f"Run this policy with lerobot itself. {ONLY_WEIGHTS}"


@dataclass(frozen=True)
class _Step:
    settings: Mapping[str, Any] = field(default_factory=dict)
    vectors: Mapping[str, np.ndarray] = field(default_factory=dict)

    def has_statistics(self, key: str) -> bool:
        return any(name.rpartition(".")[0] == key for name in self.vectors)

    def mode(self, kind: str, key: str) -> str:
        """As in lerobot, a feature that the step does not list or has no statistics for passes unchanged."""
        only = self.settings.get("normalize_observation_keys")
        is_listed = key == _ACTION or (key in self.settings.get("features", ()) and (only is None or key in only))
        return self.settings["norm_map"].get(kind, "IDENTITY") if is_listed and self.has_statistics(key) else "IDENTITY"


def read_lerobot(folder: Path) -> Published | None:
    """None for another layout, and for a base, whose processors have no statistics."""
    if not (folder / _PREPROCESSOR).is_file():
        return None
    with understood(folder / _PREPROCESSOR):
        if not any("state_file" in step for step in read_json(folder / _PREPROCESSOR)["steps"]):
            return None
    notes, stored = Notes.read(folder), _read_config(folder / "config.json")
    steps = _read_steps(folder / _PREPROCESSOR) | _read_steps(folder / _POSTPROCESSOR)
    with understood(folder):
        _check_prompt(notes, steps)
        inputs, outputs = stored["input_features"], stored["output_features"]
        statistics = Statistics(
            _statistics(steps[_NORMALIZE], "STATE", _STATE, inputs),
            _statistics(steps[_UNNORMALIZE], "ACTION", _ACTION, outputs),
        )
        original = {new: old for old, new in steps.get(_RENAME, _Step()).settings.get("rename_map", {}).items()}
        cameras = _cameras(notes, inputs, original, steps[_NORMALIZE])
        model = {
            "action_horizon": stored["chunk_size"],
            "sampling_steps": stored["num_inference_steps"],
            "max_tokens": steps[_TOKENIZE].settings["max_length"],
            "state_input": _STATE_IN_PROMPT in steps,
        }
        data = {"cameras": tuple(cameras), "state_column": original.get(_STATE, _STATE)}
        data |= _actions(folder, stored, steps, statistics) | _version_settings(notes, stored)
    config = published_config("lerobot", notes, model, data)
    square = (config.model.image_size,) * 2
    return Published(config, statistics, {name: cameras.get(name, square) for name in config.data.cameras or ()})


def _read_config(file: Path) -> Mapping[str, Any]:
    with understood(file):
        stored = read_json(file)
        for name, value in _FIXED_SETTINGS.items():
            if stored.get(name, value) != value:
                raise CheckpointError(f"In {file}, `{name}` is {stored[name]!r}, and not {value!r}.", _USE_LEROBOT)
    return stored


def _read_steps(file: Path) -> dict[str, _Step]:
    known, steps = _STEPS[file.name], {}
    may_follow = list(known)
    with understood(file):
        for step in read_json(file)["steps"]:
            name, settings = step.get("registry_name") or step["class"], step.get("config") or {}
            name = _EARLIER_NAMES.get(name, name)
            if name in _WITHOUT_EFFECT:
                continue
            if name not in may_follow or not settings.keys() <= known[name]:
                fault = "is out of its usual order" if name in known else "is unknown to robostage"
                if name in may_follow:
                    fault = f"has the unknown setting {min(settings.keys() - known[name])!r}"
                raise CheckpointError(f"In {file}, the step {name!r} {fault}, and may change actions.", _USE_LEROBOT)
            may_follow = may_follow[may_follow.index(name) + 1 :]
            steps[name] = _Step(settings, _vectors(file.parent / step["state_file"]) if "state_file" in step else {})
    return steps


def _vectors(file: Path) -> dict[str, np.ndarray]:
    try:
        refuse_lfs_pointer(file)
        return {name: vector.astype(np.float64) for name, vector in load_file(file).items()}
    except (OSError, SafetensorError, TypeError) as error:
        problem = f"The statistics in {file} cannot be read: {error}."
        raise CheckpointError(problem, "Download the whole folder again.") from error


def _check_prompt(notes: Notes, steps: Mapping[str, _Step]) -> None:
    """An export's tokenizer adds the speed's sentence and the closing newline, and its notes say so."""
    folder, name = notes.path.parent, steps[_TOKENIZE].settings.get("tokenizer_name")
    if notes.is_export:
        return
    if _STATE_IN_PROMPT not in steps:
        problem = f"{folder / _PREPROCESSOR} lacks the step {_STATE_IN_PROMPT!r}, so its prompt is not PI0.5's."
        raise CheckpointError(problem, _USE_LEROBOT)
    if name is not None and "paligemma" not in name.lower() and tokenizer_beside(folder) is None:
        raise CheckpointError(
            f"{folder / _PREPROCESSOR} names the tokenizer {name!r}, which may not be PaliGemma's.",
            f"Put its SentencePiece model in the folder, as {TOKENIZER_FILE}. If it is a robostage export's, also copy "
            f"that export's {notes.path.name}, which tells of the speed's sentence. {ONLY_WEIGHTS}",
        )


def _statistics(step: _Step, kind: str, key: str, features: Mapping[str, Any]) -> LerobotStatistics:
    mode, own = step.mode(kind, key), {name.removeprefix(f"{key}."): value for name, value in step.vectors.items()}
    if mode == "IDENTITY":
        width = len(own["mean"]) if "mean" in own else features[key]["shape"][0]
        low, high = -np.ones(width), np.ones(width)
    elif mode == "MEAN_STD":
        low, high = own["mean"] - own["std"], own["mean"] + own["std"]
    else:
        low, high = (own[name] for name in _RANGES[mode])
    vectors = np.array([own.get("mean", (high + low) / 2), own.get("std", (high - low) / 2), low, high])
    if vectors.ndim != 2 or not np.isfinite(vectors).all() or np.any(high < low):
        raise ValueError(f"the statistics of {key} are not rows of finite numbers that rise from low to high")
    return LerobotStatistics(vectors[0], vectors[1], low, high, mode, float(step.settings.get("eps", 1e-8)))


def _cameras(
    notes: Notes, inputs: Mapping[str, Any], original: Mapping[str, str], normalizer: _Step
) -> dict[str, tuple[int, int]]:
    """The cameras that training had, by the dataset's names and in the model's order, with their sizes.

    lerobot masks the slot of a camera that a batch lacks, which equals leaving it out. A config that came from a base
    can list such slots, and the dataset's statistics and the rename map show which were filled.
    """
    slots = [key for key, feature in inputs.items() if feature["type"] == "VISUAL" and ".empty_camera_" not in key]
    if scaled := [key for key in slots if normalizer.mode("VISUAL", key) != "IDENTITY"]:
        problem = f"{notes.path.parent / _PREPROCESSOR} normalises the pixels of {scaled[0]}, which PI0.5 does not."
        raise CheckpointError(problem, _USE_LEROBOT)
    renamed = [key for key in inputs if key in original and inputs[key]["type"] == "VISUAL"]
    filled = [key for key in inputs if key in renamed or (key in slots and normalizer.has_statistics(key))]
    knows_cameras = any(name.startswith("observation.image") for name in normalizer.vectors)
    if renamed and not knows_cameras and not set(slots) <= set(filled) and "cameras" not in notes.data:
        raise notes.question(
            f"The files of {notes.path.parent} do not tell whether training had {min(set(slots) - set(filled))}.",
            ({"data": {"cameras": [original[key] for key in renamed]}}, "with every camera that it had, in order"),
        )
    return {original.get(key, key): (inputs[key]["shape"][-2], inputs[key]["shape"][-1]) for key in filled or slots}


def _actions(folder: Path, stored: Mapping[str, Any], steps: Mapping[str, _Step], statistics: Statistics) -> Changes:
    step, width = steps.get(_RELATIVE, _Step()).settings, statistics.actions.width
    names = step.get("action_names") or stored.get("action_feature_names") or ()
    names = names if len(names) == len(set(names)) == width else ()
    if bool(step.get("enabled")) != bool(steps.get(_ABSOLUTE, _Step()).settings.get("enabled")):
        problem = f"In {folder}, only one of {_PREPROCESSOR} and {_POSTPROCESSOR} takes the actions to be relative."
        raise CheckpointError(problem, _USE_LEROBOT)
    if not step.get("enabled"):
        return action_settings(statistics, names=names)
    words = [word.lower() for word in step.get("exclude_joints") or () if word]
    kept = [place for place, name in enumerate(step.get("action_names") or ()) if any(w in name.lower() for w in words)]
    return action_settings(statistics, [column for column in range(width) if column not in kept], names)


def _version_settings(notes: Notes, stored: Mapping[str, Any]) -> Changes:
    """lerobot 0.5 stopped padding the prompt's state, and changed the bars around an image. No file has its version.

    But 0.5.0 added `cudnn_deterministic` to the trainer's config, and 0.5.1 `use_relative_actions` to the policy's.
    """
    before = {"prompt_state_width": stored.get("max_state_dim", 32), "image_resize": "lerobot_0.4"}
    since = {"prompt_state_width": 0, "image_resize": "lerobot"}
    if "use_relative_actions" in stored or since.keys() <= notes.data.keys():
        return since
    if (trainer := notes.path.with_name("train_config.json")).is_file():
        return since if "cudnn_deterministic" in read_json(trainer) else before
    raise notes.question(
        f"{notes.path.parent} has no {trainer.name}, so nothing tells whether its prompt's state is padded.",
        ({"data": before}, "if lerobot before 0.5 trained it"),
        ({"data": since}, "if a later one did"),
    )
