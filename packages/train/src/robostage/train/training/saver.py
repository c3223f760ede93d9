"""Writes checkpoints in the background, whole or not at all, and drops old ones only afterwards.

Under FSDP each rank writes its own shards to a hidden folder. Once all have, rank 0 joins the weights from the disk and
makes the checkpoint. No tensor passes between the ranks, and training goes on throughout.
"""

import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from robostage.core.errors import RobostageError
from robostage.core.files import atomic_file, atomic_folder
from robostage.train.checkpoint import STATE_FILE, saved_steps
from robostage.train.checkpoint.files import shard_file, shard_files
from robostage.train.model.config import FROZEN_FILE, WEIGHTS_FILE
from robostage.train.model.weight_files import checksum, is_finite, require_disk_space, write_tensors
from robostage.train.training.ranks import Ranks
from robostage.train.training.run_folder import discard, drop_old_states
from robostage.train.training.shards import join

type Tensors = dict[str, torch.Tensor]

_SHARDS_FOLDER = ".partial-shards"


@dataclass(frozen=True)
class Snapshot:
    """One rank's tensors in host memory, which training no longer changes. `frozen` is empty once it has been saved."""

    weights: Tensors
    state: Tensors
    frozen: Tensors


class Saver:
    """Every rank has one, and calls the same methods in the same order. The first `shards` ranks write.

    `describe(folder, step)` writes a checkpoint's small files. `keep` is how many stay; 0 is all. `frozen_checksums`
    describes the run's file of frozen weights, and is empty until there is one.
    """

    def __init__(
        self,
        run_dir: Path,
        ranks: Ranks,
        shards: int,
        keep: int,
        describe: Callable[[Path, int], None],
        frozen_checksums: Mapping[str, int],
    ) -> None:
        self.frozen_checksums = frozen_checksums
        self._run_dir, self._ranks, self._shards, self._keep, self._describe = run_dir, ranks, shards, keep, describe
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._step_in_shards: int | None = None

    def close(self) -> None:
        self._thread.shutdown()

    @property
    def is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def start(self, step: int, take_snapshot: Callable[..., Snapshot]) -> None:
        self.wait()  # so that host memory never holds two snapshots
        snapshot = take_snapshot(with_frozen=self._ranks.on_rank_0(lambda: not self.frozen_checksums))
        if self._shards > 1:
            self._step_in_shards = step
        if self._ranks.rank < self._shards:
            self._pending = self._thread.submit(self._write, step, snapshot)

    def join_shards(self) -> None:
        """Make a checkpoint of any shards that are waiting. No rank may be busy with them, or have failed."""
        step, self._step_in_shards = self._step_in_shards, None
        if step is not None and self._ranks.is_rank_0:
            self._pending = self._thread.submit(self._join, step)

    def wait(self) -> None:
        """Return once the save in progress is on disk, or raise on every rank what stopped it."""
        self._ranks.on_all(self._finish_pending)
        if self._step_in_shards is not None:
            self.join_shards()
            self._ranks.on_all(self._finish_pending)

    def describe_newest(self) -> str:
        steps = saved_steps(self._run_dir)
        return f"The checkpoint {self._run_dir / str(steps[-1])} is intact." if steps else "No step had been saved."

    def _finish_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _write(self, step: int, snapshot: Snapshot) -> None:
        for name, tensor in (*snapshot.weights.items(), *snapshot.state.items()):
            if not is_finite(tensor):
                raise RobostageError(
                    f"At step {step}, {name} is not finite, so that step was not saved.",
                    "Earlier checkpoints are intact. Try a lower --lr-schedule.peak-lr.",
                )
        parts = {WEIGHTS_FILE: snapshot.weights, STATE_FILE: snapshot.state, FROZEN_FILE: snapshot.frozen}
        require_space(self._run_dir, sum(tensor.nbytes for tensors in parts.values() for tensor in tensors.values()))
        if self._shards == 1:
            self._commit(step, snapshot.weights, snapshot.frozen, lambda file: write_tensors(file, snapshot.state))
            return
        for name, tensors in parts.items():
            with atomic_file(shard_file(self._shards_folder(step) / name, self._ranks.rank, self._shards)) as partial:
                write_tensors(partial, tensors)

    def _shards_folder(self, step: int) -> Path:
        return self._run_dir / f"{_SHARDS_FOLDER}-{step}"

    def _join(self, step: int) -> None:
        folder = self._shards_folder(step)
        if missing := [file for file in shard_files(folder / STATE_FILE) if not file.is_file()]:
            raise RobostageError(
                f"Step {step} was not saved, since rank 0 cannot see {missing[0]}.",
                "Keep the project on a disk that all nodes share.",
            )

        def move_state(file: Path) -> None:
            for shard in shard_files(folder / STATE_FILE):
                shard.rename(file.with_name(shard.name))

        self._commit(step, join(folder / WEIGHTS_FILE), join(folder / FROZEN_FILE), move_state)
        shutil.rmtree(folder)

    def _commit(self, step: int, weights: Tensors, frozen: Tensors, put_state: Callable[[Path], None]) -> None:
        if frozen:
            with atomic_file(self._run_dir / FROZEN_FILE) as partial:
                write_tensors(partial, frozen)
            self.frozen_checksums = {name: checksum(tensor) for name, tensor in frozen.items()}
        with atomic_folder(self._run_dir / str(step)) as folder:
            write_tensors(folder / WEIGHTS_FILE, weights, self.frozen_checksums)
            put_state(folder / STATE_FILE)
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
