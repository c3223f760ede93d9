"""What a run minimises. Each module here is one objective, named after its file, and defines the class `OBJECTIVE`."""

import importlib
import pkgutil
from typing import Any

from robostage.core.errors import SettingsError, choices_hint


def objective_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]


def check_objective(name: str) -> None:
    if name not in objective_names():
        raise SettingsError(f"--objective is {name!r}.", choices_hint(name, objective_names()))


def objective_class(name: str) -> Any:
    check_objective(name)
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE
