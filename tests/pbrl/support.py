"""Small episodes whose right answers are known."""

import cv2
import h5py
import numpy as np
from click.testing import CliRunner

from robostage.core.video import write_video
from robostage.pbrl import ReplayBuffer
from robostage.pbrl.commands import group

TINY_ENCODER = "timm:test_resnet"


def random_episodes(lengths, seed=0, obs=3, action=2):
    rng = np.random.default_rng(seed)
    return [
        {"obs": rng.random((n, obs), np.float32), "action": rng.random((n, action)), "reward": rng.random(n)}
        for n in lengths
    ]


def buffer(lengths, seed=0, tasks=None, **widths):
    return ReplayBuffer(random_episodes(lengths, seed, **widths), tasks=tasks)


class StockBuffer:
    """The interface of Diffusion Policy's buffer: flat arrays, and a get_episode with no `keys`."""

    def __init__(self, episodes):
        self.episode_lengths = np.array([len(episode["action"]) for episode in episodes], int)
        self.episode_ends = np.cumsum(self.episode_lengths)
        self.data = {key: np.concatenate([e[key] for e in episodes]) for key in (episodes[0] if episodes else ())}

    def get_episode(self, idx, copy=False):
        end = self.episode_ends[idx]
        return {key: values[end - self.episode_lengths[idx] : end] for key, values in self.data.items()}


class KeyedBuffer(StockBuffer):
    def get_episode(self, idx, keys=None, copy=False):
        episode = super().get_episode(idx)
        return {key: episode[key] for key in keys or episode}


def scene(arm, block=None, seed=0):
    """Frames in which a large white arm, and a small red block below it, are at these shares of the way across."""
    rng = np.random.default_rng(seed)
    large, row = np.full((len(arm), 128, 128, 3), 90, np.uint8), int(rng.integers(68, 78))
    for frame, arm_at, block_at in zip(large, arm, arm if block is None else block, strict=True):
        left, middle = round(96 * arm_at), round(96 * block_at) + 16
        frame[8 : row - 4, left : left + 32] = 235
        frame[row : row + 12, middle - 6 : middle + 6] = (230, 20, 20)
    frames = np.stack([cv2.resize(frame, (32, 32), interpolation=cv2.INTER_AREA) for frame in large])
    return np.clip(rng.normal(frames, 2), 0, 255).astype(np.uint8)


def write_rollouts(folder, progresses, *, extra_frame=False, rewards=True, seed=0):
    """A rollout HDF5 file with videos beside it. Each episode's reward is its progress."""
    folder.mkdir(parents=True, exist_ok=True)
    with h5py.File(folder / "data.hdf5", "w") as file:
        for number, progress in enumerate(progresses):
            group = file.create_group(f"data/episode_{number}")
            group["obs"] = np.stack([progress, np.full(len(progress), number)], axis=1).astype(np.float32)
            group["actions"] = np.zeros((len(progress), 2), np.float32)
            if rewards:
                group["rewards"] = progress
            shown = np.append(progress, progress[-1]) if extra_frame else progress
            write_video(folder / f"videos/episode_{number}.mp4", scene(shown, seed=seed + number), 10, crf=10)
    return folder / "data.hdf5"


def run(*words):
    return CliRunner().invoke(group, [str(word) for word in words], catch_exceptions=False)
