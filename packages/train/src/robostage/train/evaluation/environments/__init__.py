"""Where a policy can be rolled out. Each module here is one kind of environment, and defines `find_tasks`.

A task's name starts with its module's, as `gym:gym_pusht/PushT-v0` does. Any other is the simulator's.
"""

import importlib
import pkgutil

from robostage.core.errors import SettingsError
from robostage.train.evaluation.environments.base import Task, TaskOptions
from robostage.train.policy.info import PolicyInfo


def find_tasks(options: TaskOptions, policy: PolicyInfo) -> list[Task]:
    """The tasks that `options` name, or else those that the policy was trained on, each set up for that policy."""
    modules = {module.name for module in pkgutil.iter_modules(__path__)} - {"base"}
    kinds = {kind if (kind := name.partition(":")[0]) in modules else "robosuite" for name in options.tasks or ("",)}
    if len(kinds) > 1:
        raise SettingsError(f"--tasks mixes {' and '.join(sorted(kinds))}.", "Run one kind of environment at a time.")
    return importlib.import_module(f"{__name__}.{kinds.pop()}").find_tasks(options, policy)
