"""The mock arm and its flags."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from lerobot.robots import Robot, RobotConfig

_IMAGE_SHAPE = (120, 160, 3)


@RobotConfig.register_subclass("mock_arm")
@dataclass(kw_only=True)
class MockArmConfig(RobotConfig):
    # Gets each tick's time and the targets that were sent in it, if any were.
    log: Path
    joints: list[str] = field(default_factory=list)
    start: list[float] = field(default_factory=list)
    views: list[str] = field(default_factory=list)


class MockArm(Robot):
    """Its joints are at once where they were told to be, and its cameras see grey."""

    config_class = MockArmConfig
    name = "mock_arm"
    is_calibrated = True
    is_connected = False

    def __init__(self, config: MockArmConfig) -> None:
        super().__init__(config)
        self.config, self.cameras = config, dict.fromkeys(config.views)
        self._positions = {f"{joint}.pos": value for joint, value in zip(config.joints, config.start, strict=True)}
        self._ticks: list[dict[str, Any]] = []

    @property
    def action_features(self) -> dict[str, Any]:
        return dict.fromkeys(self._positions, float)

    @property
    def observation_features(self) -> dict[str, Any]:
        return self.action_features | dict.fromkeys(self.cameras, _IMAGE_SHAPE)

    def connect(self, calibrate: bool = True) -> None:
        self.is_connected = True

    def calibrate(self) -> None:
        pass

    def configure(self) -> None:
        pass

    def get_observation(self) -> dict[str, Any]:
        self._ticks.append({"time": time.monotonic(), "targets": None})
        return self._positions | {view: np.full(_IMAGE_SHAPE, 128, np.uint8) for view in self.cameras}

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        self._positions = {joint: action[joint] for joint in self._positions}
        self._ticks[-1]["targets"] = list(self._positions.values())
        return action

    def disconnect(self) -> None:
        self.is_connected = False
        self.config.log.write_text(json.dumps(self._ticks))
