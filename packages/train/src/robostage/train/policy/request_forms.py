"""The keys under which clients send an observation: openpi's for LIBERO, ALOHA and DROID, or the dataset's own.

A request in any of these forms is restated under LIBERO's keys, which are the ones that the transforms read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robostage.core.client.request_values import DROID_STATE, STATE, finite_array
from robostage.core.errors import SettingsError, abridge
from robostage.core.progress import say
from robostage.core.robot.names import short_name
from robostage.core.roles import is_wrist_camera

type Request = Mapping[str, Any]

_ALOHA_IMAGES = "images"
_DROID_PREFIX = "observation/"


@dataclass(frozen=True)
class _Form:
    name: str
    images: tuple[str, ...]
    """The key of each of the policy's cameras. ALOHA's are `images/<name>`, for the entries of its map."""
    state: tuple[str, ...]
    """The keys whose numbers, joined, are the state."""
    prompt: str = "prompt"


class RequestForms:
    """The forms that one policy takes. `cameras` and `state_column` are its dataset's names, `image_keys` LIBERO's."""

    def __init__(
        self,
        cameras: Sequence[str],
        image_keys: Sequence[str],
        state_column: str,
        reads_state: bool,
        action_space: str | None,
    ) -> None:
        self._action_space = action_space
        self._cameras, self._image_keys, self._reads_state = tuple(cameras), tuple(image_keys), reads_state
        aloha = _match(cameras, ("cam_high", "cam_left_wrist", "cam_right_wrist"))
        droid = _match(cameras, ("exterior_image_1_left", "wrist_image_left", "wrist_image_left"))
        self._libero = _Form("LIBERO", self._image_keys, (STATE,))
        self._forms = (
            self._libero,
            _Form("lerobot", self._cameras, (state_column,), "task"),
            _Form("ALOHA", tuple(f"{_ALOHA_IMAGES}/{name}" for name in aloha), ("state",)),
            _Form("DROID", tuple(_DROID_PREFIX + name for name in droid), DROID_STATE),
        )
        self._announced: set[_Form] = set()

    @property
    def keys(self) -> dict[str, list[str]]:
        """What a request must hold, in each form."""
        return {form.name: self._keys(form) for form in self._forms}

    def restate(self, request: Request) -> Request:
        """`request` with its images, state and task under LIBERO's keys too."""
        values = dict(request)
        if isinstance(images := request.get(_ALOHA_IMAGES), Mapping):
            values |= {f"{_ALOHA_IMAGES}/{name}": image for name, image in images.items()}
        form = self._form_of(values)
        if form is self._libero:
            return request
        is_for_velocities = form.name == "DROID" and request.get("action_space") != "joint_position"
        if is_for_velocities and self._action_space not in ("delta", "joint_velocity"):
            raise SettingsError(
                "openpi's DROID client takes a reply for joint velocities, and this policy's actions are "
                f"{'positions' if self._action_space else 'not known to be those'}.",
                'Train on joint velocities. If your client commands positions, send action_space="joint_position".',
            )
        state_keys = form.state if self._reads_state and values.get("observation/query_state") is None else ()
        if missing := [key for key in (*form.images, *state_keys) if values.get(key) is None]:
            raise SettingsError(
                f"The request is in {form.name}'s form, and has no {' or '.join(map(repr, missing))}.",
                f"It needs: {', '.join(self._keys(form))}.",
            )
        values |= {ours: values[theirs] for ours, theirs in zip(self._image_keys, form.images, strict=True)}
        if state_keys:
            values[STATE] = np.concatenate([finite_array(values[key], key).ravel() for key in state_keys])
        if values.get(form.prompt) is not None:
            values["prompt"] = values[form.prompt]
        if form.images != self._cameras and form not in self._announced:
            self._announced.add(form)
            pairs = (f"{key} as {camera}" for key, camera in zip(form.images, self._cameras, strict=True))
            say(f"Requests in {form.name}'s form: taking {', '.join(pairs)}.")
        return values

    def _form_of(self, values: Request) -> _Form:
        """The form that has the most of its images in the request. Forms can share a key, and a tie goes to LIBERO."""

        def found(form: _Form) -> int:
            return sum(values.get(key) is not None for key in form.images)

        if not found(form := max(self._forms, key=found)):
            forms = [f"{name}: {', '.join(keys)}" for name, keys in self.keys.items()]
            raise SettingsError(
                f"The request has none of this policy's images. Its keys are {', '.join(map(str, values)):.400}.",
                f"It needs one of these sets:{abridge(forms)}",
            )
        return form

    def _keys(self, form: _Form) -> list[str]:
        return [*form.images, *(form.state if self._reads_state else ()), form.prompt]


def _match(cameras: Sequence[str], views: tuple[str, str, str]) -> list[str]:
    """A client's name for each camera, given its names for the main view, the left or only wrist, and the right wrist.

    A camera gets the view of its own name, or else the view of its role. Where that is taken, as it is for a second
    fixed camera, the client must send it under the dataset's name, such as `cam_low`.
    """
    own = list(map(short_name, cameras))
    names: list[str] = []
    for name in own:
        view = views[0] if not is_wrist_camera(name) else views[2] if "right" in name else views[1]
        is_theirs = name in (*views, "cam_low", "exterior_image_2_left")
        names.append(name if is_theirs or view in (*own, *names) else view)
    return names
