"""Asks a policy for chunks at frames that it was not trained on, through the same path as serving."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from robostage.core.client.request_values import SIMULATED
from robostage.core.errors import DatasetError, SettingsError, name_episodes
from robostage.core.outputs import claim_output
from robostage.core.progress import say, track
from robostage.core.robot.description import Robot
from robostage.core.robot.speeds import Auto, Speed, speed_order, spell_speed, stored_speed, top_speed
from robostage.train.checkpoint.episode_record import listed_held_out, recorded_held_out, trained_on
from robostage.train.data import Demonstrations
from robostage.train.data.config import IMAGE_KEYS, DataConfig
from robostage.train.data.demonstrations import Demonstration
from robostage.train.data.samples import Sample, SampleMaker
from robostage.train.data.split import FrameIndex, Split, without_leaks
from robostage.train.evaluation.policies import OpenedPolicy, PolicySource, open_policy
from robostage.train.evaluation.workers import InferBatch
from robostage.train.open_loop.part_errors import part_errors, realised_speed, standing_still
from robostage.train.open_loop.plots import save_plot
from robostage.train.open_loop.results import OPEN_LOOP_FOLDER, RESULT_FILE, OpenLoopResult, PartError, RealisedSpeed
from robostage.train.open_loop.settings import OpenLoopSettings

_BATCH = 16
_MOST_CHUNKS_DRAWN = 40

type Frame = tuple[Demonstration, int]


def evaluate_open_loop(
    checkpoint: PolicySource, settings: OpenLoopSettings | None = None, *, project_root: str | Path | None = None
) -> OpenLoopResult:
    """Measure any policy that `evaluate` takes, in place of any earlier result of it on the same data.

    Results go under `project_root`: by default the one that holds the checkpoint, else the current folder.
    """
    settings = settings or OpenLoopSettings()
    policy = open_policy(checkpoint, name=settings.name, tokenizer=settings.tokenizer, flow_steps=settings.flow_steps)
    info = policy.info
    # On other data, the episodes that the profile was copied from are not there.
    usual: tuple[Speed, ...] = (*info.eval_speeds, *(() if settings.test_repo_id else info.data.automatic_speeds))
    speeds = sorted(info.check_speeds(settings.speeds or usual), key=speed_order)
    demos, numbers = _unseen_episodes(policy, settings)
    robot, unseen = _robot(demos, settings), FrameIndex(demos, numbers)
    count, shown = min(settings.chunks, len(unseen)), unseen[0][0]
    frames = [unseen.spread(place, count) for place in range(count)]

    name = "-".join([str(info.step), *([demos.source.path.name] if settings.test_repo_id else []), *policy.tags])
    folder = policy.results_folder(project_root, OPEN_LOOP_FOLDER) / name
    errors: list[PartError] = []
    realised: list[RealisedSpeed] = []
    loading = policy.loaded(device=settings.device, fast_paths=settings.fast_paths, largest_batch=_BATCH)
    with loading as infer_batch, claim_output(folder):
        predictor = _Predictor(infer_batch, demos, robot, settings.seed, info.action_horizon)
        about = (str(demos.source.path), numbers, count, predictor.horizon, settings.seed)
        result = OpenLoopResult(
            folder, info.run_id, info.step, info.stand_in, *about, errors, settings.flow_steps, realised
        )
        for stale in (folder / RESULT_FILE, *folder.glob("*x.png")):
            stale.unlink(missing_ok=True)
        for speed in speeds:
            samples, predicted, baseline = predictor(frames, speed)
            true, valid = (np.stack([getattr(one.chunks[0], name) for one in samples]) for name in ("actions", "valid"))
            errors += part_errors(robot.parts, speed, true[valid], predicted[valid], baseline[valid])
            covered = sum(one.chunks[0].times[-1] - one.chunks[0].times[0] for one in samples)
            pace = covered / valid.sum() if isinstance(speed, Auto) else speed
            realised.append(
                realised_speed(robot, speed, pace, true, predicted, valid, [one.episode.number for one in samples])
            )

            starts = range(0, len(shown.actions), math.ceil(top_speed(speed) * result.horizon))[:_MOST_CHUNKS_DRAWN]
            samples, predicted, baseline = predictor([(shown, start) for start in starts], speed)
            title = f"{info.run}, step {info.step}: episode {shown.number} at {spell_speed(speed)}"
            save_plot(result.plot_path(speed), title, robot, [one.chunks[0] for one in samples], predicted, baseline)
        result.save()
    return result


def _unseen_episodes(policy: OpenedPolicy, settings: OpenLoopSettings) -> tuple[Demonstrations, list[int]]:
    if settings.test_repo_id is not None:
        demos = _test_set(policy, settings.test_repo_id)
        seen = trained_on(policy.checkpoint, demos) if policy.checkpoint else set()
        if len(seen) == len(demos.episodes):
            raise SettingsError(f"{policy} was trained on every episode of {demos.source.path}.", "Name unseen data.")
        if seen:
            say(f"{policy} was trained on {name_episodes(sorted(seen))} of {demos.source.path}. They are left out.")
        return demos, [episode.number for episode in demos.episodes if episode.number not in seen]
    if (saved := policy.checkpoint) is None or saved.published:
        raise SettingsError(f"{policy} does not record its training data.", "Name a dataset with --test-repo-id.")
    data = saved.config.data
    try:
        demos = Demonstrations.open(replace(data, repo_id=settings.repo_id or data.repo_id, augment=False))
    except DatasetError as error:
        raise DatasetError(error.problem, f"{error.remedy} If it has moved, say where with --repo-id.") from error
    if data.excluded:
        held_out = set(recorded_held_out(saved, demos))
    elif demos.columns_fingerprint() == policy.info.training_data:
        held_out = set(listed_held_out(saved, demos))
    else:
        raise DatasetError(
            f"{demos.source.path} is not the data that {saved.path} was trained on, so its held-out part is unknown.",
            "Name the training dataset with --repo-id, or an unseen one with --test-repo-id.",
        )
    held_out = set(without_leaks(Split.holding_out(demos.motions(), held_out), demos.motions(), is_begun=True).held_out)
    if not (numbers := [episode.number for episode in demos.episodes if episode.number in held_out]):
        raise SettingsError(f"{saved.path} held no episodes out.", "Name an unseen dataset with --test-repo-id.")
    return demos, numbers


def _test_set(policy: OpenedPolicy, path: str) -> Demonstrations:
    """The dataset as one of the policy's robot, if the policy describes that."""
    info = policy.info
    data = DataConfig() if info.is_published else replace(info.data, episodes=None, exclude_episodes=(), tasks=None)
    data = replace(data, repo_id=path, augment=False, labels=None, selection=None)
    if info.data.robot is None:
        return Demonstrations.open(data)
    demos = Demonstrations.open_like(info.data, policy, data)
    if demos.columns_fingerprint() == info.training_data:
        raise SettingsError("--test-repo-id is the data that the policy was trained on.", "Give it as --repo-id.")
    # A published policy seldom says what its parts are, and the dataset may.
    if info.is_published and not demos.conversions:
        return demos.with_config(replace(demos.config, robot=None, tracking_lag=None))
    return demos


def _robot(demos: Demonstrations, settings: OpenLoopSettings) -> Robot:
    """The run's own description, or one worked out now for a run that has none."""
    config = demos.config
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


class _Predictor:
    def __init__(
        self, infer_batch: InferBatch, demos: Demonstrations, robot: Robot, seed: int, horizon: int | None
    ) -> None:
        self._infer_batch, self._state_key, self._robot, self._seed = infer_batch, demos.config.state_key, robot, seed
        if horizon is None:  # the policy has not said, so its first chunk tells
            self._maker = SampleMaker(demos, None, 1)
            horizon, width = self._predict([(demos.episodes[0], 0)], 1.0)[1][0].shape
            if width != demos.action_dim:
                problem = (
                    f"The policy gives {width} numbers, and the actions of {demos.source.path} have {demos.action_dim}."
                )
                raise DatasetError(problem, "Give a dataset of the same robot.")
        self.horizon, self._maker = horizon, SampleMaker(demos, None, horizon)

    def __call__(self, frames: Sequence[Frame], speed: Speed) -> tuple[list[Sample], np.ndarray, np.ndarray]:
        """The true chunks at `frames`, and the policy's and the baseline's as (frames, steps, action width)."""
        samples, predicted, firsts = list[Sample](), list[np.ndarray](), range(0, len(frames), _BATCH)
        for first in track(firsts, f"Predicting at {spell_speed(speed)}", len(firsts), "batches"):
            made, chunks = self._predict(frames[first : first + _BATCH], speed)
            samples += made
            predicted += chunks
        still = [standing_still(self._robot, one.state, one.episode.actions[max(one.frame - 1, 0)]) for one in samples]
        return samples, np.stack(predicted), np.stack(still)[:, None].repeat(self.horizon, axis=1)

    def _predict(self, frames: Sequence[Frame], speed: Speed) -> tuple[list[Sample], Sequence[np.ndarray]]:
        samples, requests = [], []
        for episode, frame in frames:
            rng = np.random.default_rng([self._seed, episode.number, frame])
            request = {
                "prompt": episode.prompt,
                "speed": stored_speed(speed),
                SIMULATED: True,
                "seed": int(rng.integers(2**62)),
            }
            samples.append(sample := self._maker.make(episode, frame, (speed,), rng, training=False))
            requests.append(
                request | {self._state_key: sample.state} | dict(zip(IMAGE_KEYS, sample.images, strict=False))
            )
            sample.images = []
        return samples, self._infer_batch(requests)
