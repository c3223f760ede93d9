"""lerobot's whole training step at LIBERO's shapes, set up as `lerobot-train` does it, over its settings."""

import gc
import itertools
from collections.abc import Iterator, Sequence

import torch
from lerobot.policies.pi05.configuration_pi05 import PI05Config

from benchmarks._pi05_reference import libero_batch, reference_losses
from benchmarks.gpu_check.job import Figures
from benchmarks.train_step import trainable_reference
from robostage.train import get_config
from robostage.train.model import Pi05Config
from robostage.train.training.bench import seconds_of
from tests.train.model.support import NARROW

# Cameras and tokens: those that our own step has, and openpi's, with a blank camera and a padded prompt.
_INPUTS = {"trimmed": (2, 32), "padded": (3, 200)}
_BATCH_SIZES = {"cuda": (64, 48, 32, 24, 16, 12, 8, 4, 2, 1), "cpu": (2,)}
_WARM_UPS, _TIMED_STEPS = 3, 5


class _Trainer:
    def __init__(self, config: Pi05Config, device: str) -> None:
        self._config, self._device, self.model = config, device, trainable_reference(config, device)
        self._preset = PI05Config(device=device).get_optimizer_preset()
        self._optimizer = self._preset.build(self.model.parameters())

    def samples_per_second(self, size: int, inputs: str) -> float | None:
        """None if a batch of `size` does not fit."""
        cameras, tokens = _INPUTS[inputs]
        batch = tuple(
            part.to(self._device) for part in libero_batch(self._config, size, cameras=cameras, tokens=tokens)
        )

        def steps(count: int) -> None:
            for _ in range(count):
                self._optimizer.zero_grad()
                with torch.autocast(self._device, torch.bfloat16, enabled=self._device == "cuda"):
                    loss = reference_losses(self.model, batch).mean()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._preset.grad_clip_norm)
                self._optimizer.step()

        gc.collect()
        torch.cuda.empty_cache()
        try:
            steps(_WARM_UPS)
            return size * _TIMED_STEPS / seconds_of(torch.device(self._device), lambda: steps(_TIMED_STEPS))
        except torch.OutOfMemoryError:
            return None

    def largest_batch(self, sizes: Sequence[int], inputs: str) -> tuple[int, float]:
        """The first of `sizes` that fits, and its samples a second."""
        for size in sizes:
            if rate := self.samples_per_second(size, inputs):
                return size, rate
        raise torch.OutOfMemoryError("lerobot's step fits at no batch size.")


def measure(
    device: str, compile_mode: str | None = None, checkpointing: Sequence[bool] = (False, True)
) -> Iterator[Figures]:
    """Each setting at the largest batch that fits. Only trimmed inputs, which are the quicker, are worth compiling."""
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    trainer = _Trainer(get_config("pi05_libero").model if device == "cuda" else NARROW, device)
    model, settings = trainer.model, []
    for inputs, recomputes in itertools.product(["trimmed"] if compile_mode else _INPUTS, checkpointing):
        (model.gradient_checkpointing_enable if recomputes else model.gradient_checkpointing_disable)()
        size, rate = trainer.largest_batch(_BATCH_SIZES[device], inputs)
        if compile_mode:
            # Each size would take minutes to compile, so the search starts from what fits eagerly.
            model.compile(mode=compile_mode, dynamic=False)
            size, rate = trainer.largest_batch([each for each in _BATCH_SIZES[device] if each <= size], inputs)
        settings.append({"inputs": inputs, "checkpointing": recomputes, "batch_size": size, "samples_per_second": rate})
        yield {"samples_per_second": max(each["samples_per_second"] for each in settings), "settings": settings}
