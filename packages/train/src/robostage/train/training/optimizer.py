"""AdamW, gradient clipping and the EMA of the weights, on whole tensors or on FSDP's shards."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from robostage.train.configs import TrainConfig
from robostage.train.training.shards import local_part

_MOMENTS = ("exp_avg", "exp_avg_sq")
# bf16 weights are widened for the EMA this many tensors at a time, which bounds the copies' memory.
_WIDENED_AT_ONCE = 32


def ema_weight(decay: float, step: int) -> float:
    """The share of the EMA that the weights after `step` updates take.

    Early on it is larger than 1 - `decay`, or a short run's EMA would be mostly its starting point.
    """
    return max(1 - decay, 9 / (9 + step))


class Optimizer:
    """All its state is allocated at once, so that a trial step finds the memory that training will have.

    With `fused`, an update is a few kernels for all the weights together.
    """

    def __init__(self, weights: Mapping[str, Tensor], config: TrainConfig, *, fused: bool = True) -> None:
        self.weights, self._config, self._fused = dict(weights), config, fused
        adamw = config.optimizer
        # One kernel cannot take both shards and whole tensors.
        self._sharded = [weight for weight in self.weights.values() if isinstance(weight, DTensor)]
        self._whole = [weight for weight in self.weights.values() if not isinstance(weight, DTensor)]
        self._adamw = torch.optim.AdamW(
            [{"params": group} for group in (self._sharded, self._whole) if group],
            betas=(adamw.b1, adamw.b2),
            eps=adamw.eps,
            weight_decay=adamw.weight_decay,
            fused=fused,
            foreach=False,
        )
        for weight in self.weights.values():
            step = torch.zeros((), device=weight.device if fused else "cpu")
            self._adamw.state[weight] = {"step": step, **{moment: torch.zeros_like(weight) for moment in _MOMENTS}}
        # Always float32: in bf16, a thousandth of a small change rounds to nothing.
        self.ema = {
            name: weight.detach().to(torch.float32, copy=True)
            for name, weight in self.weights.items()
            if config.ema_decay is not None
        }

    def gradients(self, *, sharded: bool) -> list[Tensor]:
        """This rank's part of the gradients that FSDP shards, or else those that every rank holds whole."""
        weights = self._sharded if sharded else self._whole
        return [local_part(weight.grad) for weight in weights if weight.grad is not None]

    def clear_gradients(self) -> None:
        self._adamw.zero_grad()

    @torch.no_grad()
    def update(self, step: int, learning_rate: float, gradient_norm: Tensor) -> None:
        """Clip the gradients, whose norm is given, and apply them. That makes `step` updates in all."""
        scale = (self._config.optimizer.clip_gradient_norm / (gradient_norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(self.gradients(sharded=True) + self.gradients(sharded=False), scale)
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        self._adamw.step()
        self.clear_gradients()
        if self._config.ema_decay is None:
            return
        at_once = len(self.ema) if self._config.precision != "bfloat16" else _WIDENED_AT_ONCE
        for names in itertools.batched(self.ema, at_once if self._fused else 1):
            torch._foreach_lerp_(
                [local_part(self.ema[name]) for name in names],
                [local_part(self.weights[name]).float() for name in names],
                ema_weight(self._config.ema_decay, step),
            )

    @contextmanager
    def ema_in_place(self) -> Iterator[None]:
        """Within the block the model has the weights that a checkpoint would give."""
        with torch.no_grad():
            # Gradients are freed between steps, so these copies fit in their memory.
            live = {name: self.weights[name].clone() for name in self.ema}
            for name, ema in self.ema.items():
                self.weights[name].copy_(ema)
            try:
                yield
            finally:
                for name, weight in live.items():
                    self.weights[name].copy_(weight)

    def state(self) -> dict[str, Tensor]:
        """What resuming needs besides the weights to use: AdamW's moments, and the live weights behind an EMA."""
        state = {f"weights/{name}": self.weights[name] for name in self.ema}
        for name, weight in self.weights.items():
            state |= {f"{moment}/{name}": self._adamw.state[weight][moment] for moment in _MOMENTS}
        return state

    def set_step(self, step: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(step)
