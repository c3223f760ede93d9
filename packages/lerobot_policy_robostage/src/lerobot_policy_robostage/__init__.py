"""Our policy types for lerobot, which imports this package at the start of each of its commands."""

from lerobot_policy_robostage.configuration_robostage import RobostageConfig
from lerobot_policy_robostage.configuration_speed import ACTSpeedConfig, DiffusionSpeedConfig, SmolVLASpeedConfig

__all__ = ["ACTSpeedConfig", "DiffusionSpeedConfig", "RobostageConfig", "SmolVLASpeedConfig"]
