"""A lerobot robot and its leader, with no hardware. `--robot.discover_packages_path=benchmarks.mock_arm` loads them."""

from benchmarks.mock_arm.leader import MockLeader, MockLeaderConfig
from benchmarks.mock_arm.robot import MockArm, MockArmConfig

__all__ = ["MockArm", "MockArmConfig", "MockLeader", "MockLeaderConfig"]
