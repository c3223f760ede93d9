"""Writes checkpoints in the background, whole or not at all, and drops old ones only afterwards."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from robostage.core.errors import RobostageError
from robostage.core.files import atomic_folder
from robostage.train.checkpoint import STATE_FILE, WEIGHTS_FILE, saved_steps
from robostage.train.training.run_folder import discard


@dataclass(frozen=True)
class Snapshot:
    """Whole tensors in host memory, which training no longer touches."""

    weights: dict[str, torch.Tensor]
    state: dict[str, torch.Tensor]


class Saver:
    """`describe(folder, step)` writes a checkpoint's small files. `keep` is how many stay; 0 is all."""

    def __init__(self, run_dir: Path, keep: int, describe: Callable[[Path, int], None]) -> None:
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

    def drop_old_states(self) -> None:
        for step in saved_steps(self._run_dir)[:-1]:
            (self._run_dir / str(step) / STATE_FILE).unlink(missing_ok=True)

    def _write(self, step: int, snapshot: Snapshot) -> None:
        files = {WEIGHTS_FILE: snapshot.weights, STATE_FILE: snapshot.state}
        for name, tensor in (*snapshot.weights.items(), *snapshot.state.items()):
            if not tensor.isfinite().all():
                raise RobostageError(
                    f"At step {step}, {name} is not finite, so that step was not saved.",
                    "Earlier checkpoints are intact. Try a lower --lr-schedule.peak-lr.",
                )
        require_space(self._run_dir, sum(tensor.nbytes for tensors in files.values() for tensor in tensors.values()))
        with atomic_folder(self._run_dir / str(step)) as folder:
            for name, tensors in files.items():
                try:
                    save_file(tensors, folder / name, metadata={"format": "pt"})
                except SafetensorError as error:
                    raise RobostageError(
                        f"Step {step} could not be saved in {self._run_dir}: {error}.",
                        "Earlier checkpoints are intact. Check the disk, then run the same command again.",
                    ) from error
                # safetensors makes its files private, whatever the umask.
                (folder / name).chmod(folder.stat().st_mode & 0o666)
            self._describe(folder, step)
        self.drop_old_states()
        for old in saved_steps(self._run_dir)[: -self._keep] if self._keep else ():
            discard(self._run_dir / str(old))


def require_space(run_dir: Path, needed: int) -> None:
    free = shutil.disk_usage(run_dir).free
    if free < needed:
        raise RobostageError(
            f"The checkpoints in {run_dir} need {needed / 1e9:.3g} GB more, and its disk has {free / 1e9:.3g} GB free.",
            "Free some space, lower --keep-checkpoints, or choose another --project-root. Nothing saved was touched.",
        )


def space_for_run(weights: int, state: int, *, saved: int, to_save: int, keep: int) -> int:
    """The most bytes that `to_save` more checkpoints add at once: each is whole before an older one goes."""
    if not to_save:
        return 0
    most_weights = min(saved + to_save, max(keep, saved) + 1) if keep else saved + to_save
    most_states = min(saved + to_save, 2)
    return (most_weights - saved) * weights + (most_states - min(saved, 1)) * state
