"""The saved result of an open-loop evaluation: open_loop/<config>/<run name>/<step>/open_loop.json, and its plots."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from robostage.core.errors import DatasetError
from robostage.core.files import write_json
from robostage.core.outputs import read_versioned
from robostage.core.robot.speeds import Speed, as_speed, speed_order, spell_speed

OPEN_LOOP_FOLDER, RESULT_FILE = "open_loop", "open_loop.json"
ALL_PARTS = "all"
HEADER = ("Speed", "Part", "Policy's error", "Baseline's error", "Policy is")

_FORMAT_VERSION = 3  # version 1 had no `flow_steps` and no `realised`, and version 2 no auto


@dataclass(frozen=True)
class PartError:
    """The mean absolute error over the steps of all chunks, in the data's units. A rotation's is an angle."""

    speed: Speed
    part: str
    error: float
    baseline_error: float

    @property
    def gain(self) -> float | None:
        """The share of the baseline's error that the policy removes. Below 0, the policy is worse."""
        return 1 - self.error / self.baseline_error if self.baseline_error else None

    def cells(self) -> tuple[str, ...]:
        gain = self.gain
        verdict = "-" if gain is None else f"{abs(gain):.0%} {'better' if gain >= 0 else 'worse'}"
        return spell_speed(self.speed), self.part, f"{self.error:.3g}", f"{self.baseline_error:.3g}", verdict


@dataclass(frozen=True)
class RealisedSpeed:
    """The speed of the predicted chunks, with its 95% interval. It is None where the true chunks do not move."""

    commanded: Speed
    speed: float | None
    interval: Sequence[float] | None

    def __str__(self) -> str:
        interval = " ({:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        speed = "unknown" if self.speed is None else f"{self.speed:.2f}"
        return f"{speed}{interval} when told {spell_speed(self.commanded)}"


@dataclass(frozen=True)
class OpenLoopResult:
    path: Path  # its folder
    run_id: str | None
    step: int
    stand_in: bool
    dataset: str
    episodes: Sequence[int]
    chunks: int
    horizon: int
    seed: int
    errors: Sequence[PartError]
    flow_steps: int | None = None  # None is the checkpoint's own number
    realised: Sequence[RealisedSpeed] = ()

    @classmethod
    def open(cls, path: str | Path) -> Self:
        file = Path(path) / RESULT_FILE
        content = read_versioned(file, _FORMAT_VERSION)
        del content["format_version"]
        try:
            content["errors"] = [PartError(**row | {"speed": as_speed(row["speed"])}) for row in content["errors"]]
            content["realised"] = [
                RealisedSpeed(**row | {"commanded": as_speed(row["commanded"])}) for row in content.get("realised", ())
            ]
            return cls(Path(path), **content)
        except (KeyError, TypeError) as error:
            raise DatasetError(f"{file} is damaged ({error!r}).", "Run `robostage train open-loop` again.") from error

    def save(self) -> None:
        content = {name: value for name, value in dataclasses.asdict(self).items() if name != "path"}
        write_json(self.path / RESULT_FILE, {"format_version": _FORMAT_VERSION, **content})

    @property
    def speeds(self) -> list[Speed]:
        return sorted({row.speed for row in self.errors}, key=speed_order)

    def plot_path(self, speed: Speed) -> Path:
        return self.path / f"{spell_speed(speed)}.png".replace(" ", "-")

    def conditions(self) -> str:
        sampled = f", sampled in {self.flow_steps} flow steps" if self.flow_steps else ""
        return (
            f"{self.chunks} chunks of {self.horizon} steps at each speed, from {len(self.episodes)} episodes of "
            f"{self.dataset} that were not trained on{sampled}"
        )

    def speeds_in_words(self) -> str:
        return f"Speed of the predicted chunks: {', '.join(map(str, self.realised))}." if self.realised else ""

    def table(self) -> str:
        rows = [HEADER, *(row.cells() for row in self.errors)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  " + "  ".join(map(str.rjust, row, widths)) for row in rows)
