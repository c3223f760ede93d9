"""What a run minimises. Each module here is one objective, named after its file, and defines the class `OBJECTIVE`."""

import importlib
import pkgutil
from typing import Any


def objective_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]


def objective_class(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE
