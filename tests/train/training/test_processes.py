"""Several CPU processes over gloo: the code that GPUs run over NCCL."""

import os
import signal
import sys
from dataclasses import replace

import psutil
import pytest

from robostage.train.checkpoint import CheckpointError, read_metrics, run_folder, saved_steps
from tests.train.training import children
from tests.train.training.support import (
    PATIENCE,
    REPOSITORY,
    assert_identical,
    assert_same_but_for_rounding,
    contents,
    finish,
    folder_of,
    fork,
    free_port,
    losses,
    options_for,
    run,
    run_ranks,
    small_config,
    started,
    wait_until,
)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_give_the_update_of_one(libero_dataset, tracked_dataset, tmp_path, strategy):
    shared_prefix = {"model": {"speed_integration": "modulation"}, "data": {"shared_prefix": True}}
    cases = {
        "pieces": (small_config(libero_dataset, **shared_prefix), {"gradient_accumulation": 2}),
        "expert": (small_config(libero_dataset, trainable="expert"), {"activation_checkpointing": True}),
        "lora": (small_config(libero_dataset, trainable="lora"), {"gradient_accumulation": 2}),
        "noises": (small_config(libero_dataset, noises_per_prefix=3, model={"max_delay": 2}), {}),
        "plain": (small_config(libero_dataset), {"gradient_accumulation": 2, "fast_paths": False}),
        "head": (small_config(tracked_dataset, "pi05_tiny_stage2_track"), {}),
    }
    launches = [
        (config, options_for(tmp_path / name, strategy=strategy, **more)) for name, (config, more) in cases.items()
    ]
    assert run_ranks(2, launches) == [0, 0]
    for name, (config, _) in cases.items():
        one = run(config, tmp_path / f"{name} alone").checkpoint.path.parent
        assert_same_but_for_rounding(folder_of(tmp_path / name, config.name), one)


@pytest.mark.parametrize(
    ("strategy", "precision", "trainable"),
    [("ddp", "mixed", "all"), ("fsdp", "mixed", "all"), ("fsdp", "bfloat16", "all"), ("fsdp", "mixed", "lora")],
)
def test_sigterm_to_one_rank_saves_all_and_resume_is_bit_identical(
    libero_dataset, tmp_path, strategy, precision, trainable
):
    config = small_config(libero_dataset, precision=precision, trainable=trainable, save_interval=100)
    stopped, whole = (options_for(tmp_path / name, strategy=strategy) for name in ("stopped", "whole"))
    launches = [(config, stopped), (config, stopped), (config, whole)]
    assert run_ranks(2, launches, sigterm=True) == [0, 0]
    assert saved_steps(folder_of(stopped.project_root)) == [2, 4]
    assert_identical(folder_of(stopped.project_root), folder_of(whole.project_root))
    exact = run(replace(config, precision="float32"), tmp_path / "float32").checkpoint.path.parent
    assert losses(folder_of(whole.project_root))[-1] == pytest.approx(losses(exact)[-1], rel=0.05)
    first, exact_first = (losses(run_dir)[1] for run_dir in (folder_of(whole.project_root), exact))
    assert first["grad_norm"] == pytest.approx(exact_first["grad_norm"], rel=0.03)


def test_a_run_moves_between_one_process_and_two_sharded_nodes(libero_dataset, tmp_path):
    config = small_config(libero_dataset, num_train_steps=6)
    run(config, tmp_path / "alone")
    run(replace(config, num_train_steps=2), tmp_path)
    launch = (replace(config, num_train_steps=4), options_for(tmp_path, strategy="fsdp"))
    assert run_ranks(4, [launch], per_node=2) == [0] * 4
    run(config, tmp_path)
    assert_same_but_for_rounding(folder_of(tmp_path), folder_of(tmp_path / "alone"))


def test_each_rank_saves_its_own_shards_and_another_number_of_ranks_resumes(libero_dataset, tmp_path):
    config, run_dir = small_config(libero_dataset, num_train_steps=6, batch_size=6, eval_samples=6), folder_of(tmp_path)
    for count, steps in ((3, 2), (2, 4)):
        launch = (replace(config, num_train_steps=steps), options_for(tmp_path, strategy="fsdp"))
        assert run_ranks(count, [launch]) == [0] * count
        states = sorted(run_dir.glob("*/training_state*"))
        assert [file.parent.name for file in states] == [str(steps)] * count and not any(run_dir.glob(".partial*"))
        sizes = [file.stat().st_size for file in states]
        assert max(sizes) < 1.2 * sum(sizes) / count

    for lost in states:
        kept = lost.rename(tmp_path / "kept")
        with pytest.raises(CheckpointError, match=f"{lost.name} is missing or damaged"):
            run(config, tmp_path)
        kept.rename(lost)
    run(config, tmp_path)
    run(config, tmp_path / "alone")
    assert_same_but_for_rounding(run_dir, folder_of(tmp_path / "alone"))


def test_a_rank_that_cannot_write_its_shard_stops_the_run_and_earlier_steps_stay(libero_dataset, tmp_path):
    config, options = small_config(libero_dataset, num_train_steps=2), options_for(tmp_path, strategy="fsdp")
    assert run_ranks(2, [(config, options)]) == [0, 0]
    before, launch = contents(folder_of(tmp_path) / "2"), (free_port(), replace(config, num_train_steps=50), options)
    ranks = [fork(children.train_with_a_full_disk_on_rank_1, rank, *launch) for rank in (0, 1)]
    assert [finish(process) for process in ranks] == [1, 1]
    assert saved_steps(folder_of(tmp_path)) == [2] and contents(folder_of(tmp_path) / "2") == before


def test_ddp_is_freed_before_its_group_since_the_other_order_can_deadlock(libero_dataset, tmp_path):
    launch = (free_port(), small_config(libero_dataset, num_train_steps=1), options_for(tmp_path))
    ranks = [fork(children.train_and_outlive_ddp, rank, *launch) for rank in (0, 1)]
    assert [finish(process) for process in ranks] == [0, 0]


def test_the_leads_error_ends_every_rank(libero_dataset, tmp_path):
    config = small_config(libero_dataset)
    run(config, tmp_path)
    assert run_ranks(2, [(replace(config, seed=1), options_for(tmp_path))]) == [1, 1]


def test_two_nodes_survive_a_killed_worker_and_overwrite_only_once(libero_dataset, tmp_path):
    run_dir = run_folder(tmp_path, "pi05_tiny", "run")
    (run_dir / "999").mkdir(parents=True)
    (tmp_path / "site.env").write_text("WANDB_API_KEY=made-up-key\n")
    command = [REPOSITORY / "scripts/run_train_multinode.sh", "job", "pi05_tiny", "run", "--overwrite"]
    command += ["--batch-size", "2", "--num-train-steps", "20", "--save-interval", "3", "--keep-checkpoints", "0"]
    command += ["--log-interval", "1", "--eval-samples", "2", "--num-workers", "0", "--no-wandb-enabled"]
    variables = {
        "WORKER_NUM": "2",
        "NGPU": "1",
        "MASTER_ADDR": "127.0.0.1",
        "PORT": str(free_port()),
        "DATA_ROOT": str(libero_dataset),
        "PI05_BASE": "",
        "PROJECT_ROOT": str(tmp_path),
        "ENV_FILE": str(tmp_path / "site.env"),
        "PYTHON": sys.executable,
    }
    with started(command, tmp_path / "a.log", **variables) as a, started(command, tmp_path / "b.log", **variables) as b:
        wait_until(lambda: 3 in saved_steps(run_dir), a, b)
        first_save = (run_dir / "3/model.safetensors").stat().st_mtime_ns
        (worker,) = psutil.Process(b.pid).children()
        os.kill(worker.pid, signal.SIGKILL)
        assert (a.wait(PATIENCE), b.wait(PATIENCE)) == (0, 0)

    printed = (tmp_path / "a.log").read_text() + (tmp_path / "b.log").read_text()
    assert "Resuming from step" in printed and printed.count("--overwrite: deleting") == 1
    assert "made-up-key" not in printed
    assert saved_steps(run_dir) == [*range(3, 20, 3), 20] and not (run_dir / "999").exists()
    assert (run_dir / "3/model.safetensors").stat().st_mtime_ns == first_save
    assert [line["step"] for line in read_metrics(run_dir) if "loss" in line] == list(range(1, 21))
    assert len(list((tmp_path / "logs/job").iterdir())) == 2
    assert (run_dir / "20/model.safetensors").stat().st_mode & 0o777 == 0o660


def test_a_worker_whose_torchrun_was_killed_saves_and_frees_the_run(libero_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    config = small_config(libero_dataset, save_interval=100)
    parent = os.getppid()
    monkeypatch.setattr(os, "getppid", lambda: -1 if read_metrics(folder_of(tmp_path)) else parent)
    result = run(config, tmp_path)
    assert (result.stop_signal, result.checkpoint.step) == (signal.SIGHUP, 1)
