"""The tuned training step, against the plain eager one."""

from dataclasses import replace

import pytest
import torch

from robostage.train import RunOptions
from robostage.train.model import fast_paths
from robostage.train.objectives.flow_matching import FlowMatching
from robostage.train.training.bench import RandomLoader
from robostage.train.training.ranks import Ranks
from robostage.train.training.tuning import trainable_model, tune
from tests.gpu.support import DEVICE, SMALL, needs_cuda, needs_device, scrambled, small_config

pytestmark = needs_device


def tuned(config, **options):
    model = scrambled(trainable_model(config))
    objective = FlowMatching(config, RandomLoader(config))
    return tune(model, objective, RunOptions("test", gradient_accumulation=2, **options), Ranks(DEVICE))


def steps(learner):
    with fast_paths.no_recompiling(learner.model):
        return torch.stack([learner.train_step(learner.objective.batch(step, 0, 1), step) for step in (1, 2, 3)])


@pytest.mark.parametrize("precision", ["mixed", "bfloat16"])
def test_tuned_steps_follow_plain_ones(precision):
    config = small_config(precision=precision)
    fast, plain = tuned(config, compile_mode=None), tuned(config, fast_paths=False)
    torch.testing.assert_close(steps(fast.learner), steps(plain.learner), rtol=0.03, atol=0)


def test_compiled_lora_steps_follow_plain_ones():
    config = small_config(trainable="lora")
    fast = tuned(config, compile_mode="default", activation_checkpointing=True)
    assert fast.learner.model.is_compiled
    torch.testing.assert_close(steps(fast.learner), steps(tuned(config, fast_paths=False).learner), rtol=0.03, atol=0)


@needs_cuda
@pytest.mark.parametrize("compile_mode", [None, "default"], ids=["eager", "compiled"])
def test_a_step_with_shared_noises_never_waits_for_the_gpu(compile_mode):
    config = small_config(replace(SMALL, speed_integration="modulation", max_delay=4), noises_per_prefix=4)
    fast = tuned(config, compile_mode=compile_mode)
    assert fast.fast_paths[:3] == ("flash attention", "pinned copies", "fused AdamW and EMA")
    assert fast.learner.model.is_compiled == bool(compile_mode)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = steps(fast.learner)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results.isfinite().all()


@needs_cuda
def test_the_search_shrinks_the_micro_batch_when_memory_is_short():
    config = replace(small_config(), batch_size=4096)
    model = scrambled(trainable_model(config))
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        options = RunOptions("test", compile_mode=None, activation_checkpointing=False)
        learner = tune(model, FlowMatching(config, RandomLoader(config)), options, Ranks(DEVICE)).learner
        assert learner.plan.micro_batch < config.batch_size
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
