"""The speed profiles of a run's demonstrations."""

from robostage.core.fingerprints import fingerprint
from robostage.core.retime.demonstration import EpisodeRetimer
from robostage.core.retime.examples import find_examples
from robostage.core.retime.profiles import Example, Profiler
from robostage.core.robot.speeds import Auto, Speed
from robostage.train.data.demonstrations import Demonstration, Demonstrations


def examples_of(demos: Demonstrations) -> list[Example]:
    return find_examples(demos.episodes, demos.config.selection, demos.config.auto.profile)


def examples_fingerprint(demos: Demonstrations) -> str:
    return fingerprint([[each.task, len(each.actions), each.spans] for each in examples_of(demos)])


def profiler_of(demos: Demonstrations) -> Profiler:
    config, retiming = demos.config, demos.config.retime_settings()
    assert config.robot is not None
    if (key := ("profiler", retiming, config.auto)) not in demos.memo:
        demos.memo[key] = Profiler(config.robot, demos.recording(), retiming, config.auto, examples_of(demos))
    return demos.memo[key]


def retimer_for(demos: Demonstrations, episode: Demonstration, speed: Speed) -> EpisodeRetimer:
    """One for all the constant speeds, or one for auto under any ceiling."""
    if not isinstance(speed, Auto):
        return EpisodeRetimer(episode, demos.config.retime_settings())
    return profiler_of(demos).retimer(episode)
