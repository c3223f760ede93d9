import collections
import itertools
import json
import os
import shutil
import signal
import time
from dataclasses import replace
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from robostage.core.errors import RobostageError
from robostage.train import Checkpoint, get_config, train
from robostage.train.checkpoint import STATE_FILE, read_metrics, saved_steps
from robostage.train.training import memory
from robostage.train.training import run as run_module
from robostage.train.training.learner import Learner
from robostage.train.training.optimizer import Optimizer
from tests.train.model.support import NARROW, scrambled_model
from tests.train.synthetic import libero_episodes
from tests.train.training import children
from tests.train.training.support import (
    assert_identical,
    contents,
    finish,
    folder_of,
    fork,
    options_for,
    run,
    small_config,
    wait_until,
)


@pytest.fixture
def config(libero_dataset):
    return small_config(libero_dataset)


@pytest.fixture
def before_update(monkeypatch):
    """`before_update(step, action)` calls `action(learner)` once, just before that update."""
    update, train_step, actions, learners = Optimizer.update, Learner.train_step, {}, []

    def hooked(self, step, *arguments):
        if learners and self is learners[-1].optimizer:
            actions.pop(step, lambda learner: None)(learners[-1])
        update(self, step, *arguments)

    monkeypatch.setattr(Optimizer, "update", hooked)
    monkeypatch.setattr(Learner, "train_step", lambda self, *args: learners.append(self) or train_step(self, *args))
    return actions.__setitem__


def test_sigkill_at_every_file_operation_then_resume_is_bit_identical(config, tmp_path):
    """Each try is killed one operation later than the one before, until one is left to finish."""
    config = replace(
        config, num_train_steps=2, save_interval=1, batch_size=1, data=replace(config.data, held_out_share=0)
    )
    assert finish(fork(train, config, options_for(tmp_path / "whole"))) == 0
    left_behind = set()
    for fatal in itertools.count(1):
        options = options_for(tmp_path / str(fatal), keep_checkpoints=1)
        code = finish(fork(children.train_until_file_operation, config, options, fatal))
        if code == 0:
            break
        assert code == -signal.SIGKILL
        run_dir = folder_of(options.project_root)
        steps = tuple(saved_steps(run_dir))
        left_behind.add((steps, any(run_dir.glob(".partial-*"))))
        assert finish(fork(train, config, options)) == 0
        assert_identical(run_dir, folder_of(tmp_path / "whole"))
        assert not any(run_dir.glob(".partial-*")) and len(list(run_dir.glob(f"*/{STATE_FILE}"))) == 1
    # Killed in the first save, in a later one, between a save and its pruning, and in the pruning.
    assert left_behind >= {((), True), ((1,), True), ((1, 2), False), ((2,), True)}


def test_sigkill_from_outside_at_random_moments(config, tmp_path):
    config = replace(config, num_train_steps=16, save_interval=1, eval_interval=8)
    assert finish(fork(train, config, options_for(tmp_path / "whole"))) == 0
    run_dir, rng = folder_of(tmp_path / "killed"), np.random.default_rng(0)
    for step in (0, 3, 7):
        process = fork(train, config, options_for(tmp_path / "killed"))
        wait_until(lambda step=step: any(line["step"] >= step for line in read_metrics(run_dir)))
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        finish(process)
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert finish(fork(train, config, options_for(tmp_path / "killed"))) == 0
    assert_identical(run_dir, folder_of(tmp_path / "whole"))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "bfloat16"},
        {"precision": "mixed", "ema_decay": None, "trainable": "expert"},
        {"precision": "mixed", "trainable": "lora"},
    ],
    ids=str,
)
def test_sigterm_saves_that_step_and_resume_is_bit_identical(config, tmp_path, before_update, changes):
    config = replace(config, save_interval=100, **changes)
    run(config, tmp_path / "whole")
    before_update(2, lambda learner: os.kill(os.getpid(), signal.SIGTERM))
    stopped = run(config, tmp_path / "stopped")
    assert (stopped.stop_signal, stopped.checkpoint.step) == (signal.SIGTERM, 3)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert run(config, tmp_path / "stopped").stop_signal == 0
    assert_identical(folder_of(tmp_path / "stopped"), folder_of(tmp_path / "whole"))


def test_the_last_step_is_saved_and_only_the_newest_keeps_its_optimiser(config, tmp_path):
    run(replace(config, num_train_steps=7), tmp_path, keep_checkpoints=2)
    assert saved_steps(folder_of(tmp_path)) == [6, 7]
    assert [path.parent.name for path in folder_of(tmp_path).glob(f"*/{STATE_FILE}")] == ["7"]


def test_a_run_keeps_the_number_of_noises_that_it_began_with_unless_told_another(config, tmp_path):
    run(replace(config, noises_per_prefix=3, num_train_steps=2), tmp_path)
    with pytest.raises(RobostageError, match="noises_per_prefix"):
        run(replace(config, noises_per_prefix=2), tmp_path)
    assert run(config, tmp_path).checkpoint.config.noises_per_prefix == 3


def test_a_finished_run_is_left_alone(config, tmp_path):
    run(config, tmp_path)
    before = contents(tmp_path)
    assert run(config, tmp_path, keep_checkpoints=1).checkpoint.step == 4
    assert contents(tmp_path) == before


def test_resuming_as_another_run_is_refused_with_the_difference(config, tmp_path, make_dataset):
    base = run(config, tmp_path / "base").checkpoint.path
    run(config, tmp_path)
    before, longer = contents(folder_of(tmp_path)), replace(config, num_train_steps=6)
    for changes, difference in [
        ({"data": replace(config.data, online_sliding_speeds=(1, 1.5))}, r"speeds: was \[1.0, 2.0\], now \[1.0, 1.5\]"),
        ({"model": replace(config.model, speed_integration="modulation")}, "was 'text', now 'modulation'"),
        ({"batch_size": 8}, "batch_size: was 4, now 8"),
        ({"data": replace(config.data, repo_id=make_dataset(count=3))}, "dataset.episodes: was 6, now 3"),
    ]:
        with pytest.raises(RobostageError, match=difference):
            run(replace(longer, **changes), tmp_path)
    with pytest.raises(RobostageError, match="base_weights: was None"):
        run(longer, tmp_path, pytorch_weight_path=base)
    assert contents(folder_of(tmp_path)) == before

    moved = shutil.copytree(config.data.repo_id, tmp_path / "moved")
    assert run(replace(longer, data=replace(config.data, repo_id=moved), log_interval=5), tmp_path).checkpoint.step == 6


def test_a_setting_added_since_the_save_does_not_prevent_resuming(config, tmp_path):
    file = run(config, tmp_path).checkpoint.path / "checkpoint.json"
    description = json.loads(file.read_text())
    for part in ("config", "identity"):
        del description[part]["data"]["augment"]
    file.write_text(json.dumps(description))
    assert run(replace(config, num_train_steps=5), tmp_path).checkpoint.step == 5


def test_a_second_launch_is_refused_while_the_first_runs(config, tmp_path, before_update):
    run(config, tmp_path / "alone")
    codes = []
    second = options_for(tmp_path / "twice", overwrite=True)
    before_update(
        4, lambda learner: codes.append(finish(fork(children.expect_error, config, second, "Another process")))
    )
    run(config, tmp_path / "twice")
    assert codes == [0]
    assert_identical(folder_of(tmp_path / "twice"), folder_of(tmp_path / "alone"))


@pytest.mark.parametrize(("step", "message"), [(3, "stopped at step 4.*2 is intact"), (4, "not finite")])
def test_a_non_finite_loss_leaves_the_last_good_checkpoint(config, tmp_path, before_update, step, message):
    run(replace(config, num_train_steps=2), tmp_path)
    good = contents(folder_of(tmp_path) / "2")
    before_update(step, lambda learner: learner.model.action_head.input.weight.data.fill_(torch.nan))
    without_held_out = replace(config, num_train_steps=6, eval_interval=100)
    with pytest.raises(RobostageError, match=message):
        run(without_held_out, tmp_path, keep_checkpoints=1)
    assert saved_steps(folder_of(tmp_path)) == [2] and contents(folder_of(tmp_path) / "2") == good


def test_a_restart_does_not_repeat_a_divergence(config, tmp_path, before_update, monkeypatch):
    monkeypatch.setenv("ROBOSTAGE_LAUNCH_ID", "first")
    before_update(1, lambda learner: learner.model.action_head.input.weight.data.fill_(torch.inf))
    for message in ("stopped at step 2.*No step had been saved", "not restarted.*stopped at step 2"):
        with pytest.raises(RobostageError, match=message):
            run(config, tmp_path)
    monkeypatch.setenv("ROBOSTAGE_LAUNCH_ID", "second")
    assert run(config, tmp_path).checkpoint.step == 4


def test_a_disk_that_is_or_becomes_full_loses_nothing(config, tmp_path, before_update, monkeypatch):
    def fill_disk(learner=None):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("usage", "free")(1000))

    before_update(5, fill_disk)
    run(config, tmp_path)
    for _ in ("during the run", "at its start"):
        with pytest.raises(RobostageError, match="Free some space"):
            run(replace(config, num_train_steps=500), tmp_path)
        assert saved_steps(folder_of(tmp_path)) == [2, 4] and (folder_of(tmp_path) / "4" / STATE_FILE).exists()
        assert read_metrics(folder_of(tmp_path))[-1]["step"] < 10


def test_a_damaged_training_state_is_named(config, tmp_path):
    state = run(config, tmp_path).checkpoint.path / STATE_FILE
    state.write_bytes(state.read_bytes()[:-100])
    with pytest.raises(RobostageError, match=f"{STATE_FILE} is missing or damaged"):
        run(replace(config, num_train_steps=5), tmp_path)


def test_overwrite_clears_once_for_a_launch(config, tmp_path, monkeypatch):
    def launch(steps, name, restarts=0):
        monkeypatch.setenv("ROBOSTAGE_LAUNCH_ID", name)
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        run(replace(config, num_train_steps=steps, save_interval=100), tmp_path, overwrite=True, keep_checkpoints=0)
        return saved_steps(folder_of(tmp_path))

    assert launch(5, "first") == [5]
    assert launch(1, "second") == [1]
    assert launch(2, "second") == [1, 2]  # torchrun does not count a restart that follows a change of members
    assert launch(3, "a new node's", restarts=1) == [1, 2, 3]
    assert launch(2, "third") == [2]
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(run_module, "fill_weights", mock.Mock(side_effect=MemoryError))
        launch(1, "died before it cleared")
    assert launch(1, "died before it cleared", restarts=1) == [1]


def test_a_restart_with_overwrite_keeps_what_the_run_recorded(config, tmp_path, monkeypatch):
    config = replace(config, lr_schedule=get_config("pi05_tiny").lr_schedule, num_train_steps=3)
    run(config, tmp_path, overwrite=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    resumed = run(replace(config, num_train_steps=6), tmp_path, overwrite=True).checkpoint
    assert (resumed.step, resumed.config.lr_schedule.warmup_steps) == (6, 1)


def test_overwrite_touches_nothing_else(config, tmp_path):
    neighbour = run(config, tmp_path, exp_name="run2").checkpoint.path
    first = run(config, tmp_path).checkpoint
    (folder_of(tmp_path) / "99").symlink_to(neighbour)
    (folder_of(tmp_path) / "notes.txt").write_text("mine")
    before = contents(neighbour.parent)
    assert run(replace(config, num_train_steps=1), tmp_path, overwrite=True).checkpoint.run_id != first.run_id
    assert saved_steps(folder_of(tmp_path)) == [1]
    assert contents(neighbour.parent) == before and (folder_of(tmp_path) / "notes.txt").exists()
    for name in ("..", "", "../run2", str(tmp_path)):
        with pytest.raises(RobostageError, match="--exp-name"):
            options_for(tmp_path, exp_name=name, overwrite=True)


def test_a_mistake_beside_overwrite_deletes_nothing(config, tmp_path):
    own = run(config, tmp_path).checkpoint.path
    weights = load_file(own / "model.safetensors")
    weights["action_head.output.weight"].fill_(torch.nan)
    save_file(weights, tmp_path / "nan.safetensors")
    before = contents(folder_of(tmp_path))
    for base, message in [
        (tmp_path / "typo", "do not exist"),
        (own, "own folder"),
        (tmp_path / "nan.safetensors", "NaN"),
    ]:
        with pytest.raises(RobostageError, match=message):
            run(config, tmp_path, overwrite=True, pytorch_weight_path=base)
    assert before.items() <= contents(folder_of(tmp_path)).items()


def test_another_tools_checkpoints_are_not_trained_over(config, tmp_path):
    (folder_of(tmp_path) / "5000").mkdir(parents=True)
    with pytest.raises(RobostageError, match="did not write.*5000"):
        run(config, tmp_path)
    with pytest.raises(RobostageError, match="holds no checkpoint"):
        Checkpoint.open(folder_of(tmp_path))


class TestBeforeTheModelLoads:
    @pytest.fixture(autouse=True)
    def no_model(self, monkeypatch, tmp_path):
        monkeypatch.setattr(run_module, "fill_weights", lambda *arguments, **named: pytest.fail("the model was loaded"))
        yield
        assert not (tmp_path / "checkpoints").exists()

    @pytest.fixture
    def base(self, tmp_path):
        save_file(scrambled_model(NARROW).state_dict(), tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    def test_no_gpu_or_no_base_weights_for_the_full_size(self, config, tmp_path, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        full = replace(get_config("pi05_libero"), data=config.data)
        with pytest.raises(RobostageError, match="finds no GPU.*--device cpu"):
            run(full, tmp_path, device="auto")
        with pytest.raises(RobostageError, match="none were given"):
            run(full, tmp_path)

    def test_mismatched_or_truncated_base_weights(self, config, tmp_path, base):
        with pytest.raises(RobostageError, match="does not fit this model"):
            run(config, tmp_path, pytorch_weight_path=base)
        base.write_bytes(base.read_bytes()[:-9])
        with pytest.raises(RobostageError, match="cut short"):
            run(replace(config, model=NARROW), tmp_path, pytorch_weight_path=base)

    def test_a_gated_tokenizer(self, config, tmp_path, base, monkeypatch):
        def refuse(*arguments):
            raise PermissionError

        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
        with pytest.raises(RobostageError, match="gated.*--tokenizer"):
            run(replace(config, model=NARROW), tmp_path, pytorch_weight_path=base)

    def test_nan_actions(self, make_dataset, tmp_path):
        episodes = libero_episodes(count=2)
        episodes[1].columns["action"][7, 0] = np.nan
        with pytest.raises(RobostageError, match="episode 1"):
            run(small_config(make_dataset(episodes)), tmp_path)

    def test_an_over_long_prompt(self, libero_dataset, tmp_path):
        with pytest.raises(RobostageError, match="limit is 15"):
            run(small_config(libero_dataset, model={"max_tokens": 15}), tmp_path)


def test_too_little_memory_names_a_remedy(config, tmp_path, before_update, monkeypatch):
    before_update(3, mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")))
    with pytest.raises(RobostageError, match="(?s)allocate 2 GiB.*--gradient-accumulation"):
        run(config, tmp_path)
    assert saved_steps(folder_of(tmp_path)) == [2]
    monkeypatch.setattr(memory, "host_memory", mock.Mock(side_effect=[10**9, 1000]))
    with pytest.raises(RobostageError, match="host memory"):
        run(config, tmp_path)
