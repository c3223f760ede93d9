"""A leader arm with no hardware, for recording corrections."""

from dataclasses import dataclass, field
from typing import Any

from lerobot.teleoperators import Teleoperator, TeleoperatorConfig


@TeleoperatorConfig.register_subclass("mock_leader")
@dataclass(kw_only=True)
class MockLeaderConfig(TeleoperatorConfig):
    joints: list[str] = field(default_factory=list)
    step: float = 3.0


class MockLeader(Teleoperator):
    """It is driven to the follower's pose before a takeover. From there, each reading moves every joint by `step`."""

    config_class = MockLeaderConfig
    name = "mock_leader"
    is_calibrated = True
    is_connected = False

    def __init__(self, config: MockLeaderConfig) -> None:
        super().__init__(config)
        self._step, self._positions = config.step, {f"{joint}.pos": 0.0 for joint in config.joints}

    @property
    def action_features(self) -> dict[str, Any]:
        return dict.fromkeys(self._positions, float)

    feedback_features = action_features

    def get_action(self) -> dict[str, float]:
        self._positions = {joint: value + self._step for joint, value in self._positions.items()}
        return self._positions

    def send_feedback(self, feedback: dict[str, Any]) -> None:
        self._positions = dict(feedback)

    def connect(self, calibrate: bool = True) -> None:
        self.is_connected = True

    def disconnect(self) -> None:
        self.is_connected = False

    def calibrate(self) -> None:
        pass

    configure = enable_torque = disable_torque = calibrate
