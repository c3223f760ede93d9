"""How far a run has come."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from robostage.train.checkpoint import Checkpoint, read_metrics
from robostage.train.model.config import STAND_IN


@dataclass(frozen=True)
class RunResult:
    """`held_out_losses` is by step, and `stop_signal` is 0 unless a signal stopped the run before its end."""

    checkpoint: Checkpoint
    held_out_losses: dict[int, float]
    stop_signal: int = 0

    @classmethod
    def read(cls, run_dir: Path, stop_signal: int = 0) -> Self:
        lines = [line for line in read_metrics(run_dir) if "held_out_loss" in line]
        return cls(Checkpoint.open(run_dir), {int(line["step"]): line["held_out_loss"] for line in lines}, stop_signal)

    def describe(self) -> str:
        checkpoint, losses = self.checkpoint, self.held_out_losses
        if self.stop_signal:
            return f"Stopped, with step {checkpoint.step} saved in {checkpoint.path}. The same command continues."
        trend = " -> ".join(f"{losses[step]:.4f} at step {step}" for step in sorted(losses)[:: max(len(losses) - 1, 1)])
        stand_in = f" ({STAND_IN})" if checkpoint.stand_in else ""
        trend = trend or "not measured, since nothing is held out"
        return f"Held-out loss: {trend}\nCheckpoint: {checkpoint.path}{stand_in}"
