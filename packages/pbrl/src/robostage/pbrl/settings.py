"""How pairs are drawn, labelled and kept. Importing this is cheap."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from robostage.core.errors import SettingsError, choices_hint

SCORERS = ("progress", "orca", "dtw", "temporal_ot")
TARGETS = ("gain", "level")
NAMED_ENCODERS = ("imagenet_resnet18", "r3m_resnet18", "vip_resnet50", "liv_resnet50")
TIMM_PREFIX = "timm:"
DEFAULT_KEEP = 0.5
PUBLISHED_MARGIN = 0.6
MAX_QUERIES = 10_000_000


@dataclass(frozen=True)
class PairSettings:
    """Which pairs are drawn, and which of them are kept.

    `keep` is a share of the drawn pairs, the clearest first; `seg_margin` is a gap that a pair must exceed. With
    neither, true votes keep every pair and votes from video keep half.
    """

    sequence_length: int = 32
    num_queries: int = 5000
    gamma: float = 0.999
    seed: int = 42
    val_ratio_data1: float = 0.0
    val_ratio_data2: float = 0.0
    same_task: bool = True
    keep: float | None = None
    seg_margin: float | None = None
    min_progress: float | None = None

    def __post_init__(self) -> None:
        _require_count("sequence_length", self.sequence_length)
        _require_count("num_queries", self.num_queries)
        _require("num_queries", self.num_queries, self.num_queries <= MAX_QUERIES, f"at most {MAX_QUERIES:,}")
        _require("gamma", self.gamma, 0 <= self.gamma <= 1, "from 0 to 1")
        for name in ("val_ratio_data1", "val_ratio_data2"):
            _require(name, getattr(self, name), 0 <= getattr(self, name) <= 1, "a share from 0 to 1")
        _require("keep", self.keep, self.keep is None or 0 < self.keep <= 1, "a share above 0 and at most 1")
        margin, floor = self.seg_margin, self.min_progress
        _require("seg_margin", margin, margin is None or 0 <= margin < math.inf, "0 or more")
        _require("min_progress", floor, floor is None or math.isfinite(floor), "a finite number")
        if self.keep is not None and margin is not None:
            raise SettingsError("keep and seg_margin are two ways to choose the pairs.", "Give only one of them.")


@dataclass(frozen=True)
class VideoSettings:
    """How votes are made from video. `device` and `cache_dir` say where, and do not change the labels."""

    scorer: str = "progress"
    target: str = "gain"
    feature_extractor: str = "r3m_resnet18"
    encoder_weights: str | Path | None = None
    camera: str | None = None
    context_num: int = 3
    n_demos_for_preference: int = 10
    published: bool = False
    device: str = "auto"
    cache_dir: str | Path | None = None

    def __post_init__(self) -> None:
        _require_choice("scorer", self.scorer, SCORERS)
        _require_choice("target", self.target, TARGETS)
        if not self.feature_extractor.startswith(TIMM_PREFIX):
            _require_choice("feature_extractor", self.feature_extractor, (*NAMED_ENCODERS, f"{TIMM_PREFIX}<name>"))
        _require_count("context_num", self.context_num)
        _require_count("n_demos_for_preference", self.n_demos_for_preference)


def _require(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise SettingsError(f"{name} is {value!r}.", f"It must be {wanted}.")


def _require_count(name: str, value: int) -> None:
    _require(name, value, hasattr(value, "__index__") and operator.index(value) >= 1, "a whole number, 1 or more")


def _require_choice(name: str, value: str, known: Sequence[str]) -> None:
    if value not in known:
        raise SettingsError(f"There is no {name} {value!r}.", choices_hint(str(value), known))
