"""Several noises for one prefix, real-time chunking that is learned, and the parts that stay in float32."""

from dataclasses import replace

import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks._pi05_reference import random_batch
from robostage.train import get_config
from robostage.train.model import FlowNoise
from robostage.train.model.inputs import Guidance
from robostage.train.model.pi05 import layouts
from robostage.train.model.weights import fill_weights
from robostage.train.policy.sampler import inference_model
from robostage.train.training.tuning import trainable_model
from tests.train.model.support import NARROW, narrow, scrambled_model
from tests.train.model.test_sampler import MODELS

DELAYED = narrow(max_delay=4)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def batch_for(config):
    observation, targets, noise = random_batch(config, [11, 3], [[True, True], [False, True]], tokens=16)
    targets.action_mask[1, 7:] = False
    return replace(observation, speed=torch.tensor([0.75, 2])), targets, noise


@pytest.mark.parametrize("config", [*MODELS.values(), DELAYED], ids=[*MODELS, "delays"])
def test_noises_that_share_a_prefix_equal_a_pass_for_each(config):
    model, (observation, targets, _) = scrambled_model(config), batch_for(config)
    noise = FlowNoise.draw(config, (2,), seeded(), copies=3)
    apart = [model(observation, targets, noise.map(lambda x, copy=copy: x[:, copy])) for copy in range(3)]
    for shared, parts in zip(model(observation, targets, noise), zip(*apart, strict=True), strict=True):
        if shared is not None:
            torch.testing.assert_close(shared, torch.stack(parts, dim=1), atol=1e-4, rtol=1e-4)


def test_noises_and_speeds_can_share_the_same_prefix():
    config = MODELS["modulation"]
    model, (observation, targets, _) = scrambled_model(config), batch_for(config)
    observation = replace(observation, speed=torch.tensor([[0.5, 1, 2]] * 2))
    targets = targets.map(lambda x: torch.stack([x, x.flip(0), x], dim=1))
    noise = FlowNoise.draw(config, (2, 3), seeded(), copies=2)
    apart = [model(observation, targets, noise.map(lambda x, copy=copy: x[:, :, copy])).actions for copy in range(2)]
    torch.testing.assert_close(model(observation, targets, noise).actions, torch.stack(apart, dim=2))


def test_the_times_of_several_noises_follow_the_same_distribution_as_one():
    times = FlowNoise.draw(NARROW, (1000,), seeded(), copies=4).time.flatten()
    assert stats.kstest((times - 0.001) / 0.999, stats.beta(1.5, 1).cdf).pvalue > 0.05


def reference_velocity(model, observation, chunk, times):
    """The expert on one sample, written out token by token, with a flow time for each token."""
    prefix, present = model.encode_prefix(model.prepare(observation))
    rotary, mask = model.expert_layout(present, 1)
    conditions = model.time(times)

    def norm(module, x):
        scale, shift, gate = module.dense(conditions).chunk(3, dim=-1)
        return x / (x.square().mean(dim=-1, keepdim=True) + 1e-6).sqrt() * (1 + scale) + shift, gate

    x = model.action_head.input(chunk)
    for layer, (prefix_keys, prefix_values) in zip(model.expert, prefix, strict=True):
        normed, gate = norm(layer.attention_norm, x)
        keys, values, queries = layer.attention(normed, rotary)
        scores = queries @ torch.cat([prefix_keys, keys], dim=2).mT / model.config.head_dim**0.5
        mixed = scores.masked_fill(~mask, -torch.inf).softmax(dim=-1) @ torch.cat([prefix_values, values], dim=2)
        x = x + gate * layer.attention.output(mixed, len(times))
        normed, gate = norm(layer.mlp_norm, x)
        x = x + gate * layer.mlp(normed)
    return model.action_head.output(norm(model.expert_norm, x)[0])


@pytest.mark.parametrize("delay", [0, 1, 4])
def test_the_delays_actions_are_clean_with_a_time_of_their_own_and_out_of_the_loss(delay):
    model, (observation, targets, noise) = scrambled_model(DELAYED), (part[:1] for part in batch_for(DELAYED))
    times = torch.tensor([0.0] * delay + [noise.time.item()] * (10 - delay))
    chunk = (1 - times[:, None]) * targets.actions + times[:, None] * noise.actions
    errors = reference_velocity(model, observation, chunk, times) - (noise.actions - targets.actions)
    loss = model(observation, targets, replace(noise, delay=torch.tensor([delay]))).actions
    torch.testing.assert_close(loss[0], errors[0, delay:].square().mean())


def test_sampling_pins_the_delays_actions_and_the_rest_follow_them():
    model, (observation, targets, noise) = scrambled_model(DELAYED), (part[:1] for part in batch_for(DELAYED))
    chunk = noise.actions.clone()
    for step in range(10):
        chunk[:, :3] = targets.actions[:, :3]
        chunk = (
            chunk - reference_velocity(model, observation, chunk, torch.tensor([0.0] * 3 + [1 - step / 10] * 7)) / 10
        )
    guidance = replace(Guidance.none(noise), actions=targets.actions, delay=torch.tensor([3]))
    sampled = model.sample(observation, noise, guidance).actions
    assert torch.equal(sampled[:, :3], targets.actions[:, :3])
    torch.testing.assert_close(sampled[:, 3:], chunk[:, 3:], atol=1e-4, rtol=1e-4)


def test_every_delay_up_to_the_longest_is_drawn():
    assert FlowNoise.draw(DELAYED, (200,), seeded()).delay.unique().tolist() == [0, 1, 2, 3, 4]


def is_float32_in_openpi(name):
    """openpi casts only what is under `paligemma_with_expert`, and then restores these."""
    key = layouts.published_name(name)
    restored = ("patch_embedding", "position_embedding", "input_layernorm", "post_attention_layernorm", "model.norm")
    return not key.startswith("paligemma_with_expert") or any(part in key for part in restored)


class RoundedWeights(TorchDispatchMode):
    """Collects the names of the weights that are cast to bf16 on the way into a product."""

    def __init__(self, model):
        super().__init__()
        self.by_address, self.names = {weight.data_ptr(): name for name, weight in model.named_parameters()}, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.bfloat16:
            self.names.add(self.by_address.get(args[0].data_ptr()))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("precision", "trainable"), [("mixed", "all"), ("mixed", "expert"), ("bfloat16", "all")])
def test_exactly_what_openpi_keeps_in_float32_is_never_rounded(precision, trainable):
    config = replace(get_config("pi05"), model=NARROW, precision=precision, trainable=trainable)
    for empty in (trainable_model(config), inference_model(config, precision)):
        model = fill_weights(empty, None)
        with RoundedWeights(model) as rounded, torch.autocast("cpu", torch.bfloat16):
            model(*batch_for(NARROW))
        weights = dict(model.named_parameters())
        precise = {name for name, weight in weights.items() if weight.dtype == torch.float32} - rounded.names
        expected = set(filter(is_float32_in_openpi, weights))
        assert precise == expected if precision == "bfloat16" else precise >= expected
