"""Closed-loop evaluation and open-loop replay. The simulator and torch are imported only when they are used."""

from robostage.train.evaluation.closed_loop import evaluate
from robostage.train.evaluation.replay import ReplayResult, replay_dataset
from robostage.train.evaluation.results import Evaluation
from robostage.train.evaluation.scores import Outcome, Score, score
from robostage.train.evaluation.settings import EvalSettings, ReplaySettings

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
