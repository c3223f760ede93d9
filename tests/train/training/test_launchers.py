import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from click.testing import CliRunner

from robostage.core.main import main
from robostage.train import Checkpoint, train
from robostage.train.ablation import sweep
from robostage.train.checkpoint import read_metrics, run_folder, saved_steps
from robostage.train.configs.resolve import as_started
from robostage.train.evaluation.runs import find_trained_runs
from robostage.train.evaluation.settings import RunSelection
from tests.train.training.support import (
    PATIENCE,
    REPOSITORY,
    ROBOSTAGE,
    contents,
    parse_arguments,
    run,
    small_config,
    started,
    wait_until,
)

MANIFEST = "logs/online_sliding_ablations/online_sliding_ablation_manifest.json"
WIDE = (0.5, 0.75, 1, 1.25, 1.5, 1.75, 2)


def trainer_settings(command):
    return parse_arguments(command[command.index("run") + 1 :])


def run_dir(root, experiment):
    return run_folder(root, "pi05_tiny", f"pi05_online_sliding_{experiment}_text")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def tiny_sweep(libero_dataset, tmp_path):
    return [
        *("train", "ablate", "--train-config", "pi05_tiny", "--device", "cpu", "--no-wandb", "--batch-size", "2"),
        *("--data-root", str(libero_dataset), "--project-root", str(tmp_path), "--extra-train-arg", "--eval-samples 2"),
    ]


@pytest.fixture
def ablate(tiny_sweep, monkeypatch):
    """The command, with its trainers run in this process. Those of the experiments in `ablate.broken` fail."""

    def launch(command, changes, stop):
        config, options = trainer_settings(command)
        invoke.launched.append(options.exp_name)
        return 1 if any(name in options.exp_name for name in invoke.broken) else train(config, options).stop_signal

    def invoke(*flags):
        invoke.launched = []
        return CliRunner().invoke(main, [*tiny_sweep, "--num-train-steps", "1", *flags], catch_exceptions=False)

    invoke.broken = ()
    monkeypatch.setattr(sweep, "_run", launch)
    return invoke


def test_dry_run_prints_every_command_and_writes_nothing(tmp_path):
    root = tmp_path / "my $project"
    flags = ["--project-root", root, "--data-root", "/data", "--pi05-base", "/base", "--cuda-devices", "2,3"]
    result = CliRunner().invoke(
        main, ["train", "ablate", "--dry-run", "--include-shared-norm-controls", *map(str, flags)]
    )
    commands = [shlex.split(line) for line in result.stdout.splitlines()]
    assert not root.exists() and sum("norm-stats" in command for command in commands) == 7
    runs = {options.exp_name: (config, options) for config, options in map(trainer_settings, commands[7:])}
    speeds = {
        "range_base": (1,),
        "range_mid_pilot": (0.75, 1, 1.25),
        "range_mid": (0.75, 1, 1.25, 1.5),
        "range_wide": WIDE,
        "stride_0p5": (0.75, 1, 1.5),
        "stride_0p125": (0.75, 0.875, 1, 1.125, 1.25, 1.375, 1.5),
    }
    wanted = {name: (speeds[name], f"online_sliding_{name}_pi05") for name in speeds}
    for name in ("range_base", "range_mid", "range_wide"):
        wanted[f"{name}_shared_norm"] = (speeds[name], "online_sliding_shared_wide_norm_pi05")
    assert {name: (config.data.speeds, config.data.asset_id) for name, (config, _) in runs.items()} == {
        f"pi05_online_sliding_{name}_text": value for name, value in wanted.items()
    }
    for config, options in runs.values():
        assert (config.name, config.model.speed_integration) == ("pi05_libero_various_speed_all", "text")
        assert (config.batch_size, config.num_train_steps, config.log_interval, config.save_interval) == (
            64,
            30_000,
            100,
            1000,
        )
        assert (options.project_root, options.overwrite, options.compile_mode) == (root, False, "auto")
    assert commands[-1][:5] == ["env", "-u", "WANDB_API_KEY", "-u", "WANDB_API_KEY_FILE"]
    assert {"CUDA_VISIBLE_DEVICES=2,3", "--nproc-per-node=2", "WANDB__SERVICE_WAIT=300"} <= set(commands[-1])


def test_wandb_keys_can_be_kept_and_are_never_printed(ablate, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "made-up")
    output = ablate("--dry-run", "--keep-wandb-env", "--wandb-service-wait", "7").output
    assert "WANDB__SERVICE_WAIT=7" in output and "WANDB_API_KEY" not in output and "made-up" not in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--only", "range_wid"],
            "no experiment named 'range_wid'. Did you mean 'range_wide'? Choose from: range_base",
        ),
        (["--only", "range_base", "--exclude", "range_base"], "leave no experiment"),
        (["--train-config", "pi0"], "no config named 'pi0'"),
        (["--data-root", "/absent/data"], "/absent/data"),
        (["--stage", "train"], "There are no statistics"),
        (["--num-gpus", "3"], "3 processes cannot share evenly"),
        (["--extra-train-arg=--sed=1"], "--sed"),
        (["--extra-train-arg=--exp-name=one"], "Several experiments"),
        (["--train-config", "pi05_libero", "--device", "auto", "--pi05-base", "base"], "finds no GPU"),
        (["--train-config", "pi05_libero"], "--pi05-base"),
    ],
)
def test_a_mistake_is_one_message_before_anything_is_launched(ablate, monkeypatch, flags, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = ablate(*flags)
    assert (result.exit_code, result.stderr.count("Error:"), ablate.launched) == (1, 1, [])
    assert message in result.stderr


def test_data_flags_reach_the_statistics_the_printed_command_and_the_trainer(ablate, tmp_path):
    flags = ["--only", "range_base_shared_norm,range_base", "--norm-source", "retimed"]
    flags += ["--data.gripper-dwell", "1", "--extra-train-arg=--data.episodes=0-3"]
    printed = shlex.split(ablate(*flags, "--dry-run").stdout.splitlines()[0])
    assert CliRunner().invoke(main, printed[printed.index("train") :]).exit_code == 0
    pasted = contents(tmp_path / "assets")
    result = ablate(*flags)
    assert result.exit_code == 0 and result.stderr.count("Wrote the statistics") == 1
    assert pasted.items() < contents(tmp_path / "assets").items()
    shared, own = (Checkpoint.open(run_dir(tmp_path, name)) for name in ("range_base_shared_norm", "range_base"))
    assert (own.config.data.gripper_dwell, own.config.data.episodes) == (1, (0, 1, 2, 3))
    assert shared.statistics().fingerprint() != own.statistics().fingerprint()


def test_stages_and_the_manifest(ablate, tmp_path, libero_dataset):
    assert ablate("--stage", "norm", "--exclude", "range_mid,stride_0p5").stderr.count("Wrote the statistics") == 4
    assert (
        tmp_path / "assets/pi05_tiny/online_sliding_range_wide_pi05/norm_stats.json"
    ).exists() and not ablate.launched
    assert "Wrote" not in ablate("--stage", "norm", "--only", "range_wide").stderr
    assert "Wrote" in ablate("--stage", "norm", "--only", "range_wide", "--force-norm").stderr
    ending = ablate("--stage", "train", "--only", "range_wide", "--num-workers", "0").stderr.splitlines()[-2:]
    assert "at step 0 -> " in ending[0] and f"{run_dir(tmp_path, 'range_wide')}/1 (the tiny stand-in" in ending[1]
    experiment = {
        "name": "range_wide",
        "speeds": list(WIDE),
        "speed_range": None,
        "seed": 42,
        "asset_id": "online_sliding_range_wide_pi05",
        "exp_name": "pi05_online_sliding_range_wide_text",
        "status": "finished",
    }
    assert json.loads((tmp_path / MANIFEST).read_text()) == {
        "format_version": 1,
        "train_config": "pi05_tiny",
        "stand_in": True,
        "data_root": str(libero_dataset),
        "pi05_base": None,
        "num_gpus": 1,
        "device": "cpu",
        "cuda_devices": None,
        "batch_size": 2,
        "num_workers": 0,
        "num_train_steps": 1,
        "train_mode": "resume",
        "experiments": [experiment],
    }


def test_train_modes(ablate, tmp_path):
    def sweep_in(mode, steps):
        return ablate("--only", "range_base", "--train-mode", mode, "--num-train-steps", str(steps))

    folder = run_dir(tmp_path, "range_base")
    assert sweep_in("fail-if-exists", 1).exit_code == 0
    assert sweep_in("fail-if-exists", 1).exit_code == 1 and not ablate.launched
    assert "unfinished, at step 1 of 2" in sweep_in("skip-existing", 2).stderr and not ablate.launched
    assert sweep_in("resume", 2).exit_code == 0 and saved_steps(folder) == [1, 2]
    refusal = ablate("--only", "range_mid,range_base", "--batch-size", "4").stderr
    assert "batch_size: was 2, now 4" in refusal and "--exp-name" not in refusal and not ablate.launched
    assert sweep_in("overwrite", 1).exit_code == 0 and saved_steps(folder) == [1]


def test_a_second_seed_trains_beside_the_first_and_holds_out_the_same_episodes(ablate, tmp_path):
    for seed in ("1", "2", "1", "2"):
        assert ablate("--only", "range_base", "--seed", seed).exit_code == 0
    runs = sorted(tmp_path.glob("checkpoints/pi05_tiny/*"))
    assert [run.name.partition("base_")[2] for run in runs] == ["text", "text_seed2"]
    assert [Checkpoint.open(run).config.seed for run in runs] == [1, 2]
    assert len({str(json.loads((run / "1/episodes.json").read_text())["held_out"]) for run in runs}) == 1


def test_a_refused_sweep_replaces_no_statistics(ablate, tmp_path):
    assert ablate("--only", "range_base").exit_code == 0
    before = contents(tmp_path / "assets")
    for flags in ((), ("--force-norm",)):
        assert ablate("--only", "range_mid,range_base", "--data.episodes", "0-3", *flags).exit_code == 1
        assert contents(tmp_path / "assets") == before


def test_a_study_trains_its_own_experiments_for_each_seed(ablate, tmp_path):
    study = tmp_path / "mine.toml"
    study.write_text(
        'extends = "pi05_tiny"\nseeds = [3, 4]\nspeeds = [1, 2]\n[experiments.pair]\n'
        '[experiments.smooth]\nspeed_range = [0.5, 2]\ndata.episodes = "0-3"\nlr-schedule.peak-lr = 1e-4\n'
    )
    assert ablate("--study", str(study)).exit_code == 0
    assert ablate.launched == ["pair_seed3", "smooth_seed3", "pair_seed4", "smooth_seed4"]
    pair, smooth = (Checkpoint.open(run_folder(tmp_path, "mine", name)).config for name in ablate.launched[1:3][::-1])
    assert (pair.seed, pair.data.speeds, pair.data.episodes, pair.lr_schedule.peak_lr) == (4, (1, 2), None, 2e-3)
    assert (smooth.data.speed_range, smooth.data.episodes, smooth.lr_schedule.peak_lr) == ((0.5, 2), (0, 1, 2, 3), 1e-4)
    chosen = find_trained_runs(tmp_path, RunSelection(only=("smooth",), train_config=str(study)))
    assert [run.name for run in chosen] == ["smooth_seed3", "smooth_seed4"]


def test_a_sweep_that_is_killed_leaves_its_training_to_save_and_stop(tmp_path):
    (tmp_path / "worker.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('saved', flush=True)))\n"
        "print('ready', flush=True)\n"
        f"time.sleep({PATIENCE})\n"
    )
    launcher = [sys.executable, "-m", "robostage.train.training.torchrun", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(tmp_path / "worker.py")]
    script = f"from robostage.train.ablation import sweep; sweep._run({launcher}, {{}}, sweep.StopRequest())"
    with started([sys.executable, "-c", script], tmp_path / "log") as process:
        wait_until(lambda: "ready" in (tmp_path / "log").read_text(), process)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_until(lambda: all(map(has_ended, descendants)))
    assert "saved" in (tmp_path / "log").read_text()


def test_a_failed_experiment_fails_the_sweep_which_says_what_finished(ablate, tmp_path):
    ablate.broken = ["range_wide"]
    result = ablate("--only", "range_wide,range_base")
    assert result.exit_code == 1 and "Failed: range_wide. Finished: range_base." in result.stderr
    assert [item["status"] for item in json.loads((tmp_path / MANIFEST).read_text())["experiments"]] == [
        "failed",
        "finished",
    ]


def test_sigterm_to_the_sweep_reaches_both_ranks_through_torchrun(tiny_sweep, tmp_path):
    flags = ["--only", "range_base,range_mid", "--num-gpus", "2", "--num-train-steps", "99999", "--log-interval", "1"]
    folder = run_dir(tmp_path, "range_base")
    with started([*ROBOSTAGE, *tiny_sweep, *flags, "--save-interval", "99999"], tmp_path / "log") as process:
        wait_until(lambda: len(read_metrics(folder)) > 1, process)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    printed = (tmp_path / "log").read_text()
    assert "Stopped: range_base. Finished: none. Not started: range_mid." in printed and "Traceback" not in printed
    assert saved_steps(folder) == [read_metrics(folder)[-1]["step"]]
    assert not any(descendant.is_running() for descendant in descendants)
    assert len(list(tmp_path.glob(f"logs/online_sliding_ablations/torchrun/{folder.name}/**/stderr.log"))) == 2


def test_torchrun_passes_a_signal_on_once_and_shuts_down_only_after_the_save(tmp_path):
    """torchrun's own shutdown would signal the worker a second time, and start its 30 s."""
    (tmp_path / "worker.py").write_text(
        "import signal, time\n"
        "signals = []\n"
        "signal.signal(signal.SIGTERM, lambda *_: signals.append(1))\n"
        "print('ready', flush=True)\n"
        "while not signals: time.sleep(0.01)\n"
        "time.sleep(1)\n"
        "print('saved after', len(signals), 'signal', flush=True)\n"
    )
    launcher = [sys.executable, "-m", "robostage.train.training.torchrun", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "worker.py"]
    with started(launcher, tmp_path / "log") as process:
        wait_until(lambda: "ready" in (tmp_path / "log").read_text(), process)
        process.terminate()
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    printed = (tmp_path / "log").read_text()
    assert printed.index("saved after 1 signal") < printed.index("shutting down workers")


def test_the_sweep_keeps_a_presets_soft_prompt_and_takes_the_trainers_flags():
    flags = ["--train-config", "pi05_libero_speed_embed_softprompt_p8", "--only", "range_wide", "--stage", "train"]
    flags += [
        "--trainable",
        "lora",
        "--lora.rank",
        "4",
        "--lr-schedule.warmup-steps",
        "10000",
        "--compile-mode",
        "None",
    ]
    printed = CliRunner().invoke(main, ["train", "ablate", "--dry-run", *flags], catch_exceptions=False).stdout
    config, options = trainer_settings(shlex.split(printed))
    assert (config.model.speed_integration, config.model.soft_prompt_speeds) == ("soft_prompt", WIDE)
    assert (config.trainable, config.lora.rank, options.fit_warmup, options.compile_mode) == ("lora", 4, False, None)


def test_a_soft_prompt_sweep_that_began_with_text_goes_on_with_text(libero_dataset, tmp_path):
    name = "pi05_libero_speed_embed_softprompt_p8"
    with_text = run(small_config(libero_dataset, num_train_steps=1), tmp_path).checkpoint.path
    shutil.copytree(with_text, run_folder(tmp_path, name, "pi05_online_sliding_range_mid_text") / "1")
    flags = ["--train-config", name, "--only", "range_mid", "--stage", "train", "--project-root", str(tmp_path)]
    for mode, integration in (("resume", "text"), ("overwrite", "soft_prompt")):
        printed = CliRunner().invoke(main, ["train", "ablate", "--dry-run", "--train-mode", mode, *flags]).stdout
        config, options = trainer_settings(shlex.split(printed))
        recorded = None if options.overwrite else Checkpoint.open(with_text).config
        assert as_started(config, options, recorded).model.speed_integration == integration


def multinode(*arguments, **variables):
    environment = {
        "PATH": os.environ["PATH"],
        "DRY_RUN": "1",
        "ENV_FILE": str(REPOSITORY / "scripts/multinode.env.example"),
    }
    script = REPOSITORY / "scripts/run_train_multinode.sh"
    return subprocess.run([script, *arguments], env=environment | variables, capture_output=True, text=True)


def test_an_env_file_from_windows_reads_as_it_looks(tmp_path):
    (tmp_path / "site.env").write_text("\ufeffPORT=2207\r\nDATA_ROOT=/data\r\n", encoding="utf-8")
    command = shlex.split(multinode("job", "pi05_libero", "exp", ENV_FILE=str(tmp_path / "site.env")).stdout)
    assert {"--rdzv-endpoint=127.0.0.1:2207", "--data.repo-id=/data"} <= set(command)


def test_multinode_defaults_and_trailing_flags():
    site = {"WORKER_NUM": "4", "MASTER_ADDR": "127.0.0.1", "DATA_ROOT": "/my data", "PI05_BASE": "/base"}
    command = shlex.split(multinode("job", "pi05_libero", "exp", **site).stdout)
    wanted = {"--nnodes=4", "--nproc-per-node=8", "--max-restarts=3", "--rdzv-endpoint=127.0.0.1:1106"}
    assert wanted | {"--local-ranks-filter=0", "--rdzv-conf=join_timeout=10800,read_timeout=10800"} <= set(command)
    config, options = trainer_settings(command)
    assert (config.batch_size, config.num_train_steps, config.save_interval, options.num_workers) == (
        512,
        30_000,
        5000,
        8,
    )
    assert config.data.speeds == config.eval_speed_set == (0.75, 1, 1.25, 1.5)
    assert config.data.asset_id == "online_sliding_speed_embed_0p75_1p0_1p25_1p5_pi05"
    assert (config.data.repo_id, options.overwrite) == ("/my data", False)

    flags = ["--batch-size", "32", "--eval-speed-set", "1", "2"]
    site |= {"LAUNCHER": "dlrover", "DLROVER_MASTER_ADDR": "127.0.0.1:1107", "NODE_RANK": "0"}
    command = shlex.split(multinode("job", "pi05_libero", "exp", *flags, **site, SPEEDS="1 3").stdout)
    config, _ = trainer_settings(command)
    assert command[:2] == ["dlrover-run", "--network-check"]
    assert (config.batch_size, config.data.speeds, config.eval_speeds) == (32, (1, 3), (1, 2))


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"DATA_ROOT": ""}, "DATA_ROOT"), ({"WORKER_NUM": "2"}, "MASTER_ADDR"), ({"NGPU": "all"}, "NGPU is 'all'")],
)
def test_multinode_names_a_bad_variable(variables, message):
    result = multinode("job", "pi05_libero", "exp", **{"DATA_ROOT": "/data"} | variables)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize("script", ["train_pytorch.py", "run_online_sliding_ablations.py"])
def test_the_established_scripts_answer_help_without_torch(script):
    command = [sys.executable, "-X", "importtime", REPOSITORY / "scripts" / script, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--num-train-steps" in result.stdout
    assert "torch" not in [line.split("|")[-1].strip() for line in result.stderr.splitlines()]
