"""Point tracks: the labeller, the cameras' calibration, and the query points that a policy takes as its state."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names

if TYPE_CHECKING:
    from robostage.train.tracks.calibration import Calibration, CalibrationSet, Camera, read_calibrations
    from robostage.train.tracks.gripper import query_points
    from robostage.train.tracks.labelling import TrackSettings, label_tracks
    from robostage.train.tracks.scenes import scene_calibration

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

__getattr__ = lazy_names(
    __name__,
    {
        "calibration": ("Calibration", "CalibrationSet", "Camera", "read_calibrations"),
        "gripper": ("query_points",),
        "labelling": ("TrackSettings", "label_tracks"),
        "scenes": ("scene_calibration",),
    },
)
