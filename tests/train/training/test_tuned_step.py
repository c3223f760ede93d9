"""What the tuned step must never do on a GPU, checked on fake CUDA tensors and a fake process group."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from benchmarks._dispatch import count_forward, count_sampling, count_step
from robostage.train import get_config
from robostage.train.training import loop
from tests.train.model.support import narrow
from tests.train.training.support import assert_same_but_for_rounding, folder_of, run, small_config

VARIANTS = {
    "all": {},
    "lora": {"trainable": "lora"},
    "soft prompt": {"model": narrow(speed_integration="soft_prompt", soft_prompt_speeds=(0.5, 2))},
    "tracks": {"model": narrow(speed_integration="modulation", track_head_dim=6)},
}


def narrow_config(**changes):
    return replace(get_config("pi05"), **{"model": narrow(state_input=True, sampling_steps=2)} | changes)


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_cuda_is_never_waited_for_and_layers_multiply_in_bf16(changes):
    config = narrow_config(**changes)
    # Training works out each expert layer's two norms in float32, and the sampler looks them up.
    for counts, norms in ((count_forward(config, tuned=True), 2 * config.model.depth), (count_sampling(config), 0)):
        assert counts["reads"] == counts["blocking copies"] == 0 and counts["torch.float32 products in layers"] == norms
        assert counts["torch.bfloat16 products in layers"] > 0


def test_the_counts_notice_blocking_copies_and_weights_that_are_cast_again():
    config = narrow_config(model=narrow(sampling_steps=2, prefix_mlp_width=2048))
    assert count_forward(config, tuned=False)["blocking copies"] > 0
    assert count_sampling(config, cast_once=False, rearranged=False)["weights cast"] > 0
    assert count_sampling(config, cast_once=True)["weights cast"] == 0


@pytest.mark.parametrize("trainable", ["all", "lora"])
def test_fsdp_gathers_and_reduces_once_however_many_micro_batches_and_reads_nothing(trainable):
    config = narrow_config(trainable=trainable)
    one, three = (count_step(config, tuned=True, ranks=4, micro_batches=count) for count in (1, 3))
    plain = count_step(config, tuned=False, ranks=4, micro_batches=3)
    assert one["collectives"] == three["collectives"] < plain["collectives"] / 3
    assert three["reads"] == plain["reads"] == 0


def test_the_loop_reads_losses_only_to_log_measure_or_save(libero_dataset, tmp_path, monkeypatch):
    read, steps = loop.Loop._read, []
    monkeypatch.setattr(loop.Loop, "_read", lambda self: steps.append(self._step) or read(self))
    run(small_config(libero_dataset, num_train_steps=11, log_interval=5, save_interval=8, eval_interval=99), tmp_path)
    assert steps == [5, 8, 10, 11]


@pytest.mark.parametrize(("trainable", "checkpointing"), [("all", False), ("lora", True)])
def test_layers_compile_whole_before_the_first_step_and_never_again(
    libero_dataset, tmp_path, monkeypatch, capsys, trainable, checkpointing
):
    counter, compile_, at_start, start = CompileCounter(), torch.compile, [], loop.Loop.run

    def whole_graphs(function, mode, dynamic):
        return compile_(function, backend=counter, fullgraph=True, dynamic=dynamic)

    monkeypatch.setattr(torch, "compile", whole_graphs)
    monkeypatch.setattr(loop.Loop, "run", lambda *arguments: at_start.append(counter.frame_count) or start(*arguments))
    torch.compiler.reset()
    config = small_config(libero_dataset, trainable=trainable)
    run(config, tmp_path / "compiled", compile_mode="default", activation_checkpointing=checkpointing)
    assert "Fast paths: compiled layers (text padded to 32 tokens)" in capsys.readouterr().err
    assert 4 <= at_start[0] == counter.frame_count <= 5  # with LoRA, the first expert layer's input may differ
    torch.compiler.reset()
    run(config, tmp_path / "eager")
    assert_same_but_for_rounding(folder_of(tmp_path / "compiled"), folder_of(tmp_path / "eager"))
