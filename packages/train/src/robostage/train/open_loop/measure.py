"""Asks a policy for chunks at frames that it was not trained on, through the same path as serving."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from robostage.core.errors import DatasetError, SettingsError
from robostage.core.outputs import claim_output
from robostage.core.progress import say, track
from robostage.train.checkpoint import NOTES_FILE, Checkpoint
from robostage.train.checkpoint.comparing import matching_cameras, robot_difference
from robostage.train.data import DataConfig, Demonstrations
from robostage.train.data.demonstrations import Demonstration
from robostage.train.data.robot import Robot
from robostage.train.data.samples import Sample, SampleMaker
from robostage.train.data.split import split_episodes
from robostage.train.evaluation.runs import root_and_run
from robostage.train.open_loop.errors import part_errors, standing_still
from robostage.train.open_loop.plots import save_plot
from robostage.train.open_loop.results import OPEN_LOOP_FOLDER, RESULT_FILE, OpenLoopResult, PartError
from robostage.train.open_loop.settings import OpenLoopSettings
from robostage.train.policy import Policy
from robostage.train.training.episode_record import recorded_held_out

_BATCH = 16
_MOST_CHUNKS_DRAWN = 40

type Frame = tuple[Demonstration, int]


def evaluate_open_loop(
    checkpoint: str | Path, settings: OpenLoopSettings | None = None, *, project_root: str | Path | None = None
) -> OpenLoopResult:
    """Measure a step's folder, or the newest step of a run's folder, in place of any earlier result of that step.

    Results go under `project_root`: by default the one that holds the checkpoint, else the current folder.
    """
    settings = settings or OpenLoopSettings()
    saved = Checkpoint.open(checkpoint, tokenizer=settings.tokenizer)
    config, speeds = saved.config, _speeds(saved, settings)
    demos, episodes = _unseen_episodes(saved, settings)
    robot = _robot(demos, settings)
    maker = SampleMaker(demos, None, config.model.action_horizon)
    policy = Policy(saved, device=settings.device, flow_steps=settings.flow_steps)
    policy.warm_up_for_batches(_BATCH, fast_paths=settings.fast_paths)
    predictor = _Predictor(policy, maker, robot, settings.seed)
    frames = _spread_frames(episodes, settings.chunks)

    own_root, run = root_and_run(saved)
    name = f"{saved.step}-{demos.source.path.name}" if settings.test_repo_id else str(saved.step)
    if settings.flow_steps:
        name += f"-flow{settings.flow_steps}"
    folder = Path(project_root or own_root or ".").expanduser().absolute() / OPEN_LOOP_FOLDER / config.name / run / name
    errors: list[PartError] = []
    numbers = [episode.number for episode in episodes]
    about = (str(demos.source.path), numbers, len(frames), config.model.action_horizon, settings.seed)
    result = OpenLoopResult(folder, saved.run_id, saved.step, saved.stand_in, *about, errors, settings.flow_steps)
    with claim_output(folder):
        for stale in (folder / RESULT_FILE, *folder.glob("*x.png")):
            stale.unlink(missing_ok=True)
        for speed in speeds:
            samples, predicted, baseline = predictor(frames, speed)
            true, valid = (np.stack([getattr(one.chunks[0], name) for one in samples]) for name in ("actions", "valid"))
            errors += part_errors(robot.parts, speed, true[valid], predicted[valid], baseline[valid])

            starts = range(0, len(episodes[0].actions), math.ceil(speed * result.horizon))[:_MOST_CHUNKS_DRAWN]
            samples, predicted, baseline = predictor([(episodes[0], start) for start in starts], speed)
            title = f"{run}, step {saved.step}: episode {numbers[0]} at {speed:g}x"
            save_plot(result.plot_path(speed), title, robot, [one.chunks[0] for one in samples], predicted, baseline)
        result.save()
    return result


def _speeds(saved: Checkpoint, settings: OpenLoopSettings) -> list[float]:
    config, speeds = saved.config, sorted(set(settings.speeds or saved.eval_speeds))
    for speed in speeds:
        config.model.check_speed(speed)
        if config.model.speed_integration == "none" and speed != 1:
            say(f"Warning: this policy is not told the speed, so it cannot follow {speed:g}x.")
        elif warning := config.data.speed_warning(speed):
            say(f"Warning: {warning}")
    return speeds


def _unseen_episodes(saved: Checkpoint, settings: OpenLoopSettings) -> tuple[Demonstrations, list[Demonstration]]:
    if saved.published:
        demos = _dataset_for_published(saved, settings)
        return demos, list(demos.episodes)
    data = replace(saved.config.data, augment=False, cache_mb=0)
    if settings.test_repo_id is not None:
        whole = {"episodes": None, "exclude_episodes": (), "tasks": None, "extra_repo_ids": (), "weights": ()}
        demos = Demonstrations.open(data.updated({"repo_id": settings.test_repo_id, **whole}))
        statistics = saved.statistics()
        if (demos.state_dim, demos.action_dim) != (wanted := (statistics.state.width, statistics.actions.width)):
            raise DatasetError(
                f"The states and actions of {demos.source.path} have the widths {demos.state_dim} and "
                f"{demos.action_dim}, and the policy's have {wanted[0]} and {wanted[1]}.",
                "Give a dataset of the same robot.",
            )
        if _is_training_data(demos, saved):
            raise SettingsError("--test-repo-id is the data that the policy was trained on.", "Give it as --repo-id.")
        return demos, list(demos.episodes)

    try:
        demos = Demonstrations.open(replace(data, repo_id=settings.repo_id or data.repo_id))
    except DatasetError as error:
        raise DatasetError(error.problem, f"{error.remedy} If it has moved, say where with --repo-id.") from error
    if data.exclude_episodes:
        held_out = set(recorded_held_out(saved, demos))
    elif _is_training_data(demos, saved):
        prompts = {episode.number: episode.prompt for episode in demos.episodes}
        held_out = set(split_episodes(prompts, data.held_out_share, data.held_out_seed(saved.config.seed)).held_out)
    else:
        raise DatasetError(
            f"{demos.source.path} is not the data that {saved.path} was trained on, so its held-out part is unknown.",
            "Name the training dataset with --repo-id, or an unseen one with --test-repo-id.",
        )
    if not (episodes := [episode for episode in demos.episodes if episode.number in held_out]):
        raise SettingsError(f"{saved.path} held no episodes out.", "Name an unseen dataset with --test-repo-id.")
    return demos, episodes


def _dataset_for_published(saved: Checkpoint, settings: OpenLoopSettings) -> Demonstrations:
    if settings.test_repo_id is None:
        raise SettingsError(f"{saved.path} does not record its training data.", "Name a dataset with --test-repo-id.")
    demos = Demonstrations.open(DataConfig(repo_id=settings.test_repo_id, augment=False))
    if difference := robot_difference(saved, demos):
        raise DatasetError(f"{saved.path} is for another robot: {difference}.", "Give a dataset of the same robot.")
    remedy = f'Name them in that order in {saved.path / NOTES_FILE}, as {{"data": {{"cameras": [...]}}}}.'
    data = replace(demos.config, cameras=matching_cameras(saved, demos, remedy))
    if data.action_space is None:
        meaning = saved.config.data
        data = replace(data, action_space=meaning.action_space, gripper_columns=meaning.gripper_columns)
    return demos if data == demos.config else Demonstrations.open(data)


def _is_training_data(demos: Demonstrations, saved: Checkpoint) -> bool:
    return demos.columns_fingerprint() == saved.identity["dataset"]["states_and_actions"]


def _robot(demos: Demonstrations, settings: OpenLoopSettings) -> Robot:
    """The run's own description, or one worked out now for a run that has none."""
    config = replace(demos.config, version=2)
    if settings.action_space and config.action_space is None:
        config = replace(config, action_space=settings.action_space)
    robot = demos.with_config(config).config.robot
    if not (robot and robot.parts) and config.action_space:
        robot = demos.with_config(replace(config, gripper_columns=())).config.robot
    if not (robot and robot.parts):
        raise SettingsError(
            f"The baseline needs to know what the actions of {demos.source.path} mean, and the data does not say.",
            "Give --action-space absolute or --action-space delta.",
        )
    return robot


def _spread_frames(episodes: Sequence[Demonstration], count: int) -> list[Frame]:
    starts = np.cumsum([0, *(len(episode.actions) for episode in episodes)])
    count = min(count, starts[-1])
    places = (2 * np.arange(count) + 1) * starts[-1] // (2 * count)
    owners = starts.searchsorted(places, side="right") - 1
    return [(episodes[owner], int(place - starts[owner])) for owner, place in zip(owners, places, strict=True)]


class _Predictor:
    def __init__(self, policy: Policy, maker: SampleMaker, robot: Robot, seed: int) -> None:
        self._policy, self._maker, self._robot, self._seed = policy, maker, robot, seed

    def __call__(self, frames: Sequence[Frame], speed: float) -> tuple[list[Sample], np.ndarray, np.ndarray]:
        """The true chunks at `frames`, and the policy's and the baseline's as (frames, steps, action width)."""
        transforms, samples, predicted = self._policy.transforms, [], []
        firsts = range(0, len(frames), _BATCH)
        for first in track(firsts, f"Predicting at {speed:g}x", len(firsts), "batches"):
            requests, seeds = [], []
            for episode, frame in frames[first : first + _BATCH]:
                rng = np.random.default_rng([self._seed, episode.number, frame])
                seeds.append(int(rng.integers(2**62)))
                samples.append(sample := self._maker.make(episode, frame, (speed,), rng, training=False))
                request = {transforms.state_key: sample.state, "prompt": episode.prompt, "speed": speed}
                requests.append(request | dict(zip(transforms.image_keys, sample.images, strict=True)))
                sample.images = []
            predicted += [reply["actions"] for reply in self._policy.infer_batch(requests, seeds)]
        still = [standing_still(self._robot, one.state, one.episode.actions[max(one.frame - 1, 0)]) for one in samples]
        return samples, np.stack(predicted), np.stack(still)[:, None].repeat(len(predicted[0]), axis=1)
