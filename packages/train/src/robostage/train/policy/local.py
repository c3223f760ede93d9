"""A checkpoint as a function from raw observations to raw actions, through the transforms that trained it."""

import contextlib
import functools
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from robostage.core.client.request_values import (
    GUARDED,
    LEFT_OVER,
    SIMULATED,
    STATE,
    finite_array,
    joint_order,
    request_speed,
    request_state,
    whole_number,
)
from robostage.core.devices import choose_device
from robostage.core.errors import RobostageError, SettingsError
from robostage.core.progress import say
from robostage.core.recorded_policy import POLICY_COLUMN
from robostage.core.retime.chunks import resampled_metadata
from robostage.core.robot.description import Robot
from robostage.core.robot.matching import require_near
from robostage.core.robot.speeds import settled
from robostage.train.checkpoint import Checkpoint
from robostage.train.data import Transforms
from robostage.train.model import FlowNoise
from robostage.train.model.fast_paths import token_buckets
from robostage.train.model.inputs import Guidance
from robostage.train.model.weights import fill_weights
from robostage.train.policy.info import METADATA_KEY, PolicyInfo
from robostage.train.policy.realtime import Overlap
from robostage.train.policy.request_forms import Request, RequestForms
from robostage.train.policy.sampler import Sampler, inference_model
from robostage.train.policy.step_cap import cap_settings, slowed
from robostage.train.tracks import Calibration, CalibrationSet, query_points
from robostage.train.tracks.gripper import STATE_WIDTH

_USUAL_PROMPTS = ("stop", "pick up the black bowl in the top drawer of the wooden cabinet and place it on the plate")


class Policy:
    """Answers requests that hold `request_keys`, or the same in another client's form, as docs/serving.md lists."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        device: str = "auto",
        seed: int = 0,
        calibration: Calibration | None = None,
        max_step: float | None = None,
        flow_steps: int | None = None,
        resample_chunks: bool = False,
    ) -> None:
        """`calibration` replaces the checkpoint's own, from which a track policy's query points are worked out.

        `max_step` caps how far an action moves in a step, in the data's units. A request can lower it.
        `flow_steps` replaces the checkpoint's own number of Euler steps.
        With `resample_chunks` the model is told 1x, and its chunk is retimed, so that above 1x it has fewer steps.
        """
        config = checkpoint.config
        self._cap = None if max_step is None else cap_settings(config.data, max_step)
        self._resampler = PolicyInfo.of(checkpoint).resampler() if resample_chunks else None
        self.checkpoint = checkpoint
        self.device = choose_device(device)
        self.transforms = Transforms(config.data, config.model, checkpoint.statistics(), checkpoint.tokenizer())
        if calibration is not None and not config.data.query_points:
            raise SettingsError(f"{checkpoint.path} reads no points, so a calibration has no use.", "Leave it out.")
        self._calibrations = None
        if config.data.query_points:
            self._calibrations = CalibrationSet({"": calibration}, {}) if calibration else checkpoint.calibrations()
        self._action_space = "joint_velocity" if config.data.joint_velocities else config.data.action_space
        self._state_column = config.data.state_column or STATE
        self._forms = RequestForms(
            config.data.cameras or (),
            self.transforms.image_keys,
            self._state_column,
            config.model.state_input or self.transforms.relative,
            self._action_space,
        )
        self._generator = _seeded(seed)
        # A GPU computes as it did in training. Most CPUs are slower in bf16 than in float32.
        precision = config.precision if self.device.type == "cuda" else "float32"
        self.model = fill_weights(inference_model(config, precision), checkpoint.weights(), device=self.device)
        self._sampler = Sampler(self.model, precision, flow_steps)
        self._fast_paths: list[str] | None = None
        self._has_warned_of_state = False

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        device: str = "auto",
        seed: int = 0,
        calibration: Calibration | None = None,
        max_step: float | None = None,
        flow_steps: int | None = None,
        tokenizer: str | Path | None = None,
        resample_chunks: bool = False,
    ) -> Self:
        """From a step's folder, the newest step of a run's folder, or a policy that openpi or lerobot fine-tuned."""
        opened = Checkpoint.open(path, tokenizer=tokenizer)
        return cls(
            opened,
            device=device,
            seed=seed,
            calibration=calibration,
            max_step=max_step,
            flow_steps=flow_steps,
            resample_chunks=resample_chunks,
        )

    @property
    def request_keys(self) -> tuple[str, ...]:
        keys = self.transforms.request_keys
        if self._calibrations is None:
            return keys
        return tuple(STATE if key == self.transforms.state_key else key for key in keys)

    @functools.cached_property
    def robot(self) -> Robot:
        return self.checkpoint.robot(measure=True)

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """What a client should know of this policy, as plain values."""
        config = self.checkpoint.config
        return {
            "config": config.name,
            "step": self.checkpoint.step,
            POLICY_COLUMN: self.checkpoint.recorded.id,
            "stand_in": self.checkpoint.stand_in,
            "request_keys": list(self.request_keys),
            "request_forms": self._forms.keys,
            "cameras": list(config.data.cameras or ()),
            "state_column": self._state_column,
            "state_names": self.transforms.state_names and list(self.transforms.state_names),
            "action_names": self.transforms.action_names and list(self.transforms.action_names),
            "rate": self.robot.fps,
            "image_size": config.model.image_size,
            "image_resize": config.data.image_resize,
            "action_horizon": config.model.action_horizon,
            "flow_steps": self._sampler.steps,
            "max_delay": config.model.max_delay,
            "action_dim": self.transforms.action_dim,
            "action_space": self._action_space,
            "robot": self.robot.to_dict(),
            "controller": self.checkpoint.controller,
            "speed_integration": config.model.speed_integration,
            "speeds": list(config.data.speeds),
            "max_step": self._cap and self._cap.action_limit,
            "speed_range": config.data.speed_range and list(config.data.speed_range),
            "max_speed": config.data.max_speed,
            "predicts_tracks": config.model.track_head_dim > 0,
            "resample_chunks": self._resampler is not None,
            METADATA_KEY: PolicyInfo.of(self.checkpoint).to_dict(),
            **(resampled_metadata() if self._resampler else {}),
        }

    def warm_up(self, *, fast_paths: bool = True, largest_batch: int = 1) -> list[str]:
        """Do now what would otherwise delay the first request, and return the names of the fast paths in use.

        On a GPU this compiles the layers and captures the sampler in CUDA graphs. It changes no later reply's noise.
        Batches of up to `largest_batch` requests take the same paths, which are set up as each size first comes.
        """
        if self._fast_paths is not None:
            return self._fast_paths
        config, transforms = self.checkpoint.config, self.transforms
        frames = np.random.default_rng(0).integers(0, 256, transforms.empty_images(1).shape, np.uint8)
        images, prompts = transforms.model_images(frames), self.checkpoint.prompts or _USUAL_PROMPTS
        states = np.zeros((1, transforms.state_dim)) if config.model.state_input else None
        observation = transforms.observation(images, states, prompts[:1], config.data.speeds[:1])
        self._fast_paths = []
        if fast_paths and self.device.type == "cuda":
            # One shape for the prompts of training, and one for any other.
            longest = max(transforms.longest_encoding(prompt, config.data.speeds) for prompt in prompts)
            buckets = sorted({*token_buckets([longest]), *token_buckets([config.model.max_tokens])})
            mode = "default" if config.model.is_large else None
            self._fast_paths = self._sampler.tune(observation, buckets, compile_mode=mode, largest_batch=largest_batch)
        self._sampler(observation, FlowNoise.draw(config.model, (1,), _seeded(0)))
        return self._fast_paths

    def infer(self, request: Request, seed: int | None = None) -> dict[str, np.ndarray]:
        """`actions` as (horizon, action_dim) in the data's units; with a track head, `tracks` as (horizon, 39, 2).

        Without `seed`, here or in the request, the noise continues the stream that the policy's own seed began.
        """
        if seed is None and request.get("seed") is not None:
            seed = whole_number(request, "seed", 0)
        return self.infer_batch([request], None if seed is None else [seed])[0]

    def infer_batch(
        self, requests: Sequence[Request], seeds: Sequence[int] | None = None
    ) -> list[dict[str, np.ndarray]]:
        """`infer` for several requests in one pass. Up to rounding, a seeded reply does not depend on the others."""
        if seeds is not None and len(seeds) != len(requests):
            raise SettingsError(f"There are {len(requests)} requests and {len(seeds)} seeds.", "Give one for each.")
        if not requests:
            return []
        given, requests = requests, [self._with_query_points(self._restated(request)) for request in requests]
        told = [self._resampler.at_1x(each, request_speed(each)) for each in requests] if self._resampler else requests
        speeds = [settled(request_speed(request), self.checkpoint.config.data.max_speed) for request in told]
        observation = self.transforms.observe(told, speeds)
        generators = [self._generator] * len(requests) if seeds is None else [_seeded(seed) for seed in seeds]
        noise = FlowNoise.concatenate([FlowNoise.draw(self.model.config, (1,), each) for each in generators])
        chunks = self._sampler(observation, noise, self._guidance(told, list(map(self._overlap, told)), noise))

        states = self.transforms.request_states(requests)
        outputs: dict[str, Any] = {"actions": self.transforms.raw_actions(chunks.actions.cpu().numpy(), states)}
        if not np.isfinite(outputs["actions"]).all():
            raise RobostageError(f"{self.checkpoint.path} gave NaN or infinite actions.", "Use another checkpoint.")
        outputs["actions"] = list(map(self._capped, map(self._at_speed, outputs["actions"], requests), requests))
        for row, request in enumerate(given):
            if _names_its_joints(request):
                outputs["actions"][row] = joint_order(self.robot, request).to_arm(outputs["actions"][row])
        if chunks.tracks is not None:
            queries = [np.ravel(request[self.transforms.state_key]) for request in requests]
            outputs["tracks"] = self.transforms.raw_tracks(chunks.tracks.cpu().numpy(), np.stack(queries))
        return [{name: values[row] for name, values in outputs.items()} for row in range(len(requests))]

    def _restated(self, given: Request) -> Request:
        """The request under LIBERO's keys, with its joints in the policy's order and its state checked."""
        request, prompts = dict(self._forms.restate(given)), self.checkpoint.prompts
        if request.get("prompt") is None and len(prompts) == 1 and self.checkpoint.config.data.default_prompt is None:
            request["prompt"] = prompts[0]  # openpi's ALOHA client sends none
        if _names_its_joints(given):
            order, request[STATE] = joint_order(self.robot, given), request_state(given, self.robot, self._state_column)
            for key in (key for key in (LEFT_OVER, "last_action") if request.get(key) is not None):
                request[key] = order.from_arm(finite_array(request[key], key))
            request["state_names"] = request["action_names"] = None
        if not (request.get(SIMULATED) or request.get(GUARDED) or self.checkpoint.config.data.query_points):
            for state in () if (states := self.transforms.request_states([request])) is None else states:
                self._check_state(state)
        return request

    def _check_state(self, state: np.ndarray) -> None:
        try:
            require_near(self.robot, state)
        except SettingsError as error:
            # LIBERO's client does not say that it is a simulator, and a failed rollout there may stray anywhere.
            if not self.checkpoint.controller:
                raise
            if not self._has_warned_of_state:
                self._has_warned_of_state = True
                say(f"Warning: {error}")

    def _guidance(
        self, requests: Sequence[Request], overlaps: Sequence[Overlap | None], noise: FlowNoise
    ) -> Guidance | None:
        if not any(overlaps):
            return None
        guidance, max_delay = Guidance.none(noise), self.model.config.max_delay
        for row, overlap in enumerate(overlaps):
            if overlap is not None:
                steps = len(overlap.actions)
                states = self.transforms.request_states(requests[row : row + 1])
                guidance.actions[row, :steps] = torch.from_numpy(self.transforms.model_actions(overlap.actions, states))
                # A model that learned this delay joins the old chunk by itself. Any other needs the pull.
                guidance.delay[row] = min(overlap.delay, max_delay)
                if not max_delay or overlap.delay > max_delay:
                    guidance.weights[row, :steps] = torch.from_numpy(overlap.weights)
                    guidance.max_weight[row] = overlap.max_guidance_weight
        return guidance

    def _overlap(self, request: Request) -> Overlap | None:
        return Overlap.of(request, self.model.config.action_horizon, self.transforms.action_dim)

    def _at_speed(self, chunk: np.ndarray, request: Request) -> np.ndarray:
        if self._resampler is None:
            return chunk
        return self._resampler(chunk, request_speed(request), self._last_action(chunk, request))

    def _capped(self, chunk: np.ndarray, request: Request) -> np.ndarray:
        caps = [self._cap] if self._cap else []
        if request.get("max_step") is not None:
            caps.append(cap_settings(self.checkpoint.config.data, request["max_step"]))
        if not caps:
            return chunk
        cap = min(caps, key=attrgetter("action_limit"))
        return slowed(chunk, self._last_action(chunk, request), self._overlap(request), cap)

    def _last_action(self, chunk: np.ndarray, request: Request) -> np.ndarray:
        if request.get("last_action") is None:
            state = request_state(request, self.robot, self._state_column) if self._action_space != "delta" else None
            held = chunk[0] if state is None else self.robot.holding(state)
            poses = [
                place
                for part in self.robot.parts
                if part.is_pose
                for place in part.columns
                if not np.isnan(held[place])
            ]
            return np.where(np.isin(range(len(held)), poses), held, chunk[0])
        action = finite_array(request["last_action"], "last_action")
        if action.shape != chunk[0].shape:
            raise SettingsError(f"last_action has the shape {action.shape}.", f"Send {len(chunk[0])} numbers.")
        return action

    def _with_query_points(self, request: Request) -> Request:
        key = self.transforms.state_key
        if not self.checkpoint.config.data.query_points or request.get(key) is not None:
            return request
        if self._calibrations is None:
            raise SettingsError(
                f"The request has no {key!r}, and without the cameras' calibration it cannot be worked out.",
                "Send its 78 numbers, or give a calibration (`serve --calibration FILE`).",
            )
        calibration = self._calibrations.for_task(self.transforms.request_prompt(request))
        return {**request, key: query_points(_robot_state(request), calibration).ravel()}


def _names_its_joints(request: Request) -> bool:
    return request.get("state_names") is not None or request.get("action_names") is not None


def _robot_state(request: Request) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        state = np.asarray(request.get(STATE), dtype=np.float64)
        if state.shape == (STATE_WIDTH,) and np.isfinite(state).all():
            return state
    raise SettingsError(
        f"The query points are worked out from {STATE!r}, which is missing or malformed.",
        f"Send {STATE_WIDTH} finite numbers: the position, the axis-angle rotation and the two fingers.",
    )


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(seed) % 2**63)
