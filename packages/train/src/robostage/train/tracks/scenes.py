"""The calibration of the simulator's cameras, as constants, so that labelling and serving need no simulator."""

import numpy as np

from robostage.core.errors import SettingsError, choices_hint
from robostage.train.tracks.calibration import Calibration, Camera

ANY_LIBERO_SCENE = "libero"

# Positions and quaternions (w first), as LIBERO and robosuite set them.
_SHALLOW = (0.6380178, 0.3048497, 0.3048499, 0.6380178)
_STEEP = (0.6182167, 0.3432308, 0.3432314, 0.6182177)
_AGENT_VIEWS = {
    "robostage": ((0.52, 0, 1.35), (0.638, 0.305, 0.305, 0.638)),
    "libero_kitchen": ((0.6586132, 0, 1.61035), _SHALLOW),  # the tables of libero_spatial and libero_goal too
    "libero_study": ((0.4586132, 0, 1.61035), _SHALLOW),
    "libero_living_room": ((0.6065774, 0, 0.96), _STEEP),
    "libero_floor": ((0.8965774, 0, 0.65), _STEEP),
}
_WRIST_VIEW = ((0.05, 0, -0.097), (0, 1, 1, 0))
_AGENT_FOV, _WRIST_FOV = 45, 75  # degrees
_SIZE = 256

# LIBERO's robot stands in a different place in each scene, and every episode starts near its home pose.
_LIBERO_HOMES = {
    "libero_kitchen": (-0.21, 0, 1.17),
    "libero_study": (-0.30, 0, 1.17),
    "libero_living_room": (-0.06, 0, 0.68),
    "libero_floor": (-0.15, 0, 0.26),
}
_NEAR_HOME = 0.08

SCENE_NAMES = tuple(_AGENT_VIEWS)


def _mujoco_camera(position: tuple[float, ...], quaternion: tuple[float, ...], fov: float) -> Camera:
    from scipy.spatial.transform import Rotation  # not at the top, since `--help` imports this module

    focal, centre = _SIZE / 2 / np.tan(np.radians(fov) / 2), (_SIZE - 1) / 2
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat(quaternion, scalar_first=True).as_matrix() * (1, -1, -1)  # MuJoCo looks along -z
    pose[:3, 3] = position
    # LIBERO's data turns OpenGL's upside-down frames by 180 degrees, which leaves them upright and mirrored.
    intrinsics = ((focal, 0, centre), (0, focal, centre), (0, 0, 1))
    return Camera(intrinsics, (_SIZE, _SIZE), tuple(map(tuple, pose)), mirrored=True)


def scene_calibration(scene: str) -> Calibration:
    """The calibration of `robostage` (our own tasks) or of one of LIBERO's scenes, such as `libero_kitchen`."""
    if scene not in _AGENT_VIEWS:
        raise SettingsError(f"There is no scene {scene!r}.", choices_hint(scene, _AGENT_VIEWS))
    return Calibration(_mujoco_camera(*_AGENT_VIEWS[scene], _AGENT_FOV), _mujoco_camera(*_WRIST_VIEW, _WRIST_FOV))


def libero_scene_at(hand: np.ndarray) -> str | None:
    """The LIBERO scene in which an episode would start with the hand at this position, if there is one."""
    distance, scene = min((float(np.linalg.norm(hand - home)), name) for name, home in _LIBERO_HOMES.items())
    return scene if distance < _NEAR_HOME else None
