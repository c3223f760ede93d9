import dataclasses
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.policies.pi05.modeling_pi05 import PI05Policy, PI05Pytorch
from safetensors.torch import load_model

from benchmarks._pi05_reference import lerobot_sized
from robostage.core.errors import RobostageError
from robostage.train import Checkpoint, Policy
from robostage.train.commands.export import command
from robostage.train.export import ExportError, export_checkpoint
from robostage.train.model import FlowNoise, Pi05Config, build_model
from tests.train.model.support import NARROW, narrow, random_request, scrambled_checkpoint

TEXT = narrow(speed_integration="text")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, libero_dataset):
    return scrambled_checkpoint(tmp_path_factory.mktemp("text"), libero_dataset, TEXT)


@pytest.mark.parametrize(
    "config", [TEXT, dataclasses.replace(TEXT, state_input=True), NARROW], ids=["text", "state", "no speed"]
)
def test_lerobot_loads_an_export_and_gives_the_same_actions(config, libero_dataset, tmp_path, capsys):
    checkpoint, out = scrambled_checkpoint(tmp_path, libero_dataset, config), tmp_path / "exported policy"
    speed_flag = ["--speed", "0.75"] if config.speed_integration == "text" else []
    result = CliRunner().invoke(command, [str(checkpoint), str(out), "--device", "cpu", *speed_flag])
    assert result.exit_code == 0, result.output
    with lerobot_sized(config):
        theirs = PI05Policy.from_pretrained(out)
    assert "All keys loaded successfully" in capsys.readouterr().out
    before, after = make_pre_post_processors(theirs.config, pretrained_path=str(out))

    ours, request = Policy.load(checkpoint), random_request(config.image_size, " put the café_bowl\non  the plate ")
    frame = {"observation.state": torch.from_numpy(request["observation/state"])}
    for camera in ("image", "wrist_image"):
        frame[f"observation.images.{camera}"] = (
            torch.from_numpy(request[f"observation/{camera}"]).permute(2, 0, 1) / 255
        )
    noise = FlowNoise.draw(config, (1,), torch.Generator().manual_seed(4)).actions
    for speed, task in (
        (0.75, request["prompt"]),
        (1.5, ours.transforms.tokenizer.prompt(request["prompt"].strip(), 1.5)),
    ):
        actions = after(theirs.predict_action_chunk(before({**frame, "task": task}), noise=noise))
        np.testing.assert_allclose(actions[0], ours.infer({**request, "speed": speed}, seed=4)["actions"], atol=1e-4)


def test_openpis_folder_loads_strictly_and_can_be_trained_from(checkpoint, tmp_path):
    out, opened = export_checkpoint(checkpoint, tmp_path / "out", format="openpi"), Checkpoint.open(checkpoint)
    with lerobot_sized(TEXT):
        reference = PI05Pytorch(PI05Config(image_resolution=(TEXT.image_size,) * 2, device="cpu"))
    # openpi's version of transformers ties these two, and it loads with this call.
    paligemma = reference.paligemma_with_expert.paligemma
    paligemma.lm_head.weight = paligemma.model.language_model.embed_tokens.weight
    load_model(reference, out / "model.safetensors", strict=True)

    torch.testing.assert_close(build_model(TEXT, out).state_dict(), opened.load_model().state_dict(), atol=0, rtol=0)
    [statistics] = out.glob("assets/**/norm_stats.json")
    assert json.loads(statistics.read_text()) == json.loads(opened.norm_stats_path.read_text())
    assert len({file.stat().st_mode for file in out.rglob("*") if file.is_file()}) == 1


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (Pi05Config.tiny(), "tiny stand-in"),
        (narrow(speed_integration="modulation"), "modulation"),
        (narrow(speed_integration="soft_prompt", soft_prompt_speeds=(0.5, 2)), "soft_prompt"),
    ],
)
def test_a_model_that_they_cannot_run_is_refused(config, reason, libero_dataset, tmp_path):
    with pytest.raises(ExportError, match=reason):
        export_checkpoint(scrambled_checkpoint(tmp_path, libero_dataset, config), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_export_leaves_nothing_and_replaces_nothing(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(RobostageError, match="not empty"):
        export_checkpoint(checkpoint, tmp_path)
    with pytest.raises(RobostageError, match="speed of 0"):
        export_checkpoint(checkpoint, tmp_path / "out", speed=0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(ExportError, match="GB free"):
        export_checkpoint(checkpoint, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
