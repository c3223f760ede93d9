"""The training loop. A step depends only on the weights, the seed and its own number, so resuming is exact."""

import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from robostage.core.errors import RobostageError
from robostage.core.progress import Progress
from robostage.train.configs import TrainConfig
from robostage.train.data import Batch, Loader
from robostage.train.model import FlowNoise
from robostage.train.training.learner import LOSS_NAMES, Learner
from robostage.train.training.metrics import Metrics
from robostage.train.training.run_folder import Claim
from robostage.train.training.saver import Saver
from robostage.train.training.signals import deferred_stop
from robostage.train.training.world import World

_HELD_OUT_STEP = 0  # training counts from 1, which leaves this step's noise free


class NonFiniteLossError(RobostageError):
    """Training diverged. The step was not applied, and nothing was saved after it."""


def batch_noise(config: TrainConfig, shape: Sequence[int], step: int) -> FlowNoise:
    seed = int(np.random.SeedSequence([config.seed, step]).generate_state(1)[0])
    return FlowNoise.draw(config.model, shape, torch.Generator().manual_seed(seed))


@dataclass
class Loop:
    """`metrics` and `saver` write only in the lead process."""

    config: TrainConfig
    world: World
    learner: Learner
    loader: Loader
    metrics: Metrics | None
    saver: Saver
    claim: Claim

    def run(self, batches: Iterable[Batch]) -> int:
        """Train on from the claimed step. Return 0 at the end, or the signal that stopped it; either way, saved."""
        config, world, learner = self.config, self.world, self.learner
        start, last, stop_signal = self.claim.start, config.num_train_steps, 0
        with (
            deferred_stop() as stop,
            Progress("Training", last, "steps", done=start, enabled=world.is_lead) as progress,
        ):
            if start == 0:
                self._measure_held_out(0)
            window = _Window()
            for step, batch in enumerate(batches, start + 1):
                window.end_wait()
                noise = self._noise(batch.observation.speed.shape, step)
                losses = learner.backward(batch.observation, batch.targets, noise)
                norm = learner.clip_gradients()
                request = stop.number or signal.SIGHUP * world.orphaned
                means, requested, save_failed = self._share(losses, request)
                values = means | {"grad_norm": norm.item()}
                if not np.isfinite(list(values.values())).all():
                    self._diverged(step, values)
                learning_rate = config.lr_schedule.at(step - 1, last)
                learner.update(step, learning_rate)

                window.add(values)
                progress.advance(note=f"loss {values['loss']:.4f}")
                stop_signal = 0 if step == last else requested
                if step % config.log_interval == 0 or step == last:
                    self._log(step, window.summary(config.batch_size) | {"learning_rate": learning_rate})
                    window = _Window()
                if step % config.eval_interval == 0 or step == last:
                    self._measure_held_out(step)
                if step % config.save_interval == 0 or step == last or stop_signal or save_failed:
                    self._save(step)
                if stop_signal:
                    break
                window.begin_wait()
            world.on_lead(self.saver.wait)
        return stop_signal

    def _share(self, losses: torch.Tensor, request: int) -> tuple[dict[str, float], int, bool]:
        """One exchange a step: the batch's mean losses, any process's request to stop, and whether a save failed."""
        flags = losses.new_tensor([request > 0, request, self.saver.failed])
        *sums, asking, numbers, failed = self.world.sum(torch.cat([losses, flags])).tolist()
        names = LOSS_NAMES if self.config.model.track_head_dim else LOSS_NAMES[:-1]
        means = {name: total / self.config.batch_size for name, total in zip(names, sums, strict=False)}
        return means, round(numbers / max(asking, 1)), failed > 0

    def _noise(self, shape: Sequence[int], step: int) -> FlowNoise:
        """This process's `shape` of noise that is drawn for all, so that the split between them changes nothing."""
        rows, *speeds = shape
        noise = batch_noise(self.config, (rows * self.world.size, *speeds), step)
        return noise[self.world.rank * rows : (self.world.rank + 1) * rows]

    def _held_out_loss(self, speed: float) -> float:
        world, done, sums = self.world, 0, []
        batches = list(self.loader.held_out(speed, self.config.eval_samples, rank=world.rank, world=world.size))
        noise = self._noise([sum(len(batch.samples) for batch in batches)], _HELD_OUT_STEP)
        for batch in batches:
            rows = slice(done, done + len(batch.samples))
            sums.append(self.learner.measure(batch.observation, batch.targets, noise[rows])[0])
            done = rows.stop
        return world.sum(torch.stack(sums).sum()).item() / (done * world.size)

    def _measure_held_out(self, step: int) -> None:
        """The loss of the averaged weights, on the same frames with the same noise each time."""
        if not self.loader.split.held_out:
            return
        with self.learner.averaged():
            by_speed = {f"held_out_loss/{speed:g}": self._held_out_loss(speed) for speed in self.config.eval_speeds}
        mean = float(np.mean(list(by_speed.values())))
        if not np.isfinite(mean):
            self._diverged(step, {"held_out_loss": mean})
        self._log(step, {"held_out_loss": mean, **by_speed})
        self.world.say(f"Step {step}: held-out loss {mean:.4f}")

    def _log(self, step: int, values: dict[str, float]) -> None:
        if self.metrics is not None:
            self.metrics.log(step, values)

    def _save(self, step: int) -> None:
        self.world.on_lead(self.saver.wait)  # so that host memory never holds two snapshots
        snapshot = self.learner.snapshot()
        if self.world.is_lead:
            self.saver.start(step, snapshot)

    def _diverged(self, step: int, values: dict[str, float]) -> None:
        def report() -> None:
            self.saver.wait()
            shown = ", ".join(f"{name} {value:g}" for name, value in values.items())
            error = NonFiniteLossError(
                f"Training stopped at step {step}, where the loss or its gradient is not finite ({shown}). "
                f"{self.saver.describe_newest()}",
                "Resuming is likely to repeat it. Start a run of another name with a lower --lr-schedule.peak-lr; "
                "--pytorch-weight-path can name a checkpoint of this one.",
            )
            self.claim.refuse_restarts(str(error))
            raise error

        self.world.on_lead(report)


@dataclass
class _Window:
    """The steps since the last line of metrics. Its clock leaves out held-out measurements and saves."""

    steps: list[dict[str, float]] = field(default_factory=list)
    waiting: float = 0.0
    working: float = 0.0
    mark: float = field(default_factory=time.perf_counter)

    def _lap(self) -> float:
        previous, self.mark = self.mark, time.perf_counter()
        return self.mark - previous

    def begin_wait(self) -> None:
        self._lap()

    def end_wait(self) -> None:
        self.waiting += self._lap()

    def add(self, values: dict[str, float]) -> None:
        self.working += self._lap()
        self.steps.append(values)

    def summary(self, batch_size: int) -> dict[str, float]:
        seconds = self.waiting + self.working
        means = {name: float(np.mean([values[name] for values in self.steps])) for name in self.steps[0]}
        rate = batch_size * len(self.steps) / seconds
        return means | {"samples_per_second": rate, "data_wait_share": self.waiting / seconds}
