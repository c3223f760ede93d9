import numpy as np
import pytest
import torch
from lerobot.configs import RTCAttentionSchedule
from lerobot.policies.rtc.configuration_rtc import RTCConfig
from lerobot.policies.rtc.modeling_rtc import RTCProcessor

from benchmarks import _pi05_reference as oracle
from robostage.core.errors import SettingsError
from robostage.train import Policy
from robostage.train.model import FlowNoise, Pi05Config, build_model
from robostage.train.model.inputs import Guidance
from robostage.train.policy import sampler
from robostage.train.policy.realtime import Overlap
from tests.train.model.support import narrow, random_request, scrambled_checkpoint

REQUEST = random_request()


@pytest.fixture(scope="module")
def policy(libero_dataset, tmp_path_factory):
    model = Pi05Config.tiny(speed_integration="text", sampling_steps=2)
    return Policy.load(scrambled_checkpoint(tmp_path_factory.mktemp("realtime"), libero_dataset, model))


def test_guided_actions_equal_lerobots(tmp_path):
    config = narrow(action_horizon=16)
    observation, targets, noise = oracle.random_batch(config, [13, 4], [[True, True]], tokens=16)
    reference = oracle.empty_reference(config)
    weights = oracle.random_weights(reference)
    oracle.give_weights(reference, weights)
    model = build_model(config, oracle.save_published(weights, tmp_path, "lerobot"))
    plain = model.sample(observation, noise).actions
    worst = 0
    for schedule, left, delay, end, strongest in (
        ("LINEAR", 12, 4, 10, 10),
        ("EXP", 16, 3, 16, 5),
        ("ONES", 6, 2, 10, 10),
        ("ZEROS", 12, 4, 10, 10),
        ("LINEAR", 3, 5, 10, 10),
        ("LINEAR", 12, 0, 10, 2.5),
    ):
        old = targets.actions[:, :left, :7]
        reference.config.rtc_config = RTCConfig(True, RTCAttentionSchedule(schedule), strongest, end)
        reference.rtc_processor = RTCProcessor(reference.config.rtc_config)
        expected = reference.sample_actions(
            *oracle.reference_inputs(observation), noise=noise.actions, inference_delay=delay, prev_chunk_left_over=old
        )
        request = {
            "prev_chunk_left_over": old[0].numpy(),
            "inference_delay": delay,
            "execution_horizon": end,
            "prefix_attention_schedule": schedule,
            "max_guidance_weight": strongest,
        }
        overlap, guidance = Overlap.of(request, 16, 7), Guidance.none(noise)
        guidance.actions[:, :left, :7] = old
        guidance.weights[:, :left] = torch.from_numpy(overlap.weights)
        guidance.max_weight[:] = overlap.max_guidance_weight
        assert (expected - plain).abs().max() > 0.1
        worst = max(worst, (model.sample(observation, noise, guidance).actions - expected).abs().max())
    print(f"Largest difference from lerobot: {worst:.2g}")
    assert worst < 1e-4


def test_a_chunk_starts_as_the_old_one_goes_on_even_at_a_new_speed(policy):
    old = policy.infer(REQUEST, 1)["actions"][4:]
    request = {**REQUEST, "speed": 2}
    guided = request | {"prev_chunk_left_over": old, "inference_delay": np.int64(3)}
    joined, free = (reply["actions"] for reply in policy.infer_batch([guided, request], [2, 2]))
    np.testing.assert_allclose(joined[:3], old[:3], atol=1e-4)
    assert np.abs(free[:3] - old[:3]).max() > 0.1
    np.testing.assert_allclose(free, policy.infer(request, 2)["actions"], atol=1e-4)
    empty = policy.infer(request | {"prev_chunk_left_over": old[:0], "inference_delay": 3}, 2)
    np.testing.assert_array_equal(empty["actions"], policy.infer(request, 2)["actions"])


def test_a_policy_that_learned_the_delay_is_pinned_and_guided_only_beyond_it(libero_dataset, tmp_path):
    policy = Policy.load(scrambled_checkpoint(tmp_path, libero_dataset, Pi05Config.tiny(max_delay=3, sampling_steps=2)))
    old = policy.infer(REQUEST, 1)["actions"][2:]
    other_tail = np.concatenate([old[:5], old[5:] + 1])

    def joined(left_over, delay):
        return policy.infer(REQUEST | {"prev_chunk_left_over": left_over, "inference_delay": delay}, 2)["actions"]

    for delay in (1, 3, 5):
        np.testing.assert_allclose(joined(old, delay)[:delay], old[:delay], atol=1e-4)
        assert np.array_equal(joined(old, delay), joined(other_tail, delay)) == (delay <= 3)
    assert np.abs(joined(old, 3)[3:] - policy.infer(REQUEST, 2)["actions"][3:]).max() > 1e-3


def test_one_captured_graph_serves_guided_and_plain_requests(policy, monkeypatch):
    replays = []
    monkeypatch.setattr(sampler, "capture_cuda_graph", lambda function: lambda: replays.append(1) or function())
    model, observation = policy.model, policy.transforms.observe([REQUEST], [1])
    noise = FlowNoise.draw(model.config, (1,), torch.Generator().manual_seed(1))
    guidance = Guidance(-noise.actions, torch.linspace(1, 0, 10)[None], torch.tensor([10.0]), torch.tensor([0]))
    tuned = sampler.Sampler(model, "float32")
    monkeypatch.setattr(model, "token_buckets", (32,))
    expected = [tuned(observation, noise, pull).actions for pull in (guidance, None)]
    assert "CUDA graphs" in tuned.tune(observation, (32,), compile_mode=None)
    torch.testing.assert_close([tuned(observation, noise, pull).actions for pull in (guidance, None)], expected)
    assert len(replays) == 4  # the check, the warm-up and the two requests


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prev_chunk_left_over": np.zeros((4, 6))}, r"\(steps, 7\)"),
        ({"prev_chunk_left_over": np.full((4, 7), np.nan)}, "NaN"),
        ({"prev_chunk_left_over": "old"}, "not an array"),
        ({"inference_delay": -1}, "whole number"),
        ({"inference_delay": 0.15}, "whole number"),
        ({"prefix_attention_schedule": "linar"}, "Did you mean 'linear'"),
        ({"max_guidance_weight": 0}, "above 0"),
    ],
)
def test_a_malformed_overlap_is_refused(changes, message):
    with pytest.raises(SettingsError, match=message):
        Overlap.of({"prev_chunk_left_over": np.zeros((4, 7))} | changes, 10, 7)
