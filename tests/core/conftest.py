import numpy as np
import pytest

from robostage.core import EpisodeData


def smooth_frames(length, seed, size=(32, 48)):
    """Pictures that survive compression, differ from frame to frame, and look different when turned."""
    rows, columns = np.mgrid[: size[0], : size[1]]
    frames = np.empty((length, *size, 3), np.uint8)
    frames[..., 0] = rows * 4 + 20 * seed
    frames[..., 1] = columns * 4
    frames[..., 2] = np.arange(length)[:, None, None] * 9
    return frames


@pytest.fixture(scope="session")
def episodes():
    random = np.random.default_rng(0)
    return [
        EpisodeData(
            task,
            {
                "observation.state": random.normal(size=(length, 8)).astype(np.float32),
                "action": random.normal(size=(length, 7)).astype(np.float32),
                "next.reward": random.random(length).astype(np.float32),
            },
            {
                "observation.images.image": smooth_frames(length, seed),
                "observation.images.wrist_image": smooth_frames(length, seed + 3),
            },
        )
        for seed, (task, length) in enumerate([("lift the cube", 24), ("pose le café", 13), ("lift the cube", 17)])
    ]
