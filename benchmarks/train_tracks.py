"""How well the tiny joint stage predicts held-out point tracks, beside assuming that nothing moves.

It labels the bundled sample, trains `pi05_tiny_stage2p5_joint` from scratch, and samples one chunk for every frame of
the held-out episodes. The error is the mean distance to the label, over the points that the loss would count.
"""

import argparse
import dataclasses
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import hardware, print_table
from robostage.core.sample import sample_path
from robostage.train import Checkpoint, RunOptions, get_config, train
from robostage.train.data import Demonstrations, Loader, Transforms
from robostage.train.model import FlowNoise
from robostage.train.tracks import TrackSettings, columns, label_tracks

_CONFIG = "pi05_tiny_stage2p5_joint"
_HELD_OUT_SHARE = 1 / 6
_PIXELS = 256
_GROUPS = {
    "All points": slice(None),
    "Gripper, agent view": columns.AGENT_GRIPPER_POINTS,
    "Grid, wrist view": columns.WRIST_GRID_POINTS,
    "Gripper, wrist view": columns.WRIST_GRIPPER_POINTS,
}


def held_out_errors(checkpoint: Checkpoint) -> np.ndarray:
    """Distances in pixels as (3, frames, steps, 39): of the model, of no motion, and of the mean motion.

    Masked points are NaN. Step 0 is left out, since it is the query itself.
    """
    config, model = checkpoint.config, checkpoint.load_model()
    demos = Demonstrations.open(config.data)
    transforms = Transforms(config.data, config.model, checkpoint.statistics(), checkpoint.tokenizer())
    loader = Loader(demos, transforms, batch_size=64, seed=config.seed)
    generator = torch.Generator().manual_seed(0)
    predicted, labelled = [], []
    for batch in loader.held_out(1.0, demos.frame_count):
        queries = np.stack([sample.state for sample in batch.samples])
        tracks = model.sample(batch.observation, FlowNoise.draw(config.model, (len(queries),), generator)).tracks
        assert tracks is not None
        starts = queries.reshape(len(queries), 1, -1, 2)
        predicted.append(transforms.raw_tracks(tracks.numpy(), queries) - starts)
        labels = [np.where(sample.track_mask[0, ..., None], sample.tracks[0], np.nan) for sample in batch.samples]
        labelled.append(labels - starts)
    guesses, truth = np.concatenate(predicted)[:, 1:], np.concatenate(labelled)[:, 1:]
    misses = np.stack([truth - guesses, truth, truth - np.nanmean(truth, axis=0)])
    return _PIXELS * np.linalg.norm(misses, axis=-1)


def main() -> None:
    preset = get_config(_CONFIG)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, help="A dataset that already has tracks, in place of the sample.")
    parser.add_argument("--seed", type=int, default=preset.seed, help="Also decides the held-out episodes.")
    parser.add_argument("--steps", type=int, default=preset.num_train_steps)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dataset = flags.dataset or Path(folder) / "labelled"
        if flags.dataset is None:
            label_tracks(sample_path(), dataset, TrackSettings())
        data = dataclasses.replace(preset.data, repo_id=str(dataset), held_out_share=_HELD_OUT_SHARE)
        config = dataclasses.replace(preset, data=data, seed=flags.seed, num_train_steps=flags.steps)
        started = time.process_time()
        checkpoint = train(config, RunOptions("joint", Path(folder), wandb_enabled=False)).checkpoint
        seconds = time.process_time() - started
        errors = held_out_errors(checkpoint)
    means = {name: np.nanmean(errors[..., points], axis=(1, 2, 3)).tolist() for name, points in _GROUPS.items()}
    print_table(
        f"Track error on {errors.shape[1]} held-out frames, in pixels of a {_PIXELS}x{_PIXELS} view, after "
        f"{flags.steps} steps of {config.batch_size} in {seconds:.0f} core-seconds ({hardware()})",
        ("Points", "Model", "Nothing moves", "Each point's mean motion", "Model over the better"),
        [(name, *row, row[0] / min(row[1:])) for name, row in means.items()],
    )


if __name__ == "__main__":
    main()
