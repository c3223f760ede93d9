"""`python -m benchmarks.robosuite_scenes OUT`: videos of successes and failures in robosuite's scenes, for scorers.

A scripted arm moves one or two objects. As a learnt policy does, it sometimes misses, lets go early or puts an object
in the wrong place, and then carries on as if it had not. The simulator says which episodes succeeded. The videos are
written as <task>/{success,failure}/NN.mp4, which `benchmarks.pbrl_failures --videos OUT` reads.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from robostage.core import cli
from robostage.core.video import write_video
from robostage.sim.rendering import Renderer
from robostage.sim.runtime import import_robosuite

_SIZE, _EVERY, _CONTROL_HZ = 224, 8, 20
_GAIN, _ARRIVED, _MOST_STEPS, _FINGER_STEPS = 14, 0.008, 36, 8
_OPEN, _CLOSED = -1, 1
_MISTAKES = ("miss", "drop", "misplace")


@dataclass(frozen=True)
class _Scene:
    environment: str
    camera: str
    objects: tuple[str, ...]  # in the order in which they are moved
    carry_height: float


_SCENES = {
    "stack": _Scene("Stack", "agentview", ("cubeA",), 0.95),
    "stack_from_afar": _Scene("Stack", "frontview", ("cubeA",), 0.95),
    "can": _Scene("PickPlace", "agentview", ("Can",), 1.06),
    "can_then_bread": _Scene("PickPlace", "agentview", ("Can", "Bread"), 1.06),
}


def _place(env: Any, name: str) -> np.ndarray:
    return np.array(env.sim.data.get_body_xpos(f"{name}_main"))


def _goal(env: Any, name: str) -> np.ndarray:
    if name == "cubeA":
        return np.add(_place(env, "cubeB"), (0, 0, 0.05))
    return env.target_bin_placements[env.object_to_id[name.lower()]] + (0, 0, 0.09)


def _is_placed(env: Any, name: str) -> bool:
    if name == "cubeA":
        return bool(env.check_contact(env.cubeA, env.cubeB) and _place(env, name)[2] > _place(env, "cubeB")[2] + 0.03)
    return not env.not_in_bin(_place(env, name), env.object_to_id[name.lower()])


def _waypoints(env: Any, scene: _Scene, rng: np.random.Generator, fails: bool) -> Iterator[tuple[np.ndarray, int]]:
    """Where the hand goes next, and what its fingers do meanwhile."""
    spoilt = rng.choice(scene.objects) if fails else None
    for name in scene.objects:
        mistake, angle = rng.choice(_MISTAKES) if name == spoilt else None, rng.uniform(0, 2 * np.pi)
        aside = np.array([np.cos(angle), np.sin(angle), 0])
        grasp = _place(env, name) + (0.05 * aside + (0, 0, 0.02) if mistake == "miss" else 0)
        goal = _goal(env, name) + (0.16 if name != "cubeA" else 0.06) * aside * (mistake == "misplace")
        over_grasp, over_goal = (np.append(point[:2], scene.carry_height) for point in (grasp, goal))
        carrying = _OPEN if mistake == "drop" else _CLOSED
        yield from [(over_grasp, _OPEN), (grasp, _OPEN), (grasp, _CLOSED), (over_grasp, _CLOSED)]
        yield from [((over_grasp + over_goal) / 2, _CLOSED if name != "cubeA" else carrying), (over_goal, carrying)]
        yield from [(goal, carrying), (goal, _OPEN)]
        yield goal + rng.uniform((-0.04, -0.04, 0.02), (0.04, 0.04, 0.12)), _OPEN


def _episode(env: Any, renderer: Renderer, scene: _Scene, rng: np.random.Generator, fails: bool) -> list[np.ndarray]:
    env.reset()
    hand, camera = env.robots[0].eef_site_id, env.sim.model.camera_name2id(scene.camera)
    frames, fingers, steps = [], _OPEN, 0
    for target, wanted in _waypoints(env, scene, rng, fails):
        least, fingers = _FINGER_STEPS * (wanted != fingers), wanted
        for step in range(_MOST_STEPS):
            offset = target - env.sim.data.site_xpos[hand]
            if step >= least and np.linalg.norm(offset) < _ARRIVED:
                break
            if steps % _EVERY == 0:
                frames.append(renderer.render(camera, _SIZE))
            env.step(np.array([*(_GAIN * offset).clip(-1, 1), 0, 0, 0, fingers]))
            steps += 1
    return [*frames, renderer.render(camera, _SIZE)]


@cli.command("robosuite_scenes")
@click.argument("out", type=click.Path(path_type=Path, file_okay=False))
@click.option("--episodes", type=click.IntRange(min=2), default=36, help="For each scene. Every second has a mistake.")
@click.option("--scenes", type=cli.ValueList(click.Choice(list(_SCENES))), default=",".join(_SCENES))
def command(out: Path, episodes: int, scenes: list[str]) -> None:
    """Record scripted successes and failures in robosuite's own scenes."""
    for name in scenes:
        scene, rng = _SCENES[name], np.random.default_rng(list(_SCENES).index(name))
        np.random.seed(list(_SCENES).index(name))
        robosuite = import_robosuite()
        env = robosuite.make(
            scene.environment,
            robots="Panda",
            controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
            has_offscreen_renderer=False,
            use_camera_obs=False,
            control_freq=_CONTROL_HZ,
            ignore_done=True,
            hard_reset=False,
        )
        renderer = Renderer(env.sim.model._model, env.sim.data._data, fast=True)
        for number in range(episodes):
            frames = _episode(env, renderer, scene, rng, fails=number % 2 == 1)
            folder = out / name / ("success" if all(_is_placed(env, each) for each in scene.objects) else "failure")
            folder.mkdir(parents=True, exist_ok=True)
            write_video(folder / f"{number:02}.mp4", frames, _CONTROL_HZ / _EVERY)
        renderer.close()


if __name__ == "__main__":
    command(prog_name="python -m benchmarks.robosuite_scenes")
