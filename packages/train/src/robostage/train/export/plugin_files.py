"""The folder that `lerobot_policy_robostage` runs: a whole checkpoint, with the JSON files that lerobot reads first."""

import shutil
from pathlib import Path

from robostage.core.files import write_json
from robostage.train.checkpoint import Checkpoint
from robostage.train.checkpoint.files import (
    CALIBRATION_FILE,
    DESCRIPTION_FILE,
    EPISODES_FILE,
    STATISTICS_FILE,
    TOKENIZER_FOLDER,
)
from robostage.train.checkpoint.migrations import record_robot
from robostage.train.export.lerobot_files import processor_step
from robostage.train.model.config import FROZEN_FILE, WEIGHTS_FILE
from robostage.train.model.weight_files import find_frozen_file, frozen_checksums, read_frozen, require_disk_space

# Whatever else lies in a step's folder is the optimiser's, or the user's own.
_CHECKPOINT_FILES = (DESCRIPTION_FILE, WEIGHTS_FILE, STATISTICS_FILE, EPISODES_FILE, CALIBRATION_FILE)


def write_plugin_files(checkpoint: Checkpoint, folder: Path, speed: float | str, dataset: str | Path | None) -> None:
    """Nothing is converted or merged, so the plugin's actions are those of `Policy`."""
    own = [checkpoint.path / name for name in _CHECKPOINT_FILES] + list(
        checkpoint.path.glob(f"{TOKENIZER_FOLDER}/[!.]*")
    )
    files = {file.relative_to(checkpoint.path): file for file in own if file.is_file()}
    if checksums := frozen_checksums(checkpoint.weights_path):
        files[Path(FROZEN_FILE)] = find_frozen_file(checkpoint.weights_path)
        for _ in read_frozen(checkpoint.weights_path, checksums):
            pass  # reading refuses the weights of another base
    needed = sum(file.stat().st_size for file in files.values())
    require_disk_space(folder.parent, needed, "Free some space, or choose another folder.")
    for place, file in files.items():
        (folder / place).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / place)
    if not (robot := checkpoint.robot(measure=True, dataset=dataset)).is_estimate:
        record_robot(folder / DESCRIPTION_FILE, robot)

    model, data, statistics = checkpoint.config.model, checkpoint.config.data, checkpoint.statistics()
    cameras = data.cameras or ()
    inputs = {
        _camera_key(camera): {"type": "VISUAL", "shape": [3, *checkpoint.camera_sizes[camera]]} for camera in cameras
    }
    if model.state_input or data.relative_actions:
        inputs["observation.state"] = {"type": "STATE", "shape": [statistics.state.width]}
    settings = {
        "type": "robostage",
        "input_features": inputs,
        "output_features": {"action": {"type": "ACTION", "shape": [statistics.actions.width]}},
        "push_to_hub": False,
        "speed": speed,
        "n_action_steps": max(model.action_horizon // 2, 1),
        "cameras": {camera: _camera_key(camera) for camera in cameras},
        "action_feature_names": (data.robot and data.robot.action_names) or None,
        "default_task": checkpoint.prompts[0] if len(checkpoint.prompts) == 1 else None,
    }
    write_json(folder / "config.json", settings)
    # The policy normalises for itself. lerobot's commands insist on finding the steps that they give settings to.
    before = [
        processor_step("rename_observations_processor", rename_map={}),
        processor_step("to_batch_processor"),
        processor_step("device_processor", device="cpu"),
    ]
    for name, steps in (("policy_preprocessor", before), ("policy_postprocessor", before[-1:])):
        write_json(folder / f"{name}.json", {"name": name, "steps": steps})


def _camera_key(camera: str) -> str:
    return camera if camera.startswith("observation.image") else f"observation.images.{camera}"
