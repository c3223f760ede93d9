"""The training loop. A step depends only on the weights, the seed and its own number, so resuming is exact.

The CPU queues steps without waiting for the device. It reads their losses only to log, to measure or to save.
"""

import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import torch

from robostage.core.errors import RobostageError
from robostage.core.progress import Progress
from robostage.train.configs import TrainConfig
from robostage.train.objectives.base import Rows
from robostage.train.training.learner import Learner
from robostage.train.training.metrics import Metrics
from robostage.train.training.ranks import Ranks
from robostage.train.training.run_folder import Claim
from robostage.train.training.saver import Saver
from robostage.train.training.signals import deferred_stop


class NonFiniteLossError(RobostageError):
    """Training diverged. Nothing was saved after that."""


@dataclass
class Loop:
    """`metrics` and `saver` write only on rank 0."""

    config: TrainConfig
    ranks: Ranks
    learner: Learner
    metrics: Metrics | None
    saver: Saver
    claim: Claim

    def run(self, batches: Iterable[Rows]) -> int:
        """Train on from the claimed step. Return 0 at the end, or the signal that stopped it; either way, saved."""
        config, ranks = self.config, self.ranks
        start, last, stop_signal = self.claim.start, config.num_train_steps, 0
        with (
            deferred_stop() as stop,
            Progress("Training", last, "steps", done=start, enabled=ranks.is_rank_0) as progress,
        ):
            if start == 0:
                self._measure_held_out(0)
            window, unread = _LogWindow(), []
            for step, batch in enumerate(batches, start + 1):
                window.waiting += window.lap()
                request = stop.number or signal.SIGHUP * ranks.orphaned
                unread.append(self.learner.train_step(batch, step))
                request, save_failed = ranks.largest([request, int(self.saver.failed)])
                stop_signal = 0 if step == last else request
                logs, measures, saves = (
                    step % interval == 0 or step == last
                    for interval in (config.log_interval, config.eval_interval, config.save_interval)
                )
                saves = saves or bool(stop_signal or save_failed)
                if logs or measures or saves:
                    window.steps += self._read(unread, step)
                    unread.clear()
                window.working += window.lap()
                progress.advance(note=f"loss {window.steps[-1]['loss']:.4f}" if window.steps else None)
                if logs:
                    learning_rate = config.lr_schedule.at(step - 1, last)
                    self._log(step, window.summary(config.batch_size) | {"learning_rate": learning_rate})
                    window = _LogWindow()
                if measures:
                    self._measure_held_out(step)
                if saves:
                    self._save(step)
                if stop_signal:
                    break
                window.lap()
            ranks.on_rank_0(self.saver.wait)
        return stop_signal

    def _read(self, results: list[torch.Tensor], newest_step: int) -> list[dict[str, float]]:
        """The mean losses and the gradient's norm of each step that `results` holds, or an error if one diverged."""
        table, names = torch.stack(results), ("loss", *self.learner.objective.weights)
        rows = torch.cat([self.ranks.sum(table[:, :-1].contiguous()), table[:, -1:]], dim=1).tolist()
        steps = []
        for step, (*sums, norm) in enumerate(rows, newest_step - len(rows) + 1):
            means = {name: total / self.config.batch_size for name, total in zip(names, sums, strict=True)}
            steps.append(means | {"grad_norm": norm})
            if not np.isfinite([*sums, norm]).all():
                self._diverged(step, steps[-1])
        return steps

    def _measure_held_out(self, step: int) -> None:
        """The loss of the EMA weights, on the same rows with the same noise each time."""
        ranks, learner, losses = self.ranks, self.learner, {}
        with learner.optimizer.ema_in_place():
            for name, group in learner.objective.held_out(ranks.rank, ranks.world_size):
                sums, rows = zip(*((learner.measure(batch)[0], len(batch)) for batch in group), strict=True)
                total = ranks.sum(torch.stack(sums).sum()).item()
                losses[f"held_out_loss/{name}"] = total / (sum(rows) * ranks.world_size)
        if not losses:
            return
        mean = float(np.mean(list(losses.values())))
        if not np.isfinite(mean):
            self._diverged(step, {"held_out_loss": mean})
        self._log(step, {"held_out_loss": mean, **losses})
        ranks.say(f"Step {step}: held-out loss {mean:.4f}")

    def _log(self, step: int, values: dict[str, float]) -> None:
        if self.metrics is not None:
            self.metrics.log(step, values)

    def _save(self, step: int) -> None:
        self.ranks.on_rank_0(self.saver.wait)  # so that host memory never holds two snapshots
        snapshot = self.learner.snapshot(with_frozen=self.ranks.on_rank_0(lambda: not self.saver.frozen_checksums))
        if self.ranks.is_rank_0:
            self.saver.start(step, snapshot)

    def _diverged(self, step: int, values: dict[str, float]) -> None:
        def report() -> NoReturn:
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

        self.ranks.on_rank_0(report)


@dataclass
class _LogWindow:
    """The steps since the last line of metrics, with the seconds spent waiting for batches and working on them."""

    steps: list[dict[str, float]] = field(default_factory=list)
    waiting: float = 0.0
    working: float = 0.0
    mark: float = field(default_factory=time.perf_counter)

    def lap(self) -> float:
        """Seconds since the previous call."""
        previous, self.mark = self.mark, time.perf_counter()
        return self.mark - previous

    def summary(self, batch_size: int) -> dict[str, float]:
        seconds = self.waiting + self.working
        means = {name: float(np.mean([values[name] for values in self.steps])) for name in self.steps[0]}
        rate = batch_size * len(self.steps) / seconds
        return means | {"samples_per_second": rate, "data_wait_share": self.waiting / seconds}
