"""The plugin as lerobot's own commands load and call it."""

import dataclasses
import itertools
import json
import shutil
import sys

import numpy as np
import pandas
import pytest
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import get_policy_class, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot.rollout.strategies import dagger
from lerobot.scripts import lerobot_rollout
from lerobot.utils.import_utils import register_third_party_plugins

from benchmarks.mock_arm import MockArm
from robostage.core import open_dataset
from robostage.core.errors import SettingsError
from robostage.core.trials import read_all_trials
from robostage.train import Checkpoint, Policy, RunOptions, train
from robostage.train.export import export_checkpoint
from robostage.train.model import Pi05Config
from robostage.train.serving import PolicyServer
from tests.train.improve.test_objectives import objective_of
from tests.train.model.support import narrow, random_request, scrambled_checkpoint
from tests.train.synthetic import AGENT_VIEW, ARM_NAMES, WRIST_VIEW, arm_episodes, name_columns

REQUEST = random_request(size=90)
register_third_party_plugins()


@pytest.fixture(scope="module")
def exported(libero_dataset, tmp_path_factory):
    root, model = tmp_path_factory.mktemp("plugin"), Pi05Config.tiny(speed_integration="text", sampling_steps=2)
    return export_checkpoint(
        scrambled_checkpoint(root, libero_dataset, model), root / "exported", format="lerobot-plugin"
    )


@pytest.fixture(scope="module")
def exported_arm(make_dataset, tmp_path_factory):
    root, dataset = tmp_path_factory.mktemp("arm"), name_columns(make_dataset(arm_episodes(2)), ARM_NAMES)
    checkpoint = scrambled_checkpoint(root, dataset, Pi05Config.tiny(sampling_steps=2), relative_actions=True)
    return export_checkpoint(checkpoint, root / "exported", format="lerobot-plugin")


def load(folder, *flags):
    """The policy, and a batch as lerobot-rollout would hand it over."""
    config = PreTrainedConfig.from_pretrained(folder, cli_overrides=list(flags))
    policy = get_policy_class(config.type).from_pretrained(folder, config=config)
    before, _ = make_pre_post_processors(config, pretrained_path=folder)
    frame = {
        config.cameras[AGENT_VIEW]: REQUEST["observation/image"],
        config.cameras[WRIST_VIEW]: REQUEST["observation/wrist_image"],
        "observation.state": REQUEST["observation/state"][: config.robot_state_feature.shape[0]],
    }
    return policy, before(prepare_observation_for_inference(frame, torch.device("cpu"), REQUEST["prompt"]))


@pytest.mark.parametrize("integration", ["none", "text", "soft_prompt", "modulation"])
def test_a_moved_lora_export_gives_our_actions_in_every_mode(integration, libero_dataset, tmp_path):
    model = narrow(speed_integration=integration, soft_prompt_speeds=(0.5, 2), sampling_steps=2, state_input=True)
    base = Checkpoint.open(scrambled_checkpoint(tmp_path, libero_dataset, model))
    options = RunOptions("lora", tmp_path, base.path, wandb_enabled=False, device="cpu")
    checkpoint = train(dataclasses.replace(base.config, trainable="lora"), options).checkpoint.path
    speed = 1 if integration == "none" else 1.5
    expected = Policy.load(checkpoint).infer(REQUEST | {"speed": speed})["actions"]
    export_checkpoint(checkpoint, tmp_path / "exported", format="lerobot-plugin")
    moved = (tmp_path / "exported").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "checkpoints")

    policy, batch = load(moved, f"--speed={speed}", "--limits=false")
    np.testing.assert_array_equal([policy.select_action(batch)[0] for _ in range(5)], expected[:5])
    assert not list(policy.parameters())
    if integration == "none":
        with pytest.raises(SettingsError, match="cannot be told a speed"):
            load(moved, "--speed=2")


def test_through_a_server_it_needs_no_weights_and_gives_the_same_actions(exported, tmp_path):
    light = shutil.copytree(exported, tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    local, batch = load(exported)
    with PolicyServer(Policy.load(exported), port=0) as server:
        remote, _ = load(light, f"--server={server.url}")
        old = None
        for speed in (0.5, 2):
            local.config.speed = remote.config.speed = speed
            chunks = [policy.predict_action_chunk(batch, 3, old) for policy in (local, remote)]
            torch.testing.assert_close(*chunks, atol=0, rtol=0)
            held, old = old, chunks[0][0, 4:]
    torch.testing.assert_close(chunks[0][0, :3], held[:3], atol=1e-4, rtol=0)


def test_the_zeros_that_lerobot_pads_a_left_over_with_pull_nothing(exported):
    (one, batch), (other, _) = load(exported), load(exported)
    old = torch.full((2, 7), 0.5)
    padded = torch.cat([old, torch.zeros(8, 7)])
    torch.testing.assert_close(one.predict_action_chunk(batch, 4, padded), other.predict_action_chunk(batch, 4, old))


def test_mistakes_are_named(exported):
    policy, batch = load(exported)
    with pytest.raises(SettingsError, match="wrist.*--rename_map"):
        policy.select_action({key: value for key, value in batch.items() if "wrist" not in key})
    with pytest.raises(SettingsError, match="--task"):
        policy.select_action(batch | {"task": [""]})
    with pytest.raises(SettingsError, match="1 to 10"):
        load(exported, "--n_action_steps=11")
    with pytest.raises(SettingsError, match="cannot train"):
        policy.forward(batch)


def test_relative_actions_are_restated_from_the_new_state_and_capped_from_it(exported_arm):
    policy, batch = load(exported_arm, "--limits=false")
    metadata = policy.metadata
    assert metadata["action_names"] == metadata["state_names"] == policy.config.action_feature_names == list(ARM_NAMES)
    assert (metadata["cameras"], metadata["action_horizon"]) == ([AGENT_VIEW, WRIST_VIEW], 10)
    assert metadata["rate"] == open_dataset(policy.policy.checkpoint.config.data.repo_id).fps
    old = policy.predict_action_chunk(batch)[0, 4:]
    moved = batch | {"observation.state": batch["observation.state"] + 500}
    assert (policy.predict_action_chunk(moved)[0, :, :5] - 500).abs().max() < 200
    torch.testing.assert_close(policy.predict_action_chunk(moved, 3, old)[0, :3], old[:3], atol=1e-2, rtol=0)

    policy.config.max_step = 0.5
    joints = torch.cat([batch["observation.state"], *(policy.select_action(batch) for _ in range(12))])[:, :5]
    assert 0.45 < joints.diff(dim=0).abs().max() < 0.5001


JOINTS = json.dumps([name.removesuffix(".pos") for name in ARM_NAMES])


def record_the_mock_arm(exported, root, monkeypatch, more):
    """The targets that the arm was sent."""
    flags = {
        "robot.discover_packages_path": "benchmarks.mock_arm",
        "robot.type": "mock_arm",
        "robot.log": root / "ticks.json",
        "robot.calibration_dir": root,
        "robot.joints": JOINTS,
        "robot.start": json.dumps([0.0] * 6),
        "robot.views": json.dumps([view.rpartition(".")[2] for view in (AGENT_VIEW, WRIST_VIEW)]),
        "policy.path": exported,
        "policy.speed": 2,
        "policy.resample_chunks": "true",
        "task": "lift the cube",
        "fps": 20,
        "dataset.fps": 20,
        "dataset.repo_id": "local/rollout_test",
        "dataset.root": root / "recorded",
        "dataset.video": "false",
        "dataset.push_to_hub": "false",
        "play_sounds": "false",
        "return_to_initial_position": "false",
        **more,
    }
    monkeypatch.setattr(sys, "argv", ["lerobot-rollout", *(f"--{name}={flag}" for name, flag in flags.items())])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(lerobot_rollout, "init_logging", lambda: None)
    lerobot_rollout.main()
    return np.array([tick["targets"] for tick in json.loads((root / "ticks.json").read_text()) if tick["targets"]])


def test_lerobot_rollout_drives_a_mock_arm_and_records_it(exported_arm, tmp_path, monkeypatch):
    episodic = {"strategy.type": "episodic", "strategy.reset_to_initial_position": "false"}
    one_short = {"dataset.num_episodes": 1, "dataset.episode_time_s": 0.3}
    sent = record_the_mock_arm(exported_arm, tmp_path, monkeypatch, episodic | one_short)

    assert len(sent)
    np.testing.assert_allclose(pandas.read_parquet(tmp_path / "recorded/data")["action"].tolist(), sent)
    (trial,) = read_all_trials([tmp_path / "recorded"])
    assert (trial.policy, trial.speed) == (str(Checkpoint.open(exported_arm).recorded), "2x")


@pytest.mark.parametrize("with_the_policys_steps", [False, True])
def test_lerobots_dagger_hands_back_gently_and_only_the_persons_steps_are_learnt(
    exported_arm, tmp_path, monkeypatch, with_the_policys_steps
):
    # The policy pauses, a person moves the arm for twelve ticks, and the policy goes on.
    keys, ticks, listeners = {5: "space", 6: "tab", 18: "tab", 19: "space", 25: "esc"}, itertools.count(), []
    observe = MockArm.get_observation

    def observe_and_press(arm):
        if listeners and (key := keys.get(next(ticks))):
            listeners[0](key)
        return observe(arm)

    monkeypatch.setattr(MockArm, "get_observation", observe_and_press)
    monkeypatch.setattr(dagger, "create_key_listener", lambda press, **_: listeners.append(press))
    leader = {"teleop.type": "mock_leader", "teleop.joints": JOINTS, "teleop.calibration_dir": tmp_path}
    strategy = {"strategy.type": "dagger", "strategy.record_autonomous": str(with_the_policys_steps).lower()}
    sent = record_the_mock_arm(exported_arm, tmp_path, monkeypatch, leader | strategy | {"policy.max_step": 0.5})

    steps = np.diff(sent[:, :5], axis=0)
    by_hand = np.isclose(steps, 3, atol=1e-4).all(axis=1)
    assert by_hand.sum() == 12 and steps[-3:].any() and np.abs(steps[~by_hand]).max() < 0.5001

    start = Checkpoint.open(exported_arm).config
    config = start.updated({"rollouts": {"corrections": [tmp_path / "recorded"], "demonstration_share": 0}})
    samples = list(map(objective_of(config, tmp_path).sample, range(200)))
    taught = np.unique([sample.episode.actions[sample.frame] for sample in samples], axis=0)
    np.testing.assert_allclose(taught, sent[1:][by_hand], atol=1e-4)
