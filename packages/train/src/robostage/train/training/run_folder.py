"""Taking hold of a run's folder: one launch at a time, cleared once if asked, and resumed only as the same run."""

import shutil
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robostage.core.errors import RobostageError
from robostage.core.files import atomic_file, read_json, write_json
from robostage.core.outputs import check_version
from robostage.core.progress import say
from robostage.train.checkpoint import METRICS_FILE, STATE_FILE, Checkpoint, CheckpointError, saved_steps
from robostage.train.checkpoint.files import shard_files
from robostage.train.model.config import FROZEN_FILE, WEIGHTS_FILE

_RECORD_FILE = ".launch.json"
_RECORD_VERSION = 1


def step_folders(run_dir: Path) -> list[Path]:
    """Every folder that is named like a step, ours or not, oldest first."""
    folders = [child for child in run_dir.glob("*") if child.name.isdecimal() and child.is_dir()]
    return sorted(folders, key=lambda folder: int(folder.name))


def discard(folder: Path) -> None:
    """Delete a step's folder so that a kill half way leaves nothing that looks like a checkpoint."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder.rename(folder.with_name(f".partial-{folder.name}")))


def drop_old_states(run_dir: Path) -> None:
    """Only the newest step keeps its optimiser, which is three times the size of its weights."""
    for step in saved_steps(run_dir)[:-1]:
        for file in shard_files(run_dir / str(step) / STATE_FILE):
            file.unlink(missing_ok=True)


def _kept_steps(run_dir: Path) -> list[Path]:
    """Steps that the user has kept under names of their own, such as best/, and that need the run's frozen weights."""
    from robostage.train.model.weight_files import frozen_checksums  # which imports torch

    files = run_dir.glob(f"[!.]*/{WEIGHTS_FILE}") if (run_dir / FROZEN_FILE).is_file() else ()
    own = (file for file in files if not file.parent.name.isdecimal() and not (file.parent / FROZEN_FILE).exists())
    return sorted(file.parent for file in own if frozen_checksums(file))


def _hand_frozen_weights_to_kept_steps(run_dir: Path) -> None:
    """A new run writes its own frozen weights, which may be of another base. A step's own file is found first."""
    for folder in _kept_steps(run_dir):
        say(f"{folder} needs the {FROZEN_FILE} of the earlier run, so it gets a copy.")
        with atomic_file(folder / FROZEN_FILE) as partial:
            shutil.copyfile(run_dir / FROZEN_FILE, partial)


@dataclass(frozen=True)
class RunStart:
    """What a launch will do with its locked folder: clear it, resume from `resumed`, or just start."""

    run_dir: Path
    run_id: str
    launches: tuple[str, ...]
    clears: bool
    resumed: Checkpoint | None

    @property
    def step(self) -> int:
        return self.resumed.step if self.resumed else 0

    def bytes_to_clear(self) -> int:
        folders = [folder for folder in step_folders(self.run_dir) if self.clears and not folder.is_symlink()]
        frozen = list(self.run_dir.glob(FROZEN_FILE)) if self.clears and not _kept_steps(self.run_dir) else []
        return sum(file.lstat().st_size for file in (*frozen, *(file for each in folders for file in each.rglob("*"))))

    def begin(self) -> None:
        """Clear the folder if that is due. This comes last, once nothing else can go wrong with the launch."""
        if self.resumed:
            return
        if self.clears and (folders := step_folders(self.run_dir)):
            say(f"--overwrite: deleting the checkpoints in {self.run_dir}.")
            for folder in folders:
                discard(folder)
        _hand_frozen_weights_to_kept_steps(self.run_dir)
        if self.clears:
            for name in (METRICS_FILE, FROZEN_FILE):
                (self.run_dir / name).unlink(missing_ok=True)
            self.record(cleared=True)

    def refuse_restarts(self, reason: str) -> None:
        """torchrun restarts after any failure. After this one it would only pay for the same steps again."""
        self.record(cleared=True, failure=reason)

    def record(self, *, cleared: bool, failure: str = "") -> None:
        record = {"format_version": _RECORD_VERSION, "launches": self.launches, "cleared": cleared, "failure": failure}
        write_json(self.run_dir / _RECORD_FILE, record)


def _record_of_launch(run_dir: Path, launch_ids: Sequence[str]) -> dict[str, Any]:
    """What the folder has recorded of this same launch, before its workers were restarted. Empty for a new launch."""
    path = run_dir / _RECORD_FILE
    record = read_json(path) if path.exists() else {}
    check_version(path, record.get("format_version", _RECORD_VERSION), _RECORD_VERSION, CheckpointError)
    return {} if set(record.get("launches", ())).isdisjoint(launch_ids) else record


def overwrite_is_due(run_dir: Path, launch_ids: Sequence[str], is_restart: bool) -> bool:
    """--overwrite must not clear the folder again when torchrun or Slurm restarts the same command.

    torchrun does not count a restart that follows a node joining or leaving, so the folder records its launches too.
    """
    record = _record_of_launch(run_dir, launch_ids)
    return not record["cleared"] if record else not is_restart


def claim_folder(
    run_dir: Path,
    check: Callable[[Checkpoint], list[str]],
    *,
    overwrite: bool,
    launch_ids: Sequence[str],
    is_restart: bool,
) -> RunStart:
    """Decide how a launch starts. The caller holds the folder's lock, and `check` refuses another run's step."""
    record = _record_of_launch(run_dir, launch_ids)
    if record.get("failure"):
        raise RobostageError(f"This launch is not restarted. {record['failure']}")
    clears = overwrite and overwrite_is_due(run_dir, launch_ids, is_restart)
    if overwrite and not clears:
        say("This is a restart, so --overwrite clears nothing and the run resumes.")
    resumed = None if clears else newest_checkpoint(run_dir)
    if resumed:
        for note in check(resumed):
            say(note)
        drop_old_states(run_dir)  # a kill may have come just after a save
    launches = tuple(sorted({*launch_ids, *record.get("launches", ())}))
    made = RunStart(run_dir, resumed.run_id if resumed else uuid.uuid4().hex[:12], launches, clears, resumed)
    if overwrite:
        made.record(cleared=not clears)
    return made


def newest_checkpoint(run_dir: Path) -> Checkpoint | None:
    """`Checkpoint.newest`, from a folder in which every step must be ours."""
    steps = saved_steps(run_dir)
    foreign = [folder.name for folder in step_folders(run_dir) if int(folder.name) not in steps]
    if foreign:
        raise RobostageError(
            f"{run_dir} holds steps that robostage did not write, or that are damaged: {', '.join(foreign)}.",
            "Move them away, choose another --exp-name, or delete them with --overwrite.",
        )
    return Checkpoint.newest(run_dir)
