"""Taking hold of a run's folder: one launch at a time, cleared once if asked, and resumed only as the same run."""

import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robostage.core.errors import RobostageError, SettingsError, abridge
from robostage.core.files import read_json, remove_partials, write_json
from robostage.core.fingerprints import differences
from robostage.core.progress import say
from robostage.train.checkpoint import METRICS_FILE, Checkpoint, require_known_version, saved_steps

LOCK_FILE = ".lock"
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


@dataclass(frozen=True)
class Claim:
    """What a launch will do with its locked folder: clear it, resume from `resumed`, or just start."""

    run_dir: Path
    run_id: str
    launches: tuple[str, ...]
    clears: bool
    resumed: Checkpoint | None

    @property
    def start(self) -> int:
        return self.resumed.step if self.resumed else 0

    def bytes_to_clear(self) -> int:
        folders = [folder for folder in step_folders(self.run_dir) if self.clears and not folder.is_symlink()]
        return sum(file.lstat().st_size for folder in folders for file in folder.rglob("*"))

    def begin(self) -> None:
        """Clear the folder if that is due. This comes last, once nothing else can go wrong with the launch."""
        if not self.clears:
            return
        if folders := step_folders(self.run_dir):
            say(f"--overwrite: deleting the checkpoints in {self.run_dir}.")
        for folder in folders:
            discard(folder)
        (self.run_dir / METRICS_FILE).unlink(missing_ok=True)
        self.record(cleared=True)

    def refuse_restarts(self, reason: str) -> None:
        """torchrun restarts after any failure. After this one it would only pay for the same steps again."""
        self.record(cleared=True, failure=reason)

    def record(self, *, cleared: bool, failure: str = "") -> None:
        record = {"format_version": _RECORD_VERSION, "launches": self.launches, "cleared": cleared, "failure": failure}
        write_json(self.run_dir / _RECORD_FILE, record)


def claim_folder(
    run_dir: Path, identity: Mapping[str, Any], *, overwrite: bool, launch_ids: Sequence[str], is_restart: bool
) -> Claim:
    """Decide how a launch starts. The caller holds the folder's lock."""
    remove_partials(run_dir)
    path = run_dir / _RECORD_FILE
    record = read_json(path) if path.exists() else {}
    require_known_version(path, record.get("format_version", _RECORD_VERSION), _RECORD_VERSION)
    # torchrun counts restarts per node, and not those that follow a change of members, so launches have names too.
    earlier = record.get("launches", ())
    seen_before = not set(earlier).isdisjoint(launch_ids)
    if seen_before and record["failure"]:
        raise RobostageError(f"This launch is not restarted. {record['failure']}")
    clears = overwrite and (not record["cleared"] if seen_before else not is_restart)
    if overwrite and not clears:
        say("This is a restart, so --overwrite clears nothing and the run resumes.")
    resumed = None if clears else checkpoint_to_resume(run_dir, identity)
    launches = tuple(sorted({*launch_ids, *(earlier if seen_before else ())}))
    made = Claim(run_dir, resumed.run_id if resumed else uuid.uuid4().hex[:12], launches, clears, resumed)
    if overwrite:
        made.record(cleared=not clears)
    return made


def checkpoint_to_resume(run_dir: Path, identity: Mapping[str, Any]) -> Checkpoint | None:
    """The newest checkpoint, if there is one. It must be of the run that `identity` describes."""
    steps = saved_steps(run_dir)
    foreign = [folder.name for folder in step_folders(run_dir) if int(folder.name) not in steps]
    if foreign:
        raise RobostageError(
            f"{run_dir} holds steps that robostage did not write, or that are damaged: {', '.join(foreign)}.",
            "Move them away, choose another --exp-name, or delete them with --overwrite.",
        )
    if not steps:
        return None
    checkpoint = Checkpoint.open(run_dir)
    # Settings are read back through the config, so that one added since the save counts as its default.
    saved = {**checkpoint.identity, **checkpoint.config.learning_settings()}
    if identity["base_weights"] is None:
        saved["base_weights"] = None  # a run that has begun has no more need of them
    changes = differences(saved, identity)
    if changes:
        raise SettingsError(
            f"{checkpoint.path} was trained with other settings or data, so it cannot be resumed:{abridge(changes)}",
            "Undo the change, choose another --exp-name or --project-root, or start again with --overwrite "
            "(for ablate, --train-mode overwrite).",
        )
    return checkpoint
