"""Preference pairs for RL, labelled from rewards or from video alone."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.pbrl.dataset import PbrlLowdimDataset, PreferencePairs, load_pairs
    from robostage.pbrl.episodes.buffers import ReplayBuffer
    from robostage.pbrl.report.page import write_report
    from robostage.pbrl.saving.build import build_pairs
    from robostage.pbrl.settings import PairSettings, VideoSettings
else:
    __getattr__, __all__ = lazy_exports(__name__)
