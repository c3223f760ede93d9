"""One launch of a training run, from its checks to its last checkpoint."""

import functools
import math
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from robostage.core.distributed import local_world_size
from robostage.core.errors import RobostageError
from robostage.core.outputs import claim_output
from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps
from robostage.train.checkpoint.episode_record import episode_record, write_episode_record
from robostage.train.checkpoint.saved import write_description
from robostage.train.configs import TrainConfig
from robostage.train.configs.options import RunOptions
from robostage.train.data import ensure_statistics, statistics_path
from robostage.train.data.assets import compute_statistics, usable_statistics
from robostage.train.data.demonstrations import DatasetCache
from robostage.train.data.loader import made_ahead
from robostage.train.model import BaseWeights, Model
from robostage.train.model.config import FROZEN_FILE
from robostage.train.model.fast_paths import no_recompiling
from robostage.train.model.weights import fill_weights
from robostage.train.training.learner import Learner
from robostage.train.training.loop import Loop
from robostage.train.training.memory import Footprint, explained_out_of_memory, shard_count
from robostage.train.training.metrics import Metrics
from robostage.train.training.preflight import Inputs, check_batch, check_inputs, training_device
from robostage.train.training.ranks import Ranks, joined_ranks
from robostage.train.training.result import RunResult
from robostage.train.training.run_data import open_run_data
from robostage.train.training.run_folder import RunStart, claim_folder, overwrite_is_due
from robostage.train.training.saver import Saver, require_space, space_for_run
from robostage.train.training.tuning import check_fit, trainable_model, tune


def train(config: TrainConfig, options: RunOptions, *, datasets: DatasetCache | None = None) -> RunResult:
    """Train `config` to its last step, from the run's newest checkpoint if it has one.

    Under torchrun, every process calls this. A signal to stop saves, and is returned as the result's `stop_signal`.
    `datasets` may hold the data already.
    """
    run_dir = run_folder(options.project_root, config.name, options.exp_name)
    datasets = datasets or DatasetCache()
    with (
        joined_ranks(training_device(config, options)) as ranks,
        explained_out_of_memory(),
        torch.random.fork_rng(devices=[]),  # each step seeds torch's global generator, which belongs to the caller
        ExitStack() as held,
    ):
        is_due = functools.partial(overwrite_is_due, run_dir, ranks.launch_ids(), ranks.is_restart())
        # A restart resumes despite --overwrite, and must then keep what the run recorded as any resumed run does.
        starts_afresh = options.overwrite and ranks.on_rank_0(is_due)
        inputs, new_statistics = _open_inputs(config, replace(options, overwrite=starts_afresh), ranks, datasets)
        ranks.say("\n".join(inputs.notes()))
        footprint = check_fit(trainable_model(inputs.config), inputs.config, options, ranks)
        ranks.say(footprint.describe())
        start = _claim(run_dir, inputs, options, ranks, held)
        stop_signal = 0
        if start.step >= inputs.config.num_train_steps:
            ranks.say(f"This run already has {start.step} steps. Raise --num-train-steps to train it further.")
        else:
            stop_signal = _train_steps(inputs, options, ranks, start, new_statistics)
        result = ranks.on_rank_0(lambda: RunResult.read(run_dir, stop_signal))
        ranks.say(result.describe())
        return result


def _train_steps(
    inputs: Inputs, options: RunOptions, ranks: Ranks, start: RunStart, new_statistics: Path | None
) -> int:
    config = inputs.config
    resumed = ranks.on_all(functools.partial(_resumed_weights, start.resumed)) if start.resumed else None
    model = trainable_model(config, resumed)
    shards = shard_count(config, options, ranks.device, ranks.world_size)
    with closing(_saver(start, inputs, options, resumed, ranks, shards)) as saver:
        ranks.on_rank_0(lambda: _check_disk(start, saver, config, options, Footprint.of(model, config), shards))
        learner = _learner(model, inputs, options, ranks, start.resumed, resumed)
        if new_statistics is not None:
            ranks.on_rank_0(lambda: ensure_statistics(inputs.demos, new_statistics, force=True))
        ranks.on_rank_0(start.begin)
        draw = functools.partial(inputs.objective.batch, rank=ranks.rank, world_size=ranks.world_size)
        workers = options.loader_workers(on_gpu=ranks.device.type == "cuda", processes=local_world_size())
        with (
            _metrics(start, inputs, options) if ranks.is_rank_0 else nullcontext() as metrics,
            made_ahead(draw, range(start.step + 1, config.num_train_steps + 1), workers) as batches,
            no_recompiling(model),
        ):
            return Loop(config, ranks, learner, metrics, saver, start).run(batches)


def _open_inputs(
    config: TrainConfig, options: RunOptions, ranks: Ranks, datasets: DatasetCache
) -> tuple[Inputs, Path | None]:
    """The inputs, and where their statistics have yet to be written. A launch that is refused must replace none."""
    ranks.on_all(lambda: check_batch(config, ranks.world_size))
    data = ranks.on_all(lambda: open_run_data(config, options, datasets))
    for note in data.notes:
        ranks.say(note)
    path = statistics_path(options.project_root, config.name, data.demos.config)
    stored = data.statistics or ranks.on_rank_0(lambda: usable_statistics(data.demos, path))
    statistics = stored or ranks.on_rank_0(lambda: compute_statistics(data.demos))
    return ranks.on_all(lambda: check_inputs(data, options, statistics)), None if stored else path


def _claim(run_dir: Path, inputs: Inputs, options: RunOptions, ranks: Ranks, held: ExitStack) -> RunStart:
    launch_ids, is_restart = ranks.launch_ids(), ranks.is_restart()

    def take() -> RunStart:
        held.enter_context(claim_output(run_dir))
        return claim_folder(
            run_dir,
            inputs.require_same_run,
            overwrite=options.overwrite,
            launch_ids=launch_ids,
            is_restart=is_restart,
        )

    return ranks.on_rank_0(take)


def _resumed_weights(checkpoint: Checkpoint) -> BaseWeights:
    if not checkpoint.path.is_dir():
        raise RobostageError(f"This node cannot see {checkpoint.path}.", "Keep the project on a disk that all share.")
    return checkpoint.weights()


def _saver(
    start: RunStart, inputs: Inputs, options: RunOptions, resumed: BaseWeights | None, ranks: Ranks, shards: int
) -> Saver:
    identity, episodes = inputs.identity(), episode_record(inputs.loader)
    if start.resumed:
        identity["base_weights"] = start.resumed.identity["base_weights"]  # a resumed launch need not name them

    def describe(folder: Path, step: int) -> None:
        write_episode_record(folder, episodes)
        write_description(
            folder,
            step,
            config=inputs.config,
            identity=identity,
            run_id=start.run_id,
            demos=inputs.demos,
            statistics=inputs.statistics,
            tokenizer=inputs.tokenizer,
            calibrations=inputs.calibrations,
        )

    # A step copied from another run may hold the frozen weights itself. It will be pruned, so they are saved again.
    stored = resumed.frozen_checksums if resumed and (start.run_dir / FROZEN_FILE).is_file() else {}
    return Saver(start.run_dir, ranks, shards, options.keep_checkpoints, describe, stored)


def _check_disk(
    start: RunStart, saver: Saver, config: TrainConfig, options: RunOptions, footprint: Footprint, shards: int
) -> None:
    needed = space_for_run(
        footprint.weights_file,
        footprint.state_file,
        saved=len(saved_steps(start.run_dir)) if start.resumed else 0,
        to_save=math.ceil(config.num_train_steps / config.save_interval) - start.step // config.save_interval,
        keep=options.keep_checkpoints,
    )
    frozen = 0 if saver.frozen_checksums else footprint.frozen
    shards_to_join = footprint.weights_file + frozen if shards > 1 else 0
    require_space(start.run_dir, needed + frozen + shards_to_join - start.bytes_to_clear())


def _metrics(start: RunStart, inputs: Inputs, options: RunOptions) -> Metrics:
    metrics = Metrics(start.run_dir, start.step)
    if options.wandb_enabled:
        metrics.start_wandb(
            project=options.project_name, name=options.exp_name, run_id=start.run_id, config=inputs.config.to_dict()
        )
    return metrics


def _learner(
    model: Model,
    inputs: Inputs,
    options: RunOptions,
    ranks: Ranks,
    checkpoint: Checkpoint | None,
    resumed: BaseWeights | None,
) -> Learner:
    config, weights = inputs.config, resumed or inputs.base
    if checkpoint is not None:
        ranks.say(f"Resuming from step {checkpoint.step} of {checkpoint.path.parent}.")
    elif weights is None and config.trainable != "all":
        ranks.say("Warning: with no --pytorch-weight-path, the frozen part of the model stays random.")
    ranks.on_all(lambda: fill_weights(model, weights, seed=config.seed, device=ranks.device))
    tuned = tune(model, inputs.objective, options, ranks)
    ranks.say(tuned.describe(ranks))
    if checkpoint is not None:
        ranks.on_all(lambda: tuned.learner.restore(checkpoint))
    return tuned.learner
