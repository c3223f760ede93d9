"""Public names that are imported on first use, so that `--help` never waits for torch or numpy."""

import ast
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any


def lazy_exports(package: str) -> tuple[Callable[[str], Any], list[str]]:
    """The `__getattr__` and `__all__` of `package`, made from the imports under `if TYPE_CHECKING:` in its source.

    Type checkers and editors read those imports as usual, so each public name is written only once.
    """
    tree = ast.parse(Path(str(sys.modules[package].__file__)).read_bytes())
    [block] = (node for node in tree.body if isinstance(node, ast.If))
    imports = (node for node in block.body if isinstance(node, ast.ImportFrom))
    modules = {str(node.module).removeprefix(f"{package}."): [alias.name for alias in node.names] for node in imports}
    return lazy_names(package, modules), sorted(name for names in modules.values() for name in names)


def lazy_names(package: str, modules: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A `__getattr__` for `package` that takes each name from the submodule under which `modules` lists it."""
    homes = {name: module for module, names in modules.items() for name in names}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return get
