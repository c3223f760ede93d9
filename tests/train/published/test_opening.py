"""What a folder's files do not tell is asked for, and what cannot be reproduced is refused."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from robostage.core.errors import RobostageError
from robostage.train import Checkpoint
from robostage.train.checkpoint import CheckpointError
from robostage.train.export import ExportError, export_checkpoint
from tests.train.published import folders
from tests.train.published.folders import edited


def answer(folder, error):
    """Write the first answer that an error offers."""
    [offered] = re.findall(r"robostage\.json: (\{.*?\}) (?:if|with)", str(error.value))
    (folder / "robostage.json").write_text(offered)


def test_opening_needs_neither_torch_nor_lerobot(paligemma, tmp_path):
    paths = [folders.lerobot_folder(tmp_path / "a"), folders.droid_folder(tmp_path / "b")]
    code = (
        "import sys; from robostage.train.checkpoint import Checkpoint\n"
        "print([Checkpoint.open(path).statistics().actions.width for path in sys.argv[1:]])\n"
        "assert not {'torch', 'lerobot'} & sys.modules.keys()"
    )
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True) == "[7, 8]\n"


def test_lerobots_version_is_read_from_the_trainers_config_or_asked_for(paligemma, tmp_path):
    folder = folders.as_before_lerobot_05(folders.lerobot_folder(tmp_path), has_train_config=False)
    with pytest.raises(CheckpointError, match="state is padded") as error:
        Checkpoint.open(folder)
    (folder / "train_config.json").write_text('{"cudnn_deterministic": false}')
    assert Checkpoint.open(folder).config.data.prompt_state_width == 0
    (folder / "train_config.json").unlink()
    answer(folder, error)
    assert Checkpoint.open(folder).config.data.prompt_state_width == 32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda steps: steps.insert(1, {"registry_name": "image_crop", "config": {}}), "'image_crop' is unknown"),
        (lambda steps: steps.insert(1, {"class": "mine.Step", "config": {}}), "'mine.Step' is unknown"),
        (lambda steps: steps.insert(3, steps.pop(4)), "out of its usual order"),
        (lambda steps: steps[4]["config"].update(bins=128), "unknown setting 'bins'"),
        (lambda steps: steps.pop(4), "its prompt is not PI0.5's"),
        (lambda steps: steps[2]["config"].update(enabled=True), "only one of"),
        (lambda steps: steps[3]["config"]["norm_map"].update(VISUAL="MEAN_STD"), "normalises the pixels"),
        (lambda steps: steps[3].update(state_file="gone.safetensors"), "gone.safetensors cannot be read"),
        (lambda steps: steps[5]["config"].update(tokenizer_name="gpt2"), "may not be PaliGemma's"),
        (lambda steps: steps.append(3), "is damaged"),
    ],
)
def test_a_pipeline_that_we_cannot_reproduce_is_refused(change, message, paligemma, tmp_path):
    with edited(folders.lerobot_folder(tmp_path) / "policy_preprocessor.json") as pipeline:
        change(pipeline["steps"])
    with pytest.raises(CheckpointError, match=message) as error:
        Checkpoint.open(tmp_path)
    assert str(tmp_path) in error.value.problem and error.value.remedy


def test_another_openpi_policy_is_asked_about(tmp_path):
    folder = folders.openpi_folder(tmp_path, "me/my_robot", rows=folders.random_rows(6, 6))
    with pytest.raises(CheckpointError, match=r"state is in the prompt.*cameras.*DeltaActions") as error:
        Checkpoint.open(folder)
    answer(folder, error)
    with edited(folder / "robostage.json") as notes:
        notes["relative_columns"] = [0, 1, 2, 3, 4]
    config = Checkpoint.open(folder).config
    assert config.model.state_input and config.data.robot.relative_columns == (0, 1, 2, 3, 4)


def test_droids_joint_positions_are_not_taken_for_velocities(tmp_path):
    folder = folders.droid_folder(tmp_path / "pi05_droid_jointpos")
    with pytest.raises(CheckpointError, match="DeltaActions"):
        Checkpoint.open(folder)
    (folder / "robostage.json").write_text(json.dumps({"relative_columns": list(range(7))}))
    data = Checkpoint.open(folder).config.data
    assert (data.action_space, data.relative_actions, data.joint_velocities) == ("absolute", True, False)


def test_folders_that_are_no_policy_say_why(tmp_path):
    with pytest.raises(CheckpointError, match="flipped joints"):
        Checkpoint.open(folders.openpi_folder(tmp_path / "aloha", "trossen", 50, folders.random_rows(14, 14)))

    folder = folders.openpi_folder(tmp_path / "libero")
    with pytest.raises(ExportError, match="already in openpi's layout"):
        export_checkpoint(folder, tmp_path / "out")
    weights = load_file(folder / "model.safetensors")
    save_file({key: value.clone() for key, value in weights.items() if ".dense." not in key}, tmp_path / "pi0")
    (tmp_path / "pi0").replace(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"is not PI0\.5"):
        Checkpoint.open(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(RobostageError, match="cut short"):
        Checkpoint.open(folder)
    shutil.rmtree(folder / "assets")
    with pytest.raises(CheckpointError, match="leaves assets/ behind"):
        Checkpoint.open(folder)
