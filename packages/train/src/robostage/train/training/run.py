"""One launch of a training run, from its checks to its last checkpoint."""

import functools
import math
from contextlib import ExitStack, nullcontext
from pathlib import Path

import torch

from robostage.core.errors import RobostageError
from robostage.core.files import exclusive
from robostage.train.checkpoint import Checkpoint, run_folder, saved_steps, write_description
from robostage.train.configs import TrainConfig
from robostage.train.data import Demonstrations, ensure_statistics, statistics_path
from robostage.train.training.learner import Learner, load_model
from robostage.train.training.loop import Loop
from robostage.train.training.memory import (
    Devices,
    MemoryPlan,
    SampleShape,
    explained_out_of_memory,
    host_memory,
    plan_memory,
    require_room_to_save,
)
from robostage.train.training.metrics import Metrics
from robostage.train.training.options import RunOptions
from robostage.train.training.preflight import Inputs, check_batch, check_inputs, training_device
from robostage.train.training.result import RunResult
from robostage.train.training.run_folder import LOCK_FILE, Claim, claim_folder
from robostage.train.training.saver import Saver, require_space, space_for_run
from robostage.train.training.world import World, joined_world, local_processes

_LONGER_PROMPT_TOKENS = 16


def train(config: TrainConfig, options: RunOptions) -> RunResult:
    """Train `config` to its last step, from the run's newest checkpoint if it has one.

    Under torchrun, every process calls this. A signal to stop saves, and is returned as the result's `stop_signal`.
    """
    run_dir = run_folder(options.project_root, config.name, options.exp_name)
    with joined_world(training_device(config, options)) as world, ExitStack() as held:
        inputs = _open_inputs(config, options, world)
        world.say("\n".join(inputs.notes()))
        plan = _plan(inputs, options, world)
        world.say(plan.describe())
        held.enter_context(explained_out_of_memory(plan))
        claim = _claim(run_dir, inputs, options, world, held)
        saver = held.enter_context(_saver(claim, inputs, options))
        world.on_lead(lambda: _check_disk(claim, saver, config, options, plan))
        stop_signal = 0
        if claim.start >= config.num_train_steps:
            world.say(f"This run already has {claim.start} steps. Raise --num-train-steps to train it further.")
        else:
            stop_signal = _train_steps(inputs, options, world, plan, claim, saver)
        result = world.on_lead(lambda: RunResult.read(run_dir, stop_signal))
        world.say(result.describe())
        return result


def _train_steps(
    inputs: Inputs, options: RunOptions, world: World, plan: MemoryPlan, claim: Claim, saver: Saver
) -> int:
    config, loader = inputs.config, inputs.loader
    learner = _learner(inputs, options, world, plan, claim.resumed)
    world.on_lead(claim.begin)
    workers = options.loader_workers(on_gpu=world.device.type == "cuda", processes=local_processes())
    with (
        _metrics(claim, inputs, options) if world.is_lead else nullcontext() as metrics,
        loader.batches(
            claim.start, config.num_train_steps, rank=world.rank, world=world.size, workers=workers
        ) as batches,
    ):
        return Loop(config, world, learner, loader, metrics, saver, claim).run(batches)


def _open_inputs(config: TrainConfig, options: RunOptions, world: World) -> Inputs:
    world.agree(lambda: check_batch(config, world.size))
    demos = world.agree(lambda: Demonstrations.open(config.data))
    path = statistics_path(options.project_root, config.name, demos.config)
    statistics = world.on_lead(lambda: ensure_statistics(demos, path))
    return world.agree(lambda: check_inputs(config, options, demos, statistics))


def _plan(inputs: Inputs, options: RunOptions, world: World) -> MemoryPlan:
    config, device = inputs.config, world.device
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = host_memory() // local_processes()
    devices = Devices(device.type, min(world.gather(memory)), world.size, local_processes())

    def plan() -> MemoryPlan:
        first = inputs.loader.batch(0, rank=0, world=config.batch_size).observation
        tokens = min(first.tokens.shape[1] + _LONGER_PROMPT_TOKENS, config.model.max_tokens)
        made = plan_memory(config, options, devices, SampleShape(len(first.images), tokens, first.speed.numel()))
        require_room_to_save(made, host_memory())
        return made

    return world.on_lead(plan)


def _claim(run_dir: Path, inputs: Inputs, options: RunOptions, world: World, held: ExitStack) -> Claim:
    launch_ids, is_restart = world.launch_ids(), world.is_restart()

    def take() -> Claim:
        held.enter_context(exclusive(run_dir / LOCK_FILE, f"the run {run_dir}"))
        return claim_folder(
            run_dir, inputs.identity(), overwrite=options.overwrite, launch_ids=launch_ids, is_restart=is_restart
        )

    return world.on_lead(take)


def _saver(claim: Claim, inputs: Inputs, options: RunOptions) -> Saver:
    describe = functools.partial(
        write_description,
        config=inputs.config,
        identity=claim.resumed.identity if claim.resumed else inputs.identity(),
        run_id=claim.run_id,
        demos=inputs.demos,
        statistics=inputs.statistics,
        tokenizer=inputs.tokenizer,
        calibrations=inputs.calibrations,
    )
    return Saver(claim.run_dir, options.keep_checkpoints, describe)


def _check_disk(claim: Claim, saver: Saver, config: TrainConfig, options: RunOptions, plan: MemoryPlan) -> None:
    if claim.resumed:
        saver.drop_old_states()  # a kill may have come just after a save
    last, interval = config.num_train_steps, config.save_interval
    needed = space_for_run(
        plan.weights_file_bytes,
        plan.state_file_bytes,
        saved=len(saved_steps(claim.run_dir)) if claim.resumed else 0,
        to_save=math.ceil(last / interval) - claim.start // interval if claim.start < last else 0,
        keep=options.keep_checkpoints,
    )
    require_space(claim.run_dir, needed - claim.bytes_to_clear())


def _metrics(claim: Claim, inputs: Inputs, options: RunOptions) -> Metrics:
    metrics = Metrics(claim.run_dir, claim.start)
    if options.wandb_enabled:
        metrics.start_wandb(
            project=options.project_name, name=options.exp_name, run_id=claim.run_id, config=inputs.config.to_dict()
        )
    return metrics


def _learner(
    inputs: Inputs, options: RunOptions, world: World, plan: MemoryPlan, resumed: Checkpoint | None
) -> Learner:
    config, weights = inputs.config, inputs.base.file if inputs.base else None
    if resumed is not None:
        world.say(f"Resuming from step {resumed.step} of {resumed.path.parent}.")
        world.agree(lambda: _require_visible(resumed))
        weights = resumed.weights_path
    elif weights is None and config.trainable != "all":
        world.say("Warning: with no --pytorch-weight-path, the frozen part of the model stays random.")
    model = world.agree(lambda: load_model(config, weights, world.device))
    learner = Learner(model, config, plan, world, options.compile_mode)
    if resumed is not None:
        world.agree(lambda: learner.restore(resumed))
    return learner


def _require_visible(checkpoint: Checkpoint) -> None:
    if not checkpoint.path.is_dir():
        raise RobostageError(f"This node cannot see {checkpoint.path}.", "Keep the project on a disk that all share.")
