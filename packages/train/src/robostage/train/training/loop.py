"""The training loop. A step depends only on the weights, the seed and its own number, so resuming is exact.

The CPU queues steps without waiting for the device. It reads their losses only to log, to measure or to save.
"""

import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch

from robostage.core.errors import DatasetError, RobostageError
from robostage.core.progress import Progress
from robostage.train.configs import TrainConfig
from robostage.train.objectives.base import Rows
from robostage.train.training.learner import Learner
from robostage.train.training.metrics import Metrics
from robostage.train.training.ranks import Ranks
from robostage.train.training.run_folder import RunStart
from robostage.train.training.saver import Saver
from robostage.train.training.signals import StopRequest, deferred_stop


class NonFiniteLossError(RobostageError):
    """Training diverged. Nothing was saved after that."""


class _UnreadableDataError(Exception):
    """Raised on every rank at once, when any of them could not read its batch. It holds that rank's message."""


@dataclass
class Loop:
    """Only rank 0 has `metrics`."""

    config: TrainConfig
    ranks: Ranks
    learner: Learner
    metrics: Metrics | None
    saver: Saver
    start: RunStart

    def run(self, batches: Iterator[Rows]) -> int:
        """Train on from the starting step. Return 0 at the end, or the signal that stopped it; either way, saved."""
        self._step = self._saved = self.start.step
        self._unread: list[torch.Tensor] = []
        last = self.config.num_train_steps
        with (
            deferred_stop() as stop,
            Progress("Training", last, "steps", done=self._step, enabled=self.ranks.is_rank_0) as progress,
        ):
            try:
                stop_signal = self._train(batches, stop, progress)
            except _UnreadableDataError as unreadable:
                self._stop_for_data(str(unreadable))
            self.saver.wait()
        return stop_signal

    def _train(self, batches: Iterator[Rows], stop: StopRequest, progress: Progress) -> int:
        config, last = self.config, self.config.num_train_steps
        if self._step == 0:
            self._measure_held_out()
        window = _LogWindow()
        for step in range(self._step + 1, last + 1):
            batch, fault = _try_to_read(batches)
            window.waiting += window.lap()
            request = stop.number or (signal.SIGHUP if self.ranks.orphaned else 0)
            news = [request, int(self.saver.is_busy), int(self.saver.failed), len(fault)]
            request, saving, save_failed, unreadable = self.ranks.largest(news)
            if not (saving or save_failed):
                self.saver.join_shards()
            if unreadable:
                raise _UnreadableDataError(max(self.ranks.gather(fault)))
            self._unread.append(self.learner.train_step(batch, step))
            self._step = step
            logs, measures, saves = (
                step % interval == 0 or step == last
                for interval in (config.log_interval, config.eval_interval, config.save_interval)
            )
            saves = saves or bool(request or save_failed)
            if logs or measures or saves:
                window.steps += self._read()
            window.working += window.lap()
            progress.advance(note=f"loss {window.steps[-1]['loss']:.4f}" if window.steps else None)
            if logs:
                self._log(window.summary(config.batch_size) | {"learning_rate": config.lr_schedule.at(step - 1, last)})
                window = _LogWindow()
            if measures:
                self._measure_held_out()
            if saves:
                self._save()
            if request and step < last:
                return request
            window.lap()
        return 0

    def _stop_for_data(self, fault: str) -> NoReturn:
        if self._unread:
            self._read()  # steps that diverged must not be saved
        if self._step > self._saved:
            self._save()
        self.saver.wait()

        def report() -> NoReturn:
            raise DatasetError(
                f"Training stopped after step {self._step}. {self.saver.describe_newest()} {fault}\n",
                "Mend the file and run the same command again, or go on without its episode by adding "
                "--data.exclude-episodes and its number.",
            )

        self.ranks.on_rank_0(report)
        raise AssertionError("every rank gets rank 0's error")

    def _read(self) -> list[dict[str, float]]:
        """The mean losses and the gradient's norm of each step since the last read, or an error if one diverged."""
        table, names = torch.stack(self._unread), ("loss", *self.learner.objective.weights)
        self._unread.clear()
        rows = torch.cat([self.ranks.sum(table[:, :-1].contiguous()), table[:, -1:]], dim=1).tolist()
        steps = []
        for step, (*sums, norm) in enumerate(rows, self._step - len(rows) + 1):
            means = {name: total / self.config.batch_size for name, total in zip(names, sums, strict=True)}
            steps.append(means | {"grad_norm": norm})
            if not np.isfinite([*sums, norm]).all():
                self._diverged(step, steps[-1])
        return steps

    def _measure_held_out(self) -> None:
        """The loss of the EMA weights, on the same rows with the same noise each time."""
        ranks, learner, step, losses = self.ranks, self.learner, self._step, {}
        groups = iter(learner.objective.held_out(ranks.rank, ranks.world_size))
        with learner.optimizer.ema_in_place():
            while True:
                named, fault = _try_to_read((name, list(group)) for name, group in groups)
                if fault := max(ranks.gather(fault)):
                    raise _UnreadableDataError(fault)
                if named is None:
                    break
                name, group = named
                sums, rows = zip(*((learner.measure(batch)[0], len(batch)) for batch in group), strict=True)
                total = ranks.sum(torch.stack(sums).sum()).item()
                losses[f"held_out_loss/{name}"] = total / (sum(rows) * ranks.world_size)
        if not losses:
            return
        mean = float(np.mean(list(losses.values())))
        if not np.isfinite(mean):
            self._diverged(step, {"held_out_loss": mean})
        self._log({"held_out_loss": mean, **losses})
        ranks.say(f"Step {step}: held-out loss {mean:.4f}")

    def _log(self, values: dict[str, float]) -> None:
        if self.metrics is not None:
            self.metrics.log(self._step, values)

    def _save(self) -> None:
        self.saver.start(self._step, self.learner.snapshot)
        self._saved = self._step

    def _diverged(self, step: int, values: dict[str, float]) -> None:
        self.saver.wait()

        def report() -> NoReturn:
            shown = ", ".join(f"{name} {value:g}" for name, value in values.items())
            error = NonFiniteLossError(
                f"Training stopped at step {step}, where the loss or its gradient is not finite ({shown}). "
                f"{self.saver.describe_newest()}",
                "Resuming is likely to repeat it. Start a run of another name with a lower --lr-schedule.peak-lr; "
                "--pytorch-weight-path can name a checkpoint of this one.",
            )
            self.start.refuse_restarts(str(error))
            raise error

        self.ranks.on_rank_0(report)


def _try_to_read(items: Iterator[Any]) -> tuple[Any, str]:
    """The next item, which is None at the end, and what stopped it from being read, if anything did."""
    try:
        return next(items, None), ""
    except (DatasetError, OSError) as error:
        return None, str(error) or repr(error)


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
