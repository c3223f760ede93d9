"""Closed-loop evaluation and open-loop replay. The simulator and torch are imported only when they are used."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names
from robostage.train.evaluation.settings import EvalSettings, ReplaySettings

if TYPE_CHECKING:
    from robostage.train.evaluation.closed_loop import evaluate
    from robostage.train.evaluation.replay import ReplayResult, replay_dataset
    from robostage.train.evaluation.results import Evaluation
    from robostage.train.evaluation.scores import Outcome, Score, score

__all__ = [
    "EvalSettings",
    "Evaluation",
    "Outcome",
    "ReplayResult",
    "ReplaySettings",
    "Score",
    "evaluate",
    "replay_dataset",
    "score",
]

__getattr__ = lazy_names(
    __name__,
    {
        "closed_loop": ("evaluate",),
        "replay": ("ReplayResult", "replay_dataset"),
        "results": ("Evaluation",),
        "scores": ("Outcome", "Score", "score"),
    },
)
