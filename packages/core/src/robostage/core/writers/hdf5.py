"""Episodes in robomimic's HDF5 layout."""

import json
from collections.abc import Iterable
from pathlib import Path

from robostage.core.errors import import_extra
from robostage.core.fingerprints import to_jsonable
from robostage.core.writers.episode_data import EpisodeData

_KEYS = {
    "observation.images.image": "obs/agentview_image",
    "observation.images.wrist_image": "obs/robot0_eye_in_hand_image",
    "observation.joint_state": "obs/robot0_joint_pos",
    **dict.fromkeys(("action", "actions"), "actions"),
    **dict.fromkeys(("next.reward", "reward", "rewards"), "rewards"),
}


def write_hdf5(path: Path, episodes: Iterable[EpisodeData], fps: float) -> None:
    with import_extra("h5py", "core[hdf5]", "Writing HDF5").File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": fps}})
        total = 0
        for number, episode in enumerate(episodes):
            group = data.create_group(f"demo_{number}")
            group.attrs["num_samples"] = len(episode)
            group.attrs["ep_meta"] = json.dumps(to_jsonable({**episode.metadata, "lang": episode.task}))
            for name, values in (*episode.columns.items(), *episode.frames.items()):
                storage = {"chunks": (1, *values.shape[1:]), "compression": "gzip"} if name in episode.frames else {}
                key = _KEYS.get(name, f"obs/{name.removeprefix('observation.')}")
                group.create_dataset(key, data=values, **storage)
            total += len(episode)
        data.attrs["total"] = total
