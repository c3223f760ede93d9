"""The settings of `robostage preprocess run`."""

import os
import re
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import click

from robostage.core.cli import EpisodeList, ValueList
from robostage.core.devices import require_device_name
from robostage.core.hub import is_hub_name
from robostage.core.labels.settings import LeftOut, labels_setting, leave_out_setting
from robostage.core.settings import Settings, setting

type Fit = Literal["crop", "pad"]
type Rotation = Literal["axis-angle", "euler", "quaternion"]

STAND_IN = "stand-in"
LOCAL_SVD = "checkpoints/svd"
_USUAL_RLDS = Path("raw_data/modified_libero_rlds")
HUB_SVD = "stabilityai/stable-video-diffusion-img2vid"
DROID_FPS = 5
DROID_DOWN_SAMPLE = 3
LIBERO_SUITES = ("libero_spatial_no_noops", "libero_goal_no_noops", "libero_object_no_noops", "libero_10_no_noops")


class _Dims(ValueList):
    """Numbers, ranges and names. A quoted list such as "0 1 2" is split at its spaces, but a name is not."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int | str, ...]:
        parts = super().convert(value, param, ctx)
        words = [word for part in parts for word in (part.split() if re.fullmatch(r"[\d\s-]+", part) else [part])]
        return tuple(int(word) if word.isdecimal() else word for word in words)


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings(Settings):
    rlds_dir: Path = setting(
        _USUAL_RLDS,
        "A folder of RLDS suites, or one RLDS, LeRobot, HDF5 or zarr dataset.",
        flags=["--rlds-dir", "--dataset"],
    )
    output_dir: Path = setting(Path("dataset_example/libero"), "The dataset to make or complete.")
    meta_dir: Path | None = setting(None, "Ctrl-World's meta folder. Default: the last run's, or OUTPUT_DIR/meta_info.")
    svd_path: str | None = setting(
        None,
        f"Stable Video Diffusion as a folder or a Hub name, or '{STAND_IN}' for a trial without weights. "
        f"Default: {LOCAL_SVD} if present, else {HUB_SVD}.",
    )
    suites: tuple[str, ...] | None = setting(None, "Suites to convert. Default: those of LIBERO's four, else all.")
    episodes: tuple[int, ...] | None = setting(None, "Convert only these, such as 0-39 45.", flag_type=EpisodeList())
    name: str | None = setting(None, "What the episodes' ids start with. Default: the dataset's name less _no_noops.")

    cameras: tuple[str, ...] | None = setting(None, "Up to three, for views 0, 2 and 1. Default: agent, wrist.")
    state_column: tuple[str, ...] | None = setting(None, "The state's column, or several to join.")
    state_dims: tuple[Any, ...] | None = setting(
        None, "Take only these of the state: numbers from 0, ranges like 0-6, names or patterns.", flag_type=_Dims()
    )
    whole_state: bool = setting(False, "Write the state as it is, even if it seems to be or to hold one hand's pose.")
    rotation: Rotation | None = setting(None, "The source's orientation: axis-angle (default), Euler xyz, or xyzw.")
    joints_column: str | None = setting(None, "The column of the seven joint angles.")
    instruction: str = setting("", "The text for episodes that have none.")
    fps: float | None = setting(None, "The source's rate, for --preset and --videos. Default: its own.", above=0)

    val_ratio: float = setting(0.1, "The share held out of a suite with no val split of its own.", at_least=0, below=1)
    fit: Fit = setting("crop", "Reach 5:3 by cropping or with black bars.")
    frame_stride: int | None = setting(None, "Keep one frame in this many. Default: 1.", at_least=1)
    down_sample: int | None = setting(None, "Ctrl-World's pose rows for a frame. Default: 1.", at_least=1, at_most=100)
    preset: Literal["droid"] | None = setting(None, "Write the conventions of Ctrl-World's released checkpoint.")
    gripper_range: tuple[float, ...] | None = setting(None, "OPEN CLOSED, for --preset. Two fingers' default: 0.08 0.")
    videos: bool = setting(False, "Also write each view as MP4, which Ctrl-World's rollout scripts need.")
    seed: int = setting(0, "Seeds the posterior noise and the order of samples.", at_least=0)

    vae_batch_size: int = setting(32, "Frames in a batch; halved if memory runs out.", at_least=1)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.")
    precision: Literal["auto", "float32"] = setting("auto", "auto is float16 on CUDA, if within 1% of float32.")
    compile: bool = setting(True, "Compile the encoder on CUDA, which a small job does not repay.")
    workers: int | None = setting(None, "Decoding threads in each process. Default: a core each, up to 8.", at_least=1)
    labels: str | None = labels_setting()
    leave_out: tuple[LeftOut, ...] = leave_out_setting("faults")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_device_name(self.device)
        for field in ("rlds_dir", "output_dir", "meta_dir"):
            path = getattr(self, field)
            if path is not None and not (field == "rlds_dir" and Path(path) != _USUAL_RLDS and is_hub_name(path)):
                # Not resolve(): Ctrl-World knows a dataset by the name of its folder, which may be a link.
                object.__setattr__(self, field, Path(os.path.abspath(os.path.expanduser(path))))
        if (dims := self.state_dims) is not None:
            valid = all(isinstance(dim, str) or (isinstance(dim, Real) and dim % 1 == 0) for dim in dims)
            self.require("state_dims", valid and bool(dims), "one or more whole numbers, ranges, names or patterns")
            object.__setattr__(self, "state_dims", tuple(dim if isinstance(dim, str) else int(dim) for dim in dims))
        if self.rotation or self.preset:
            self.require("whole_state", not self.whole_state, "left out with --rotation or --preset, which need a pose")
        if (ends := self.gripper_range) is not None:
            self.require("gripper_range", len(ends) == len(set(ends)) == 2, "two different values: open, then closed")
            self.require("gripper_range", self.preset is not None, "left out, unless --preset droid is given")
        if (cameras := self.cameras) is not None:
            self.require("cameras", 1 <= len(set(cameras)) == len(cameras) <= 3, "one to three different cameras")
        if (name := self.name) is not None:
            self.require("name", name[:1] not in ("", ".") and "/" not in name, "a file name, with no leading dot")
        self.require("output_dir", "+" not in self.output_dir.name, "named without '+', by which Ctrl-World joins two")

    @property
    def rows_per_frame(self) -> int:
        """Ctrl-World's `down_sample` for this output."""
        return self.down_sample or (DROID_DOWN_SAMPLE if self.preset == "droid" else 1)
