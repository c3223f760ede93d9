"""The intrinsics and poses of the two cameras, and their JSON form."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.files import read_json
from robostage.core.fingerprints import to_jsonable
from robostage.core.outputs import check_version

RECORD_FILE = Path("meta/tracks.json")
FORMAT_VERSION = 1
_NEAR_PLANE = 1e-3  # metres

type Matrix = tuple[tuple[float, ...], ...]


def _numbers(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.shape != shape or not np.isfinite(array).all():
        wanted = f"{' x '.join(map(str, shape))} finite numbers" if shape else "a number"
        raise SettingsError(f"`{name}` must be {wanted}.")
    return array


def _check_version(value: Mapping[str, Any]) -> None:
    """A calibration that a user typed may leave its version out, or give it as 1.0."""
    version = _numbers("version", value.get("version", 1), ())
    check_version("It", int(np.ceil(version)), FORMAT_VERSION, SettingsError)


@dataclass(frozen=True)
class Camera:
    """A pinhole camera in OpenCV's conventions: it looks along z with y down, and pixel centres are whole numbers."""

    intrinsics: Matrix  # 3 x 3, in pixels
    image_size: tuple[int, int]  # the height and width at which they were measured; frames may be scaled since
    pose: Matrix  # 4 x 4, from the camera to the world or, for a wrist camera, to the hand
    mirrored: bool = False  # whether the stored frames are flipped left to right

    def __post_init__(self) -> None:
        intrinsics, pose = _numbers("intrinsics", self.intrinsics, (3, 3)), _numbers("pose", self.pose, (4, 4))
        size, rotation = _numbers("image_size", self.image_size, (2,)), pose[:3, :3]
        if size.min() < 1 or intrinsics.diagonal().min() <= 0 or not np.allclose(intrinsics[2], (0, 0, 1)):
            raise SettingsError(
                "`image_size` must be positive, and `intrinsics` [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]."
            )
        is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=0.01) and np.linalg.det(rotation) > 0
        if not (is_rotation and np.allclose(pose[3], (0, 0, 0, 1))):
            raise SettingsError("`pose` must be a rotation and a translation, with [0, 0, 0, 1] as its last row.")
        if not isinstance(self.mirrored, bool):
            raise SettingsError("`mirrored` must be true or false.")
        object.__setattr__(self, "intrinsics", tuple(map(tuple, intrinsics.tolist())))
        object.__setattr__(self, "pose", tuple(map(tuple, pose.tolist())))
        object.__setattr__(self, "image_size", tuple(size.astype(int).tolist()))

    def project(self, points: np.ndarray) -> np.ndarray:
        """Points (..., 3) as (x, y) over the image's size, kept within -1..2. Those behind the camera are at -1."""
        pose = np.array(self.pose)
        rays = (points - pose[:3, 3]) @ pose[:3, :3] @ np.array(self.intrinsics).T
        image = (rays[..., :2] / np.maximum(rays[..., 2:], _NEAR_PLANE) + 0.5) / self.image_size[::-1]
        if self.mirrored:
            image[..., 0] = 1 - image[..., 0]
        return np.where(rays[..., 2:] < _NEAR_PLANE, -1, image.clip(-1, 2))


@dataclass(frozen=True)
class Calibration:
    """A fixed agent view and a wrist view. The hand's frame is the pose that the state records."""

    agent: Camera
    wrist: Camera

    def to_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **to_jsonable(self)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any], where: object = "The calibration") -> Self:
        try:
            _check_version(value)
            return cls(Camera(**value["agent"]), Camera(**value["wrist"]))
        except SettingsError as error:
            raise SettingsError(f"{where} cannot be used. {error.problem}", error.remedy) from error
        except (KeyError, TypeError, AttributeError) as error:
            raise SettingsError(
                f"{where} cannot be used ({type(error).__name__}: {error}).",
                "It needs `agent` and `wrist`, each with `intrinsics`, `image_size`, `pose` and optionally `mirrored`.",
            ) from error


@dataclass(frozen=True)
class CalibrationSet:
    """The calibrations that a dataset was labelled with, by scene, and the scenes in which each task was seen."""

    scenes: Mapping[str, Calibration]
    tasks: Mapping[str, tuple[str, ...]]

    def for_task(self, prompt: str) -> Calibration:
        """The only calibration, or else that of the one scene in which this task was recorded."""
        wanted = prompt.casefold().replace("_", " ").split()
        same = [names for task, names in self.tasks.items() if task.casefold().replace("_", " ").split() == wanted]
        names = sorted({name for scenes in same for name in scenes} or self.scenes)
        if len(names) != 1:
            raise SettingsError(
                f"The task {prompt!r} could be in any of the scenes {', '.join(names)}, whose cameras differ.",
                "Use a task's text as it was trained, or give the query points yourself.",
            )
        return self.scenes[names[0]]

    def to_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **to_jsonable(self)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any], where: object = "The calibration") -> Self:
        try:
            _check_version(value)
            scenes = {name: Calibration.from_json(scene, name) for name, scene in value["scenes"].items()}
            return cls(scenes, {task: tuple(names) for task, names in value["tasks"].items()})
        except SettingsError as error:
            raise DatasetError(f"{where} cannot be used. {error.problem}", error.remedy) from error
        except (KeyError, TypeError, AttributeError) as error:
            raise DatasetError(f"{where} is damaged ({error!r}).", "Run `robostage train tracks` again.") from error


def read_calibrations(dataset: str | Path) -> CalibrationSet | None:
    """What `label_tracks` used for this dataset, or None if something else labelled it."""
    path = Path(dataset) / RECORD_FILE
    return CalibrationSet.from_json(read_json(path), path) if path.is_file() else None
