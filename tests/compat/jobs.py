"""A job for each stored format, as a user of the first release would write it.

Each job writes only into its own folder of `root`, and may read `root/inputs` and the folders of the jobs above it.
The same calls made the fixtures, so a change here that a release would refuse is a change to what users can do.
"""

import shlex
from dataclasses import replace
from importlib.metadata import entry_points

from robostage.train import RunOptions, get_config, train
from robostage.train.configs import AdamW, LearningRate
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


def _train(root, job, preset_name, model, dataset, options=None, **changes):
    preset = get_config(preset_name)
    config = replace(
        preset,
        model=replace(preset.model, **model),
        data=replace(preset.data, repo_id=str(root / dataset), online_sliding_speeds=(0.5, 1, 2)),
        lr_schedule=LearningRate(peak_lr=1e-2, warmup_steps=1, decay_lr=1e-3),
        # With the usual epsilon, Adam would turn the rounding of a gradient that should be 0 into a whole step.
        optimizer=AdamW(eps=1e-5, weight_decay=1e-2),
        precision="float32",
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


def pi05_training(root):
    options = {"pytorch_weight_path": root / "inputs/base.safetensors", "tokenizer": str(root / "inputs/pieces.model")}
    _train(root, "pi05_training", "pi05_libero_various_speed_all", NARROW, "inputs/demos", options)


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


JOBS = {
    job.__name__: job
    for job in (
        *(ctrl_world, recording, replay, tracks),
        *(training, expert_training, track_training, pi05_training, sweep),
        *(evaluation, report, export, pairs),
    )
}
