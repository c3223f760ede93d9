"""What `robostage sim record` records."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from robostage.core.cli import ValueList
from robostage.core.settings import Settings, setting
from robostage.sim.tasks import IMAGE_SIZES

ScriptedTask = Literal["lift", "pick_place", "insert"]  # the order is part of each episode's seed
Camera = Literal["agent", "wrist"]
Mistake = Literal["drop", "stall", "miss"]


@dataclass(frozen=True)
class RecordSettings(Settings):
    """The tasks take turns, and an episode does not depend on how many there are."""

    tasks: tuple[ScriptedTask, ...] = setting(
        ("lift", "pick_place"), "Recorded in turn: lift, pick_place or insert.", flag_type=ValueList()
    )
    episodes: int = setting(50, "Episodes of each task. Raise it to extend a dataset.", at_least=1, at_most=1_000_000)
    seed: int = setting(0, "Decides the starts, the noise and the mistakes.", at_least=0, below=2**32)
    cameras: tuple[Camera, ...] = setting(get_args(Camera), "The views to record.", flag_type=ValueList())
    image_size: int = setting(256, "Pixels a side; even for video.", at_least=IMAGE_SIZES[0], at_most=IMAGE_SIZES[-1])
    controller: Literal["stock", "widened"] = setting("widened", "Changes only the metadata of a recording.")
    noise: float = setting(0.0, "Action noise at full speed, in action units, up to 0.5.", at_least=0, at_most=0.5)
    twist: float = setting(0.0, "The grasp's largest yaw error in degrees, up to 30.", at_least=0, at_most=30)
    off_centre: float = setting(0.0, "The grasp's largest x and y error in mm, up to 15.", at_least=0, at_most=15)
    min_pace: float = setting(1.0, "The slowest episode's top speed, from 0.4 to 1.", at_least=0.4, at_most=1)
    failure_rate: float = setting(0.0, "The share of episodes with a scripted mistake.", at_least=0, at_most=1)
    mistakes: tuple[Mistake, ...] = setting(
        get_args(Mistake), "How episodes fail: let go of the cube, stop, or grip beside it.", flag_type=ValueList()
    )
    object_state: bool = setting(False, "Add the column observation.state_with_objects.")
    video: bool = setting(True, "Store H.264 video, or lossless PNGs.")
    crf: int = setting(23, "Video quality, from 0 (best) to 51.", at_least=0, at_most=51)
    keyframe_interval: int = setting(10, "Higher makes smaller videos, slower to sample.", at_least=1, at_most=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tasks", "cameras", "mistakes"):
            object.__setattr__(self, name, tuple(dict.fromkeys(getattr(self, name))))
            self.require(name, name == "cameras" or bool(getattr(self, name)), "at least one name")
        is_odd_video = self.video and self.cameras and self.image_size % 2
        self.require("image_size", not is_odd_video, "an even size, except with --no-video")

    @classmethod
    def rollouts(cls, **changes: Any) -> Self:
        """Episodes like a half-trained policy's: noisy, of uneven pace, and more often failed than not."""
        return cls(noise=0.2, min_pace=0.6, failure_rate=0.75).updated(changes)

    def mistake(self, number: int) -> str | None:
        """The mistake in a task's episode of that number. Mistakes are evenly spaced and their kinds take turns."""
        before, after = (math.floor(count * self.failure_rate + 1e-9) for count in (number, number + 1))
        return self.mistakes[before % len(self.mistakes)] if after > before else None
