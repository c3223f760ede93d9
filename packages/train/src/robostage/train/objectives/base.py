"""The interface between the trainer and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from robostage.train.configs import TrainConfig
from robostage.train.data import Loader
from robostage.train.model import BaseWeights

HELD_OUT_STEP = 0  # training counts from 1, so no training step has this one's noise


class Rows(Protocol):
    """A batch that the trainer can cut into micro-batches."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice) -> Self: ...


def step_generator(seed: int, step: int) -> torch.Generator:
    """Random numbers that depend on the seed and the step alone, as exact resuming needs."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))


class Objective[Batch: Rows](ABC):
    """Draws batches, and turns each into named losses. The trainer minimises their weighted sum, and logs each."""

    needs_reference: ClassVar[bool] = False
    """Whether each micro-batch goes through `with_reference` first."""

    def __init__(self, config: TrainConfig, loader: Loader) -> None:
        self.config, self.loader = config, loader

    def identity(self) -> dict[str, Any]:
        """Digests of any inputs of its own, which a resumed run must find unchanged."""
        return {}

    def notes(self) -> list[str]:
        """What the user should know of those inputs."""
        return []

    def check_base(self, base: BaseWeights | None) -> None:  # noqa: B027
        """Raise if the run should not start from these weights."""

    def with_reference(self, starting_policy: nn.Module, batch: Batch) -> Batch:
        """`batch` with whatever `losses` needs of the policy that the run started from."""
        return batch

    @property
    @abstractmethod
    def weights(self) -> Mapping[str, float]:
        """The weight of each name that `losses` gives. One with a weight of 0 is only logged."""

    @abstractmethod
    def batch(self, step: int, rank: int, world_size: int) -> Batch:
        """This rank's equal share of the batch of `step`, which counts from 1. Loader threads call this.

        The whole batch, with its noise, must depend only on the seed and the step, and not on the number of ranks.
        """

    @abstractmethod
    def held_out(self, rank: int, world_size: int) -> Iterable[tuple[str, Iterable[Batch]]]:
        """Named groups of held-out batches. They are the same on every call, and of the same sizes on every rank."""

    @abstractmethod
    def losses(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        """Each loss of each row. Call `model` once, since DDP or FSDP may wrap it, and never read the device."""
