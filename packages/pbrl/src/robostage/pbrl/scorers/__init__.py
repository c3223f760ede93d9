"""Scorers: from the features of an episode and of expert references to the episode's progress.

A new one is a module with a `Scorer` subclass, and an entry in `SCORERS`, whose key is its value of `--scorer`.
"""

from robostage.pbrl.scorers.alignment import Dtw, TemporalOt
from robostage.pbrl.scorers.base import Features, Scorer, curves_on_threads, segment_scores
from robostage.pbrl.scorers.learned import LearnedScorer
from robostage.pbrl.scorers.orca import Orca
from robostage.pbrl.scorers.phases import PhaseScorer
from robostage.pbrl.scorers.progress import ProgressScorer

SCORERS: dict[str, type[Scorer]] = {
    "progress": ProgressScorer,
    "orca": Orca,
    "dtw": Dtw,
    "temporal_ot": TemporalOt,
    "progress_v1": PhaseScorer,
    "learned": LearnedScorer,
}

__all__ = ["SCORERS", "Features", "Scorer", "curves_on_threads", "segment_scores"]
