"""Point tracks: the labeller, the cameras' calibration, and the query points that a policy takes as its state."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names
from robostage.train.tracks.calibration import Calibration, CalibrationSet, Camera, read_calibrations
from robostage.train.tracks.scenes import scene_calibration
from robostage.train.tracks.settings import TrackSettings

if TYPE_CHECKING:  # these load scipy, OpenCV and pyarrow, so they are imported on first use
    from robostage.train.tracks.gripper import query_points
    from robostage.train.tracks.labelling import label_tracks

__all__ = [
    "Calibration",
    "CalibrationSet",
    "Camera",
    "TrackSettings",
    "label_tracks",
    "query_points",
    "read_calibrations",
    "scene_calibration",
]

__getattr__ = lazy_names(__name__, {"gripper": ("query_points",), "labelling": ("label_tracks",)})
