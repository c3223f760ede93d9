"""Runs the trainer's own loader for a few batches, and prints what comes out."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from robostage.core.devices import choose_device
from robostage.core.errors import DatasetError
from robostage.core.progress import say
from robostage.train.configs import TrainConfig
from robostage.train.data import Batch, Demonstrations, Loader, Statistics, Transforms, statistics_path
from robostage.train.data.assets import compute_statistics, usable_statistics
from robostage.train.data.preflight import meaning_warnings
from robostage.train.data.samples import Sample
from robostage.train.data.statistics import ColumnStatistics
from robostage.train.inspection.health import Health
from robostage.train.inspection.schema import TargetArrays, target_arrays, validate_schema
from robostage.train.inspection.settings import InspectSettings
from robostage.train.model.inputs import Observation
from robostage.train.tokenizer import load_tokenizer
from robostage.train.tracks.columns import PUBLISHED_COLUMNS


def inspect_loader(
    config: TrainConfig, settings: InspectSettings | None = None, *, demos: Demonstrations | None = None
) -> None:
    """Print the report. A wrong shape raises `SchemaError`, and a non-finite value `DatasetError`. Loads no weights."""
    settings = settings or InspectSettings()
    if settings.picture is not None:
        from robostage.train.inspection.picture import check_picture_path

        check_picture_path(settings.picture)
    config = dataclasses.replace(config, batch_size=settings.batch_size)
    device = choose_device(settings.device)
    demos = demos or Demonstrations.open(config.data, settings.project_root)
    say(f"Data: {demos.describe()}")
    tokenizer = load_tokenizer(config.model, settings.tokenizer)
    statistics, statistics_origin = _statistics(config, demos, settings)
    loader = Loader(
        demos,
        Transforms(demos.config, config.model, statistics, tokenizer),
        batch_size=config.batch_size,
        seed=config.seed,
        shuffle=settings.shuffle,
        eval_speeds=config.eval_speeds,
    )
    health = Health(loader, normalized=not settings.skip_norm_stats)

    print(f"device={device}")
    print(f"preprocess.transforms={len(loader.maker.steps)}")
    first = loader.batch(0)
    if settings.inspect_sample:
        print(*_sample_lines(loader, first.samples[0]), sep="\n")
    print(f"config={config.name}")
    print(f"repo_id={config.data.repo_id or demos.config.repo_id}")
    for index in range(settings.num_batches):
        batch = loader.batch(index) if index else first
        observation, targets = batch.observation.to(device), target_arrays(batch.targets.to(device))
        print(f"batch_index={index}", *_batch_lines(observation, targets), sep="\n", flush=True)
        validate_schema(config, observation, targets)
        print("schema_validation=ok")
        health.add(batch)

    print(f"norm_stats={statistics_origin}", *health.lines(), sep="\n", flush=True)
    if demos.config.retimes:
        print(f"realised_speeds {loader.data_speeds.describe()}", flush=True)
    unscaled = meaning_warnings(demos, loader.transforms) + loader.data_speeds.warnings()
    for warning in unscaled if settings.skip_norm_stats else loader.warnings:
        say(f"Warning: {warning}")
    if settings.picture is not None:
        _save_picture(settings.picture, loader, first)
    if spoilt := list(+health.non_finite):
        raise DatasetError(f"The batches have NaN or infinite values in: {', '.join(spoilt)}.", "Do not train on them.")


def _statistics(config: TrainConfig, demos: Demonstrations, settings: InspectSettings) -> tuple[Statistics, str]:
    """What the trainer would use, and where it is from."""
    if settings.skip_norm_stats:
        state = ColumnStatistics.identity(demos.state_dim)
        tracks = state if demos.config.include_track_targets else None
        return Statistics(state, ColumnStatistics.identity(demos.action_dim), tracks), "skipped"
    path = statistics_path(settings.project_root, config.name, demos.config)
    if saved := usable_statistics(demos, path):
        return saved, str(path)
    return compute_statistics(demos), "computed now, and not saved"


def _sample_lines(loader: Loader, sample: Sample) -> list[str]:
    config, source, transforms = loader.demos.config, loader.demos.source, loader.transforms
    episode = loader.demos.handle(sample.episode.number)
    raw = {
        key.removeprefix("observation/"): episode.frames(camera, [sample.frame]).shape[1:]
        for key, camera in zip(transforms.image_keys, config.cameras or (), strict=True)
    }
    if not config.query_points:
        raw["state"] = sample.state.shape
    raw |= {name: source.columns[name].shape for name in PUBLISHED_COLUMNS if name in source.columns}
    raw["actions"] = sample.episode.actions.shape[1:]

    made = {key: image.shape for key, image in zip(transforms.image_keys, sample.images, strict=True)}
    made[transforms.state_key] = sample.state.shape
    speeds = (len(sample.speeds),) if config.shared_prefix else ()
    if config.include_track_targets:
        made["track_targets"] = (*speeds, sample.tracks.shape[1], sample.tracks[0, 0].size)
    made["actions"] = (*speeds, *sample.chunks[0].actions.shape)
    return [
        line
        for heading, shapes in (("raw_sample", raw), ("preprocessed_sample", made))
        for line in (heading, *(f"  {name}: {tuple(shape)}" for name, shape in shapes.items()))
    ]


def _batch_lines(observation: Observation, targets: TargetArrays) -> list[str]:
    lines = [
        f"observation.state shape={None if observation.state is None else tuple(observation.state.shape)}",
        f"observation.image keys={list(observation.images)}",
        *(f"image[{name}] shape={tuple(image.shape)}" for name, image in observation.images.items()),
    ]
    if not isinstance(targets, Mapping):
        return [*lines, f"targets.shape={tuple(targets.shape)}"]
    shapes = [f"targets[{name}] shape={tuple(values.shape)}" for name, values in targets.items()]
    return [*lines, f"targets.keys={list(targets)}", *shapes]


def _save_picture(path: Path, loader: Loader, batch: Batch) -> None:
    from robostage.train.inspection.picture import save_picture  # matplotlib takes a second to import

    save_picture(path, loader, batch)
    print(f"picture={path}")
