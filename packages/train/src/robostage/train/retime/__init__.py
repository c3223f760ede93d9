"""Demonstrations at another speed, as pure functions of their actions."""

from robostage.core.robot.parts import ActionPart
from robostage.core.robot.speeds import check_speed
from robostage.train.retime.retimer import Retimed, Retimer, retime_chunk, retime_episode
from robostage.train.retime.settings import RetimeSettings

__all__ = ["ActionPart", "RetimeSettings", "Retimed", "Retimer", "check_speed", "retime_chunk", "retime_episode"]
