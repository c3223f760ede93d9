"""The policy that a run started from, for losses that compare with it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class Reference:
    """The starting values of the trained weights. The frozen ones never change, so the model's own serve.

    Switching LoRA's adapters off would not do: a run may continue earlier adapters, and it trains the projections too.
    Values are swapped in place, so DDP, FSDP and compiled layers go on seeing the tensors that they know.
    """

    def __init__(self, trained: Mapping[str, Tensor]) -> None:
        self._trained = trained
        self._starting = {name: weight.detach().clone() for name, weight in trained.items()}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the block the model is the starting policy, and records no gradients. FSDP must be resharded."""
        with torch.no_grad():
            self._swap()
            try:
                yield
            finally:
                self._swap()

    def state(self) -> dict[str, Tensor]:
        """Saved with the optimiser's state, so that resuming needs no base weights."""
        return {f"reference/{name}": weight for name, weight in self._starting.items()}

    def _swap(self) -> None:
        for name, weight in self._trained.items():
            held = weight.clone()
            weight.copy_(self._starting[name])
            self._starting[name].copy_(held)
