"""What a run minimises. Each module here is one objective, named after its file, and defines the class `OBJECTIVE`."""

import importlib
import pkgutil
from typing import Any

from robostage.core.errors import SettingsError, choices_hint


def check_objective(name: str) -> None:
    known = [module.name for module in pkgutil.iter_modules(__path__) if module.name not in ("base", "pairs")]
    if name not in known:
        raise SettingsError(f"--objective is {name!r}.", choices_hint(name, known))


def objective_class(name: str) -> Any:
    check_objective(name)
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE
