"""Preference pairs for RL, labelled from rewards or from video alone.

Names are imported when first used, so that the command line starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robostage.pbrl.buffers import ReplayBuffer
    from robostage.pbrl.build import build_pairs
    from robostage.pbrl.dataset import PbrlLowdimDataset, PreferencePairs, load_pairs
    from robostage.pbrl.report import write_report
    from robostage.pbrl.settings import PairSettings, VideoSettings

_MODULES = {
    "PairSettings": "settings",
    "PbrlLowdimDataset": "dataset",
    "PreferencePairs": "dataset",
    "ReplayBuffer": "buffers",
    "VideoSettings": "settings",
    "build_pairs": "build",
    "load_pairs": "dataset",
    "write_report": "report",
}
__all__ = [
    "PairSettings",
    "PbrlLowdimDataset",
    "PreferencePairs",
    "ReplayBuffer",
    "VideoSettings",
    "build_pairs",
    "load_pairs",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
