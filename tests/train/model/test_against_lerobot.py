import dataclasses

import pytest
import torch

from benchmarks import _pi05_reference as oracle
from benchmarks import train_flops, train_full_size_parity
from robostage.train.model import Pi05Config, build_model
from robostage.train.model.pi05.layouts import published_name
from tests.train.model.support import NARROW, narrow

_SHALLOW = oracle.at_depth(2)
FULL_WIDTH = dataclasses.replace(
    _SHALLOW, vocab_size=512, vision=dataclasses.replace(_SHALLOW.vision, depth=1, image_size=28)
)


@pytest.mark.parametrize(
    ("config", "layout", "checkpointing"),
    [
        (FULL_WIDTH, "openpi", False),
        (NARROW, "lerobot", False),
        (narrow(kv_heads=2, action_horizon=16), "openpi", True),
    ],
    ids=["full width", "narrow", "two key heads, checkpointing"],
)
def test_loss_gradients_and_actions_equal_lerobots(config, layout, checkpointing, tmp_path):
    cameras = [[True, True, False], [True, False, True], [False, False, False]]
    batch = observation, targets, noise = oracle.random_batch(config, [13, 4, 9], cameras, tokens=40)
    targets.action_mask[1, 3:] = False

    reference = oracle.empty_reference(config)
    oracle.give_weights(reference, oracle.random_weights(reference))
    errors = oracle.reference_losses(reference, batch)
    expected_losses = torch.stack(
        [error[valid].mean() for error, valid in zip(errors, targets.action_mask, strict=True)]
    )
    expected_losses.mean().backward()
    expected_actions = reference.sample_actions(*oracle.reference_inputs(observation), noise=noise.actions)
    gradients = {name: value.grad for name, value in reference.named_parameters() if value.grad is not None}
    weights = {name: value for name, value in reference.state_dict().items() if not value.is_meta}
    folder = oracle.save_published(weights, tmp_path, layout)
    expected_losses = expected_losses.detach()
    del reference, errors, weights

    model = build_model(config, folder)
    (folder / "model.safetensors").unlink()
    model.set_checkpointing(checkpointing)
    losses = model(*batch).actions
    losses.mean().backward()

    torch.testing.assert_close(losses, expected_losses, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.sample_actions(observation, noise), expected_actions, atol=1e-4, rtol=0)
    for name, parameter in model.named_parameters():
        expected = gradients.pop(published_name(name))
        # Most gradients are far below 1e-4 themselves, so the bound is also relative to each tensor's size.
        assert (parameter.grad - expected).abs().max() <= min(1e-4, 1e-4 * expected.abs().max() + 1e-8), name
    assert not any(gradient.any() for gradient in gradients.values()), "lerobot trains a weight that we left out"


def test_the_full_size_check_passes_on_equal_models_and_fails_on_others(monkeypatch, capsys):
    monkeypatch.setattr(train_full_size_parity, "at_depth", lambda depth: NARROW)
    train_full_size_parity.main()
    table = capsys.readouterr().out
    assert "openpi" in table and "lerobot" in table

    monkeypatch.setattr("robostage.train.model.pi05.attention._ROTARY_BASE", 9000.0)
    with pytest.raises(SystemExit, match="does not equal"):
        train_full_size_parity.main()


def test_full_size_arithmetic_stays_within_its_budget():
    config = Pi05Config()
    plain = train_flops.our_teraflops(config)
    assert 7 < plain <= 7.7
    assert plain < train_flops.our_teraflops(config, checkpointing=True) <= 10.3
    assert train_flops.our_teraflops(config, speeds=7) <= 1.15
    assert train_flops.our_teraflops(config, trainable="expert") < 0.35 * plain
