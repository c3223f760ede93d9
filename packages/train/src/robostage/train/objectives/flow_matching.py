"""Cloning the demonstrations' actions by flow matching."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from robostage.core.robot.speeds import AUTO, Auto, Speed
from robostage.train.data.samples import Sample
from robostage.train.model import FlowNoise, Observation, Targets
from robostage.train.objectives.base import HELD_OUT_STEP, Objective, step_generator


@dataclass(frozen=True)
class FlowBatch:
    observation: Observation
    targets: Targets
    noise: FlowNoise

    def __len__(self) -> int:
        return len(self.noise.time)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.observation[rows], self.targets[rows], self.noise[rows])


def mean_over_chunks(loss: Tensor) -> Tensor:
    """A row has a chunk for each of its noises, and with a shared prefix for each speed too."""
    return loss.reshape(len(loss), -1).mean(dim=1)


class FlowMatching(Objective[FlowBatch]):
    @property
    def weights(self) -> Mapping[str, float]:
        return {"action_loss": self.config.action_loss_weight}

    def batch(self, step: int, rank: int, world_size: int) -> FlowBatch:
        batch = self.loader.batch(step - 1, rank, world_size)
        noise = self._noise(batch.observation.speed.shape, step, rank, world_size)
        return FlowBatch(batch.observation, batch.targets, noise)

    def held_out(self, rank: int, world_size: int) -> Iterator[tuple[str, list[FlowBatch]]]:
        speeds: list[Speed] = [*self.config.eval_speeds, *self.config.data.automatic_speeds]
        for speed in speeds if self.loader.split.held_out else ():
            loaded = list(self.loader.held_out(speed, self.config.eval_samples, rank=rank, world=world_size))
            noise = self._noise([sum(len(batch.samples) for batch in loaded)], HELD_OUT_STEP, rank, world_size)
            batches = []
            for batch in loaded:
                batches.append(FlowBatch(batch.observation, batch.targets, noise[: len(batch.samples)]))
                noise = noise[len(batch.samples) :]
            yield AUTO if isinstance(speed, Auto) else f"{speed:g}", batches

    def losses(self, model: nn.Module, batch: FlowBatch) -> Mapping[str, Tensor]:
        return {"action_loss": mean_over_chunks(model(batch.observation, batch.targets, batch.noise).actions)}

    def _noise(self, shape: Sequence[int], step: int, rank: int, world_size: int) -> FlowNoise:
        """This rank's rows of noise that is drawn for all ranks, so that the number of ranks changes nothing."""
        rows, *speeds = shape
        config, generator = self.config, step_generator(self.config.seed, step)
        # Held-out loss has one noise a frame, so that it can be compared between runs.
        copies = 1 if step == HELD_OUT_STEP else config.noises_per_prefix
        noise = FlowNoise.draw(config.model, (rows * world_size, *speeds), generator, copies=copies)
        return noise[rank * rows : (rank + 1) * rows]


class FlowMatchingOnOwnSamples(FlowMatching):
    """For an objective that differs only in what it draws."""

    @abstractmethod
    def sample(self, position: int) -> Sample:
        """The sample at this place in the whole run's sequence."""

    def batch(self, step: int, rank: int, world_size: int) -> FlowBatch:
        share = self.config.batch_size // world_size
        first = (step - 1) * self.config.batch_size + rank * share
        batch = self.loader.collate([self.sample(position) for position in range(first, first + share)])
        return FlowBatch(batch.observation, batch.targets, self._noise([share], step, rank, world_size))


OBJECTIVE = FlowMatching
