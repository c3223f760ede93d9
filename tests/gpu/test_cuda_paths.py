"""The fast paths on a real GPU, against plain eager runs. `make gpu-check` runs these, with no dataset or download.

ROBOSTAGE_TEST_DEVICE=cpu rehearses those that do not need CUDA itself.
"""

import os
from dataclasses import replace

import pytest
import torch

from robostage.train import RunOptions, fast_paths, get_config
from robostage.train.bench import RandomLoader
from robostage.train.model import FlowNoise, Pi05Config, VisionConfig
from robostage.train.model.weights import fill_weights
from robostage.train.objectives.flow_matching import FlowMatching
from robostage.train.sampler import Sampler, inference_model
from robostage.train.training.ranks import Ranks
from robostage.train.training.tuning import trainable_model, tune

DEVICE = os.environ.get("ROBOSTAGE_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")

# The published head sizes, which decide the attention kernels, around small layers.
SMALL = Pi05Config(
    vision=VisionConfig(image_size=56, width=144, depth=1, heads=2, mlp_width=128),
    depth=2,
    prefix_width=128,
    prefix_mlp_width=256,
    expert_width=64,
    expert_mlp_width=128,
    vocab_size=512,
    sampling_steps=3,
)


def small_config(**changes):
    preset = get_config("pi05")
    return replace(preset, model=SMALL, batch_size=4, data=replace(preset.data, cameras=("a", "b")), **changes)


def tuned(config, **options):
    model = fill_weights(trainable_model(config), None, device=DEVICE)
    objective = FlowMatching(config, RandomLoader(config))
    return tune(model, objective, RunOptions("test", gradient_accumulation=2, **options), Ranks(DEVICE))


def steps(learner):
    with fast_paths.no_recompiling(learner.model):
        return torch.stack([learner.train_step(learner.objective.batch(step, 0, 1), step) for step in (1, 2, 3)])


def test_compiled_lora_steps_follow_plain_ones():
    config = small_config(trainable="lora")
    fast = tuned(config, compile_mode="default", activation_checkpointing=True)
    assert fast.learner.model.is_compiled
    torch.testing.assert_close(steps(fast.learner), steps(tuned(config, fast_paths=False).learner), rtol=0.03, atol=0)


@needs_cuda
def test_a_step_never_waits_for_the_gpu():
    fast = tuned(small_config(), compile_mode=None)
    assert fast.fast_paths == ("pinned copies", "fused AdamW and EMA")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = steps(fast.learner)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results.isfinite().all()


@needs_cuda
def test_the_search_shrinks_the_micro_batch_when_memory_is_short():
    config = replace(small_config(), batch_size=4096)
    model = fill_weights(trainable_model(config), None, device=DEVICE)
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        options = RunOptions("test", compile_mode=None, activation_checkpointing=False)
        learner = tune(model, FlowMatching(config, RandomLoader(config)), options, Ranks(DEVICE)).learner
        assert learner.plan.micro_batch < config.batch_size
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_cuda
def test_cuda_graphs_give_the_eager_chunks_for_new_inputs():
    config = small_config()
    sampler = Sampler(fill_weights(inference_model(config, "mixed"), None, device=DEVICE), "mixed")
    observation = RandomLoader(config).batch(0).observation
    noises = [FlowNoise.draw(SMALL, (1,), torch.Generator().manual_seed(seed)) for seed in range(4)]

    def chunks():
        return [sampler(observation[row : row + 1], noise).actions for row, noise in enumerate(noises)]

    expected = chunks()
    assert "CUDA graphs" in sampler.tune(observation[:1], (32, 64), compile_mode=None)
    assert fast_paths.relative_error(chunks(), expected) < 0.02


def test_the_attention_that_is_chosen_is_right_at_64_mod_128_keys(capsys):
    for _ in ("it may turn kernels off", "and then finds no more fault"):
        capsys.readouterr()
        fast_paths.choose_attention(SMALL, torch.device(DEVICE), "mixed", [64, 704] if DEVICE == "cuda" else [64])
    assert "not using" not in capsys.readouterr().err
