import numpy as np

from robostage.core.video import write_video


def test_the_same_small_frames_always_give_the_same_file(tmp_path):
    rng, written = np.random.default_rng(0), set()
    frames = np.clip(rng.normal(np.linspace(0, 255, 16)[:, None, None, None], 4, (16, 64, 64, 3)), 0, 255)
    for _ in range(20):
        write_video(tmp_path / "same.mp4", frames.astype(np.uint8), 20)
        written.add((tmp_path / "same.mp4").read_bytes())
        write_video(tmp_path / "other.mp4", rng.integers(256, size=frames.shape, dtype=np.uint8), 20)
    assert len(written) == 1
