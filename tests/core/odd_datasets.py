"""Datasets written with pyarrow and h5py alone, for tests to give one oddity each.

Pictures are flat and say what they are: red is 20 + 4 x the frame's number, and green is 30 + 30 x the episode's.
"""

import json

import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robostage.core.video import write_video

TASKS = ("stack the cups", "shut the lid", "wipe the tray")
STEPS, FPS, CAMERA = 24, 20, "observation.images.image"


def pictures(episode, count=STEPS, size=(32, 32)):
    frames = np.full((count, *size, 3), 60, np.uint8)
    frames[..., 0] = (20 + 4 * np.arange(count))[:, None, None]
    frames[..., 1] = 30 + 30 * episode
    return frames


def shown(frames):
    """The episodes that the pictures say they are from, and each one's number."""
    red, green, _ = np.mean(frames, axis=(1, 2)).T
    red += 1  # going through YUV rounds down
    return set(np.rint((green - 30) / 30).astype(int).tolist()), np.rint((red - 20) / 4).astype(int).tolist()


def state_of(episode, steps=range(STEPS)):
    return (np.array(steps)[:, None] * 0.01 + episode + np.arange(8) / 10).astype(np.float32)


def rows_of(episode, steps=range(STEPS), **changes):
    steps = np.array(steps)
    return {
        "observation.state": state_of(episode, steps).tolist(),
        "action": np.sin(state_of(episode, steps)[:, :7] * 50).tolist(),
        "timestamp": (steps / FPS).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.full(len(steps), episode),
        "task_index": np.full(len(steps), episode % 3),
    } | changes


def write_lerobot(root, version, *, rows=None, frames=None, cameras=(CAMERA,), video_fps=FPS, pngs=False, edit=None):
    """Three episodes. `rows` and `frames` give each one's columns and its number of frames.

    `edit(info, entries)` may change the metadata before it is written.
    """
    shared = version == "v3.0"
    rows = [
        {name: values for name, values in each.items() if values is not None} for each in rows or map(rows_of, range(3))
    ]
    videos = [pictures(episode, count) for episode, count in enumerate(frames or [STEPS] * len(rows))]
    features = {name: {"dtype": "image" if pngs else "video", "shape": [32, 32, 3]} for name in cameras}
    for name, values in rows[0].items():
        features[name] = {
            "dtype": np.array(values).dtype.name,
            "shape": list(np.shape(values)[1:]) or [1],
            "names": None,
        }
    info = {
        "codebase_version": version,
        "fps": FPS,
        "total_episodes": len(rows),
        "chunks_size": 1000,
        "features": features,
    }
    name = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}"
        if shared
        else "chunk-{episode_chunk:03d}/episode_{episode_index:06d}"
    )
    info |= {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
    entries, start = [], 0
    for episode, (columns, video) in enumerate(zip(rows, videos, strict=True)):
        entry = {"episode_index": episode, "tasks": [TASKS[episode % 3]], "length": len(columns["action"])}
        for prefix in ("data", *(f"videos/{camera}" for camera in cameras)) if shared else ():
            entry |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0}
            entry |= {
                f"{prefix}/from_timestamp": start / video_fps,
                f"{prefix}/to_timestamp": (start + len(video)) / video_fps,
            }
        for camera in cameras if pngs else ():
            columns[camera] = [{"bytes": cv2.imencode(".png", f[..., ::-1])[1].tobytes(), "path": None} for f in video]
        entries.append(entry)
        start += len(video)
    tables = [pa.table(columns) for columns in rows]
    files = [(pa.concat_tables(tables), np.concatenate(videos))] if shared else zip(tables, videos, strict=True)
    for number, (table, video) in enumerate(files):
        place = {"chunk_index": 0, "file_index": 0, "episode_chunk": 0, "episode_index": number}
        write_table(root / info["data_path"].format(**place), table)
        for camera in () if pngs else cameras:
            write_video(root / info["video_path"].format(video_key=camera, **place), video, video_fps, crf=0)
    if edit:
        edit(info, entries)
    if shared:
        write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(entries))
        write_table(root / "meta/tasks.parquet", pa.table({"task_index": range(3), "__index_level_0__": TASKS}))
    else:
        write_lines(root / "meta/episodes.jsonl", entries)
        write_lines(root / "meta/tasks.jsonl", ({"task_index": n, "task": task} for n, task in enumerate(TASKS)))
    write_lines(root / "meta/info.json", [info])
    return root


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_lines(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(value) + "\n" for value in values))


def write_aloha(path, episode, packing="padded"):
    """As ALOHA's recorder does: it gives RGB frames to OpenCV's encoder as they are."""
    frames = pictures(episode)
    jpegs = [cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 100])[1] for frame in frames]
    with h5py.File(path, "w") as file:
        file["action"], file["observations/qpos"] = state_of(episode) + 1, state_of(episode)
        file["observations/images_depth/cam_high"] = np.zeros((STEPS, 32, 32), np.uint16)
        key = "observations/images/cam_high"
        if packing == "padded":
            file["compress_len"] = [[len(jpeg) for jpeg in jpegs]]
            file[key] = [np.pad(jpeg, (0, 900 - len(jpeg))) for jpeg in jpegs]
        elif packing == "strings":
            file[key] = np.array([jpeg.tobytes() for jpeg in jpegs])
        elif packing == "ragged":
            ragged = file.create_dataset(key, (STEPS,), h5py.vlen_dtype(np.uint8))
            for step, jpeg in enumerate(jpegs):
                ragged[step] = jpeg
        else:
            file[key] = frames
    return path


def write_robomimic(path, count=3, **masks):
    with h5py.File(path, "w") as file:
        for episode in range(count):
            demo = file.create_group(f"data/demo_{episode}")
            demo.attrs["ep_meta"] = json.dumps({"lang": TASKS[episode % 3]})
            demo["actions"], demo["obs/state"] = state_of(episode)[:, :7], state_of(episode)
            demo["obs/agentview_image"], demo["obs/points"] = pictures(episode), state_of(episode).reshape(-1, 4, 2)
            demo["obs/agentview_depth"], demo["dones"] = np.ones((STEPS, 32, 32, 1), np.float32), np.arange(STEPS) == 23
        for name, episodes in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{episode}" for episode in episodes], "S")
    return path


def write_rlds(folder, tasks=TASKS, action=None):
    """One shard, framed by our own checksum and with JPEGs from OpenCV, so that TensorFlow need not load."""
    import struct

    from robostage.core.readers.tf_example import example_class
    from robostage.core.readers.tfrecord import _checksum

    shard = folder / "1.0.0/toy-train.tfrecord-00000-of-00001"
    shard.parent.mkdir(parents=True)
    with shard.open("wb") as file:
        for episode, task in enumerate(tasks):
            example = example_class()()
            features, state = example.features.feature, state_of(episode)
            features["steps/is_first"].int64_list.value.extend([1] + [0] * (STEPS - 1))
            features["steps/observation/state"].float_list.value.extend(state.ravel())
            for name, places in (action or {"action": slice(7)}).items():
                features[f"steps/{name}"].float_list.value.extend(np.sin(state * 50)[:, places].ravel())
            quality = [cv2.IMWRITE_JPEG_QUALITY, 100]
            jpegs = (cv2.imencode(".jpg", frame[..., ::-1], quality)[1].tobytes() for frame in pictures(episode))
            features["steps/observation/image"].bytes_list.value.extend(jpegs)
            depth = cv2.imencode(".png", np.zeros((32, 32), np.uint16))[1].tobytes()
            features["steps/observation/depth"].bytes_list.value.extend([depth] * STEPS)
            features["steps/observation/natural_language_instruction"].bytes_list.value.extend([task.encode()] * STEPS)
            payload = example.SerializeToString(deterministic=True)
            for part in (struct.pack("<Q", len(payload)), payload):
                file.write(part + struct.pack("<I", _checksum(part)))
    return folder
