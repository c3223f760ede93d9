"""Preference pairs for RL, labelled from rewards or from video alone.

Names are imported when first used, so that the command line starts without torch.
"""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names

if TYPE_CHECKING:
    from robostage.pbrl.buffers import ReplayBuffer
    from robostage.pbrl.build import build_pairs
    from robostage.pbrl.dataset import PbrlLowdimDataset, PreferencePairs, load_pairs
    from robostage.pbrl.report import write_report
    from robostage.pbrl.settings import PairSettings, VideoSettings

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

__getattr__ = lazy_names(
    __name__,
    {
        "buffers": ("ReplayBuffer",),
        "build": ("build_pairs",),
        "dataset": ("PbrlLowdimDataset", "PreferencePairs", "load_pairs"),
        "report": ("write_report",),
        "settings": ("PairSettings", "VideoSettings"),
    },
)
