"""Demonstrations at another speed, as pure functions of their actions."""

from robostage.core.retime.retimer import Retimed, Retimer, retime_chunk, retime_episode
from robostage.core.retime.settings import RetimeSettings
from robostage.core.robot.parts import ActionPart
from robostage.core.robot.speeds import check_speed

__all__ = ["ActionPart", "RetimeSettings", "Retimed", "Retimer", "check_speed", "retime_chunk", "retime_episode"]
