"""What Ctrl-World's training loader makes of a dataset, written from its rules and with none of robostage's code."""

import json
from pathlib import Path

import numpy as np
import torch


class Loader:
    def __init__(self, config_lines, split):
        self.config = {}
        exec("\n".join(config_lines), {}, self.config)
        meta = Path(self.config["dataset_meta_info_path"])
        self.root, self.split = Path(self.config["dataset_root_path"], self.config["dataset_names"]), split
        self.samples = json.loads((meta / self.config["dataset_cfgs"] / f"{split}_sample.json").read_text())
        bounds = json.loads((meta / self.config["dataset_names"] / "stat.json").read_text())
        self.low, self.high = np.array(bounds["state_01"]), np.array(bounds["state_99"])

    def load(self, sample, stride):
        # ASCII: the loader opens annotations in whatever encoding the locale has.
        path = self.root / "annotation" / self.split / f"{sample['episode_id']}.json"
        label = json.loads(path.read_text(encoding="ascii"))
        offsets = np.concatenate([np.arange(-6, 0) * 4, np.arange(5)]) * stride
        last = (len(label["observation.state.joint_position"]) - 1) // 3
        frames = np.clip(sample["frame_ids"][0] + offsets, 0, last)
        stacked = torch.zeros(11, 4, 72, 40)
        for view in range(3):
            video = torch.load(self.root / label["latent_videos"][view]["latent_video_path"])
            video.requires_grad = False
            stacked[:, :, 24 * view : 24 * (view + 1)] = video[np.minimum(frames, len(video) - 1).tolist()]
        rows = frames * self.config["down_sample"]
        pose = np.array(label["observation.state.cartesian_position"])[rows]
        state = np.concatenate([pose, np.array(label["observation.state.gripper_position"])[rows][:, None]], axis=1)
        action = np.clip(2 * (state - self.low) / (self.high - self.low + 1e-8) - 1, -1, 1)
        assert action.shape == (11, self.config["action_dim"])  # the width of the action encoder's first layer
        return {"text": label["texts"][0], "latent": stacked, "action": action, "state": state, "frames": frames}
