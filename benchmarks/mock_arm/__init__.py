"""A lerobot robot with no hardware. Load it with `--robot.discover_packages_path=benchmarks.mock_arm`."""

from benchmarks.mock_arm.robot import MockArm, MockArmConfig

__all__ = ["MockArm", "MockArmConfig"]
