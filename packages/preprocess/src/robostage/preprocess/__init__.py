"""Turn demonstrations into a Ctrl-World dataset."""

import importlib
from typing import TYPE_CHECKING, Any

from robostage.preprocess.settings import PreprocessSettings

if TYPE_CHECKING:
    from robostage.preprocess.inspection import Finding
    from robostage.preprocess.previews import preview
    from robostage.preprocess.run import IncompleteError, Summary, preprocess
    from robostage.preprocess.verification import Verdict, verify

__all__ = ["Finding", "IncompleteError", "PreprocessSettings", "Summary", "Verdict", "preprocess", "preview", "verify"]

# Imported on first use, so that `robostage preprocess --help` does not wait for torch.
_MODULES = {
    "inspection": ("Finding",),
    "previews": ("preview",),
    "run": ("IncompleteError", "Summary", "preprocess"),
    "verification": ("Verdict", "verify"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
