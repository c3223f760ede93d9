"""Policies that a release stored know nothing of their demonstrations' steps, and are limited all the same."""

import shutil

import numpy as np
import pytest
import torch
from lerobot import configs, policies
from lerobot.utils.import_utils import register_third_party_plugins

from robostage.core import open_dataset
from robostage.core.errors import SettingsError
from robostage.train.export import export_checkpoint
from tests.compat.storage import RELEASES, restore

register_third_party_plugins()


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "project"
    restore(RELEASES[1] / "finished", root, root)
    return root


def commands(folder, state, *flags):
    """What an arm that stays at `state` is told first, and again after each reset."""
    config = configs.PreTrainedConfig.from_pretrained(folder, cli_overrides=list(flags))
    policy = policies.get_policy_class(config.type).from_pretrained(folder, config=config)
    batch = {name: torch.zeros(1, 3, 32, 32) for name in config.cameras.values()}
    batch |= {"observation.state": torch.tensor(state, dtype=torch.float32)[None], "task": ["lift the cube"]}
    told = []
    torch.manual_seed(0)
    for _ in range(5):
        policy.reset()
        told.append(policy.select_action(batch)[0].numpy())
    return np.array(told)


def test_a_released_export_keeps_its_deltas_within_max_step(root):
    state = open_dataset(root / "inputs/demos")[0].column("observation.state")[0]
    free = commands(root / "plugin_export", state, "--speed=1", "--limits=false")[:, :6]
    held = commands(root / "plugin_export", state, "--speed=1", "--max_step=0.05")[:, :6]
    assert np.abs(free).max() > 0.1 and np.abs(held).max() <= 0.05 + 1e-6


@pytest.mark.parametrize("has_dataset", [True, False])
def test_a_released_policy_of_targets_is_limited_with_no_flag(root, tmp_path, has_dataset):
    joints = [episode.column("observation.joint_state") for episode in open_dataset(root / "inputs/demos")]
    allowed, start = 2 * np.max([np.abs(np.diff(path, axis=0)).max(axis=0) for path in joints], axis=0), joints[0][0]
    if not has_dataset:
        shutil.rmtree(root / "inputs/demos")
    run = root / "config_file_training/checkpoints/joints/run"
    folder = export_checkpoint(run, tmp_path / "exported", format="lerobot-plugin")
    free, held = (np.abs(commands(folder, start, *flags) - start)[:, :4] for flags in (["--limits=false"], []))
    assert (held <= allowed[:4] + 1e-5).all()
    if has_dataset:  # these first steps are within the demonstrations', so the limits leave them alone
        np.testing.assert_allclose(held, free, atol=1e-5)
    else:
        assert (held < free - 1e-3).any()
    with pytest.raises(SettingsError, match="outside"):
        commands(folder, np.degrees(start))
