"""Statistics of the data, the normalisation that they define, and their file, which is openpi's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from robostage.core.errors import DatasetError
from robostage.core.files import read_json, write_json
from robostage.core.fingerprints import fingerprint

_FIELDS = ("mean", "std", "q01", "q99")
_EPSILON = 1e-6
# lerobot's ways to normalise, in words.
LEROBOT_MODES = {
    "QUANTILES": "quantiles",
    "QUANTILE10": "the 10th and 90th percentiles",
    "MIN_MAX": "minimum and maximum",
    "MEAN_STD": "mean and deviation",
    "IDENTITY": "nothing",
}
_SPARSE_SPAN = 1e-3  # of a column's whole range; quantiles that are closer than this describe only its rest value


@dataclass(frozen=True, eq=False)
class ColumnStatistics:
    """Four float64 vectors, each as wide as the data."""

    mean: np.ndarray
    std: np.ndarray
    q01: np.ndarray
    q99: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Exact statistics of (N, width) `values`. NaN marks a value to leave out."""
        rows = []
        for column in np.ascontiguousarray(values.T):
            known = column[~np.isnan(column)].astype(np.float64)
            rows.append((known.mean(), known.std(), *np.quantile(known, [0.01, 0.99])) if len(known) else (0.0,) * 4)
        return cls(*np.array(rows).T)

    @classmethod
    def identity(cls, width: int) -> Self:
        """Statistics under which normalising changes nothing."""
        return cls(np.zeros(width), np.ones(width), np.full(width, -1.0), np.full(width, 1 - _EPSILON))

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def method(self) -> str:
        return "quantiles"

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).tolist() for name in _FIELDS}

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Map q01..q99 to -1..1. Nothing is clipped, since fast actions lie outside that range."""
        return (2 * (values - self.q01) / (self.q99 - self.q01 + _EPSILON) - 1).astype(np.float32)

    def denormalize(self, values: np.ndarray) -> np.ndarray:
        return ((values.astype(np.float64) + 1) / 2 * (self.q99 - self.q01 + _EPSILON) + self.q01).astype(np.float32)

    def widened(self, least_span: float | np.ndarray) -> Self:
        """The same, with each range that is narrower than `least_span` grown about its middle."""
        margin = np.maximum(least_span - (self.q99 - self.q01), 0) / 2
        return replace(self, q01=self.q01 - margin, q99=self.q99 + margin)

    def covering(self, values: np.ndarray) -> Self:
        """The same, but a column of `values` that is nearly always still gets its extremes in place of quantiles."""
        low, high = values.min(axis=0), values.max(axis=0)
        sparse = self.q99 - self.q01 < _SPARSE_SPAN * (high - low)
        return replace(self, q01=np.where(sparse, low, self.q01), q99=np.where(sparse, high, self.q99))

    def trimmed(self, width: int) -> Self:
        """Without the columns past `width`, if they are the zero padding that some of openpi's files carry."""
        vectors = {name: getattr(self, name) for name in _FIELDS}
        if any(vector[width:].any() for vector in vectors.values()):
            return self
        return replace(self, **{name: vector[:width] for name, vector in vectors.items()})


@dataclass(frozen=True, eq=False)
class LerobotStatistics(ColumnStatistics):
    """Statistics that normalise as lerobot does, in float32, so that a state falls in the same bin of the prompt.

    In every mode, `q01` and `q99` are the values that become -1 and 1, so a reader of openpi's layout scales alike.
    """

    mode: str
    epsilon: float

    @property
    def method(self) -> str:
        return LEROBOT_MODES[self.mode]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"lerobot": {"mode": self.mode, "epsilon": self.epsilon}}

    def normalize(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32)
        if self.mode == "MEAN_STD":
            return (values - self.mean.astype(np.float32)) / (self.std.astype(np.float32) + np.float32(self.epsilon))
        return values if self.mode == "IDENTITY" else 2 * (values - self.q01.astype(np.float32)) / self._span() - 1

    def denormalize(self, values: np.ndarray) -> np.ndarray:
        if self.mode == "MEAN_STD":
            return (values * self.std + self.mean).astype(np.float32)
        return (values if self.mode == "IDENTITY" else (values + 1) * self._span() / 2 + self.q01).astype(np.float32)

    def _span(self) -> np.ndarray:
        span = self.q99.astype(np.float32) - self.q01.astype(np.float32)
        return np.where(span == 0, np.float32(self.epsilon), span)


@dataclass(frozen=True, eq=False)
class Statistics:
    """The contents of `norm_stats.json`. `track_targets` describes how far points move, not where they are."""

    state: ColumnStatistics
    actions: ColumnStatistics
    track_targets: ColumnStatistics | None = None

    @classmethod
    def load(cls, path: str | Path) -> Self:
        contents = read_json(path)
        groups = contents.get("norm_stats") if isinstance(contents, Mapping) else None
        if not isinstance(groups, Mapping):
            raise _malformed(path, "it has no `norm_stats` object")
        tracks = _parse(groups, "track_targets", path) if "track_targets" in groups else None
        return cls(_parse(groups, "state", path), _parse(groups, "actions", path), tracks)

    def save(self, path: str | Path) -> None:
        write_json(path, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        groups = {"state": self.state, "actions": self.actions, "track_targets": self.track_targets}
        return {"norm_stats": {key: group.to_dict() for key, group in groups.items() if group is not None}}

    def fingerprint(self) -> str:
        return fingerprint(self.to_dict())


def _parse(groups: Mapping[str, Any], key: str, path: str | Path) -> ColumnStatistics:
    try:
        vectors = np.array([groups[key][name] for name in _FIELDS], dtype=np.float64)
    except (KeyError, TypeError, ValueError):
        vectors = np.empty(0)
    if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
        raise _malformed(path, f"`{key}` needs the lists {', '.join(_FIELDS)}, of finite numbers and of one length")
    if np.any(vectors[3] < vectors[2]):
        raise _malformed(path, f"`{key}` has a q99 below its q01")
    match groups[key].get("lerobot"):
        case None:
            return ColumnStatistics(*vectors)
        case {"mode": str(mode), "epsilon": float(epsilon)} if mode in LEROBOT_MODES:
            mean, std, low, high = vectors
            return LerobotStatistics(mean, std, low, high, mode, epsilon)
    raise _malformed(path, f"`{key}` needs a known `mode` and an `epsilon` under `lerobot`")


def _malformed(path: str | Path, cause: str) -> DatasetError:
    return DatasetError(
        f"{path} is not a file of statistics: {cause}.", "Make it again with `robostage train norm-stats --force`."
    )
