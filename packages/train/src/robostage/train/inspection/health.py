"""What is in the numbers, beyond their shapes: non-finite values, outliers, masks and the mix of speeds."""

from collections import Counter

import numpy as np
import torch

from robostage.core.robot.speeds import Auto
from robostage.train.data import Batch, Loader

# In normalised units, where 98% of the data lies within 1 of zero.
FAR_OUTSIDE = 5.0


class Health:
    """Counts over the batches that it is shown. Without `normalized`, no value can be called an outlier."""

    def __init__(self, loader: Loader, normalized: bool) -> None:
        self._loader, self._normalized = loader, normalized
        self.non_finite: Counter[str] = Counter()
        self._far: Counter[str] = Counter()
        self._largest: dict[str, float] = {}
        self._masked: Counter[str] = Counter()
        self._entries: Counter[str] = Counter()
        self._automatic = 0
        self._speeds = Counter(dict.fromkeys(() if loader.demos.config.speed_range else loader.demos.config.speeds, 0))
        self._longest_prompt = 0

    def add(self, batch: Batch) -> None:
        observation, targets = batch.observation, batch.targets
        told = [speed for sample in batch.samples for speed in sample.speeds]
        self._speeds.update(speed for speed in told if not isinstance(speed, Auto))
        self._automatic += sum(isinstance(speed, Auto) for speed in told)
        self._longest_prompt = max(self._longest_prompt, int(observation.token_mask.sum(dim=1).max()))
        parts = {
            "state": (observation.state, None),
            "actions": (targets.actions, targets.action_mask),
            "track_targets": (targets.tracks, targets.track_mask),
        }
        for name, (values, mask) in parts.items():
            if values is None:
                continue
            self.non_finite[name] += int((~values.isfinite()).sum())
            if mask is not None:
                self._masked[name] += int((~mask).sum())
                self._entries[name] += mask.numel()
            sizes = (values if mask is None else values[mask]).abs().flatten()
            sizes = torch.cat([sizes[sizes.isfinite()], torch.zeros(1)])
            self._far[name] += int((sizes > FAR_OUTSIDE).sum())
            self._largest[name] = max(self._largest.get(name, 0), float(sizes.max()))

    def lines(self) -> list[str]:
        lines = [
            f"speeds {self._speed_counts()}" + (f" auto={self._automatic}" if self._automatic else ""),
            f"prompt_tokens longest={self._longest_prompt} limit={self._loader.transforms.model.max_tokens}",
            "masked " + " ".join(f"{name}={self._masked[name] / n:.1%}" for name, n in self._entries.items()),
            "non_finite " + " ".join(f"{name}={count}" for name, count in self.non_finite.items()),
        ]
        if self._normalized:
            lines += [
                f"far_outside_statistics[{name}] count={count} largest={self._largest[name]:.3g}"
                for name, count in self._far.items()
            ]
            lines += self._dataset_lines()
        return lines

    def _speed_counts(self) -> str:
        if self._loader.demos.config.speed_range and self._speeds:
            return f"{min(self._speeds):g}x..{max(self._speeds):g}x={self._speeds.total()}"
        return " ".join(f"{speed:g}x={count}" for speed, count in sorted(self._speeds.items()))

    def _dataset_lines(self) -> list[str]:
        """Outliers among all the recorded states and actions, which a few batches would seldom meet."""
        transforms, episodes = self._loader.transforms, self._loader.demos.episodes
        normalized = {
            "state": [transforms.normalize_states(episode.states) for episode in episodes],
            "actions": [transforms.model_actions(episode.actions, episode.states) for episode in episodes],
        }
        lines = []
        for name, values in normalized.items():
            sizes = [np.abs(array) for array in values]
            worst = int(np.argmax([array.max() for array in sizes]))
            step, column = np.unravel_index(sizes[worst].argmax(), sizes[worst].shape)
            count = sum(int((array > FAR_OUTSIDE).sum()) for array in sizes)
            where = f" at episode {episodes[worst].number}, step {step}, column {column}" if count else ""
            lines.append(
                f"dataset.far_outside_statistics[{name}] count={count} largest={sizes[worst].max():.3g}{where}"
            )
        return lines
