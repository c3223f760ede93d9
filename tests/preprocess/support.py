"""Small RLDS suites written with TensorFlow alone, and ways to compare outputs."""

import json

import cv2
import numpy as np
import torch

from robostage.core.readers.rlds_features import tensorflow
from robostage.preprocess import PreprocessSettings, preprocess

SPATIAL = "libero_spatial_no_noops"
LENGTHS = (7, 12, 3, 9, 6, 8)
IMAGE, WRIST, STATE = "steps/observation/image", "steps/observation/wrist_image", "steps/observation/state"
JOINTS = "steps/observation/joint_state"


def pictures(seed, count, size=(256, 256)):
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 6, 6, 3), np.uint8)
    return np.stack([cv2.resize(picture, size[::-1], interpolation=cv2.INTER_CUBIC) for picture in coarse])


def libero_states(seed, steps):
    generator = np.random.default_rng(seed)
    finger = generator.uniform(0, 0.04, (steps, 1))
    angles = np.array([np.pi, 0, 0]) + generator.normal(0, 0.2, (steps, 3))
    return np.hstack([generator.normal(size=(steps, 3)), angles, finger, -finger]).astype(np.float32)


def make_episode(seed, steps, text="put the bowl on the plate"):
    tf = tensorflow()
    return {
        IMAGE: [tf.io.encode_jpeg(frame).numpy() for frame in pictures([seed, 0], steps)],
        WRIST: [tf.io.encode_jpeg(frame).numpy() for frame in pictures([seed, 1], steps)],
        STATE: libero_states(seed, steps),
        JOINTS: np.random.default_rng(seed).normal(size=(steps, 7)).astype(np.float32),
        "steps/is_first": (np.arange(steps) == 0).astype(np.int64),
        "steps/language_instruction": [text.encode()] * steps,
    }


def make_episodes(lengths=LENGTHS, seed=0):
    return [make_episode(seed + number, steps) for number, steps in enumerate(lengths)]


def write_shards(suite, episodes, *, a_shard=2, stem="libero_spatial", shard_lengths=False):
    """Write `episodes` as a suite, and return its shards."""
    tf = tensorflow()
    folder = suite / "1.0.0"
    folder.mkdir(parents=True, exist_ok=True)
    groups = [episodes[start : start + a_shard] for start in range(0, len(episodes), a_shard)]
    shards = [folder / f"{stem}-train.tfrecord-{number:05d}-of-{len(groups):05d}" for number in range(len(groups))]
    for shard, group in zip(shards, groups, strict=True):
        with tf.io.TFRecordWriter(str(shard)) as writer:
            for episode in group:
                example = tf.train.Example()
                for key, values in episode.items():
                    feature = example.features.feature[key]
                    if isinstance(values, list):
                        feature.bytes_list.value.extend(values)
                    else:
                        kind = feature.float_list if values.dtype.kind == "f" else feature.int64_list
                        kind.value.extend(values.ravel().tolist())
                writer.write(example.SerializeToString())
    if shard_lengths:
        splits = [{"name": "train", "shardLengths": [str(len(group)) for group in groups]}]
        (folder / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    return shards


def convert(source, out, **flags):
    return preprocess(
        PreprocessSettings(rlds_dir=source, output_dir=out, **{"svd_path": "stand-in", "device": "cpu", **flags})
    )


def annotation(out, episode_id):
    (path,) = out.glob(f"annotation/*/{episode_id}.json")
    return json.loads(path.read_text())


def latents(out, episode_id, view):
    (path,) = out.glob(f"latent_videos/*/{episode_id}/{view}.pt")
    return torch.load(path, weights_only=True)


def listed(out):
    """The numbers of the episodes in each sample list."""
    lists = {split: out / "meta_info" / out.name / f"{split}_sample.json" for split in ("train", "val")}
    return {
        split: sorted({int(sample["episode_id"][-4:]) for sample in json.loads(path.read_text())})
        for split, path in lists.items()
    }


def dataset_files(out):
    files = (path for path in out.rglob("*") if path.is_file() and path.name not in (".lock", "manifest.json"))
    return {str(path.relative_to(out)).replace(f"meta_info/{out.name}", "meta_info"): path for path in files}


def stamps(out, pattern="*.pt"):
    """What tells a file that was left alone from one that was written again."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in out.rglob(pattern)}


def assert_same_dataset(out, expected):
    ours, theirs = dataset_files(out), dataset_files(expected)
    assert sorted(ours) == sorted(theirs)
    for name, path in ours.items():
        if path.suffix == ".pt":
            torch.testing.assert_close(torch.load(path), torch.load(theirs[name]), rtol=0, atol=1e-5)
        else:
            assert path.read_bytes() == theirs[name].read_bytes(), name
