"""Which checkpoints fit which layout, and the weights under their published names."""

import math
from pathlib import Path

import torch

from robostage.core.errors import RobostageError, SettingsError, choices_hint
from robostage.core.files import atomic_folder, write_json
from robostage.core.progress import say
from robostage.core.robot.speeds import as_speed, settled, stored_speed
from robostage.train.checkpoint import STATISTICS_FILE, Checkpoint
from robostage.train.checkpoint.files import NOTES_FILE
from robostage.train.checkpoint.published import NOTES_VERSION
from robostage.train.export.lerobot_files import exported_dtype, write_lerobot_files
from robostage.train.export.plugin_files import write_plugin_files
from robostage.train.model import BaseWeights, Pi05Config
from robostage.train.model.config import STAND_IN, WEIGHTS_FILE
from robostage.train.model.pi05 import layouts
from robostage.train.model.weight_files import require_disk_space, write_tensors
from robostage.train.model.weights import empty_model

FORMATS = ("lerobot", "lerobot-plugin", "openpi")
# What `Checkpoint.open` needs of the data's settings to run an export as it ran here. None of them is a path.
_DATA_SETTINGS = (
    *("cameras", "state_column", "state_dims", "default_prompt", "image_resize", "prompt_state_width"),
    *("robot", "action_space", "gripper_columns", "action_limit", "joint_velocities"),
    *("online_sliding_speeds", "speed_range", "max_speed"),
)


class ExportError(RobostageError):
    """The other library could not give the same actions from this checkpoint, or the folder cannot be written."""


def export_checkpoint(
    checkpoint: str | Path,
    out: str | Path,
    *,
    format: str = "lerobot",
    speed: float | str | None = None,
    device: str = "auto",
    dataset: str | Path | None = None,
) -> Path:
    """Write a run's newest step, or the step given, to the new folder `out`, and return its absolute path.

    For lerobot, `speed` goes into tasks whose text names none, and `device` is where its processors put a batch.
    For the plugin, `dataset` is where the demonstrations of an earlier release's run now are, to measure their steps.
    """
    if format not in FORMATS:
        raise SettingsError(f"Unknown format {format!r}.", choices_hint(format, FORMATS))
    opened, out = Checkpoint.open(checkpoint), Path(out).expanduser().resolve()
    config = opened.config
    if opened.published:
        raise ExportError(
            f"{opened.path} is already in {config.name}'s layout, and only our own checkpoints are exported.",
            "Use it as it is, or export a run that was fine-tuned from it.",
        )
    if format == "openpi" and config.model.state_input and config.data.prompt_state_width:
        raise ExportError(
            f"openpi cannot run {opened.path}: its prompt pads the state, as that of lerobot before 0.5 did.",
            "Use --format lerobot or `robostage train serve`.",
        )
    for_plugin = format == "lerobot-plugin"
    if not for_plugin:
        _require_published_model(opened)
    if speed is not None and (format == "openpi" or config.model.speed_integration == "none"):
        raise SettingsError("--speed works only for lerobot, and only with a policy that takes one.", "Leave it out.")
    told = settled(as_speed(1.0 if speed is None else speed), config.data.max_speed)
    config.model.check_speed(told)
    weights = opened.weights()

    with atomic_folder(out) as folder:
        if for_plugin:
            write_plugin_files(opened, folder, stored_speed(told), dataset)
        elif format == "lerobot":
            write_lerobot_files(opened, folder, out, told, device)
        else:
            _write_openpi_files(opened, folder)
        origin = {
            "format_version": NOTES_VERSION,
            "config": config.name,
            "step": opened.step,
            "speed_integration": config.model.speed_integration,
            "speeds": config.data.speeds,
            "controller": opened.controller,
            "model": config.model.to_dict(),
            "data": {name: config.data.to_dict()[name] for name in _DATA_SETTINGS},
        }
        write_json(folder / NOTES_FILE, origin)
        if isinstance(config.model, Pi05Config) and not for_plugin:
            _write_weights(config.model, weights, folder, layouts.LEROBOT_PREFIX if format == "lerobot" else "")
    if format == "openpi" and config.model.speed_integration == "text":
        say(f"openpi does not add the speed. Write prompts as {opened.tokenizer().prompt('<task>', 1.5)!r}.")
    return out


def _require_published_model(checkpoint: Checkpoint) -> None:
    model = checkpoint.config.model
    is_pi05 = isinstance(model, Pi05Config) and model.prediction == "velocity" and not model.vision.stem_widths
    obstacles = {
        f"it is {STAND_IN}": model.is_stand_in,
        f"its speed enters by {model.speed_integration}": model.speed_integration not in ("none", "text"),
        "its actions are relative to the state, which they would not add back": checkpoint.config.data.relative_actions,
        "it reads point tracks": checkpoint.config.data.query_points or model.track_head_dim > 0,
        "its layers differ from the published ones": not is_pi05,
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        raise ExportError(
            f"Neither lerobot's own PI0.5 nor openpi's can run {checkpoint.path}: {reason}.",
            "Use --format lerobot-plugin or `robostage train serve`, which take any checkpoint."
            + " For their own PI0.5, train with --data.no-relative-actions." * ("relative" in reason),
        )


def _write_openpi_files(checkpoint: Checkpoint, folder: Path) -> None:
    model = checkpoint.config.model
    settings = {
        "action_dim": model.action_dim,
        "action_horizon": model.action_horizon,
        "paligemma_variant": "gemma_2b",
        "action_expert_variant": "gemma_300m",
        "precision": exported_dtype(checkpoint),
        "pi05": True,
        "discrete_state_input": model.state_input,
        "max_token_len": model.max_tokens,
    }
    write_json(folder / "config.json", settings)
    assets = folder / "assets" / (checkpoint.config.data.asset_id or checkpoint.config.name)
    checkpoint.statistics().save(assets / STATISTICS_FILE)


def _write_weights(config: Pi05Config, weights: BaseWeights, folder: Path, prefix: str) -> None:
    # Both libraries insist on weights that no action depends on. Zeros in bf16 satisfy them at the least cost.
    unread = layouts.unread_shapes(empty_model(config)) | {
        layouts.EXPERT_HEAD: (config.vocab_size, config.expert_width)
    }
    needed = weights.merged_bytes + 2 * sum(map(math.prod, unread.values()))
    require_disk_space(folder.parent, needed, "Free some space, or choose another folder.", ExportError)
    say(f"Writing {needed / 1e9:.1f} GB of weights")
    tensors = {str(layouts.published_name(name)): tensor for name, tensor in weights.tensors()}
    # openpi's strict loader wants exactly one of two tied tensors, and lerobot's looks for this one.
    tensors[layouts.LANGUAGE_HEAD] = tensors.pop(layouts.WORD_EMBEDDING)
    tensors |= {key: torch.zeros(shape, dtype=torch.bfloat16) for key, shape in unread.items()}
    write_tensors(folder / WEIGHTS_FILE, {prefix + key: tensor for key, tensor in tensors.items()})
