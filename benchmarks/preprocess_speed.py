"""Preprocessing beside a plain sequential loop: end to end, and with the encoder stubbed out.

The full-size encoder has random weights, which cost the same as the real ones.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import torch

from benchmarks._vae_speed import full_size_vae
from benchmarks.common import hardware, print_table
from robostage.core import EpisodeData, write_dataset
from robostage.core.readers.rlds_features import tensorflow
from robostage.preprocess import PreprocessSettings
from robostage.preprocess.encoding.encoder import Encoder, Speedups
from robostage.preprocess.encoding.vae import Vae, load_vae
from robostage.preprocess.run import Summary, preprocess_with

LIBERO_STEPS = 161  # the mean over its four suites
_ROUNDS = 5


def plain_loop(suite: Path, out: Path, model: Any, device: str = "cpu", val_ratio: float = 0.1) -> None:
    """The conversion as one would first write it: read all, decode frame by frame, float32 batches of 32."""
    tf = tensorflow()
    shards = sorted(map(str, suite.glob("*/*.tfrecord-*")))
    episodes = [tf.train.Example.FromString(raw.numpy()).features.feature for raw in tf.data.TFRecordDataset(shards)]
    for number, episode in enumerate(episodes):
        split = "val" if number >= len(episodes) - max(1, int(len(episodes) * val_ratio)) else "train"
        name = f"{suite.name.removesuffix('_no_noops')}_{number:04d}"
        folder = Path("latent_videos", split, name)
        (out / folder).mkdir(parents=True)
        for view, camera in ((0, "image"), (2, "wrist_image")):
            frames = []
            for jpeg in episode[f"steps/observation/{camera}"].bytes_list.value:
                frame = tf.io.decode_jpeg(jpeg).numpy()[51:205]
                frames.append(cv2.resize(frame, (320, 192), interpolation=cv2.INTER_CUBIC))
            parts = []
            for start in range(0, len(frames), 32):
                pixels = torch.from_numpy(np.stack(frames[start : start + 32])).permute(0, 3, 1, 2).float() / 127.5 - 1
                with torch.no_grad():
                    parts.append(model.encode(pixels.to(device)).latent_dist.sample().cpu())
            latents = torch.cat(parts) * model.config.scaling_factor
            torch.save(latents, out / folder / f"{view}.pt")
        torch.save(torch.zeros_like(latents), out / folder / "1.pt")
        raw = np.array(episode["steps/observation/state"].float_list.value, np.float32).reshape(-1, 8)
        states = np.column_stack([raw[:, :6], raw[:, 6] - raw[:, 7]])
        annotation = {
            "texts": [episode["steps/language_instruction"].bytes_list.value[0].decode()],
            "episode_id": name,
            "video_length": len(states),
            "latent_videos": [{"latent_video_path": f"{folder}/{view}.pt"} for view in range(3)],
            "videos": [],
            "states": states.tolist(),
            "observation.state.cartesian_position": states[:, :6].tolist(),
            "observation.state.gripper_position": states[:, 6].tolist(),
        }
        (out / "annotation" / split).mkdir(parents=True, exist_ok=True)
        (out / "annotation" / split / f"{name}.json").write_text(json.dumps(annotation))


def write_suite(suite: Path, shards: int, steps: int, episodes_a_shard: int = 8) -> Path:
    """A suite shaped like LIBERO's, with JPEGs of about its mean size, 18 kB. Its shards are links to one file."""
    generator = np.random.default_rng(0)
    blobs = cv2.resize(generator.integers(0, 200, (12, 24, 3), np.uint8), (512, 256), interpolation=cv2.INTER_CUBIC)
    scene = cv2.add(blobs, cv2.GaussianBlur(generator.integers(0, 20, (256, 512, 1), np.uint8).repeat(3, 2), (3, 3), 0))
    frames = np.stack([scene[:, step % 256 :][:, :256] for step in range(steps)])
    episodes = (
        EpisodeData(
            "put the bowl on the plate",
            {name: generator.normal(size=(steps, size)) for name, size in (("state", 8), ("joint_state", 7))},
            {"image": frames, "wrist_image": frames[::-1]},
        )
        for _ in range(episodes_a_shard)
    )
    write_dataset(suite, episodes, "rlds")
    (suite / "1.0.0" / "dataset_info.json").unlink()
    (original,) = (suite / "1.0.0").iterdir()
    for number in range(shards):
        os.link(original, original.with_name(f"linked-train.tfrecord-{number:05d}-of-{shards:05d}"))
    original.unlink()
    return suite


class _NoEncoder(torch.nn.Module):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(pixels), 8, 24, 40)


def stubbed_vae() -> Vae:
    """A VAE whose network costs nothing. Scaling the pixels and sampling the posterior still happen."""
    vae = load_vae("stand-in")
    vae.model.encoder = _NoEncoder()
    return vae


def ours(suite: Path, out: Path, vae: Vae, device: str = "cpu") -> Summary:
    with redirect_stderr(StringIO()):
        return preprocess_with(PreprocessSettings(rlds_dir=suite, output_dir=out, device=device), lambda _: vae)


def _timed(convert: Callable[[Path], object]) -> tuple[float, int]:
    """The seconds that a conversion takes, and the bytes of its latents."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        convert(Path(folder))
        seconds = time.perf_counter() - started
        return seconds, sum(file.stat().st_size for file in Path(folder).rglob("*.pt"))


@contextmanager
def _encoder_calls() -> Iterator[list[tuple[Encoder, float, float]]]:
    calls, start = [], Encoder.start

    def recorded(encoder: Encoder, pieces: Any) -> Any:
        began = time.perf_counter()
        result = start(encoder, pieces)
        calls.append((encoder, began, time.perf_counter()))
        return result

    with mock.patch.object(Encoder, "start", recorded):
        yield calls


def _without_encoder(scratch: Path) -> None:
    suite, vae = write_suite(scratch / "stubbed", 2, LIBERO_STEPS), stubbed_vae()
    frames = 2 * 8 * LIBERO_STEPS * 2

    def scaling_on_device(out: Path) -> None:
        # What a GPU does for us includes scaling the uint8 frames. The loop does that before it uploads them.
        with mock.patch("robostage.preprocess.encoding.encoder._Moments.forward", _NoEncoder.forward):
            ours(suite, out, vae)

    contenders: dict[str, Callable[[Path], object]] = {
        "plain loop": partial(plain_loop, suite, model=vae.model),
        "robostage, all of the GPU's work stubbed": scaling_on_device,
        "robostage, still scaling pixels on the CPU": partial(ours, suite, vae=vae),
    }
    results = np.array([[_timed(contender) for contender in contenders.values()] for _ in range(_ROUNDS)])
    seconds, sizes = results[..., 0].T, results[0, :, 1]
    rows = [
        (name, frames / np.median(own), np.median(ratios), f"{ratios.min():.2f} to {ratios.max():.2f}", size / sizes[0])
        for name, own, ratios, size in zip(contenders, seconds, seconds[0] / seconds, sizes, strict=True)
    ]
    jpeg = sum(file.stat().st_size for file in suite.rglob("*.tfrecord-*")) / frames
    print_table(
        f"Encoder stubbed out: {frames} JPEGs of {jpeg / 1000:.0f} kB, median of {_ROUNDS} rounds ({hardware()})",
        ("Conversion", "Frames a second", "Over the loop", "Its range", "Latents on disk"),
        rows,
    )


def _end_to_end_on_cpu(scratch: Path) -> None:
    suite, vae = write_suite(scratch / "short", 1, steps=2, episodes_a_shard=2), full_size_vae()
    tensorflow()  # imported here, so that neither side is timed importing it
    started = time.process_time()
    _timed(partial(plain_loop, suite, model=vae.model))
    between = time.process_time()
    with _encoder_calls() as calls:
        seconds, _ = _timed(partial(ours, suite, vae=vae))
    loop, own = between - started, time.process_time() - between
    encoding = sum(ended - began for _, began, ended in calls)
    print_table(
        f"End to end with the full-size encoder on the CPU, after loading it: 8 frames ({hardware()})",
        ("Core-seconds a frame, plain loop", "robostage", "Ratio", "Share of robostage's time in the encoder"),
        [(loop / 8, own / 8, loop / own, f"{encoding / seconds:.1%}")],
    )


def _on_cuda(scratch: Path) -> None:
    shard_frames = 8 * LIBERO_STEPS * 2
    short, long = (write_suite(scratch / f"cuda_{shards}", shards, LIBERO_STEPS) for shards in (1, 8))
    model = full_size_vae().model.cuda()
    with torch.no_grad():
        model.encode(torch.zeros(32, 3, 192, 320, device="cuda"))
    loop = shard_frames / _timed(partial(plain_loop, short, model=model, device="cuda"))[0]

    vae = full_size_vae()
    with _encoder_calls() as calls:
        ours(long, scratch / "cuda_out", vae, "cuda")
        ended = time.perf_counter()
    encoder, began, tuned = calls[0]
    fast = (8 * shard_frames - encoder.batch_size) / (ended - tuned)

    alone = Encoder(vae, torch.device("cuda"), encoder.batch_size, Speedups(encoder.half, encoder.compiled))
    batch = np.random.default_rng(0).integers(0, 256, (encoder.batch_size, 192, 320, 3), np.uint8)
    alone.encode(batch)
    started = time.perf_counter()
    for result in [alone.start([batch]) for _ in range(30)]:
        result()
    ceiling = 30 * len(batch) / (time.perf_counter() - started)
    print_table(
        f"Full-size encoder on CUDA: half {encoder.half}, compiled {encoder.compiled}, "
        f"after {tuned - began:.0f} s of tuning ({hardware()})",
        ("Baseline", "Its frames a second", "robostage", "Ratio"),
        [("plain loop", loop, fast, fast / loop), ("encoder alone", ceiling, fast, fast / ceiling)],
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _without_encoder(Path(scratch))
        if torch.cuda.is_available():
            _on_cuda(Path(scratch))
        else:
            _end_to_end_on_cpu(Path(scratch))
            print("\nThere is no GPU here, so the CUDA figures were not measured.")


if __name__ == "__main__":
    main()
