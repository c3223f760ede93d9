"""Between the data's own units and the model's. Training and serving both pass through here, so they cannot drift."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from robostage.core.errors import SettingsError
from robostage.core.robot.speeds import Auto, Speed, top_speed
from robostage.train.data.config import IMAGE_KEYS, DataConfig
from robostage.train.data.images import model_image
from robostage.train.data.statistics import ColumnStatistics, Statistics
from robostage.train.model.config import ModelConfig
from robostage.train.model.inputs import Observation, Targets, pad_tokens
from robostage.train.tokenizer import Tokenizer

# The model's name for the camera behind each key of a request.
VIEWS = dict(zip(IMAGE_KEYS, ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"), strict=True))

# Many points never move, such as the grid at its launch, and their own range would blow rounding up into noise.
# Query points get the wider floor because augmentation moves them. Both are shares of the image.
_LEAST_QUERY_SPAN, _LEAST_DISPLACEMENT_SPAN = 0.25, 0.02
# The model still sees masked track entries, and a lost point can lie anywhere.
_LARGEST_MASKED_TRACK = 3.0
_LARGEST_SIDE = 8192
_AUTO_FACTOR = 32


class Transforms:
    """Normalises, tokenises and batches inputs, and takes the model's outputs back to the data's units.

    `data` is a resolved config: `Demonstrations.config`, or a checkpoint's.
    """

    def __init__(self, data: DataConfig, model: ModelConfig, statistics: Statistics, tokenizer: Tokenizer) -> None:
        if not data.cameras:
            raise SettingsError("The data config names no cameras.", "Use the one that Demonstrations.open gives.")
        if statistics.actions.width > model.action_dim:
            raise SettingsError(
                f"The actions have {statistics.actions.width} numbers, and the model takes at most {model.action_dim}.",
                f"Choose the parts that move with --data.action-dims, by name or range{_some_parts(data)}.",
            )
        if data.include_track_targets and statistics.track_targets is None:
            raise SettingsError(
                "This config has track targets, and its statistics do not.", "Run `robostage train norm-stats` for it."
            )
        self.data, self.model, self.statistics, self.tokenizer = data, model, statistics, tokenizer
        self.image_keys = tuple(VIEWS)[: len(data.cameras)]
        self.state_key = data.state_key
        self.state_dim, self.action_dim = statistics.state.width, statistics.actions.width
        self._state = statistics.state.widened(_LEAST_QUERY_SPAN) if data.query_points else statistics.state
        self._is_constant = (self._state.q99 == self._state.q01) & (type(self._state) is ColumnStatistics)
        self._tracks = statistics.track_targets and statistics.track_targets.widened(_LEAST_DISPLACEMENT_SPAN)
        robot = data.robot
        self.state_names = robot.state_names or None if robot else None
        self.action_names = robot.action_names or None if robot else None
        self.fps = robot.fps if robot else None
        self.relative = bool(data.relative_actions)
        self._needs_state = model.state_input or self.relative

    @property
    def request_keys(self) -> tuple[str, ...]:
        """What a request must hold. It may leave out the prompt if the config has a default one."""
        return (*self.image_keys, *([self.state_key] if self._needs_state else []), "prompt")

    def observe(self, requests: Sequence[Mapping[str, Any]], speeds: Sequence[Speed]) -> Observation:
        """A batch from raw requests, each with `request_keys`. A malformed one raises `SettingsError`."""
        if not requests or len(requests) != len(speeds):
            raise SettingsError(f"There are {len(requests)} requests and {len(speeds)} speeds.", "Give one of each.")
        images = self.model_images([[_frame(self._get(one, key), key) for one in requests] for key in self.image_keys])
        states = self.request_states(requests) if self.model.state_input else None
        return self.observation(images, states, [self.request_prompt(request) for request in requests], speeds)

    def model_images(self, views: Iterable[Iterable[np.ndarray]]) -> np.ndarray:
        """Each view's uint8 frames, of any sizes, as the (views, count, size, size, 3) that a policy is shown."""
        size, resize = self.model.image_size, self.data.image_resize
        return np.array([[model_image(frame, size, resize) for frame in frames] for frames in views])

    def request_states(self, requests: Sequence[Mapping[str, Any]]) -> np.ndarray | None:
        """The requests' raw states as (B, state_dim), unless neither the model nor its actions need them."""
        return np.stack([self._request_state(request) for request in requests]) if self._needs_state else None

    def longest_encoding(self, prompt: str, speeds: Iterable[Speed]) -> int:
        """The tokens of `prompt` beside the state that takes the most digits to spell, at the worst of `speeds`."""
        state = self.prompt_state(np.ones(self.state_dim))
        return max(len(self.tokenizer.encode(prompt, speed, state)) for speed in speeds)

    def prompt_state(self, state: np.ndarray) -> np.ndarray:
        """A normalised state with the zeros that the prompt spells after it, if there are any."""
        padding = self.data.prompt_state_width - len(state)
        return np.pad(state, (0, padding)) if padding > 0 else state

    def empty_images(self, count: int) -> np.ndarray:
        """Room for `count` samples' square images, as (views, count, size, size, 3)."""
        return np.empty((len(self.image_keys), count, self.model.image_size, self.model.image_size, 3), np.uint8)

    def observation(
        self, images: np.ndarray, states: np.ndarray | None, prompts: Sequence[str], speeds: Sequence[Any] | np.ndarray
    ) -> Observation:
        """A batch from filled `empty_images`, raw states and prompts. `speeds` is (B,) or (B, V)."""
        speeds = np.asarray(speeds, dtype=object)
        states = None if states is None else self.normalize_states(states)
        first_speeds = speeds.reshape(len(prompts), -1)[:, 0].tolist()
        tokens, token_mask = pad_tokens(
            [
                self.tokenizer.encode(prompt, speed, None if states is None else self.prompt_state(states[row]))
                for row, (prompt, speed) in enumerate(zip(prompts, first_speeds, strict=True))
            ]
        )
        return Observation(
            images={VIEWS[key]: torch.from_numpy(images[view]) for view, key in enumerate(self.image_keys)},
            tokens=tokens,
            token_mask=token_mask,
            speed=torch.from_numpy(np.vectorize(_as_number, otypes=[np.float32])(speeds)),
            state=None if states is None else torch.from_numpy(states),
        )

    def normalize_states(self, states: np.ndarray) -> np.ndarray:
        """Raw (..., state_dim) states as the model reads them. A query point with no position becomes 0."""
        normalized = self._state.normalize(states)
        if self.data.query_points:
            return np.nan_to_num(normalized)
        # With no range in the statistics, the model has only ever seen -1 there, and a tremor would look like a leap.
        return np.where(self._is_constant, np.float32(-1), normalized)

    def targets(
        self,
        actions: np.ndarray,
        valid: np.ndarray,
        moves: np.ndarray | None = None,
        visible: np.ndarray | None = None,
        *,
        states: np.ndarray | None = None,
    ) -> Targets:
        """A batch from raw (..., T, action_dim) chunks, and how far the points move from the query, (..., T, 39, 2)."""
        padded = self.model_actions(actions, states)
        if moves is None or visible is None or self._tracks is None:
            return Targets(torch.from_numpy(padded), torch.from_numpy(valid))
        tracks = self._tracks.normalize(moves.reshape(*moves.shape[:-2], -1))
        mask = visible.repeat(2, axis=-1)
        tracks = np.where(mask, tracks, np.nan_to_num(tracks).clip(-_LARGEST_MASKED_TRACK, _LARGEST_MASKED_TRACK))
        return Targets(*map(torch.from_numpy, (padded, valid, tracks, mask)))

    def model_actions(self, actions: ArrayLike, states: ArrayLike | None = None) -> np.ndarray:
        """Raw (..., action_dim) actions as the model has them: from `states` if relative, normalised and padded."""
        actions = np.asarray(actions)
        padded = np.zeros((*actions.shape[:-1], self.model.action_dim), np.float32)
        padded[..., : self.action_dim] = self.statistics.actions.normalize(actions - self.origins(states, actions))
        return padded

    def raw_actions(self, actions: ArrayLike, states: ArrayLike | None = None) -> np.ndarray:
        """The inverse of `model_actions`. Relative actions need the raw state that each chunk starts from."""
        raw = self.statistics.actions.denormalize(np.asarray(actions)[..., : self.action_dim])
        return raw + self.origins(states, raw)

    def origins(self, states: ArrayLike | None, actions: np.ndarray) -> np.ndarray:
        """What the model's actions are measured from, shaped to broadcast over chunks of `actions`."""
        if not self.relative or self.data.robot is None:
            return np.zeros(self.action_dim, np.float32)
        if states is None:
            raise SettingsError("These actions are relative to the state, and none was given.", "Pass `states`.")
        origins = self.data.robot.origins(np.asarray(states))
        return origins.reshape(*origins.shape[:-1], *[1] * (actions.ndim - origins.ndim), self.action_dim)

    def raw_tracks(self, tracks: ArrayLike, queries: ArrayLike) -> np.ndarray:
        """The model's (B, T, 78) tracks as (B, T, 39, 2) image points, given the (B, 78) raw query points."""
        if self._tracks is None:
            raise SettingsError("These statistics describe no tracks.")
        moves = self._tracks.denormalize(np.asarray(tracks))
        starts = np.asarray(queries, dtype=np.float32).reshape(len(moves), *[1] * (moves.ndim - 2), moves.shape[-1])
        return (starts + moves).reshape(*moves.shape[:-1], -1, 2)

    def _get(self, request: Mapping[str, Any], key: str) -> Any:
        if request.get(key) is None:
            raise SettingsError(f"The request has no {key!r}.", f"It needs: {', '.join(self.request_keys)}.")
        return request[key]

    def _request_state(self, request: Mapping[str, Any]) -> np.ndarray:
        state = _array(self._get(request, self.state_key), self.state_key)
        if self.data.robot is not None and self.data.state_dims:
            state = self.data.robot.chosen_state(state)
        as_points = self.data.query_points and state.shape == (self.state_dim // 2, 2)
        if state.shape != (self.state_dim,) and not as_points:
            raise SettingsError(f"{self.state_key} has the shape {state.shape}.", f"Send {self.state_dim} numbers.")
        with np.errstate(over="ignore"):
            state = state.astype(np.float32).ravel()
        if not np.isfinite(state).all():
            raise SettingsError(f"{self.state_key} has NaN or infinite values.", "Send finite numbers.")
        return state

    def request_prompt(self, request: Mapping[str, Any]) -> str:
        """The request's task text, or the config's default where it has none."""
        default = self.data.default_prompt
        prompt = default if default is not None and request.get("prompt") is None else self._get(request, "prompt")
        if isinstance(prompt, np.ndarray) and prompt.size == 1:
            prompt = prompt.item()
        if isinstance(prompt, bytes):
            prompt = prompt.decode(errors="replace")
        if not isinstance(prompt, str):
            raise SettingsError(f"The prompt is of type {type(prompt).__name__}.", "Send text.")
        return prompt if prompt.strip() else default or ""


def _as_number(speed: Speed) -> float:
    """For a model that reads the speed as a number, auto is its ceiling in a range that no constant speed reaches."""
    return _AUTO_FACTOR * top_speed(speed) if isinstance(speed, Auto) else speed


def _some_parts(data: DataConfig) -> str:
    return f". The parts are: {data.robot.describe()}" if data.robot and data.robot.parts else ""


def _array(value: Any, key: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.empty(0, object)
    if array.dtype.kind not in "fiu":
        raise SettingsError(f"{key} is not an array of numbers.", "Send a numpy array.")
    return array


def _frame(value: Any, key: str) -> np.ndarray:
    """An image in any of the forms that openpi takes, as uint8 (height, width, 3)."""
    image = _array(value, key)
    if image.ndim == 3 and image.shape[0] == 3 and image.shape[2] != 3:
        image = image.transpose(1, 2, 0)
    if image.ndim != 3 or image.shape[2] != 3 or not image.size or max(image.shape) > _LARGEST_SIDE:
        raise SettingsError(
            f"{key} has the shape {np.shape(value)}.", f"Send RGB as (height, width, 3), up to {_LARGEST_SIDE} a side."
        )
    if image.dtype != np.uint8:
        brightest = 1 if image.dtype.kind == "f" else 255
        if not 0 <= image.min() <= image.max() <= brightest:
            raise SettingsError(
                f"{key} is {image.dtype} from {image.min():g} to {image.max():g}.",
                "Send uint8, or floats from 0 to 1.",
            )
        image = np.rint(image * (255 / brightest)).astype(np.uint8)
    return np.ascontiguousarray(image)
