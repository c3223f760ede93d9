import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from scipy import stats

from benchmarks._pi05_reference import random_batch
from robostage.core.errors import SettingsError
from robostage.train.model import FlowNoise, Observation, Pi05Config, Targets, VisionConfig, build_model, pad_tokens
from robostage.train.tokenizer import load_tokenizer
from tests.train.model.support import NARROW, narrow, scrambled_model

SOFT_PROMPT = narrow(speed_integration="soft_prompt", soft_prompt_p=3, soft_prompt_speeds=(0.5, 1, 2))
MODULATION = narrow(speed_integration="modulation")
TRACKS = narrow(track_head_dim=6)
VARIANTS = pytest.mark.parametrize(
    "config",
    [NARROW, SOFT_PROMPT, MODULATION, TRACKS, Pi05Config.tiny(track_head_dim=78)],
    ids=["plain", "soft prompt", "modulation", "tracks", "tiny"],
)


def batch_for(config, speeds=(0.75, 1.0, 2.0)):
    observation, targets, noise = random_batch(config, [11, 3, 6], [[True] * 3, [True, False, True]], tokens=32)
    return dataclasses.replace(observation, speed=torch.tensor(speeds)), targets, noise


def total(losses):
    return sum(part.mean() for part in losses if part is not None)


@VARIANTS
def test_every_parameter_gets_a_gradient_and_checkpointing_does_not_change_it(config):
    gradients = []
    for checkpointing in (False, True):
        model = scrambled_model(config)
        model.set_checkpointing(checkpointing)
        total(model(*batch_for(config))).backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    assert [name for name, gradient in gradients[0].items() if gradient is None] == []
    torch.testing.assert_close(*gradients)


@VARIANTS
def test_a_sample_does_not_depend_on_its_batch(config):
    model, batch = scrambled_model(config), batch_for(config)
    together, actions = model(*batch), model.sample_actions(batch[0], batch[2])
    for row in range(3):
        alone = [part[row : row + 1] for part in batch]
        torch.testing.assert_close(model(*alone).actions[0], together.actions[row], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(model.sample_actions(alone[0], alone[2])[0], actions[row], atol=1e-3, rtol=1e-3)


@VARIANTS
@pytest.mark.parametrize("mode", ["autocast", "layers as FSDP gathers them", "pure"])
def test_bf16_is_close_to_float32(config, mode):
    pure = mode == "pure"
    batch = batch_for(config)
    expected = build_model(config)(*batch)
    model = build_model(config, dtype=torch.bfloat16 if pure else torch.float32)
    for layer in model.layers() if mode != "autocast" else ():
        layer.bfloat16()
    model.set_checkpointing(True)
    with torch.autocast("cpu", torch.bfloat16, enabled=not pure):
        losses = model(*batch)
        assert model.sample_actions(batch[0], batch[2], steps=2).dtype == torch.float32
    total(losses).backward()
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_masked_cameras_and_padding_reach_no_layer():
    model, seen = build_model(NARROW), {}
    model.vision.register_forward_pre_hook(lambda _, inputs: seen.update(images=len(inputs[0])))
    model.prefix[0].register_forward_pre_hook(lambda _, inputs: seen.update(tokens=inputs[0].shape[1]))
    batch = random_batch(NARROW, [11, 3], [[True, True], [True, False], [False, False]], tokens=200)
    batch[0].images["left_wrist_0_rgb"][1] = torch.nan
    assert model(*batch).actions.isfinite().all()
    assert seen == {"images": 3, "tokens": 2 * NARROW.vision.tokens_per_image + 16}


def test_bytes_and_floats_are_the_same_image():
    model, (observation, targets, noise) = scrambled_model(NARROW), batch_for(NARROW)
    as_bytes = {name: ((image + 1) * 127.5).to(torch.uint8) for name, image in observation.images.items()}
    as_floats = {name: image / 255 * 2 - 1 for name, image in as_bytes.items()}
    torch.testing.assert_close(
        *(model(dataclasses.replace(observation, images=images), targets, noise) for images in (as_bytes, as_floats))
    )


def test_modulation_starts_as_the_plain_model_and_then_follows_the_speed():
    batch = batch_for(NARROW)
    torch.testing.assert_close(build_model(MODULATION)(*batch), build_model(NARROW)(*batch), atol=0, rtol=0)
    model = scrambled_model(MODULATION)
    changed = model(*batch).actions != model(*batch_for(NARROW, (1.5, 1.0, 0.5))).actions
    assert changed.tolist() == [True, False, True]


def test_a_soft_prompt_blends_the_two_nearest_speeds():
    prompt = scrambled_model(SOFT_PROMPT).soft_prompt
    slow, normal, fast, between = prompt(torch.tensor([0.5, 1, 2, 1.25]))
    torch.testing.assert_close(torch.stack([slow, normal, fast]), prompt.tokens * NARROW.prefix_width**0.5)
    torch.testing.assert_close(between, 0.75 * normal + 0.25 * fast)


@pytest.mark.parametrize("track_head_dim", [0, 6])
def test_one_prefix_for_all_speeds_equals_a_pass_for_each(track_head_dim):
    config = dataclasses.replace(MODULATION, track_head_dim=track_head_dim)
    generator = torch.Generator().manual_seed(0)
    speeds = torch.tensor([0.5, 1, 1.5, 2]).expand(3, -1)
    observation = dataclasses.replace(batch_for(config)[0], speed=speeds)
    clean, noise = (FlowNoise.draw(config, speeds.shape, generator) for _ in range(2))
    targets = Targets(clean.actions, torch.rand(3, 4, 10, generator=generator) < 0.8, clean.tracks)

    shared, apart = scrambled_model(config), scrambled_model(config)
    losses, actions = shared(observation, targets, noise), shared.sample_actions(observation, noise)
    total(losses).backward()
    for index in range(4):
        single = dataclasses.replace(observation, speed=speeds[:, index])
        expected = apart(single, targets[:, index], noise[:, index])
        (total(expected) / 4).backward()
        torch.testing.assert_close(losses.actions[:, index], expected.actions)
        torch.testing.assert_close(actions[:, index], apart.sample_actions(single, noise[:, index]))
    torch.testing.assert_close(*([value.grad for value in model.parameters()] for model in (shared, apart)))

    with pytest.raises(SettingsError, match="modulation"):
        build_model(narrow(track_head_dim=track_head_dim))(observation, targets, noise)


def test_actions_attend_to_tracks_and_not_the_other_way():
    model, (observation, _, noise) = scrambled_model(TRACKS), batch_for(TRACKS)
    chunks = model.sample(observation, noise)
    other_actions = model.sample(observation, dataclasses.replace(noise, actions=-noise.actions))
    other_tracks = model.sample(observation, dataclasses.replace(noise, tracks=-noise.tracks))
    assert torch.equal(other_actions.tracks, chunks.tracks)
    assert not torch.allclose(other_tracks.actions, chunks.actions, atol=1e-3)


def test_lost_points_are_out_of_the_loss():
    model, (observation, targets, noise) = scrambled_model(TRACKS), batch_for(TRACKS)
    mask = torch.ones_like(targets.tracks, dtype=torch.bool)
    mask[:, :, 2:4] = False
    mask[0] = False
    losses = model(observation, dataclasses.replace(targets, track_mask=mask), noise)
    losses.tracks.sum().backward()
    assert losses.tracks[0] == 0
    assert (model.track_head.output.bias.grad != 0).tolist() == [True, True, False, False, True, True]


@pytest.mark.parametrize(
    ("part", "learning"),
    [("track_head", {"track_head"}), ("expert", {"time", "expert", "expert_norm", "action_head", "track_head"})],
)
def test_training_one_part_builds_no_graph_in_the_prefix(part, learning):
    model, needs_gradient = scrambled_model(TRACKS), []
    model.set_trainable(part)
    model.set_checkpointing(True)
    model.prefix[-1].register_forward_hook(lambda _, __, outputs: needs_gradient.append(outputs[1].requires_grad))
    total(model(*batch_for(TRACKS))).backward()
    assert needs_gradient == [False]
    assert {name.split(".")[0] for name, value in model.named_parameters() if value.grad is not None} == learning
    assert all(value.grad is not None for value in model.parameters() if value.requires_grad)


def test_compiled_layers_are_whole_graphs_shared_by_their_kind(monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=backend, fullgraph=True))
    torch.compiler.reset()
    model = scrambled_model(NARROW)
    names, expected = list(model.state_dict()), model(*batch_for(NARROW))
    model.set_checkpointing(True)
    model.compile_layers()
    torch.testing.assert_close(model(*batch_for(NARROW)), expected)
    assert len(graphs) == 4
    for longest in range(9, 17):
        model(*random_batch(NARROW, [longest, 3, 6], [[True] * 3, [True, False, True]], tokens=200))
    assert len(graphs) == 4
    assert list(model.state_dict()) == names
    torch.compiler.reset()


def test_the_tiny_model_learns_a_speed_that_it_never_saw():
    config = Pi05Config.tiny(speed_integration="text", action_horizon=2, vision=VisionConfig(16, 16, 8, 0, 1, 8))
    model, tokenizer = build_model(config), load_tokenizer(config)
    generator = torch.Generator().manual_seed(0)

    def example(speeds):
        states = torch.rand(len(speeds), 1, generator=generator) * 2 - 1
        prompts = [tokenizer.encode("push", float(speed), state) for speed, state in zip(speeds, states, strict=True)]
        actions = torch.zeros(len(speeds), 2, 32)
        actions[:, :, 0] = speeds[:, None] * states
        images = {"base_0_rgb": torch.zeros(len(speeds), 16, 16, 3)}
        return Observation(images, *pad_tokens(prompts), speeds), Targets(actions, torch.ones(len(speeds), 2).bool())

    optimiser = torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=200, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(200):
        observation, targets = example(torch.tensor([0.5, 1, 1.25, 2]).repeat(4))
        total(model(observation, targets, FlowNoise.draw(config, (16,), generator))).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    observation, targets = example(torch.full((32,), 1.6))
    actions = model.sample_actions(observation, FlowNoise.draw(config, (32,), generator))
    assert (actions - targets.actions).norm() < 0.25 * targets.actions.norm()


def test_flow_times_follow_the_published_distribution():
    times = FlowNoise.draw(narrow(action_horizon=1), (5000,), torch.Generator().manual_seed(0)).time
    assert stats.kstest(times, stats.beta(1.5, 1, loc=0.001, scale=0.999).cdf).pvalue > 0.01


def test_time_alpha_moves_the_flow_times():
    times = FlowNoise.draw(narrow(action_horizon=1, time_alpha=4), (5000,), torch.Generator().manual_seed(0)).time
    assert stats.kstest(times, stats.beta(4, 1, loc=0.001, scale=0.999).cdf).pvalue > 0.01


def test_colour_first_makes_a_small_red_patch_stand_out_from_a_grey_texture():
    texture = torch.randn(1, 1, 64, 64, generator=torch.Generator().manual_seed(0)).expand(-1, 3, -1, -1) / 5
    with_patch = texture.clone()
    with_patch[0, :, 30:34, 30:34] = torch.tensor([0.7, -0.8, -0.8])[:, None, None]

    def contrast(colour_first):
        vision = dataclasses.replace(Pi05Config.tiny().vision, colour_first=colour_first)
        first = build_model(Pi05Config.tiny(vision=vision)).vision.stem[0]
        return (first(with_patch) - first(texture)).norm() / first(texture).norm()

    assert contrast(False) < 1 < contrast(True)


def test_a_vision_encoder_that_reads_numbers_gets_each_samples_own_state():
    vision = dataclasses.replace(Pi05Config.tiny().vision, reads_numbers=True)
    config = Pi05Config.tiny(vision=vision, state_input=True, speed_integration="none", number_slots=3)
    model, tokenizer, states = build_model(config), load_tokenizer(config), [[0.5, -0.25], [-1, 0], [0.125, 0.75]]
    observation, targets, noise = batch_for(config)
    tokens, token_mask = pad_tokens([tokenizer.encode("push", state=state) for state in states])
    seen = []
    model.vision.numbers.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(dataclasses.replace(observation, tokens=tokens, token_mask=token_mask), targets, noise)
    # The second sample has no second camera.
    expected = torch.tensor([[0, *states[sample]] for sample in (0, 1, 2, 0, 2)])
    torch.testing.assert_close(seen[0], expected, atol=0.01, rtol=0)


def test_wrong_inputs_are_named():
    model, (observation, targets, noise) = build_model(TRACKS), batch_for(TRACKS)
    with pytest.raises(SettingsError, match=r"Targets.tracks has shape None.*\(3, 10, 6\)"):
        model(observation, dataclasses.replace(targets, tracks=None), noise)
    with pytest.raises(SettingsError, match="float32"):
        model(observation, targets, noise.map(torch.Tensor.bfloat16))
    with pytest.raises(SettingsError, match=r"\(3, 28, 28, 3\)"):
        model(dataclasses.replace(observation, images={"base_0_rgb": torch.zeros(3, 3, 28, 28)}), targets, noise)


@VARIANTS
def test_a_config_survives_json(config):
    assert Pi05Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"speed_integration": "soft-prompt"}, "Did you mean 'soft_prompt'"),
        ({"speed_integration": "soft_prompt"}, "--model.soft-prompt-speeds"),
        ({"speed_integration": "soft_prompt", "soft_prompt_speeds": (0, 1)}, "above 0"),
        ({"speed_integration": "soft_prompt", "soft_prompt_speeds": (1,), "soft_prompt_p": 0}, "soft-prompt-p is 0"),
        ({"action_horizon": 0}, "action-horizon is 0"),
        ({"time_alpha": 0}, "time_alpha is 0"),
        ({"vision": {"colour_first": True}}, "needs a stem"),
        ({"vision": {"reads_numbers": True}}, "needs the tiny model"),
        ({"future_option": 1}, "upgrade"),
    ],
)
def test_settings_that_cannot_work_are_refused(changes, message):
    with pytest.raises(SettingsError, match=message):
        Pi05Config.from_dict(changes)


def test_configs_and_tokenizers_load_without_torch():
    code = "import sys, robostage.train.model, robostage.train.tokenizer; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
