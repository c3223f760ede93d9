"""Writes checkpoints in the background, whole or not at all, and drops old ones only afterwards."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from robostage.core.errors import RobostageError
from robostage.core.files import atomic_file, atomic_folder
from robostage.train.checkpoint import STATE_FILE, WEIGHTS_FILE, saved_steps
from robostage.train.model.config import FROZEN_FILE
from robostage.train.model.weight_files import checksum, is_finite, require_disk_space, write_tensors
from robostage.train.training.run_folder import discard, drop_old_states


@dataclass(frozen=True)
class Snapshot:
    """Whole tensors in host memory, which training no longer changes. `frozen` is empty once it has been saved."""

    weights: dict[str, torch.Tensor]
    state: dict[str, torch.Tensor]
    frozen: dict[str, torch.Tensor]


class Saver:
    """`describe(folder, step)` writes a checkpoint's small files. `keep` is how many stay; 0 is all.

    `frozen_checksums` describes the run's file of frozen weights, and is empty until there is one.
    """

    def __init__(
        self, run_dir: Path, keep: int, describe: Callable[[Path, int], None], frozen_checksums: Mapping[str, int]
    ) -> None:
        self.frozen_checksums = frozen_checksums
        self._run_dir, self._keep, self._describe = run_dir, keep, describe
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def start(self, step: int, snapshot: Snapshot) -> None:
        self.wait()
        self._pending = self._thread.submit(self._write, step, snapshot)

    def wait(self) -> None:
        """Return once the save in progress is on disk, or raise what stopped it."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def describe_newest(self) -> str:
        steps = saved_steps(self._run_dir)
        return f"The checkpoint {self._run_dir / str(steps[-1])} is intact." if steps else "No step had been saved."

    def _write(self, step: int, snapshot: Snapshot) -> None:
        for name, tensor in (*snapshot.weights.items(), *snapshot.state.items()):
            if not is_finite(tensor):
                raise RobostageError(
                    f"At step {step}, {name} is not finite, so that step was not saved.",
                    "Earlier checkpoints are intact. Try a lower --lr-schedule.peak-lr.",
                )
        parts = (snapshot.weights, snapshot.state, snapshot.frozen)
        require_space(self._run_dir, sum(tensor.nbytes for tensors in parts for tensor in tensors.values()))
        if snapshot.frozen:
            with atomic_file(self._run_dir / FROZEN_FILE) as partial:
                write_tensors(partial, snapshot.frozen)
            self.frozen_checksums = {name: checksum(tensor) for name, tensor in snapshot.frozen.items()}
        with atomic_folder(self._run_dir / str(step)) as folder:
            write_tensors(folder / WEIGHTS_FILE, snapshot.weights, self.frozen_checksums)
            write_tensors(folder / STATE_FILE, snapshot.state)
            self._describe(folder, step)
        drop_old_states(self._run_dir)
        for old in saved_steps(self._run_dir)[: -self._keep] if self._keep else ():
            discard(self._run_dir / str(old))


def require_space(run_dir: Path, needed: int) -> None:
    remedy = "Free some space, lower --keep-checkpoints, or choose another --project-root. Nothing saved was touched."
    require_disk_space(run_dir, needed, remedy)


def space_for_run(weights: int, state: int, *, saved: int, to_save: int, keep: int) -> int:
    """The most bytes that `to_save` more checkpoints add at once: each is whole before an older one goes."""
    if not to_save:
        return 0
    most_weights = min(saved + to_save, max(keep, saved) + 1) if keep else saved + to_save
    most_states = min(saved + to_save, 2)
    return (most_weights - saved) * weights + (most_states - min(saved, 1)) * state
