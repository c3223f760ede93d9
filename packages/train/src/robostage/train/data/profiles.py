"""The speed profiles of a run's demonstrations."""

from collections import defaultdict
from pathlib import Path

from robostage.core.fingerprints import fingerprint
from robostage.core.retime.profile_file import SearchedProfile
from robostage.core.retime.profiles import Example, Profiler, Span
from robostage.core.robot.speeds import Auto, Speed
from robostage.train.data.demonstrations import Demonstration, Demonstrations
from robostage.train.data.reading import EpisodeRetimer


def examples_of(demos: Demonstrations) -> list[Example]:
    """The episodes in which a person has marked what needs precision, and those that a search describes."""
    spans = defaultdict(list)
    for number, *rows in demos.config.selection.precise if demos.config.selection else ():
        spans[number].append([max(row - demos.config.first_row(number), 0) for row in rows])
    found = [
        Example(one.prompt, one.states, one.actions, [Span(*map(one.step_at, rows)) for rows in spans[one.number]])
        for one in demos.episodes
        if one.number in spans
    ]
    if file := demos.config.auto.profile:
        path = Path(file).expanduser()
        episodes = {one.number: (one.prompt, one.states, one.actions) for one in demos.episodes}
        found += [searched.example(path, episodes) for searched in SearchedProfile.read_all(path)]
    return found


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
    profiler = profiler_of(demos)
    return EpisodeRetimer(episode, profiler.retiming, profiler(episode.prompt, episode.states, episode.actions))
