"""The preset that suits a dataset, for a user who has named none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robostage.core.files import read_json
from robostage.core.progress import say
from robostage.train.data.config import DataConfig
from robostage.train.data.demonstrations import READ_WITH, Demonstrations

AUTO = "auto"
_FOR_LIBERO, _FOR_ANY_ROBOT = "pi05_libero_various_speed_all", "pi05"
_LIBERO_WIDTHS = (8, 7)


def suited_preset(data: Mapping[str, Any], project_root: Path) -> str:
    """`data` are the user's settings. Runs that began on this dataset under LIBERO's preset go on under it."""
    config = DataConfig.from_dict({name: value for name, value in data.items() if name in (*READ_WITH, "robot_file")})
    demos = Demonstrations.open(config, project_root)
    begun = (read_json(file) for file in project_root.glob(f"checkpoints/{_FOR_LIBERO}/*/*/checkpoint.json"))
    if any(each["config"]["data"]["repo_id"] == demos.config.repo_id for each in begun):
        say(f"Config: {_FOR_LIBERO}, under which runs on this dataset have begun.")
        return _FOR_LIBERO
    actions = demos.recording().actions
    is_libero = (demos.state_dim, demos.action_dim) == _LIBERO_WIDTHS and demos.config.action_space == "delta"
    if is_libero and (abs(abs(actions[:, -1]) - 1) < 1e-3).all():
        say(f"Config: {_FOR_LIBERO}, since the data is in LIBERO's conventions.")
        return _FOR_LIBERO
    say(f"Config: {_FOR_ANY_ROBOT}, since the data is not in LIBERO's conventions.")
    return _FOR_ANY_ROBOT
