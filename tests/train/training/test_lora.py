import copy
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks._pi05_reference import random_batch
from robostage.core.errors import RobostageError
from robostage.train import Checkpoint, Policy
from robostage.train.checkpoint import saved_steps
from robostage.train.configs import Lora
from robostage.train.export import export_checkpoint
from robostage.train.model import build_model
from robostage.train.model.config import FROZEN_FILE
from robostage.train.model.lora import LoraLinear, is_adapter
from robostage.train.model.weights import fill_weights
from robostage.train.policy.sampler import inference_model
from robostage.train.training.tuning import trainable_model
from tests.train.model.support import NARROW, random_request, scrambled_model, train_sentencepiece
from tests.train.training.support import folder_of, run, small_config

BATCH = random_batch(NARROW, [11, 3], [[True, True]], tokens=16)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_file(scrambled_model(NARROW).state_dict(), folder / "model.safetensors")
    train_sentencepiece(folder / "tokenizer.model")
    return folder


@pytest.fixture(scope="module")
def config(libero_dataset):
    config = small_config(libero_dataset, trainable="lora", precision="mixed", lora=Lora(2, 3), batch_size=2)
    return replace(config, model=NARROW)


@pytest.fixture(scope="module")
def trained(config, base, tmp_path_factory):
    return run(config, tmp_path_factory.mktemp("lora"), pytorch_weight_path=base).checkpoint


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained.path.parent, folder_of(tmp_path))


def test_the_adapted_model_equals_pefts_in_loss_and_gradients():
    theirs = scrambled_model(NARROW)
    ours = copy.deepcopy(theirs)
    ours.add_lora(2, 3)
    in_expert = {r"expert\..*": 3}
    settings = {"r": 2, "lora_alpha": 2, "rank_pattern": in_expert, "alpha_pattern": in_expert}
    targets = r"(prefix|expert)\..*_proj"
    peft.inject_adapter_in_model(peft.LoraConfig(**settings, target_modules=targets, init_lora_weights=False), theirs)
    pairs = [
        (getattr(module, f"lora_{part.lower()}"), getattr(theirs.get_submodule(name), f"lora_{part}").default.weight)
        for name, module in ours.named_modules()
        if isinstance(module, LoraLinear)
        for part in "AB"
    ]
    assert len(pairs) == sum("lora_" in name for name in theirs.state_dict())
    for our_weight, their_weight in pairs:
        our_weight.data.copy_(their_weight)
    losses = [model(*BATCH).actions for model in (ours, theirs)]
    sum(losses).sum().backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*([weight.grad for weight in side] for side in zip(*pairs, strict=True)))


@pytest.mark.parametrize(("precision", "held_as"), [("mixed", torch.bfloat16), ("float32", torch.float32)])
def test_only_adapters_and_projections_train_and_start_as_the_base(config, precision, held_as):
    model = fill_weights(trainable_model(replace(config, precision=precision)), None)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert {name.split(".")[0] for name in trained if not is_adapter(name)} == {"time", "action_head"}
    assert {weight.dtype for weight in trained.values()} == {torch.float32}
    frozen = {weight for weight in model.parameters() if not weight.requires_grad} - model.float32_parameters()
    assert {weight.dtype for weight in frozen} == {held_as}
    torch.testing.assert_close(model.float()(*BATCH), build_model(NARROW)(*BATCH), rtol=0.02, atol=0)


def test_frozen_weights_are_stored_once_even_across_a_resume(config, run_copy, tmp_path):
    written = (run_copy / FROZEN_FILE).stat()
    newest = run(replace(config, num_train_steps=6), tmp_path).checkpoint
    assert saved_steps(run_copy) == [2, 4, 6] and list(run_copy.rglob(FROZEN_FILE)) == [run_copy / FROZEN_FILE]
    assert (run_copy / FROZEN_FILE).stat().st_ino == written.st_ino
    frozen, saved = load_file(run_copy / FROZEN_FILE), load_file(newest.weights_path)
    assert {frozen[name].dtype for name in frozen if "_proj" in name} == {torch.bfloat16} and frozen.keys().isdisjoint(
        saved
    )


def test_the_image_encoder_can_learn_beside_the_adapters(config, base, trained, tmp_path):
    both = run(replace(config, lora=Lora(2, 3, image_encoder=True)), tmp_path, pytorch_weight_path=base).checkpoint
    start, saved = load_file(base / "model.safetensors"), load_file(both.weights_path)
    added = saved.keys() - load_file(trained.weights_path).keys()
    assert added == {name for name in start if name.startswith("vision.")}
    assert not any(torch.equal(saved[name], start[name]) for name in added if "k_proj.bias" not in name)
    served = Policy(both).model.state_dict()
    assert all(torch.equal(served[name], saved[name]) for name in added)


def test_serving_and_a_merged_export_equal_the_adapted_model(trained, base, tmp_path):
    adapted = fill_weights(trainable_model(replace(trained.config, precision="float32")), trained.weights())
    expected = adapted.sample_actions(BATCH[0], BATCH[2])
    exported = export_checkpoint(trained.path, tmp_path / "out")
    assert not any("lora" in key for key in load_file(exported / "model.safetensors"))
    for model in (build_model(NARROW, exported), Policy(trained).model, trained.load_model()):
        torch.testing.assert_close(model.sample_actions(BATCH[0], BATCH[2]), expected, atol=1e-4, rtol=1e-4)
    for name, weight in adapted.named_parameters():
        weight.data.mul_(not is_adapter(name))
    assert (adapted.sample_actions(BATCH[0], BATCH[2]) - expected).abs().max() > 1e-2


def test_a_gpu_serves_with_the_arithmetic_of_training(trained):
    models = (trainable_model(trained.config), inference_model(trained.config, "mixed"))
    with torch.autocast("cpu", torch.bfloat16):
        chunks = [fill_weights(model, trained.weights()).sample_actions(BATCH[0], BATCH[2]) for model in models]
    assert torch.equal(*chunks)


def test_a_second_lora_run_goes_on_from_the_first_ones_adapters(config, trained):
    model = fill_weights(trainable_model(config), trained.weights())
    saved = load_file(trained.weights_path)
    torch.testing.assert_close({name: model.get_parameter(name).data for name in saved}, saved, rtol=0, atol=0)


def test_a_step_can_be_moved_with_its_base_and_says_when_that_is_missing(trained, run_copy, tmp_path):
    moved = shutil.copytree(run_copy / "4", tmp_path / "elsewhere" / "step")
    with pytest.raises(RobostageError, match=f"its base, {FROZEN_FILE}, is missing. Copy that file"):
        Policy.load(moved)
    shutil.copy(run_copy / FROZEN_FILE, moved)
    replies = [Policy.load(path).infer(random_request(), seed=1)["actions"] for path in (moved, trained.path)]
    np.testing.assert_array_equal(*replies)


def test_one_changed_number_in_the_base_stops_serving_and_resuming(config, run_copy, tmp_path):
    frozen = load_file(run_copy / FROZEN_FILE)
    frozen["prefix.1.mlp.up_proj.weight"][3, 3] += 1
    save_file(frozen, run_copy / FROZEN_FILE)
    for use in (Checkpoint.open(run_copy).load_model, lambda: run(replace(config, num_train_steps=6), tmp_path)):
        with pytest.raises(RobostageError, match="is not the base.*prefix.1.mlp.up_proj.weight has changed"):
            use()
    assert saved_steps(run_copy) == [2, 4]


def test_overwriting_replaces_the_frozen_weights(config, base, run_copy, tmp_path):
    run(replace(config, trainable="all", num_train_steps=1), tmp_path, pytorch_weight_path=base, overwrite=True)
    assert not (run_copy / FROZEN_FILE).exists()
