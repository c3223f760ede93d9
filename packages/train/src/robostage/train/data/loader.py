"""Batches as a pure function of the seed and the step, so that resuming is exact and any split between ranks agrees."""

import functools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from robostage.core.errors import SettingsError
from robostage.core.joining import DATASET_STRIDE
from robostage.core.prefetch import prefetch
from robostage.core.robot.speeds import Speed
from robostage.train.data import preflight
from robostage.train.data.demonstrations import Demonstration, Demonstrations
from robostage.train.data.samples import Sample, SampleMaker
from robostage.train.data.speeds import DataSpeeds
from robostage.train.data.split import FrameIndex, Split, split_episodes, without_leaks
from robostage.train.data.transforms import Transforms
from robostage.train.model.inputs import Observation, Targets

_ORDER_STREAM, _TRAINING_STREAM, _HELD_OUT_STREAM, _MIXTURE_STREAM = 1, 2, 3, 4


@dataclass(frozen=True)
class Batch:
    """`observation` and `targets` go to the model. `samples` are the same rows before normalisation."""

    observation: Observation
    targets: Targets
    samples: tuple[Sample, ...]


def made_ahead[Item](make: Callable[[int], Item], steps: range, workers: int) -> closing[Generator[Item, None, None]]:
    """A context that gives `make(step)` for each step, made ahead by `workers` threads, if there are any."""
    if workers < 1:
        return closing(make(step) for step in steps)
    return closing(prefetch(make, steps, workers=workers, ahead=workers + 1))


def _by_dataset(demos: Demonstrations, numbers: Sequence[int]) -> list[FrameIndex]:
    """Each dataset's training frames, if the datasets have weights."""
    datasets = []
    for place in range(len(demos.config.weights)):
        datasets.append(FrameIndex(demos, [number for number in numbers if number // DATASET_STRIDE == place]))
        if not len(datasets[-1]):
            raise SettingsError(
                f"Dataset {place + 1} has a weight, and all its episodes are held out.", "Lower --data.held-out-share."
            )
    return datasets


class Loader:
    """Training and held-out batches. Making one checks all that could otherwise stop a run later.

    `batch_size` is global. Each pass visits every training frame once, in a new order, or in the dataset's order
    without `shuffle`; datasets with weights are drawn from with replacement. `eval_speeds` are checked now, for
    `held_out` to use later. `held_out_episodes` replaces the draw of those.
    """

    def __init__(
        self,
        demos: Demonstrations,
        transforms: Transforms,
        *,
        batch_size: int,
        seed: int,
        shuffle: bool = True,
        eval_speeds: Sequence[float] = (),
        held_out_episodes: Collection[int] | None = None,
    ) -> None:
        if batch_size < 1 or seed < 0:
            raise SettingsError(
                f"The batch size is {batch_size} and the seed is {seed}.",
                "The batch size must be 1 or more, and the seed 0 or more.",
            )
        self.demos, self.transforms, self.batch_size, self.seed = demos, transforms, batch_size, seed
        self._shuffle = shuffle
        self.maker = SampleMaker(demos, transforms.model.image_size, transforms.model.action_horizon)
        preflight.check_model_fits(demos, transforms)
        self.prompt_lengths = preflight.check_prompts(
            demos, transforms, (*preflight.longest_speeds(demos.config), *eval_speeds)
        )
        for speed in eval_speeds:
            self.maker.retime_settings(speed)
        prompts = {episode.number: episode.prompt for episode in demos.episodes}
        self.split = split_episodes(prompts, demos.config.held_out_share or 0, demos.config.held_out_seed)
        if held_out_episodes is not None:
            self.split = Split.holding_out(prompts, held_out_episodes)
        self.split = without_leaks(self.split, demos.motions(), is_begun=held_out_episodes is not None)
        self._training, self._held_out = FrameIndex(demos, self.split.train), FrameIndex(demos, self.split.held_out)
        self._weighted = _by_dataset(demos, self.split.train)
        self._order = functools.lru_cache(maxsize=2)(self._draw_order)

    @functools.cached_property
    def data_speeds(self) -> DataSpeeds:
        """How fast the retimed data really goes at each commanded speed."""
        return DataSpeeds.measure(self.demos)

    @functools.cached_property
    def warnings(self) -> list[str]:
        """What will not stop a run but may spoil it. Print these once."""
        found = preflight.scale_warnings(self.demos, self.transforms)
        found += preflight.meaning_warnings(self.demos, self.transforms) + self.data_speeds.warnings()
        if self.demos.config.held_out_share and not self.split.held_out:
            found.append("There is only one episode, so nothing is held out.")
        return found

    def batch(self, step: int, rank: int = 0, world: int = 1) -> Batch:
        """This rank's equal share of the global batch of `step`, which counts from 0."""
        if self.batch_size % world or not 0 <= rank < world:
            raise SettingsError(
                f"A batch of {self.batch_size} has no even share for process {rank} of {world}.",
                "Choose a --batch-size that the number of processes divides.",
            )
        share = self.batch_size // world
        first = step * self.batch_size + rank * share
        return self._collate(self.training_sample, range(first, first + share), self.demos.config.shared_prefix)

    def batches(
        self, start: int, stop: int, *, rank: int = 0, world: int = 1, workers: int = 0
    ) -> closing[Generator[Batch, None, None]]:
        """A context that gives the batches of steps `start` to `stop`, made ahead by `workers` threads, if any."""
        return made_ahead(functools.partial(self.batch, rank=rank, world=world), range(start, stop), workers)

    def held_out(
        self, speed: Speed, count: int, *, batch_size: int | None = None, rank: int = 0, world: int = 1
    ) -> Iterator[Batch]:
        """This rank's share of up to `count` held-out frames, evenly spread, at `speed` and with no augmentation.

        The frames are the same at every speed and on every call. Their number is rounded up to a multiple of `world`,
        so that every rank gets as many batches. `batch_size` is this rank's own.
        """
        share = -(-min(count, len(self._held_out)) // world)
        batch_size = batch_size or max(1, self.batch_size // world)
        places = range(rank * share, (rank + 1) * share)

        def make(place: int) -> Sample:
            episode, frame = self._held_out.spread(place, share * world)
            rng = np.random.default_rng([self.seed, _HELD_OUT_STREAM, place])
            return self.maker.make(episode, frame, (speed,), rng, training=False)

        for first in range(0, share, batch_size):
            yield self._collate(make, places[first : first + batch_size], speed_axis=False)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """A batch of samples with one speed each, which an objective has drawn in its own way."""
        return self._collate(samples.__getitem__, range(len(samples)), speed_axis=False)

    def _draw_order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, _ORDER_STREAM, epoch]).permutation(len(self._training))

    def _training_frame(self, position: int) -> tuple[Demonstration, int]:
        if self._weighted:
            rng = np.random.default_rng([self.seed, _MIXTURE_STREAM, position])
            weights = np.array(self.demos.config.weights)
            frames = self._weighted[rng.choice(len(weights), p=weights / weights.sum())]
            return frames[int(rng.integers(len(frames)))]
        epoch, place = divmod(position, len(self._training))
        return self._training[int(self._order(epoch)[place]) if self._shuffle else place]

    def training_sample(self, position: int) -> Sample:
        episode, frame = self._training_frame(position)
        rng, config = np.random.default_rng([self.seed, _TRAINING_STREAM, position]), self.demos.config
        # A float takes the same draw for any number of speeds, so experiments differ in their speeds alone.
        speeds = config.speeds if config.shared_prefix else (config.draw_speed(rng.random()),)
        return self.maker.make(episode, frame, speeds, rng, training=True)

    def _collate(self, make: Callable[[int], Sample], places: range, speed_axis: bool) -> Batch:
        images, samples = self.transforms.empty_images(len(places)), []
        for row, sample in enumerate(map(make, places)):
            # Moving each sample's pixels in at once lets the next reuse its memory, and a batch hold them only once.
            for view, image in enumerate(sample.images):
                images[view, row] = image
            sample.images = list(images[:, row])
            samples.append(sample)
        states = np.stack([sample.state for sample in samples])
        parts = [
            np.array([[chunk.actions for chunk in sample.chunks] for sample in samples]),
            np.array([[chunk.valid for chunk in sample.chunks] for sample in samples]),
        ]
        if self.demos.config.include_track_targets:
            parts.append(np.stack([sample.tracks - sample.state.reshape(-1, 2) for sample in samples]))
            parts.append(np.stack([sample.track_mask for sample in samples]))
        pick = slice(None) if speed_axis else 0
        observation = self.transforms.observation(
            images,
            states,
            [sample.episode.prompt for sample in samples],
            [sample.speeds[pick] for sample in samples],
        )
        return Batch(
            observation, self.transforms.targets(*(part[:, pick] for part in parts), states=states), tuple(samples)
        )
