"""What a checkpoint's training data implies for its evaluation: the tasks, the cameras and the state."""

from typing import TYPE_CHECKING

from robostage.core.errors import MissingDependencyError, SettingsError
from robostage.core.roles import is_wrist_camera
from robostage.train.checkpoint import Checkpoint
from robostage.train.evaluation.results import OWN_SUITE
from robostage.train.evaluation.rollout import STATE_READERS, PolicyInputs
from robostage.train.evaluation.simulator import ACTION_WIDTH, sim_package

if TYPE_CHECKING:
    from robostage.sim import Task

_LIBERO_IMAGE_SIZE = 256
_IMAGE_KEYS = ("observation/image", "observation/wrist_image")
_STATE_WIDTHS = {"state": 8, "joint_state": 7, "joint_states": 7}
_BENCHMARK_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10")
_NAME_TASKS = "Name the tasks with --tasks, such as lift, pick_place, libero_10 or libero_10:2."
_REMEDY = "Evaluation needs a policy trained on LIBERO's conventions; for another robot, use `robostage train serve`."


def policy_inputs(checkpoint: Checkpoint) -> PolicyInputs:
    """What to show this policy, or an error if the simulator's Panda is not the robot that it was trained on."""
    data, statistics = checkpoint.config.data, checkpoint.statistics()
    if statistics.actions.width != ACTION_WIDTH or data.action_space == "absolute":
        raise SettingsError(
            f"{checkpoint.path} gives {data.action_space or 'unknown'} actions of {statistics.actions.width} numbers, "
            f"and the simulator takes deltas of {ACTION_WIDTH}.",
            _REMEDY,
        )
    names = data.cameras or ()
    cameras = ["wrist" if is_wrist_camera(name) else "agent" for name in names]
    if len(set(cameras)) < len(cameras):
        raise SettingsError(
            f"{checkpoint.path} looks through {', '.join(names)}; the simulator has one fixed and one wrist camera.",
            _REMEDY,
        )
    kind, width = None, statistics.state.width
    if checkpoint.config.model.state_input:
        column = data.state_column or "state"
        kind = "query_points" if data.query_points else column.removeprefix("observation.")
        if not (data.query_points or kind in STATE_READERS) or _STATE_WIDTHS.get(kind, width) != width:
            raise SettingsError(
                f"{checkpoint.path} reads the state {column!r} of {width} numbers, which the simulator does not give.",
                _REMEDY,
            )
    return PolicyInputs(tuple(zip(_IMAGE_KEYS, cameras, strict=False)), kind)


def trained_tasks(checkpoint: Checkpoint) -> tuple["Task", ...]:
    """The simulator's tasks whose instructions the policy was trained on.

    A published policy lists none. If it has LIBERO's actions, they are the four suites that scores are given for.
    """
    sim = sim_package()
    if checkpoint.published:
        if checkpoint.controller == "stock":
            return sim.expand_tasks(_BENCHMARK_SUITES)
        raise SettingsError(f"{checkpoint.path} does not record its tasks.", _NAME_TASKS)
    unmatched = {_normalised(prompt) for prompt in checkpoint.prompts}
    suites = [sim.expand_tasks([OWN_SUITE])]
    if not unmatched <= {_normalised(task.text) for task in suites[0]}:
        try:
            suites += [sim.expand_tasks([suite]) for suite in sim.tasks.LIBERO_STEP_CAPS]
        except MissingDependencyError as error:
            raise SettingsError(
                f"{checkpoint.path} was not trained on robostage's own tasks alone. {error}", "Or name --tasks."
            ) from error
    found: list[Task] = []
    # An instruction counts for the first suite that has it: libero_90, the last, repeats some in other scenes.
    for suite in suites:
        found += [task for task in suite if _normalised(task.text) in unmatched]
        unmatched -= {_normalised(task.text) for task in suite}
    if not found:
        raise SettingsError(
            f"None of the instructions that {checkpoint.path} was trained on is that of a task in the simulator.",
            _NAME_TASKS,
        )
    return tuple(found)


def image_size_for(checkpoint: Checkpoint, task: "Task") -> int:
    """LIBERO's protocol fixes the size. Our tasks use the training data's, as other sizes alias edges differently."""
    if task.suite != OWN_SUITE:
        return _LIBERO_IMAGE_SIZE
    return max(side for size in checkpoint.camera_sizes.values() for side in size)


def _normalised(instruction: str) -> str:
    return " ".join(instruction.lower().replace("_", " ").split())
