import json
import math

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from robostage.core.errors import SettingsError
from robostage.core.main import main
from robostage.train import TrainConfig, get_config
from robostage.train.configs import CONFIG_NAMES, AdamW, LearningRate
from robostage.train.model import Pi05Config
from robostage.train.training.optimizer import ema_weight
from robostage.train.training.saver import space_for_run
from tests.train.training.support import parse_arguments


@pytest.mark.parametrize(
    ("name", "speed", "batch", "rate", "warmup", "horizon", "trainable", "track_width", "action_weight"),
    [
        ("pi05_libero", "none", 64, 5e-5, 10_000, 10, "all", 0, 1),
        ("pi05_libero_various_speed_all", "text", 64, 5e-5, 10_000, 10, "all", 0, 1),
        ("pi05_libero_speed_embed_softprompt_p8", "soft_prompt", 512, 1e-4, 10_000, 10, "all", 0, 1),
        ("pi05_libero_stage1_align", "none", 256, 5e-5, 10_000, 16, "all", 0, 1),
        ("pi05_libero_stage2_track", "none", 256, 3e-5, 5000, 16, "track_head", 78, 0),
        ("pi05_libero_stage2p5_joint", "none", 16, 2e-5, 5000, 16, "all", 78, 1),
    ],
)
def test_published_presets(name, speed, batch, rate, warmup, horizon, trainable, track_width, action_weight):
    config, staged = get_config(name), "stage" in name
    assert (config.batch_size, config.lr_schedule, config.optimizer) == (batch, LearningRate(rate, warmup), AdamW())
    assert (config.num_train_steps, config.seed, config.ema_decay, config.controller) == (30_000, 42, 0.999, "stock")
    for twin in (config, get_config(name.replace("libero", "tiny"))) if staged else (config,):
        model = twin.model
        assert (model.speed_integration, model.action_horizon, model.track_head_dim) == (speed, horizon, track_width)
        assert (twin.trainable, twin.action_loss_weight) == (trainable, action_weight)
        assert (model.state_input, model.max_tokens) == (staged, 400 if staged else 200)
        assert (twin.data.include_track_targets, twin.data.speeds) == (track_width > 0, (1,))


def test_the_general_config_reads_the_state_and_any_other_can():
    config = get_config("pi05")
    assert config.lr_schedule == LearningRate(2.5e-5, 1000, 2.5e-6) and config.data.action_limit is None
    assert config.model == Pi05Config(action_horizon=50, max_tokens=200, state_input=True, speed_integration="text")
    assert parse_arguments(["pi05_libero", "--exp-name", "e", "--model.state-input"])[0].model.state_input


def test_bench_prices_a_run_with_no_dataset_and_with_one(libero_dataset, tmp_path):
    for flags in (["--trainable", "lora"], ["--data.repo-id", str(libero_dataset)]):
        words = ["train", "bench", "pi05_tiny", "--batch-size", "2", "--json", str(tmp_path / "price.json"), *flags]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        price = json.loads((tmp_path / "price.json").read_text())
        assert price["hours"] == pytest.approx(600 * 2 / price["samples_per_second"] / 3600)
        assert price["chunk_ms"] > 0 and price["peak_memory_bytes"] > 0 and "run of 600 steps" in result.stdout


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_configs_survive_json(name):
    assert TrainConfig.from_dict(json.loads(json.dumps(get_config(name).to_dict()))) == get_config(name)


def test_the_established_flags():
    config, options = parse_arguments(
        """pi05_libero --exp_name e --pytorch-weight-path /base --batch-size 8 --num-workers 0 --num-train-steps 9
        --log-interval 2 --save-interval 3 --seed 0 --overwrite --no-wandb-enabled --eval-speed-set 1 1.25
        --data.repo-id /data --data.assets.asset-id a --data.online-sliding-chunks --data.online-sliding-speeds 0.5 1 2
        --data.speed-integration soft_prompt --model.soft-prompt-p 4 --model.soft-prompt-speeds 0.5 2
        --model.pytorch-compile-mode None --lr-schedule.peak_lr 1e-4""".split()  # noqa: SIM905
    )
    assert (config.batch_size, config.num_train_steps, config.log_interval, config.save_interval) == (8, 9, 2, 3)
    assert (config.seed, config.eval_speeds, config.lr_schedule.peak_lr) == (0, (1, 1.25), 1e-4)
    assert (config.data.repo_id, config.data.asset_id, config.data.speeds) == ("/data", "a", (0.5, 1, 2))
    assert (config.model.soft_prompt_p, config.model.soft_prompt_speeds) == (4, (0.5, 2))
    assert (options.exp_name, str(options.pytorch_weight_path), options.num_workers) == ("e", "/base", 0)
    assert (options.overwrite, options.wandb_enabled, options.compile_mode) == (True, False, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.online-sliding-speeds 1 0", "speeds is 0.0.*0.05 or more"),
        ("--eval-speed-set -1", "speed of -1"),
        ("--batch-size 0", "--batch-size is 0"),
        ("--save-interval 0", "--save-interval is 0"),
        ("--lr-schedule.peak-lr nan", "peak-lr is nan"),
        ("--precision fp16", "mixed.*bfloat16.*float32"),
        ("--trainable track_head", "no track head"),
        ("--lora.rank 2", "Add --trainable lora"),
        ("--resume --overwrite", "contradict"),
        ("--model.soft-prompt-p 2", "no soft prompt"),
        ("--data.speed-integration soft_prompt --data.online-sliding-speeds 1 2 --eval-speed-set 3", "outside"),
    ],
)
def test_flags_that_cannot_work(flags, message):
    with pytest.raises(SettingsError, match=message):
        parse_arguments(["pi05_tiny", "--exp-name", "e", *flags.split()])


def test_learning_rates():
    flat = get_config("pi05_libero").lr_schedule
    assert [flat.at(step, 30_000) for step in (0, 10_000, 29_999)] == pytest.approx([5e-5 / 10_001, 5e-5, 5e-5])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=20, eta_min=0.1)
    for step in range(5, 25):
        assert LearningRate(1.0, 5, 0.1).at(step, 25) == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()
    assert LearningRate(1.0, 5, 0.1, decay_steps=10).at(20, 25) == 0.1


def test_the_average_starts_at_the_first_update_and_settles_at_its_decay():
    assert ema_weight(0.999, 1) == 0.9
    assert ema_weight(0.999, 9000) == ema_weight(0.999, 30_000) == pytest.approx(0.001)


@given(saved=st.integers(0, 6), to_save=st.integers(0, 8), keep=st.integers(0, 4))
def test_the_disk_check_is_the_peak_of_saving_then_pruning(saved, to_save, keep):
    weights, states = saved, min(saved, 1)
    before = peak = 10 * weights + 31 * states
    for _ in range(to_save):
        peak = max(peak, 10 * (weights + 1) + 31 * (states + 1))
        weights, states = min(weights + 1, keep or math.inf), 1
    assert space_for_run(10, 31, saved=saved, to_save=to_save, keep=keep) == peak - before
