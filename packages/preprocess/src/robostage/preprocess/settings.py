"""What a run is asked to do."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from robostage.core.errors import SettingsError, choices_hint

type Fit = Literal["crop", "pad"]
type Rotation = Literal["axis-angle", "euler", "quaternion"]

FITS = ("crop", "pad")
ROTATIONS = ("axis-angle", "euler", "quaternion")
PRESETS = ("droid",)
PRECISIONS = ("auto", "float32")
STAND_IN = "stand-in"
LOCAL_SVD = "checkpoints/svd"
HUB_SVD = "stabilityai/stable-video-diffusion-img2vid"
DROID_FPS = 5
DROID_DOWN_SAMPLE = 3
LIBERO_SUITES = ("libero_spatial_no_noops", "libero_goal_no_noops", "libero_object_no_noops", "libero_10_no_noops")

_MAX_DOWN_SAMPLE = 100


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings:
    """The flags of `robostage preprocess run`, under the same names."""

    rlds_dir: Path = Path("raw_data/modified_libero_rlds")
    output_dir: Path = Path("dataset_example/libero")
    meta_dir: Path | None = None
    svd_path: str | None = None
    suites: tuple[str, ...] | None = None
    episodes: tuple[int, ...] | None = None
    name: str | None = None

    cameras: tuple[str, ...] | None = None
    state_column: tuple[str, ...] | None = None
    state_dims: tuple[int, ...] | None = None
    rotation: Rotation | None = None
    joints_column: str | None = None
    instruction: str = ""
    fps: float | None = None

    val_ratio: float = 0.1
    fit: Fit = "crop"
    frame_stride: int | None = None
    down_sample: int | None = None
    preset: Literal["droid"] | None = None
    gripper_range: tuple[float, ...] | None = None
    videos: bool = False
    seed: int = 0

    vae_batch_size: int = 32
    device: str = "auto"
    precision: Literal["auto", "float32"] = "auto"
    compile: bool = True
    workers: int | None = None

    def __post_init__(self) -> None:
        for field in ("rlds_dir", "output_dir", "meta_dir"):
            if (path := getattr(self, field)) is not None:
                # Not resolve(): Ctrl-World knows a dataset by the name of its folder, which may be a link.
                object.__setattr__(self, field, Path(os.path.abspath(os.path.expanduser(path))))
        for field in ("suites", "cameras", "state_column"):
            if isinstance(name := getattr(self, field), str):
                object.__setattr__(self, field, (name,))
        self._check_numbers()
        self._check_names()

    def _check_numbers(self) -> None:
        for field in ("vae_batch_size", "frame_stride", "down_sample", "workers"):
            if (value := getattr(self, field)) is not None and value < 1:
                raise SettingsError(f"{_flag(field)} is {value}.", "Give 1 or more.")
        if self.rows_per_frame > _MAX_DOWN_SAMPLE:
            raise SettingsError(f"--down-sample is {self.down_sample}.", f"Give at most {_MAX_DOWN_SAMPLE}.")
        if not 0 <= self.val_ratio < 1:
            raise SettingsError(f"--val-ratio is {self.val_ratio}.", "Give a share of at least 0 and below 1.")
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise SettingsError(f"--fps is {self.fps}.", "Give the source's frames a second.")
        if self.seed < 0:
            raise SettingsError(f"--seed is {self.seed}.", "Give 0 or more.")
        if (ends := self.gripper_range) is not None:
            if len(ends) != 2 or ends[0] == ends[1] or not all(map(math.isfinite, ends)):
                raise SettingsError(
                    f"--gripper-range is {list(ends)}.", "Give two different values: fully open, then fully closed."
                )
            if self.preset is None:
                raise SettingsError("--gripper-range applies only with --preset droid.", "Add that, or drop the flag.")

    def _check_names(self) -> None:
        for field, known in (("fit", FITS), ("rotation", ROTATIONS), ("preset", PRESETS), ("precision", PRECISIONS)):
            if (value := getattr(self, field)) is not None and value not in known:
                raise SettingsError(f"{_flag(field)} is {value!r}.", choices_hint(value, known))
        if self.cameras is not None and not 1 <= len(set(self.cameras)) == len(self.cameras) <= 3:
            raise SettingsError(
                f"--cameras is {list(self.cameras)}.",
                "Ctrl-World has three views: name one to three different cameras.",
            )
        if self.name is not None and (not self.name or self.name.startswith(".") or "/" in self.name):
            raise SettingsError(f"--name is {self.name!r}.", "It starts file names: use no slash and no leading dot.")
        if "+" in self.output_dir.name:
            raise SettingsError(
                f"Ctrl-World would read the '+' in {self.output_dir.name!r} as joining two datasets.",
                "Choose an --output-dir without one.",
            )

    @property
    def rows_per_frame(self) -> int:
        """Ctrl-World's `down_sample` for this output."""
        return self.down_sample or (DROID_DOWN_SAMPLE if self.preset == "droid" else 1)


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
