"""Flow matching on the preferred segment of each pair, with some of the demonstrations mixed in."""

from typing import Any

import numpy as np

from robostage.train.configs import TrainConfig
from robostage.train.data import Loader
from robostage.train.data.samples import Sample
from robostage.train.model import BaseWeights
from robostage.train.objectives.flow_matching import FlowMatchingOnOwnSamples
from robostage.train.objectives.pairs import Pairs
from robostage.train.rollouts.dataset import require_same_statistics

_STREAM = 11  # keeps these draws apart from the loader's, which have the same seed


class CloneWinners(FlowMatchingOnOwnSamples):
    """A segment counts once for each pair that it wins. Held-out loss is that of the demonstrations."""

    def __init__(self, config: TrainConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        self.pairs = Pairs(config, loader)

    def identity(self) -> dict[str, Any]:
        return self.pairs.identity()

    def notes(self) -> list[str]:
        return self.pairs.notes

    def check_base(self, base: BaseWeights | None) -> None:
        require_same_statistics(base, self.loader)

    def sample(self, position: int) -> Sample:
        rng = np.random.default_rng([self.config.seed, _STREAM, position])
        if rng.random() < self.config.pairs.demonstration_share:
            return self.loader.training_sample(position)
        winner = self.pairs.training[rng.integers(len(self.pairs.training))].winner
        return winner.sample(int(rng.integers(winner.start, winner.end)), self.pairs.draw_speed(rng), rng)


OBJECTIVE = CloneWinners
