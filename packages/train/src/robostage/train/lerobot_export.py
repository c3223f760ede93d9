"""A copy of one of lerobot's own policies, trained at 1x, that the plugin runs with its chunks resampled."""

import shutil
from pathlib import Path

from robostage.core import open_dataset
from robostage.core.errors import SettingsError
from robostage.core.files import atomic_folder, read_json, write_json
from robostage.core.progress import say
from robostage.core.retime.chunks import check_resampled_speed
from robostage.core.retime.dataset import DatasetRetimer, RetimingChoices
from robostage.core.robot.speeds import as_speed

_TYPES = ("act", "diffusion", "smolvla")
_CONFIG_FILE, _STATE, _ACTION = "config.json", "observation.state", "action"


def is_lerobots_own(folder: Path) -> bool:
    return (file := folder / _CONFIG_FILE).is_file() and read_json(file).get("type") in _TYPES


def export_resampling(folder: Path, out: Path, dataset: str | Path | None, speed: float | str | None) -> Path:
    """`dataset` has the demonstrations, which tell what the actions mean and how far a step may go."""
    config, told = read_json(folder / _CONFIG_FILE), check_resampled_speed(as_speed(speed or 1))
    if dataset is None:
        raise SettingsError(f"{folder} does not describe its robot.", "Give its demonstrations with --repo-id.")
    if not (folder / "policy_preprocessor.json").is_file():
        raise SettingsError(f"{folder} has no processors.", "Run lerobot's migrate_policy_normalization on it first.")
    source = open_dataset(dataset)
    source.require_columns([_STATE, _ACTION])
    features = config["input_features"] | config["output_features"]
    for key in (_STATE, _ACTION):
        if features.get(key, {}).get("shape") != [source.width(key)]:
            raise SettingsError(f"{folder} and {source.path} differ in {key}.", "Give the policy's own dataset.")
    retimer = DatasetRetimer(source, RetimingChoices(None, _STATE, _ACTION))
    say(f"Actions: {retimer.robot.describe()}.")
    changes = {"type": f"{config['type']}_speed", "resample_chunks": True, "speed": told}
    changes |= {"robot": retimer.robot.to_dict(), "action_limit": retimer.settings.action_limit}
    with atomic_folder(out := out.expanduser().resolve()) as partial:
        shutil.copytree(folder, partial, dirs_exist_ok=True, ignore=shutil.ignore_patterns("train_config.json", ".*"))
        write_json(partial / _CONFIG_FILE, config | changes)
    return out
