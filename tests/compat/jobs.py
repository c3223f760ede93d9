"""A job for each stored format, as a user of the release that introduced the format would write it.

Each job writes only into its own folder of `root`, and may read `root/inputs` and the folders of the jobs above it.
The same calls made the fixtures, so a change here that a release would refuse is a change to what users can do.
"""

import contextlib
import io
import shlex
from dataclasses import replace
from importlib.metadata import entry_points

from robostage.train import RunOptions, get_config, train
from robostage.train.configs import AdamW, LearningRate, Lora
from robostage.train.model import VisionConfig

SMALL = {
    "vision": VisionConfig(image_size=16, patch_size=8, width=8, depth=0, heads=2, mlp_width=8, stem_widths=(4,)),
    "action_dim": 8,
    "depth": 2,
    "heads": 2,
    "head_dim": 4,
    "prefix_width": 8,
    "prefix_mlp_width": 8,
    "expert_width": 8,
    "expert_mlp_width": 8,
    "vocab_size": 63,
    "number_slots": 9,
}
# The published architecture, which alone can be exported and has a tokenizer file.
NARROW = SMALL | {
    "vision": VisionConfig(image_size=28, width=4, depth=1, heads=2, mlp_width=8),
    "vocab_size": 300,
    "number_slots": 0,
}


def main_command():
    return entry_points(group="console_scripts")["robostage"].load()


def robostage(root, line):
    """Run a command line in this process. `{}` in it stands for `root`."""
    main_command()([word.replace("{}", str(root)) for word in shlex.split(line)], standalone_mode=False)


def run_folder_of(root, job):
    [folder] = root.glob(f"{job}/checkpoints/*/*")
    return folder


def _train(root, job, preset_name, model, dataset, options=None, data=None, **changes):
    preset = get_config(preset_name)
    data = {"online_sliding_speeds": (0.5, 1, 2)} if data is None else data
    config = replace(
        preset,
        model=replace(preset.model, **model),
        data=replace(preset.data, repo_id=str(root / dataset), **data),
        lr_schedule=LearningRate(peak_lr=1e-2, warmup_steps=1, decay_lr=1e-3),
        # With the usual epsilon, Adam would turn the rounding of a gradient that should be 0 into a whole step.
        optimizer=AdamW(eps=1e-5, weight_decay=1e-2),
        precision=changes.pop("precision", "float32"),
        batch_size=4,
        num_train_steps=6,
        log_interval=1,
        save_interval=3,
        eval_interval=3,
        eval_samples=4,
        **changes,
    )
    train(config, RunOptions("run", root / job, device="cpu", keep_checkpoints=1, wandb_enabled=False, **options or {}))


def ctrl_world(root):
    robostage(
        root,
        "preprocess run --rlds-dir {}/inputs/demos --output-dir {}/ctrl_world --svd-path stand-in --device cpu "
        "--episodes 0 1 3 --frame-stride 5 --workers 1",
    )


def recording(root):
    robostage(root, "sim record {}/recording --episodes 1 --image-size 32 --noise 0.1 --seed 3 --workers 0")


def replay(root):
    robostage(root, "train replay {}/recording --episodes 0 --speeds 1.5 2 --project-root {}/replay --workers 0")


def tracks(root):
    robostage(
        root, "train tracks {}/inputs/demos {}/tracks --calibration {}/inputs/cameras.json --window 16 --workers 1"
    )


def training(root):
    _train(root, "training", "pi05_tiny", SMALL, "inputs/demos")


def expert_training(root):
    model = SMALL | {"speed_integration": "soft_prompt", "soft_prompt_p": 2, "soft_prompt_speeds": (0.5, 1, 2)}
    options = {"pytorch_weight_path": run_folder_of(root, "training")}
    _train(root, "expert_training", "pi05_tiny", model, "inputs/demos", options, trainable="expert")


def track_training(root):
    _train(root, "track_training", "pi05_tiny_stage2p5_joint", SMALL | {"number_slots": 79}, "tracks", ema_decay=None)


def _fine_tune(root, job, **changes):
    options = {"pytorch_weight_path": root / "inputs/base.safetensors", "tokenizer": str(root / "inputs/pieces.model")}
    _train(root, job, "pi05_libero_various_speed_all", NARROW, "inputs/demos", options, **changes)


def pi05_training(root):
    _fine_tune(root, "pi05_training")


def sweep(root, steps=4):
    robostage(
        root,
        "train ablate --train-config pi05_tiny --only range_mid_pilot --data-root {}/inputs/demos --project-root "
        f"{{}}/sweep --device cpu --batch-size 4 --num-train-steps {steps} --log-interval 1 --no-wandb "
        "--extra-train-arg=--eval-samples=4",
    )


def evaluation(root):
    robostage(
        root,
        "train eval {}/training/checkpoints/pi05_tiny/run --project-root {}/evaluation --tasks lift --speeds 2 "
        "--starts 2 --max-steps 6 --workers 0 --device cpu",
    )


def report(root):
    robostage(root, "train report --project-root {}/training --out {}/report")


def export(root):
    run = "{}/pi05_training/checkpoints/pi05_libero_various_speed_all/run"
    robostage(root, f"train export {run} {{}}/export/lerobot --device cpu --speed 1.5")
    robostage(root, f"train export {run} {{}}/export/openpi --format openpi")


def pairs(root):
    robostage(
        root,
        "pbrl build --dataset-1 {}/inputs/demos --output-dir {}/pairs/pairs --cache-dir {}/pairs/cache --any-task "
        "--feature-extractor timm:resnet18.a1_in1k --device cpu --sequence-length 2 --num-queries 4 --keep 1",
    )


def droid(root):
    robostage(
        root,
        "preprocess run --dataset {}/inputs/demos --output-dir {}/droid --preset droid --svd-path stand-in "
        "--device cpu --episodes 0 1 --workers 1",
    )


def conversion(root):
    robostage(root, "convert {}/inputs/demos {}/conversion --episodes 1 3 --pictures video")


def lora_training(root):
    _fine_tune(root, "lora_training", trainable="lora", lora=Lora(rank=2, expert_rank=2), precision="mixed")


def shared_prefix_training(root):
    """The dataset is RLDS, so the run also keeps a converted copy of it."""
    data = {"online_sliding_speeds": (0.5, 1, 2), "shared_prefix": True}
    model = SMALL | {"speed_integration": "modulation"}
    _train(root, "shared_prefix_training", "pi05_tiny", model, "inputs/rlds", data=data)


def preference_training(root):
    options = {"pytorch_weight_path": run_folder_of(root, "training")}
    on_pairs = replace(get_config("pi05_tiny").pairs, folders=(str(root / "pairs/pairs"),))
    _train(
        root, "preference_training", "pi05_tiny", SMALL, "inputs/demos", options, objective="preference", pairs=on_pairs
    )


def config_file_training(root):
    _train(root, "config_file_training", str(root / "inputs/joints.toml"), SMALL, "inputs/demos", data={})


def study(root):
    robostage(root, "train ablate --study {}/inputs/study.toml --project-root {}/study --stage norm")


def plugin_export(root):
    run = "{}/lora_training/checkpoints/pi05_libero_various_speed_all/run"
    robostage(root, f"train export {run} {{}}/plugin_export --format lerobot-plugin --speed 1.5")


def open_loop(root):
    robostage(
        root,
        "train open-loop {}/training/checkpoints/pi05_tiny/run --project-root {}/open_loop --speeds 2 --chunks 4 "
        "--device cpu",
    )


def rollouts(root):
    robostage(
        root,
        "train record --checkpoint {}/training/checkpoints/pi05_tiny/run --output-dir {}/rollouts --tasks lift "
        "--starts 2 --speeds 1 2 --steps 8 --noise 0.05 --workers 0 --device cpu",
    )


def improvement(root):
    """Run the steps that `train improve` prints, until it prints none."""
    line = (
        "train improve --project-root {}/improvement --policy {}/training/checkpoints/pi05_tiny/run --rounds 1 "
        "--no-controls --tasks lift --record-starts 2 --rollout-steps 4 --pairs 4 --keep 1 --frame-stride 3 "
        "--train-steps 4 --starts 1 --selection-starts 1 --speed-starts 0 --label-args='--cache-dir {}/loop_cache "
        "--device cpu' --train-args='--save-interval 2 --device cpu'"
    )
    for _ in range(3):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            robostage(root, line)
        steps = [step for step in printed.getvalue().splitlines() if step.startswith("robostage ")]
        if not steps:
            return
        for step in steps:
            simulates = step.startswith(("robostage train eval", "robostage train record"))
            main_command()(shlex.split(step)[1:] + (["--workers=0"] if simulates else []), standalone_mode=False)
    raise AssertionError(f"The loop still has steps to run: {steps}")


# The jobs that each release added. A release has fixtures for its own and for all earlier ones.
ADDED_IN = {
    "v0.1.0": (
        *(ctrl_world, recording, replay, tracks),
        *(training, expert_training, track_training, pi05_training, sweep),
        *(evaluation, report, export, pairs),
    ),
    "e7f62e0": (
        *(droid, conversion),
        *(lora_training, shared_prefix_training, preference_training, config_file_training, study),
        *(plugin_export, open_loop, rollouts, improvement),
    ),
}
JOBS = {job.__name__: job for added in ADDED_IN.values() for job in added}
