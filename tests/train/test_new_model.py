"""A model that is not PI0.5, and has no tokenizer, added in this one file."""

import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from robostage.core.errors import SettingsError
from robostage.sim import RecordSettings, RendererError, check_renderer, record
from robostage.train import Policy, RunOptions, TrainConfig
from robostage.train.configs import LearningRate, register_config
from robostage.train.data import DataConfig
from robostage.train.evaluation import EvalSettings, evaluate
from robostage.train.model import Chunks, Losses, Model, ModelConfig, integrate
from robostage.train.serving import PolicyClient, PolicyServer
from robostage.train.training.bench import estimate_run
from tests.train.model.support import random_request
from tests.train.training.support import REPOSITORY, ROBOSTAGE, assert_identical, folder_of, run


@dataclass(frozen=True)
class MlpConfig(ModelConfig):
    kind = "mlp"
    image_size = 16
    width: int = 64


class Mlp(Model):
    kind = "mlp"

    def __init__(self, config):
        super().__init__(config)
        chunk = config.action_horizon * config.action_dim
        inputs = 2 * 3 * config.image_size**2 + 8 + chunk + 2
        self.network = nn.Sequential(nn.Linear(inputs, config.width), nn.GELU(), nn.Linear(config.width, chunk))
        self.register_buffer("pixel_scale", torch.tensor(1 / 255), persistent=False)

    def velocity(self, observation, chunk, time):
        pixels = [image.flatten(1) * self.pixel_scale for image in observation.images.values()]
        numbers = [observation.state, observation.speed[:, None], time[:, None], chunk.flatten(1)]
        return chunk + self.network(torch.cat([*pixels, *numbers], dim=1)).view_as(chunk)

    def losses(self, observation, targets, noise):
        noisy = torch.lerp(targets.actions, noise.actions, noise.time[:, None, None])
        errors = (self.velocity(observation, noisy, noise.time) - (noise.actions - targets.actions)).square()
        return Losses((errors.mean(dim=-1) * targets.action_mask).mean(dim=-1), None)

    def denoise(self, observation, noise, guidance=None, *, steps=None):
        steps = steps or self.config.sampling_steps

        def predict(chunks, step):
            return Chunks(
                self.velocity(observation, chunks.actions, torch.full_like(noise.time, 1 - step / steps)), None
            )

        return integrate(self.config, predict, noise, guidance, steps)


PRESET = TrainConfig(
    "mlp",
    MlpConfig(action_dim=7, state_input=True, speed_integration="modulation"),
    DataConfig(online_sliding_speeds=(1, 2), held_out_share=0.5),
    LearningRate(peak_lr=1e-3, warmup_steps=1),
    batch_size=8,
    num_train_steps=30,
    precision="float32",
    eval_samples=16,
    log_interval=5,
)
register_config(PRESET)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    try:
        check_renderer()
    except RendererError as error:
        pytest.skip(str(error))
    settings = RecordSettings(tasks=("lift",), episodes=2, image_size=16, video=False)
    demos = record(tmp_path_factory.mktemp("lift") / "demos", settings, workers=0)
    return replace(PRESET, data=replace(PRESET.data, repo_id=str(demos)))


@pytest.fixture(scope="module")
def trained(config, tmp_path_factory):
    return run(config, tmp_path_factory.mktemp("mlp"))


def test_it_learns_and_resumes_exactly(config, trained, tmp_path):
    assert trained.held_out_losses[30] < 0.95 * trained.held_out_losses[0]
    run(replace(config, num_train_steps=10), tmp_path)
    run(config, tmp_path)
    resumed, whole = folder_of(tmp_path, "mlp"), trained.checkpoint.path.parent
    lines = [line for line in (resumed / "metrics.jsonl").read_text().splitlines() if '10, "held_out' not in line]
    (resumed / "metrics.jsonl").write_text("".join(f"{line}\n" for line in lines))  # it also measured where it stopped
    assert_identical(resumed, whole)
    assert trained.checkpoint.config.model == config.model and not trained.checkpoint.stand_in


def test_it_is_evaluated_and_served(trained, tmp_path):
    settings = EvalSettings(starts=1, max_steps=10, videos=0, delay_steps=2)
    evaluation = evaluate(trained.checkpoint.path, settings, project_root=tmp_path, workers=0)
    assert [(one.task, one.speed, one.steps) for one in evaluation.outcomes] == [("lift", 1, 10), ("lift", 2, 10)]

    policy, request = Policy(trained.checkpoint), random_request() | {"seed": 1}
    with PolicyServer(policy, port=0) as server, PolicyClient(server.url) as client:
        usual, fast = (client.infer(request | {"speed": speed})["actions"] for speed in (1, 2))
    np.testing.assert_array_equal(usual, policy.infer(request)["actions"])
    assert usual.shape == (10, 7) and not np.array_equal(usual, fast)


def test_what_it_cannot_do_is_refused(config, tmp_path):
    with pytest.raises(SettingsError, match="--noises-per-prefix is 2. It must be 1 for this model"):
        replace(config, noises_per_prefix=2)
    with pytest.raises(SettingsError, match="takes no adapters"):
        run(replace(config, trainable="lora"), tmp_path)
    with pytest.raises(SettingsError, match="only on a dataset"):
        estimate_run(config, RunOptions("a"), None, steps=1, with_chunk=False, flow_steps=None)


def test_commands_find_it_through_an_entry_point(config, tmp_path):
    (package := tmp_path / "mlp-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mlp\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[robostage.models]\nmlp = tests.train.test_new_model\n")
    (tmp_path / "wide.toml").write_text('extends = "mlp"\nmodel.width = 96\n')
    path = os.pathsep.join([str(tmp_path), str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
    flags = ["--data.repo-id", config.data.repo_id, "--num-train-steps", "1", "--exp-name", "a", "--no-wandb-enabled"]
    for words in (["run", "wide.toml", *flags], ["open-loop", "--chunks", "2", "--speeds", "1"]):
        subprocess.run([*ROBOSTAGE, "train", *words], env=os.environ | {"PYTHONPATH": path}, cwd=tmp_path, check=True)
    assert Policy.load(Path(tmp_path, "checkpoints/wide/a")).model.network[0].out_features == 96
    assert (tmp_path / "open_loop/wide/a/1/open_loop.json").exists()
