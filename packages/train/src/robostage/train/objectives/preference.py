"""The preference loss for flow policies, after PGPG (arXiv 2610.25692).

For each chunk, d is the policy's flow-matching error less the starting policy's. D sums d over a segment, where the
loser's d is first capped. The loss is -log sigmoid(-beta * (D_winner - loser_weight * D_loser)).

Shapes: B pairs, S the two sides (winner first), K chunks of a segment.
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
from robostage.train.objectives.flow_matching import FlowBatch, mean_over_chunks
from robostage.train.objectives.pairs import Pair, Pairs, Segment

_STREAM = 12  # keeps these draws apart from the loader's, which have the same seed


@dataclass(frozen=True)
class PairBatch:
    """A row is a pair, so a micro-batch never parts a winner from its loser."""

    chunks: FlowBatch
    """B * S * K of them."""
    counts_BSK: Tensor
    """How many of its segment's chunks each stands for: 1, more if only some were drawn, and 0 for padding."""
    reference_BSK: Tensor | None = None

    def __len__(self) -> int:
        return len(self.counts_BSK)

    def __getitem__(self, rows: slice) -> Self:
        (start, stop, _), each = rows.indices(len(self)), math.prod(self.counts_BSK.shape[1:])
        reference = None if self.reference_BSK is None else self.reference_BSK[rows]
        return type(self)(self.chunks[start * each : stop * each], self.counts_BSK[rows], reference)

    def errors(self, model: nn.Module) -> Tensor:
        chunks = self.chunks
        errors = model(chunks.observation, chunks.targets, chunks.noise).actions
        return mean_over_chunks(errors).reshape(self.counts_BSK.shape)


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
        return self.pairs.identity()

    def notes(self) -> list[str]:
        size = f"A batch is {self.config.batch_size} pairs of {2 * self._chunks} chunks each (--pairs.max-chunks)."
        return [*self.pairs.notes, size]

    def check_base(self, base: BaseWeights | None) -> None:
        self.pairs.check_base(base)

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
        return replace(batch, reference_BSK=batch.errors(starting_policy))

    def losses(self, model: nn.Module, batch: PairBatch) -> Mapping[str, Tensor]:
        assert batch.reference_BSK is not None
        settings, change_BSK = self.config.pairs, batch.errors(model) - batch.reference_BSK
        counts_BSK = batch.counts_BSK.to(change_BSK.device, non_blocking=True)
        winner_B = (counts_BSK[:, 0] * change_BSK[:, 0]).sum(dim=1)
        loser_B = (counts_BSK[:, 1] * change_BSK[:, 1].clamp(max=settings.loser_cap)).sum(dim=1)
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
        counts = []
        for row in rows:
            rng = np.random.default_rng([self.config.seed, _STREAM, step, row + 1])
            speed = self.pairs.draw_speed(rng)
            for segment in pairs[row]:
                frames, count = self._chunk_starts(segment, rng)
                made = [segment.sample(frame, speed, rng, training=step != HELD_OUT_STEP) for frame in frames]
                padding = self._chunks - len(made)
                samples += made + made[:1] * padding
                counts += [count] * len(made) + [0.0] * padding
        each = 2 * self._chunks
        config, generator = self.config, step_generator(self.config.seed, step)
        noise = FlowNoise.draw(config.model, (len(pairs) * each,), generator, copies=config.noises_per_prefix)
        shared = noise.map(lambda tensor: tensor[::each].repeat_interleave(each, dim=0))
        noise = replace(noise, time=shared.time, delay=shared.delay)  # the chunks of a pair differ only in their noise
        batch = self.loader.collate(samples)
        chunks = FlowBatch(batch.observation, batch.targets, noise[rows.start * each : rows.stop * each])
        return PairBatch(chunks, torch.tensor(counts).reshape(len(rows), 2, self._chunks))

    def _chunk_starts(self, segment: Segment, rng: np.random.Generator) -> tuple[list[int], float]:
        """The frames at which the segment's chunks start, and how many chunks each stands for."""
        frames = list(range(segment.start, segment.end, self.config.model.action_horizon))
        if len(frames) <= self._chunks:
            return frames, 1.0
        return rng.choice(frames, self._chunks, replace=False).tolist(), len(frames) / self._chunks


OBJECTIVE = Preference
