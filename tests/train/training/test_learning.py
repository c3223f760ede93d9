import json
import shutil
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from robostage.core.errors import RobostageError
from robostage.train import Checkpoint, get_config, objectives
from robostage.train.checkpoint import STATE_FILE, read_metrics, saved_steps
from robostage.train.configs import LearningRate
from robostage.train.data import Demonstrations, Loader, Transforms
from robostage.train.inspection import InspectSettings, inspect_loader
from robostage.train.model import FlowNoise, build_model
from robostage.train.model.pi05.layers import ExpertLayer
from robostage.train.objectives.base import step_generator
from tests.train.model.support import NARROW, scrambled_model, train_sentencepiece
from tests.train.synthetic import AGENT_VIEW, ARM_NAMES, TASKS, arm_episodes, name_columns
from tests.train.training.support import (
    assert_identical,
    assert_same_but_for_rounding,
    folder_of,
    losses,
    run,
    small_config,
    tensors,
)


@pytest.fixture(scope="module")
def plain(libero_dataset, tmp_path_factory):
    return run(small_config(libero_dataset), tmp_path_factory.mktemp("plain")).checkpoint


def changed(checkpoint, start):
    """The top-level parts of the model whose weights differ from those of `start`."""
    saved = checkpoint.load_model().state_dict()
    return {name.split(".")[0] for name in saved if not torch.equal(saved[name], start[name].to(saved[name].dtype))}


def test_equals_a_plain_torch_loop(plain):
    config = plain.config
    demos = Demonstrations.open(config.data)
    transforms = Transforms(config.data, config.model, plain.statistics(), plain.tokenizer())
    loader = Loader(demos, transforms, batch_size=4, seed=42)
    model = build_model(config.model, seed=42)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), eps=1e-5, weight_decay=1e-2)
    average = {name: weight.clone() for name, weight in model.state_dict().items()}
    logged = [line for line in read_metrics(plain.path.parent) if "loss" in line]
    for step, rate in enumerate([5e-3, 1e-2, 1e-2, 1e-2]):
        batch = loader.batch(step)
        loss = model(
            batch.observation, batch.targets, FlowNoise.draw(config.model, [4], step_generator(42, step + 1))
        ).actions.mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        decay = (1 + step) / (10 + step)
        average = {name: decay * average[name] + (1 - decay) * weight for name, weight in model.state_dict().items()}
        assert [logged[step][key] for key in ("loss", "grad_norm")] == pytest.approx([loss.item(), norm.item()], 1e-4)

    assert max(line["grad_norm"] for line in logged) > 0.3, "clipping was never needed"
    state = load_file(plain.path / STATE_FILE)
    close = {"rtol": 1e-3, "atol": 2e-5}
    torch.testing.assert_close({name: state[f"weights/{name}"] for name in average}, dict(model.state_dict()), **close)
    torch.testing.assert_close(dict(plain.load_model().state_dict()), average, **close)


def test_held_out_loss_falls_at_every_eval_speed(libero_dataset, tmp_path):
    config = small_config(libero_dataset, num_train_steps=40, eval_speed_set=(0.5, 1.25), eval_samples=16)
    result = run(replace(config, save_interval=100, eval_interval=100, log_interval=15), tmp_path)
    lines = read_metrics(folder_of(tmp_path))
    first, last = (line for line in lines if "held_out_loss" in line)
    assert all(last[f"held_out_loss/{speed}"] < first[f"held_out_loss/{speed}"] for speed in (0.5, 1.25))
    assert result.held_out_losses == {0: first["held_out_loss"], 40: last["held_out_loss"]}
    training = [line for line in lines if "loss" in line]
    assert [line["step"] for line in training] == [15, 30, 40]
    assert all(line["samples_per_second"] > 0 and 0 < line["data_wait_share"] < 1 for line in training)
    assert saved_steps(folder_of(tmp_path)) == [40]


@pytest.mark.parametrize(
    "options",
    [{"gradient_accumulation": 2}, {"gradient_accumulation": 4}, {"activation_checkpointing": True, "num_workers": 0}],
    ids=str,
)
def test_ways_to_save_memory_leave_the_update_alone(plain, tmp_path, options):
    run(plain.config, tmp_path, **options)
    assert_same_but_for_rounding(folder_of(tmp_path), plain.path.parent)


def test_unequal_pieces_count_each_sample_once(libero_dataset, tmp_path):
    config = small_config(libero_dataset, batch_size=5, num_train_steps=1)
    run(config, tmp_path / "whole")
    run(config, tmp_path / "pieces", gradient_accumulation=2)
    assert_same_but_for_rounding(folder_of(tmp_path / "pieces"), folder_of(tmp_path / "whole"))


def test_compile_mode_reaches_every_layer(plain, tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(torch, "compile", lambda function, mode, dynamic: modes.append(mode) or function)
    run(replace(plain.config, num_train_steps=1), tmp_path, compile_mode="max-autotune-no-cudagraphs")
    assert modes == ["max-autotune-no-cudagraphs"] * 5


@pytest.mark.parametrize(("precision", "stored"), [("mixed", torch.float32), ("bfloat16", torch.bfloat16)])
def test_bf16_follows_float32_roughly_and_averages_in_float32(plain, tmp_path, precision, stored):
    run(replace(plain.config, precision=precision), tmp_path)
    saved, ours, theirs = tensors(folder_of(tmp_path)), losses(folder_of(tmp_path)), losses(plain.path.parent)
    assert {tensor.dtype for name, tensor in saved.items() if "/" in name} == {stored, torch.float32}
    assert {tensor.dtype for name, tensor in saved.items() if "/" not in name} == {torch.float32}
    assert ours[-1] != theirs[-1] and ours[-1] == pytest.approx(theirs[-1], rel=0.05)


def test_without_an_average_the_live_weights_are_saved(plain, tmp_path):
    checkpoint = run(replace(plain.config, ema_decay=None), tmp_path).checkpoint
    live = {name.removeprefix("weights/"): x for name, x in tensors(plain.path).items() if name.startswith("weights/")}
    torch.testing.assert_close(load_file(checkpoint.weights_path), live, rtol=0, atol=0)


def test_training_the_expert_leaves_the_rest(plain, tmp_path):
    checkpoint = run(replace(plain.config, trainable="expert"), tmp_path, pytorch_weight_path=plain.path).checkpoint
    assert changed(checkpoint, load_file(plain.weights_path)) == {"time", "expert", "expert_norm", "action_head"}
    assert not any("vision" in name for name in load_file(checkpoint.path / STATE_FILE))


@pytest.mark.parametrize(
    ("model", "data", "part"),
    [
        ({"speed_integration": "soft_prompt", "soft_prompt_speeds": (1, 2)}, {}, "soft_prompt"),
        ({"speed_integration": "modulation"}, {"retime_scheme": "blocks"}, "speed_modulation"),
        ({"speed_integration": "modulation"}, {"shared_prefix": True}, "speed_modulation"),
    ],
)
def test_speed_parameters_learn(libero_dataset, tmp_path, model, data, part):
    config = small_config(libero_dataset, model=model, data=data)
    checkpoint = run(config, tmp_path, gradient_accumulation=2).checkpoint
    assert part in changed(checkpoint, build_model(config.model, seed=42).state_dict())


def test_each_track_stage_starts_from_the_one_before(tracked_dataset, tmp_path, capsys):
    def stage(name, base):
        return run(small_config(tracked_dataset, f"pi05_tiny_{name}"), tmp_path, pytorch_weight_path=base).checkpoint

    align = stage("stage1_align", None)
    track = stage("stage2_track", align.path.parent)
    assert "fresh: track_head" in capsys.readouterr().err
    start = build_model(track.config.model, seed=42).state_dict() | load_file(align.weights_path)
    assert changed(track, start) == {"track_head"}
    joint = stage("stage2p5_joint", track.path)
    assert changed(joint, track.load_model().state_dict()) >= {
        "vision",
        "prefix",
        "expert",
        "action_head",
        "track_head",
    }

    alone, both = (read_metrics(checkpoint.path.parent)[1] for checkpoint in (track, joint))
    assert alone["loss"] == alone["track_loss"]
    assert both["loss"] == pytest.approx(both["action_loss"] + both["track_loss"])


def test_a_checkpoint_needs_nothing_else(libero_dataset, tmp_path):
    project, base, tokenizer = tmp_path / "project", tmp_path / "base.safetensors", tmp_path / "pieces.model"
    train_sentencepiece(tokenizer)
    save_file(scrambled_model(NARROW).state_dict(), base)
    config = replace(
        small_config(libero_dataset), model=NARROW, data=replace(get_config("pi05_libero").data, repo_id=libero_dataset)
    )
    first = run(config, project, pytorch_weight_path=base, tokenizer=str(tokenizer)).checkpoint
    tokens, statistics = first.tokenizer().encode("open the drawer"), first.statistics().to_dict()
    base.unlink()
    tokenizer.unlink()

    shutil.copytree(run(replace(config, num_train_steps=5), project).checkpoint.path, tmp_path / "copy")
    shutil.rmtree(project)
    copy = Checkpoint.open(tmp_path / "copy")
    assert (copy.step, copy.controller, copy.stand_in, copy.run_id) == (5, "stock", False, first.run_id)
    assert (copy.prompts, copy.camera_sizes[AGENT_VIEW]) == (TASKS, (32, 32))
    assert copy.tokenizer().encode("open the drawer") == tokens and copy.statistics().to_dict() == statistics
    assert copy.load_model().config == NARROW
    assert copy.weights_path.stat().st_mode == copy.norm_stats_path.stat().st_mode


def test_a_newer_or_absent_checkpoint_is_refused(plain, tmp_path):
    with pytest.raises(RobostageError, match="holds no checkpoint"):
        Checkpoint.open(tmp_path)
    description = json.loads((plain.path / "checkpoint.json").read_text())
    (tmp_path / "checkpoint.json").write_text(json.dumps(description | {"format_version": 99}))
    with pytest.raises(RobostageError, match="version 99.*Upgrade"):
        Checkpoint.open(tmp_path)


def test_absolute_actions_of_a_real_dataset_train(real_data, tmp_path):
    data = {"relative_actions": False, "episodes": tuple(range(6)), "online_sliding_speeds": (0.5, 1, 2)}
    config = small_config(real_data / "pusht.zarr", data=data, num_train_steps=30, save_interval=99, eval_interval=99)
    held_out = run(config, tmp_path).held_out_losses
    assert held_out[30] < held_out[0] / 2


def test_nothing_held_out_is_said(libero_dataset, tmp_path):
    config = small_config(libero_dataset, data={"held_out_share": 0}, lr_schedule=LearningRate(), num_train_steps=1)
    assert "nothing is held out" in run(config, tmp_path).describe()


class FakeWandb:
    """Stands in for the module, so that no mode can reach a server."""

    project = "robostage"
    Settings = dict

    def __init__(self):
        self.starts, self.lines = [], []

    def init(self, **settings):
        self.starts.append(settings)
        return self

    def log(self, line):
        self.lines.append(line)

    def define_metric(self, name, step_metric): ...

    def finish(self, exit_code): ...


@pytest.fixture
def no_login(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_API_KEY_FILE", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setitem(sys.modules, "wandb", FakeWandb())
    return sys.modules["wandb"]


def test_wandb_goes_offline_without_a_login_and_keeps_its_id(plain, tmp_path, no_login, monkeypatch, capsys):
    run(plain.config, tmp_path, wandb_enabled=True)
    (tmp_path / "key").write_text("made-up\n")
    monkeypatch.setenv("WANDB_API_KEY_FILE", str(tmp_path / "key"))
    run(replace(plain.config, num_train_steps=5), tmp_path, wandb_enabled=True)
    first, second = no_login.starts
    assert (first["mode"], second["mode"], second["settings"]["api_key"]) == ("offline", "online", "made-up")
    assert first["id"] == second["id"]
    assert no_login.lines == read_metrics(folder_of(tmp_path))
    assert "made-up" not in capsys.readouterr().err


@pytest.mark.parametrize("broken", ["init", "log", "finish"])
def test_a_broken_wandb_does_not_stop_the_run(plain, tmp_path, no_login, capsys, broken):
    setattr(no_login, broken, mock.Mock(side_effect=ConnectionError("the server's address")))
    assert run(plain.config, tmp_path, wandb_enabled=True).checkpoint.step == 4
    printed = capsys.readouterr().err
    assert "Metrics still go to" in printed and "server's address" not in printed


def test_a_presets_warm_up_shrinks_to_fit_a_new_run_and_stays_when_it_is_resumed(libero_dataset, tmp_path, capsys):
    config = small_config(libero_dataset, lr_schedule=get_config("pi05_tiny").lr_schedule, num_train_steps=3)
    assert run(config, tmp_path).checkpoint.config.lr_schedule.warmup_steps == 1
    assert "Warm-up: 1 of 3 steps, in place of the config's 50" in capsys.readouterr().err
    assert run(replace(config, num_train_steps=6), tmp_path).checkpoint.config.lr_schedule.warmup_steps == 1
    assert run(config, tmp_path / "asked", fit_warmup=False).checkpoint.config.lr_schedule.warmup_steps == 50
    assert "end within its warm-up" in capsys.readouterr().err


@pytest.mark.parametrize("state_input", [False, True])
def test_absolute_targets_with_no_state_input_get_a_warning(make_dataset, tmp_path, capsys, state_input):
    settings = {"model": {"state_input": state_input}, "data": {"relative_actions": False}, "num_train_steps": 1}
    config = small_config(name_columns(make_dataset(arm_episodes(2)), ARM_NAMES), **settings)
    for look in (lambda: run(config, tmp_path), lambda: inspect_loader(config, InspectSettings(skip_norm_stats=True))):
        look()
        assert ("Add --model.state-input" in capsys.readouterr().err) != state_input


@pytest.fixture
def dropout_and_a_buffer(monkeypatch):
    """Each expert layer gets dropout and a running mean, as a researcher's own layer might."""
    build, compute = ExpertLayer.__init__, ExpertLayer._compute

    def with_buffer(self, config):
        build(self, config)
        self.register_buffer("mean", torch.zeros(1))
        self.register_forward_hook(lambda _, __, x: self.mean.lerp_(x.detach().mean(), 0.5 * self.training) + x)

    monkeypatch.setattr(ExpertLayer, "__init__", with_buffer)
    monkeypatch.setattr(ExpertLayer, "_compute", lambda self, *x: torch.dropout(compute(self, *x), 0.3, self.training))


def test_dropout_and_buffers_survive_checkpointing_and_resuming(libero_dataset, tmp_path, dropout_and_a_buffer):
    config = small_config(libero_dataset)
    whole = run(config, tmp_path / "whole").checkpoint
    assert load_file(whole.weights_path)["expert.0.mean"] != 0
    run(config, tmp_path / "recomputed", activation_checkpointing=True)
    assert_same_but_for_rounding(folder_of(tmp_path / "recomputed"), whole.path.parent)
    run(replace(config, num_train_steps=2), tmp_path)
    run(config, tmp_path)
    assert_identical(folder_of(tmp_path), whole.path.parent)


def test_a_new_objective_is_one_file(libero_dataset, tmp_path, monkeypatch):
    (tmp_path / "doubled.py").write_text(
        "from robostage.train.objectives.flow_matching import FlowMatching\n"
        "class OBJECTIVE(FlowMatching):\n"
        "    weights = {'twice': 1.0, 'once': 0.0}\n"
        "    def losses(self, model, batch):\n"
        "        loss = super().losses(model, batch)['action_loss']\n"
        "        return {'twice': 2 * loss, 'once': loss}\n"
    )
    monkeypatch.setattr(objectives, "__path__", [*objectives.__path__, str(tmp_path)])
    run(small_config(libero_dataset, objective="doubled", num_train_steps=1), tmp_path)
    line = read_metrics(folder_of(tmp_path))[1]
    assert line["loss"] == line["twice"] == 2 * line["once"]
