"""How a recording of rollouts says which policy made each step, and at what speed.

These are columns, so they survive lerobot's merging and splitting. The policies' names are in a file beside them.
"""

import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from robostage.core.episodes import Episode
from robostage.core.errors import DatasetError
from robostage.core.files import write_json
from robostage.core.outputs import read_versioned
from robostage.core.robot.speeds import Auto, Speed, top_speed

SPEED_COLUMN = "speed"  # the speed that the policy was told, or under auto its ceiling
AUTO_COLUMN = "auto_speed"
POLICY_COLUMN = "policy_id"
INTERVENTION_COLUMN = "intervention"  # lerobot's own, for the steps in which a person took over
POLICIES_FILE = "meta/policies.json"
_VERSION = 1


@dataclass(frozen=True)
class RecordedPolicy:
    run: str
    run_id: str
    step: int

    @property
    def id(self) -> int:
        return zlib.crc32(f"{self.run_id} {self.step}".encode())

    def __str__(self) -> str:
        return f"{self.run}, step {self.step}"

    @classmethod
    def read_all(cls, dataset: Path) -> dict[int, Self]:
        if not (file := dataset / POLICIES_FILE).is_file():
            return {}
        try:
            return {(policy := cls(**each)).id: policy for each in read_versioned(file, _VERSION)["policies"]}
        except (KeyError, TypeError) as error:
            raise DatasetError(f"{file} is damaged ({error!r}).", "Restore it, or move it away.") from error

    def add_to(self, dataset: Path) -> None:
        known = self.read_all(dataset) | {self.id: self}
        write_json(dataset / POLICIES_FILE, {"format_version": _VERSION, "policies": list(map(asdict, known.values()))})


def speed_columns(speed: Speed) -> dict[str, np.generic]:
    return {SPEED_COLUMN: np.float32(top_speed(speed)), AUTO_COLUMN: np.bool_(isinstance(speed, Auto))}


def interventions(episode: Episode) -> np.ndarray:
    """Whether a person was in control at each step. Without the column, nobody was."""
    if INTERVENTION_COLUMN not in episode.source.columns:
        return np.zeros(episode.length, bool)
    return episode.column(INTERVENTION_COLUMN).reshape(episode.length, -1)[:, 0] != 0


def recorded_speeds(episode: Episode) -> list[Speed]:
    """Each speed that the policy was told in this episode, once. None are known without the column."""
    if SPEED_COLUMN not in episode.source.columns or episode.source.width(SPEED_COLUMN) != 1:
        return []
    # Rounding undoes float32.
    speeds = episode.column(SPEED_COLUMN).astype(np.float64).ravel().round(6).tolist()
    is_auto = (
        episode.column(AUTO_COLUMN).ravel().tolist() if AUTO_COLUMN in episode.source.columns else [0] * len(speeds)
    )
    return [Auto(speed) if auto else speed for speed, auto in dict.fromkeys(zip(speeds, is_auto, strict=True))]
