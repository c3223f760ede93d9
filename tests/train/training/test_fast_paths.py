"""A fast path that fails or disagrees is dropped, with a message, and the result is the plain one."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks._pi05_reference import random_batch
from robostage.train import Policy
from robostage.train.model import FlowNoise, Pi05Config, build_model, fast_paths
from robostage.train.model.pi05.kernels import choose_attention
from robostage.train.policy import sampler
from robostage.train.serving import PolicyServer
from tests.train.model.support import NARROW, random_request, scrambled_checkpoint
from tests.train.training.support import assert_same_but_for_rounding, folder_of, run, small_config


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: 1.5 * gradient)


def spoilt(change):
    def compile_(function, **_):
        def compiled(*inputs):
            result = function(*inputs)
            return result if isinstance(result, tuple) else change(result)

        return compiled

    return compile_


@pytest.mark.parametrize(
    ("compile_", "reason"),
    [
        (spoilt(mock.Mock(side_effect=RuntimeError("no C compiler"))), "RuntimeError: no C compiler"),
        (spoilt(lambda x: x * torch.nan), "differ from the plain ones by inf"),
        (spoilt(WrongGradient.apply), "differ from the plain ones by 50"),
    ],
    ids=["fails", "NaN", "wrong gradient"],
)
def test_bad_compiled_layers_leave_the_run_as_it_would_be(
    libero_dataset, tmp_path, monkeypatch, capsys, compile_, reason
):
    config = small_config(libero_dataset, num_train_steps=2)
    run(config, tmp_path / "eager")
    monkeypatch.setattr(torch, "compile", compile_)
    run(config, tmp_path, compile_mode="default")
    printed = capsys.readouterr().err
    assert printed.count("not using compiled layers") == 1 and reason in printed and "Fast paths" not in printed
    assert_same_but_for_rounding(folder_of(tmp_path), folder_of(tmp_path / "eager"))


def test_a_check_that_runs_out_of_memory_lets_the_forward_pass_finish(monkeypatch, capsys):
    model, batch = build_model(NARROW), random_batch(NARROW, [3], [[True]], tokens=8)
    expected = model(*batch)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.autograd, "grad", mock.Mock(side_effect=torch.OutOfMemoryError))
    with fast_paths.compiling(model, "default", "float32"):
        torch.testing.assert_close(model(*batch), expected)
    assert not model.is_compiled and "no memory is left to check them" in capsys.readouterr().err


def test_a_bad_fused_update_gives_way_to_the_plain_one(libero_dataset, tmp_path, monkeypatch, capsys):
    config = small_config(libero_dataset, num_train_steps=2)
    run(config, tmp_path / "fused")
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *arguments, **named: None)
    run(config, tmp_path)
    assert "not using the fused AdamW" in capsys.readouterr().err
    assert_same_but_for_rounding(folder_of(tmp_path), folder_of(tmp_path / "fused"))


def test_attention_that_gives_nan_at_64_mod_128_keys_is_turned_off(monkeypatch, capsys):
    attention, backends = functional.scaled_dot_product_attention, torch.backends.cuda

    def faulty(queries, keys, values, **named):
        result = attention(queries, keys, values, **named)
        return result * torch.nan if backends.cudnn_sdp_enabled() and keys.shape[2] % 128 == 64 else result

    monkeypatch.setattr(functional, "scaled_dot_product_attention", faulty)
    try:
        choose_attention(NARROW, torch.device("cpu"), "float32", [40])
        assert (backends.cudnn_sdp_enabled(), backends.flash_sdp_enabled()) == (False, True)
    finally:
        backends.enable_cudnn_sdp(True)
    assert capsys.readouterr().err.count("Warning: not using") == 1


def test_memory_that_cannot_be_pinned_is_copied_plainly(monkeypatch, capsys):
    monkeypatch.setattr(torch.Tensor, "pin_memory", mock.Mock(side_effect=RuntimeError("memlock limit")))
    model = build_model(NARROW)
    assert not fast_paths.pin_copies(model) and model.to_device(torch.ones(2)).tolist() == [1, 1]
    assert "not using pinned memory (RuntimeError: memlock limit)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lengths", "buckets"),
    [([20, 31, 25], (32,)), ([20] * 97 + [150] * 3, (32, 160)), (range(1, 201), (128, 192, 224))],
)
def test_a_few_buckets_hold_every_prompt(lengths, buckets):
    assert fast_paths.token_buckets(lengths) == buckets


@pytest.fixture(scope="module")
def checkpoint(libero_dataset, tmp_path_factory):
    model = Pi05Config.tiny(speed_integration="modulation", sampling_steps=2)
    return scrambled_checkpoint(tmp_path_factory.mktemp("served"), libero_dataset, model)


@pytest.mark.parametrize(
    ("capture", "used"),
    [
        (lambda function: mock.Mock(side_effect=function), True),
        (lambda function: mock.Mock(return_value=function()), False),
        (mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing")), False),
    ],
    ids=["reads its inputs", "ignores its inputs", "cannot be captured"],
)
def test_a_graph_is_used_only_if_it_follows_new_inputs(checkpoint, monkeypatch, capture, used):
    """A graph's stand-in reruns the function on the tensors that it was captured with, as a CUDA graph does."""
    graphs = []
    monkeypatch.setattr(sampler, "capture_cuda_graph", lambda function: graphs.append(capture(function)) or graphs[-1])
    policy = Policy.load(checkpoint)
    requests = [{**random_request(prompt="lift it " * words), "speed": 1 + words / 20} for words in (1, 3, 20)]
    observations = [policy.transforms.observe([request], [request["speed"]]) for request in requests]
    noise = FlowNoise.draw(policy.model.config, (1,), torch.Generator().manual_seed(1))
    expected = [policy.model.sample(observation, noise) for observation in observations]
    tuned = sampler.Sampler(policy.model, "float32")
    assert ("CUDA graphs" in tuned.tune(observations[0], (32, 64), compile_mode=None)) == used
    torch.testing.assert_close([tuned(each, noise) for each in observations], expected, atol=1e-4, rtol=1e-4)
    assert not used or [graph.call_count for graph in graphs] == [
        2 + 2,
        2 + 1,
    ]  # its check and its warm-up, then the requests


def test_the_server_warms_up_before_it_listens_and_later_replies_are_the_same(checkpoint, monkeypatch):
    policy, events = Policy.load(checkpoint), []
    policy.model.vision.register_forward_hook(lambda *_: events.append("sampled"))
    monkeypatch.setattr("socket.socket.listen", lambda *_: events.append("listening"), raising=False)
    PolicyServer(policy, port=0)._server.socket.close()
    assert events == ["sampled", "listening"]
    cold = Policy.load(checkpoint).infer(random_request())
    np.testing.assert_array_equal(policy.infer(random_request())["actions"], cold["actions"])
