"""The tuned `Sampler` against `Pi05.sample`."""

from dataclasses import replace

import pytest
import torch

from robostage.train.model import FlowNoise, fast_paths
from robostage.train.model.inputs import Guidance
from robostage.train.policy.sampler import Sampler, inference_model
from tests.gpu.support import DEVICE, SMALL, TOKENS, autocast, needs_device, scrambled, small_config, uneven_batch

pytestmark = needs_device
CONFIGS = {
    "plain": small_config(),
    "lora": small_config(trainable="lora"),
    "modulation": small_config(replace(SMALL, speed_integration="modulation")),
    "soft prompt": small_config(replace(SMALL, speed_integration="soft_prompt", soft_prompt_speeds=(0.5, 2))),
    "max delay": small_config(replace(SMALL, max_delay=4)),
    "bfloat16": small_config(precision="bfloat16"),
    "float32": small_config(precision="float32"),
    "all at once": small_config(replace(SMALL, speed_integration="modulation", max_delay=4), trainable="lora"),
}


def assert_sampler_agrees(config, compile_mode, capsys):
    plain, model = (scrambled(inference_model(config, config.precision)) for _ in range(2))
    sampler, observation = Sampler(model, config.precision), uneven_batch(config)[0]
    names = sampler.tune(observation[:1], [TOKENS], compile_mode=compile_mode, largest_batch=4)
    assert ("compiled layers" in names) == bool(compile_mode)
    generator, pairs = torch.Generator().manual_seed(1), []
    # Three rows are padded to four. The later requests replay earlier graphs, with other prompts and noise.
    for rows, is_guided in [([0], False), ([1, 2, 3], True), ([2], True), ([3, 1, 0, 2], False), ([1, 0], True)]:
        request, noise = observation[torch.tensor(rows)], FlowNoise.draw(config.model, (len(rows),), generator)
        weights, delays = torch.rand(noise.actions.shape[:2], generator=generator), torch.tensor(rows) + 1
        guidance = Guidance(noise.actions.roll(1, -1), weights / 10, noise.time + 1, delays) if is_guided else None
        with autocast(config.precision):
            expected = plain.sample(request, noise, guidance)
        # Much of a chunk from random weights is still its noise, so only the way that it moved is compared.
        pairs.append([each.actions.cpu() - noise.actions for each in (sampler(request, noise, guidance), expected)])
    assert fast_paths.relative_error(*zip(*pairs, strict=True)) < (5e-3 if config.precision == "float32" else 0.03)
    if DEVICE == "cuda":
        assert "CUDA graphs" in names and ("flash attention" in names) == (config.precision != "float32")
        warnings = capsys.readouterr().err
        assert "not using CUDA graphs" not in warnings and "not using compiled layers" not in warnings


@pytest.mark.parametrize("name", CONFIGS)
def test_captured_chunks_are_the_plain_ones_at_each_batch_size(name, capsys):
    assert_sampler_agrees(CONFIGS[name], None, capsys)


@pytest.mark.parametrize("name", ["plain", "all at once"])
def test_compiled_and_captured_chunks_are_the_plain_ones_at_each_batch_size(name, capsys):
    assert_sampler_agrees(CONFIGS[name], "default", capsys)
