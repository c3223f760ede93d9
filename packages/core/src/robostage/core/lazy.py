"""Public names that are imported on first use, so that `--help` never waits for torch or numpy."""

import ast
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def lazy_exports(package: str) -> tuple[Callable[[str], Any], list[str]]:
    """The `__getattr__` and `__all__` of `package`, made from the imports under `if TYPE_CHECKING:` in its source.

    Type checkers and editors read those imports as usual, so each public name is written only once.
    """
    tree = ast.parse(Path(str(sys.modules[package].__file__)).read_bytes())
    [block] = (node for node in tree.body if isinstance(node, ast.If))
    imports = (node for node in block.body if isinstance(node, ast.ImportFrom))
    homes = {alias.name: str(node.module) for node in imports for alias in node.names}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)

    return get, sorted(homes)
