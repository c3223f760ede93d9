"""The registry of tasks, and the conventions that they share. Nothing here loads the simulator."""

import functools
import importlib.util
import re
import runpy
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from robostage.core.errors import MissingDependencyError, SettingsError, choices_hint

CONTROL_HZ = 20
IMAGE_SIZES = range(16, 2049)
ACTION_LIMITS = {"stock": 1.0, "widened": 5.0}
LOOPS = ("fast", "robosuite")
OWN_SUITE = "robostage"
_ONLY_BY_NAME = ("insert",)  # the suite's name leaves these out, so that its scores stay comparable
LIBERO_STEP_CAPS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}
_LIBERO_STARTS = 50


@dataclass(frozen=True)
class Task:
    name: str  # `lift`, or a LIBERO suite and the task's number in it: `libero_10:2`
    text: str
    suite: str
    max_steps: int  # the step cap of an evaluation at 1x
    default_controller: str
    num_starts: int | None = None  # None where starts are drawn at random
    file_stem: str = ""  # what LIBERO calls the task's files
    entry_point: str = "robostage.sim.envs.libero:LiberoEnv"  # its `Env`, which only `make_env` imports

    def entry_point_for(self, loop: str) -> str:
        if loop not in LOOPS:
            raise SettingsError(f"There is no loop {loop!r}.", choices_hint(loop, LOOPS))
        if loop == "fast":
            return self.entry_point
        if self.suite not in LIBERO_STEP_CAPS:
            raise SettingsError(
                f"Only LIBERO's tasks run in robosuite's own loop, and {self.name} is not one.", "Leave out --loop."
            )
        return "robostage.sim.envs.libero_stock:StockLiberoEnv"


_OWN = [
    ("lift", "pick up the red cube", 180, "robostage.sim.envs.lift:LiftEnv"),
    ("pick_place", "put the red cube in the blue tray", 280, "robostage.sim.envs.pick_place:PickPlaceEnv"),
    ("insert", "insert the red cube in the green socket", 320, "robostage.sim.envs.insert:InsertEnv"),
]
OWN_TASKS = {name: Task(name, text, OWN_SUITE, cap, "widened", entry_point=env) for name, text, cap, env in _OWN}


def libero_folder() -> Path:
    """Where the installed LIBERO keeps its task files. Importing it to ask would prompt and load torch."""
    spec = importlib.util.find_spec("libero")
    if spec is None or not spec.submodule_search_locations:
        raise MissingDependencyError(
            "LIBERO's tasks need the package 'hf-libero', which is not installed.",
            "From a checkout of robostage, run `make setup` or `uv pip install './packages/sim[libero]'`.",
        )
    return Path(next(iter(spec.submodule_search_locations))) / "libero"


@functools.cache
def libero_suite(suite: str) -> tuple[Task, ...]:
    stems = runpy.run_path(str(libero_folder() / "benchmark" / "libero_suite_task_map.py"))["libero_task_map"][suite]
    return tuple(
        Task(f"{suite}:{number}", _instruction(stem), suite, LIBERO_STEP_CAPS[suite], "stock", _LIBERO_STARTS, stem)
        for number, stem in enumerate(stems)
    )


def _instruction(stem: str) -> str:
    # The datasets and the benchmark take the text from the file's name; the text inside the file often differs.
    return re.sub(r"^[A-Z_]+SCENE\d+_", "", stem).replace("_", " ")


def get_task(name: str) -> Task:
    if name in OWN_TASKS:
        return OWN_TASKS[name]
    suite, _, number = name.partition(":")
    if suite not in LIBERO_STEP_CAPS:
        raise SettingsError(f"There is no task {name!r}.", choices_hint(name, [*OWN_TASKS, *LIBERO_STEP_CAPS]))
    tasks = libero_suite(suite)
    if not number.isdecimal() or int(number) >= len(tasks):
        raise SettingsError(
            f"{name!r} is not one task of {suite}.", f"Name one from {tasks[0].name} to {tasks[-1].name}."
        )
    return tasks[int(number)]


def expand_tasks(names: Iterable[str]) -> tuple[Task, ...]:
    """The tasks that `names` stand for, each once. A suite's name stands for all of its tasks."""
    tasks: list[Task] = []
    for name in names:
        if name in LIBERO_STEP_CAPS:
            tasks += libero_suite(name)
        else:
            tasks += map(
                get_task, [own for own in OWN_TASKS if own not in _ONLY_BY_NAME] if name == OWN_SUITE else [name]
            )
    return tuple(dict.fromkeys(tasks))


def action_limit(controller: str) -> float:
    if controller not in ACTION_LIMITS:
        raise SettingsError(f"There is no controller {controller!r}.", choices_hint(controller, ACTION_LIMITS))
    return ACTION_LIMITS[controller]
