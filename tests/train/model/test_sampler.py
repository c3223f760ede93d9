"""The sampler, which rearranges the model for a GPU, against the plain model."""

import copy
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn import functional

from benchmarks._pi05_reference import random_batch
from robostage.train import get_config
from robostage.train.configs import Lora
from robostage.train.model.fast_paths import relative_error
from robostage.train.model.inputs import Guidance
from robostage.train.model.pi05 import attention
from robostage.train.policy import sampler
from robostage.train.policy.sampler import Sampler, inference_model
from tests.train.model.support import narrow, scrambled_model

MODELS = {
    "none": narrow(),
    "text": narrow(speed_integration="text", state_input=True),
    "soft prompt": narrow(speed_integration="soft_prompt", soft_prompt_speeds=(0.5, 1, 2)),
    "modulation": narrow(speed_integration="modulation"),
    "tracks and two key heads": narrow(speed_integration="modulation", track_head_dim=6, kv_heads=2),
    # At its usual widths the scrambled tiny model is chaotic, so rounding would hide any real difference.
    "tiny": narrow(speed_integration="text", state_input=True, number_slots=129, prediction="sample", vocab_size=2048),
}


def inputs_for(config, chunking="off", cameras=([True] * 3, [True, False, True])):
    observation, targets, noise = random_batch(config, [11, 3, 6], cameras, tokens=16)
    weights = torch.linspace(1, 0, config.action_horizon).expand(3, -1) * (chunking == "guided")
    guidance = Guidance(targets.actions, weights, torch.full([3], 5.0), torch.tensor([0, 2, 3]))
    return replace(observation, speed=torch.tensor([0.75, 1, 2])), noise, None if chunking == "off" else guidance


def served_model(model_config, trainable, precision):
    """The same scrambled weights at any precision, with LoRA's adapters apart."""
    config = replace(get_config("pi05"), model=model_config, trainable=trainable, lora=Lora(2, 3))
    model = inference_model(config, "mixed").float() if precision == "float32" else inference_model(config, precision)
    base, generator = scrambled_model(model_config).state_dict(), torch.Generator().manual_seed(1)
    for name, weight in model.to_empty(device="cpu").state_dict().items():
        weight.copy_(base[name] if name in base else 0.1 * torch.randn(weight.shape, generator=generator))
    return model


@pytest.mark.parametrize("chunking", ["off", "guided", "learned"])
@pytest.mark.parametrize("trainable", ["all", "lora"])
@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_the_sampler_equals_the_plain_model(config, trainable, chunking):
    config = replace(config, max_delay=3 * (chunking == "learned"))
    inputs, chunks = inputs_for(config, chunking), {}
    for precision in ("float32", "mixed", "bfloat16"):
        model = served_model(config, trainable, precision)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "mixed"):
            plain = model.sample(*inputs)
        chunks[precision] = plain, Sampler(model, precision)(*inputs)
    exact, rearranged = chunks.pop("float32")
    assert relative_error(rearranged, exact) < 1e-4
    for precision, (plain, rearranged) in chunks.items():
        rounding, difference = relative_error(plain, exact), relative_error(rearranged, plain)
        print(f"{precision}: the two differ by {difference:.2%}, and bf16 moves the plain one by {rounding:.2%}")
        assert difference < 1.5 * rounding and relative_error(rearranged, exact) < 1.5 * rounding


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_the_number_of_flow_steps_can_be_chosen(steps):
    model, (observation, noise, _) = scrambled_model(MODELS["modulation"]), inputs_for(MODELS["modulation"])
    expected, usual = model.sample(observation, noise, steps=steps), model.sample(observation, noise)
    assert relative_error(Sampler(model, "float32", steps)(observation, noise), expected) < 1e-5
    assert relative_error(usual, expected) > 1e-3


def test_merged_weights_are_held_once():
    model = served_model(narrow(), "all", "mixed")
    before = sum(weight.nbytes for weight in model.parameters())
    Sampler(model, "mixed")
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in (*model.parameters(), *model.buffers())}
    assert sum(storage.nbytes() for storage in storages.values()) == before


def test_batches_of_every_size_share_a_few_graphs(monkeypatch):
    capture = mock.Mock(side_effect=lambda function: function)
    monkeypatch.setattr(sampler, "capture_cuda_graph", capture)
    model = scrambled_model(MODELS["modulation"])
    observation, noise, guidance = inputs_for(model.config, "guided", cameras=[[True] * 3])
    expected, tuned = model.sample(observation, noise, guidance).actions, Sampler(model, "float32")
    tuned.tune(observation[:1], (32,), compile_mode=None, largest_batch=6)
    for size in (*range(1, 9), 3):
        rows = torch.arange(size).flip(0) % 3
        chunks = tuned(observation[rows], noise[rows], guidance[rows])
        torch.testing.assert_close(chunks.actions, expected[rows], atol=1e-4, rtol=1e-4)
    assert [len(call.args[0].args[1].time) for call in capture.call_args_list] == [1, 2, 4, 6]


def test_each_layer_of_the_sampler_compiles_as_one_graph(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile_(f, backend="aot_eager", fullgraph=True, dynamic=False)
    )
    monkeypatch.setattr(sampler, "capture_cuda_graph", lambda function: function)
    model = served_model(narrow(max_delay=3, sampling_steps=2), "lora", "mixed")
    inputs = inputs_for(model.config, "learned", cameras=[[True] * 3])
    tuned = Sampler(model, "mixed")
    expected = tuned(*inputs)
    torch.compiler.reset()
    assert "compiled layers" in tuned.tune(inputs[0], (16,), compile_mode="default", largest_batch=3)
    assert relative_error(tuned(*inputs), expected) < 0.01
    torch.compiler.reset()


def plain_varlen_attention(queries, keys, values, query_starts, key_starts, longest_queries, longest_keys):
    """What torch documents `varlen_attn` to compute, as a loop over the sequences."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(queries), len(keys))
    assert query_starts.diff().max() <= longest_queries and key_starts.diff().max() <= longest_keys
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(query_starts), itertools.pairwise(key_starts), strict=True):
        by_head = (x.transpose(0, 1) for x in (queries[a:b], keys[c:d], values[c:d]))
        outputs.append(functional.scaled_dot_product_attention(*by_head).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("name", ["soft prompt", "tracks and two key heads"])
@pytest.mark.parametrize("cameras", [[[True] * 3], [[False, True, True], [True, False, True]]], ids=["all", "gaps"])
def test_a_prefix_laid_out_for_the_flash_kernel_gives_the_masked_loss_and_gradients(monkeypatch, name, cameras):
    kernel = mock.Mock(side_effect=plain_varlen_attention)
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    masked = scrambled_model(MODELS[name])
    flash, batch = copy.deepcopy(masked), random_batch(masked.config, [16, 3, 6], cameras, tokens=16)
    flash.flash_attention = True
    losses = [model(*batch).actions for model in (flash, masked)]
    sum(losses).sum().backward()
    assert kernel.call_count == masked.config.depth - 1
    torch.testing.assert_close(*losses)
    gradients = ({name: weight.grad for name, weight in model.named_parameters()} for model in (flash, masked))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
