"""The prefix with torch's flash kernel, against the same prefix with a mask."""

from dataclasses import replace

import pytest
import torch

from robostage.train.model import FlowNoise, fast_paths
from robostage.train.model.pi05.kernels import choose_attention
from robostage.train.policy.sampler import capture_cuda_graph
from robostage.train.training.tuning import trainable_model
from tests.gpu.support import SMALL, TOKENS, autocast, needs_cuda, needs_device, scrambled, small_config, uneven_batch

pytestmark = [needs_device, pytest.mark.usefixtures("flash_on_a_cpu")]
CONFIG = small_config()
# The first camera is missing, so the gap lies before tokens that count.
GAPS = {"a": torch.tensor([False, True, True, False])}


def loss_and_gradients(model, image_masks):
    observation, targets = uneven_batch(CONFIG)
    noise = FlowNoise.draw(SMALL, (4,), torch.Generator().manual_seed(0), copies=2)
    with autocast():
        losses = model(replace(observation, image_masks=image_masks), targets, noise).actions
    # Each is compared by itself, or the large gradients of other weights would hide a fault in these.
    attention = model.prefix[0].attention
    weights = [*attention.parameters(), model.vision.projection.weight, model.text.words.weight]
    return [losses.detach(), *torch.autograd.grad(losses.mean(), weights)]


def assert_flash_agrees(image_masks, *, checkpointing, compiles):
    model = scrambled(trainable_model(CONFIG))
    expected = loss_and_gradients(model, image_masks)
    model.flash_attention = True
    model.set_checkpointing(checkpointing)
    if compiles:
        model.compile_layers("default", dynamic=False)
    found = loss_and_gradients(model, image_masks)
    assert fast_paths.relative_error(found[:1], expected[:1]) < 0.005
    assert fast_paths.relative_error(found, expected) < fast_paths.BF16_TOLERANCE


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("image_masks", [{}, GAPS], ids=["all cameras", "a missing camera"])
def test_the_loss_and_gradients_are_the_masked_ones(image_masks, checkpointing):
    assert_flash_agrees(image_masks, checkpointing=checkpointing, compiles=False)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
def test_compiled_layers_give_the_masked_loss_and_gradients(checkpointing):
    assert_flash_agrees(GAPS, checkpointing=checkpointing, compiles=True)


@needs_cuda
def test_the_kernels_pass_their_own_check_at_the_published_lengths(capsys):
    model = scrambled(trainable_model(CONFIG))
    for _ in ("it may turn masked kernels off", "and then finds no more fault"):
        capsys.readouterr()
        takes_flash = choose_attention(SMALL, model.device, "mixed", [64, 544, 704, 968])
    assert takes_flash and "not using" not in capsys.readouterr().err


@needs_cuda
def test_a_cuda_graph_follows_new_lengths_of_prompt():
    model, observation = scrambled(trainable_model(CONFIG)), uneven_batch(CONFIG)[0]
    inputs = observation.to(model.device)
    noise = FlowNoise.draw(SMALL, (4,), torch.Generator().manual_seed(0)).to(model.device)
    with autocast():
        model.flash_attention = True
        replay = capture_cuda_graph(lambda: model.denoise(inputs, noise))
        model.flash_attention = False
        for lengths in ([TOKENS] * 4, [1, 9, TOKENS, 33]):
            inputs.token_mask.copy_(torch.arange(TOKENS) < torch.tensor(lengths)[:, None])
            found, expected = (chunks.actions - noise.actions for chunks in (replay(), model.denoise(inputs, noise)))
            assert fast_paths.relative_error([found], [expected]) < 0.02
