"""Point tracks: the labeller, the cameras' calibration, and the query points that a policy takes as its state."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.tracks.calibration import Calibration, CalibrationSet, Camera, read_calibrations
    from robostage.train.tracks.gripper import query_points
    from robostage.train.tracks.labelling import label_tracks
    from robostage.train.tracks.scenes import scene_calibration
    from robostage.train.tracks.settings import TrackSettings
else:
    __getattr__, __all__ = lazy_exports(__name__)
