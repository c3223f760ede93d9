"""Closed-loop evaluation and replay. The simulator and torch are imported only when they are used."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.evaluation.closed_loop import evaluate
    from robostage.train.evaluation.replay import ReplayResult, replay_dataset
    from robostage.train.evaluation.results import Evaluation
    from robostage.train.evaluation.scores import Outcome, Score, score
    from robostage.train.evaluation.settings import EvalSettings, ReplaySettings
else:
    __getattr__, __all__ = lazy_exports(__name__)
