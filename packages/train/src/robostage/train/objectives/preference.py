"""The preference loss for flow policies, after PGPG (arXiv 2610.25692).

A step's error is summed over the robot's own action columns, and d is the policy's error less the starting policy's.
The loser's d is clamped to the cap. D sums d over a segment's steps, and divides by its number of chunks. The loss is
-log sigmoid(-beta * (D_winner - loser_weight * D_loser)).

Shapes: B pairs, S the two sides (winner first), K chunks of a segment, T steps of a chunk.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from robostage.train.configs import TrainConfig
from robostage.train.data import Loader
from robostage.train.data.samples import Sample
from robostage.train.model import BaseWeights, FlowNoise
from robostage.train.objectives.base import HELD_OUT_STEP, Objective, step_generator
from robostage.train.objectives.flow_matching import FlowBatch
from robostage.train.objectives.pairs import Pair, Pairs
from robostage.train.rollouts.dataset import require_same_statistics

LOSS_VERSION = "preference_loss_version"  # a run without one capped a chunk's mean error, far too loosely
_STREAM = 12  # keeps these draws apart from the loader's, which have the same seed


@dataclass(frozen=True)
class PairBatch:
    """A row is a pair, so a micro-batch never parts a winner from its loser."""

    chunks: FlowBatch
    """B * S * K of them."""
    shares_BSK: Tensor
    """Each chunk's share of its segment, and 0 for padding."""
    reference_BSKT: Tensor | None = None

    def __len__(self) -> int:
        return len(self.shares_BSK)

    def __getitem__(self, rows: slice) -> Self:
        (start, stop, _), each = rows.indices(len(self)), math.prod(self.shares_BSK.shape[1:])
        reference = None if self.reference_BSKT is None else self.reference_BSKT[rows]
        return type(self)(self.chunks[start * each : stop * each], self.shares_BSK[rows], reference)

    def errors(self, model: nn.Module, columns: int) -> Tensor:
        """(B, S, K, T), summed over the first `columns`, since the rest are padding. Several noises are averaged."""
        chunks = self.chunks
        errors = model(chunks.observation, chunks.targets, chunks.noise, by_entry=True).actions
        errors = errors[..., :columns].sum(dim=-1)
        return errors.reshape(*self.shares_BSK.shape, -1, errors.shape[-1]).mean(dim=-2)


class Preference(Objective[PairBatch]):
    """`--batch-size` counts pairs. Held-out loss is that of the validation pairs, if there are any."""

    needs_reference = True

    def __init__(self, config: TrainConfig, loader: Loader) -> None:
        super().__init__(config, loader)
        self.pairs = Pairs(config, loader)
        longest = max(side.end - side.start for pair in (*self.pairs.training, *self.pairs.validation) for side in pair)
        most = math.ceil(longest / config.model.action_horizon)
        self._chunks = min(most, config.pairs.max_chunks or most)

    @property
    def weights(self) -> Mapping[str, float]:
        return {"preference_loss": 1.0, "winner_change": 0.0, "loser_change": 0.0, "pairs_ranked_right": 0.0}

    def identity(self) -> dict[str, Any]:
        return self.pairs.identity() | {LOSS_VERSION: 2}

    def notes(self) -> list[str]:
        size = f"A batch is {self.config.batch_size} pairs of {2 * self._chunks} chunks each (--pairs.max-chunks)."
        return [*self.pairs.notes, size]

    def check_base(self, base: BaseWeights | None) -> None:
        require_same_statistics(base, self.loader)

    def batch(self, step: int, rank: int, world_size: int) -> PairBatch:
        pairs, size = self.pairs.training, self.config.batch_size
        drawn = np.random.default_rng([self.config.seed, _STREAM, step]).integers(len(pairs), size=size)
        share = size // world_size
        return self._collate([pairs[index] for index in drawn], range(rank * share, (rank + 1) * share), step)

    def held_out(self, rank: int, world_size: int) -> Iterator[tuple[str, Iterator[PairBatch]]]:
        pairs, size = self.pairs.validation[: self.config.eval_samples], self.config.batch_size // world_size
        share = math.ceil(len(pairs) / world_size)
        pairs = [pairs[index % len(pairs)] for index in range(share * world_size)]
        own = range(rank * share, (rank + 1) * share)
        if pairs:
            yield "pairs", (self._collate(pairs, own[at : at + size], HELD_OUT_STEP) for at in range(0, share, size))

    def with_reference(self, starting_policy: nn.Module, batch: PairBatch) -> PairBatch:
        return replace(batch, reference_BSKT=batch.errors(starting_policy, self.loader.demos.action_dim))

    def losses(self, model: nn.Module, batch: PairBatch) -> Mapping[str, Tensor]:
        assert batch.reference_BSKT is not None
        settings, shares_BSK = self.config.pairs, batch.shares_BSK.to(batch.reference_BSKT.device, non_blocking=True)
        change_BSKT = batch.errors(model, self.loader.demos.action_dim) - batch.reference_BSKT
        loser_BKT = change_BSKT[:, 1].clamp(-settings.loser_cap, settings.loser_cap)
        winner_B = (shares_BSK[:, 0] * change_BSKT[:, 0].sum(dim=-1)).sum(dim=-1)
        loser_B = (shares_BSK[:, 1] * loser_BKT.sum(dim=-1)).sum(dim=-1)
        logit_B = -settings.beta * (winner_B - settings.loser_weight * loser_B)
        label_B = torch.full_like(logit_B, 1 - settings.label_smoothing)
        return {
            "preference_loss": functional.binary_cross_entropy_with_logits(logit_B, label_B, reduction="none"),
            "winner_change": winner_B.detach(),
            "loser_change": loser_B.detach(),
            "pairs_ranked_right": (logit_B > 0).float(),
        }

    def _collate(self, pairs: Sequence[Pair], rows: range, step: int) -> PairBatch:
        """These `rows` of the batch that all of `pairs` would make."""
        samples: list[Sample] = []
        shares = []
        for row in rows:
            rng = np.random.default_rng([self.config.seed, _STREAM, step, row + 1])
            speed = self.pairs.draw_speed(rng)
            for segment, frames in zip(pairs[row], self._chunk_starts(pairs[row], rng), strict=True):
                made = [segment.sample(frame, speed, rng, training=step != HELD_OUT_STEP) for frame in frames]
                padding = self._chunks - len(made)
                samples += made + made[:1] * padding
                shares += [1 / len(made)] * len(made) + [0.0] * padding
        each = 2 * self._chunks
        config, generator = self.config, step_generator(self.config.seed, step)
        noise = FlowNoise.draw(config.model, (len(pairs) * each,), generator, copies=config.noises_per_prefix)
        winners_rows = torch.arange(len(pairs) * each).reshape(len(pairs), 2, -1)[:, [0, 0]].flatten()
        shared = noise.map(lambda tensor: tensor[winners_rows])
        noise = replace(noise, time=shared.time, delay=shared.delay)  # at one place, the sides differ only in noise
        batch = self.loader.collate(samples)
        chunks = FlowBatch(batch.observation, batch.targets, noise[rows.start * each : rows.stop * each])
        return PairBatch(chunks, torch.tensor(shares).reshape(len(rows), 2, self._chunks))

    def _chunk_starts(self, pair: Pair, rng: np.random.Generator) -> list[list[int]]:
        """The frames at which each side's chunks start. If only some are drawn, both sides get the same places."""
        sides = [range(side.start, side.end, self.config.model.action_horizon) for side in pair]
        most = max(map(len, sides))
        places = range(most) if most <= self._chunks else rng.permutation(most).tolist()
        return [[starts[place] for place in places if place < len(starts)][: self._chunks] for starts in sides]


OBJECTIVE = Preference
