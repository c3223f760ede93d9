"""A picture of where the automatic speed slows down."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from robostage.core.episodes import evenly_spread
from robostage.core.files import atomic_file
from robostage.core.robot.speeds import Auto
from robostage.train.data.demonstrations import Demonstration, Demonstrations
from robostage.train.data.profiles import profiler_of, retimer_for

_MOST_TASKS, _EPISODES, _FRAMES = 6, 12, 8


def step_speeds(demos: Demonstrations, episode: Demonstration, speed: Auto) -> np.ndarray:
    """How many source steps each retimed step covers, given for each source step."""
    speeds = []
    for stretch in retimer_for(demos, episode, speed).whole(speed):
        steps = np.searchsorted(stretch.times, np.arange(round(stretch.times[-1])) + 0.5) - 1
        speeds.append(np.diff(stretch.times)[steps])
    return np.concatenate(speeds)


def draw_profiles(path: Path, demos: Demonstrations) -> None:
    """For each of the first tasks: frames of one episode, its speed below them, and that of some others."""
    (speed,), tasks = (
        demos.config.automatic_speeds,
        list(dict.fromkeys(one.prompt for one in demos.episodes))[:_MOST_TASKS],
    )
    figure = Figure(figsize=(9, 3.1 * len(tasks)), layout="constrained")
    for task, (strip, axes) in zip(tasks, figure.subplots(2 * len(tasks)).reshape(-1, 2), strict=True):
        episodes = [one for one in demos.episodes if one.prompt == task]
        shown, *others = (episodes[place] for place in evenly_spread(len(episodes), _EPISODES))
        length = len(shown.actions)
        for other in others:
            axes.plot(
                np.linspace(0, length, len(other.actions)), step_speeds(demos, other, speed), color="0.85", lw=0.8
            )
        speeds = step_speeds(demos, shown, speed)
        axes.stairs(speeds, baseline=None, color="C0", lw=2, zorder=3)
        for switch in profiler_of(demos).switches(shown.actions):
            axes.axvline(switch, color="C3", ls=":", lw=1.2)
        axes.set(xlim=(0, length), ylim=(0, None), ylabel="Speed")
        axes.set_xlabel(
            "Step of the demonstration. Dotted: a gripper switches. Grey: other episodes, stretched to fit."
        )
        axes.yaxis.set_major_formatter("{x:g}x")
        rows = [shown.row(int((place + 0.5) * length / _FRAMES)) for place in range(_FRAMES)]
        frames = demos.handle(shown.number).frames((demos.config.cameras or ())[0], rows)
        strip.imshow(np.concatenate(list(frames), axis=1), aspect="auto")
        strip.set_axis_off()
        title = f"{task[:70]}: episode {shown.number}, {length / np.sum(1 / speeds):.2f}x overall".removeprefix(": ")
        strip.set_title(title, parse_math=False, fontsize=10)
    with atomic_file(path) as partial:
        figure.savefig(partial, dpi=110)
