"""Running the VAE's encoder on a device, with half precision and compilation where they keep it accurate."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn

from robostage.core.errors import RobostageError
from robostage.core.progress import say
from robostage.preprocess.encoding.vae import Vae, split_moments

MAX_HALF_ERROR = 0.01

type Network = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Speedups:
    """Which speed-ups to try. Each is dropped, with a notice, if it fails on the first batch."""

    half: bool = False
    compile: bool = False


class _Moments(nn.Module):
    """uint8 frames (B, H, W, 3) to the posterior's mean and log-variance, float32 (B, 8, H/8, W/8)."""

    def __init__(self, vae: Vae) -> None:
        super().__init__()
        self.encoder, self.quant_conv = vae.model.encoder, vae.model.quant_conv

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        pixels = frames.float().div_(127.5).sub_(1).permute(0, 3, 1, 2)  # a channels-last view, not a copy
        return self.quant_conv(self.encoder(pixels.to(self.quant_conv.weight.dtype))).float().contiguous()


def posterior_error(moments: np.ndarray, reference: np.ndarray) -> float:
    """The expected relative error, by norm, of latents sampled from `moments` with the reference's noise."""
    ours, exact = np.stack(split_moments(moments)), np.stack(split_moments(reference))
    return float(np.linalg.norm(ours - exact) / max(float(np.linalg.norm(exact)), 1e-30))


def _out_of_memory(error: BaseException | None) -> bool:
    # torch.compile wraps an out-of-memory error in its own, so the causes are searched too.
    while isinstance(error, Exception):
        if isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error):
            return True
        error = error.__cause__ or error.__context__
    return False


class Encoder:
    """Encodes batches of frames. It tries its speed-ups on the first, and halves its batch whenever memory runs out."""

    def __init__(self, vae: Vae, device: torch.device, batch_size: int, speedups: Speedups | None = None) -> None:
        self.device = device
        self.batch_size = batch_size
        self.half = self.compiled = False
        self._untried = speedups
        self._exact = _Moments(vae).to(device)
        if device.type == "cuda":
            self._exact.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network: Network = self._exact

    @property
    def asynchronous(self) -> bool:
        """Whether `start` returns before the work is done."""
        return self.device.type == "cuda"

    def encode(self, frames: np.ndarray) -> np.ndarray:
        return self.start([frames])()

    def start(self, chunks: Sequence[np.ndarray]) -> Callable[[], np.ndarray]:
        """Queue the frames of `chunks` as one batch. The function returned waits for their moments."""
        shape = (sum(map(len, chunks)), *chunks[0].shape[1:])
        frames = torch.empty(shape, dtype=torch.uint8, pin_memory=self.asynchronous)
        np.concatenate(chunks, out=frames.numpy())
        if self._untried is not None:
            speedups, self._untried = self._untried, None
            self._tune(speedups, frames)
        fetch = self._launch(self._network, frames, padded=self.compiled)

        def result() -> np.ndarray:
            moments = fetch()
            if self.half and not np.isfinite(moments).all():
                say("A batch overflowed in half precision, and was encoded again in float32.")
                return self._in_float32(frames)
            return moments

        return result

    def _in_float32(self, frames: torch.Tensor) -> np.ndarray:
        """Encode a quarter of a batch at a time, since a batch that fits in half precision may not fit in float32."""
        quarters = frames.split(max(1, self.batch_size // 4))
        return np.concatenate([self._launch(self._exact, quarter, padded=False)() for quarter in quarters])

    def _tune(self, speedups: Speedups, frames: torch.Tensor) -> None:
        if not (speedups.half or speedups.compile):
            return
        reference = self._in_float32(frames)
        if speedups.half:
            half = copy.deepcopy(self._exact).half()
            self.half = self._use_if_close("half precision", half, frames, reference, padded=False)
        if speedups.compile:
            say("Compiling the encoder; --no-compile skips this.")
            try:
                compiled = torch.compile(self._network, dynamic=False)
                self.compiled = self._use_if_close("the compiled encoder", compiled, frames, reference, padded=True)
            except RobostageError:
                raise
            except Exception as error:  # no C compiler, an old GPU, a fault in Triton: none need stop the run
                say(f"Not using the compiled encoder: {str(error).strip().partition('\n')[0]}")

    def _use_if_close(self, name: str, network: Network, frames: torch.Tensor, exact: np.ndarray, padded: bool) -> bool:
        error = posterior_error(self._launch(network, frames, padded=padded)(), exact)
        if error <= MAX_HALF_ERROR:  # false for NaN too
            self._network = network
            say(f"Using {name}: its first batch differs from plain float32 by {error:.2%}.")
            return True
        say(f"Not using {name}: its first batch differs from plain float32 by {error:.2%}, over {MAX_HALF_ERROR:.0%}.")
        return False

    @torch.no_grad()
    def _launch(self, network: Network, frames: torch.Tensor, *, padded: bool) -> Callable[[], np.ndarray]:
        parts, done = [], 0
        while done < len(frames):
            batch = frames[done : done + self.batch_size]
            try:
                parts.append(self._forward(network, batch, self.batch_size if padded else len(batch)))
                done += len(batch)
                continue
            except Exception as error:
                if not _out_of_memory(error):
                    raise
            # Not inside `except`, where the traceback would keep the failed batch's tensors in memory.
            self._shrink(self.batch_size if padded else len(batch))
        moments = parts[0] if len(parts) == 1 else torch.cat(parts)
        if not self.asynchronous:
            return moments.cpu().numpy
        host = torch.empty(moments.shape, dtype=moments.dtype, pin_memory=True).copy_(moments, non_blocking=True)
        copied = torch.cuda.Event(blocking=True)  # waits without spinning, which leaves the core to decoding
        copied.record(torch.cuda.current_stream(self.device))

        def fetch() -> np.ndarray:
            copied.synchronize()
            return host.numpy()

        return fetch

    def _forward(self, network: Network, batch: torch.Tensor, size: int) -> torch.Tensor:
        frames = batch.to(self.device, non_blocking=self.asynchronous)
        if size > len(batch):  # pad, since another batch size would be compiled again
            frames = torch.cat([frames, frames.new_zeros(size - len(batch), *frames.shape[1:])])
        return network(frames)[: len(batch)]

    def _shrink(self, failed: int) -> None:
        if failed == 1:
            raise RobostageError(
                f"{self.device} ran out of memory encoding a single frame.", "Free its memory, or use another --device."
            )
        self.batch_size = failed // 2
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        say(f"{self.device} ran out of memory; going on with batches of {self.batch_size}.")
