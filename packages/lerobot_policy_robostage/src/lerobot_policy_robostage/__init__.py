"""The policy type `robostage` for lerobot, which imports this package at the start of each of its commands."""

from lerobot_policy_robostage.configuration_robostage import RobostageConfig

__all__ = ["RobostageConfig"]
