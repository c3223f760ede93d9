"""LIBERO's tasks: its scenes, goals and visuals, driven by our controller.

robosuite and LIBERO give their MuJoCo model and their goal only under private names, which tests/sim/test_patches.py
watches. This file reads them, and changes none.
"""

import contextlib
import importlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from robostage.core.errors import DatasetError, SettingsError
from robostage.sim.env import Env
from robostage.sim.runtime import mujoco, use_libero_assets
from robostage.sim.starts import Start
from robostage.sim.tasks import Task, libero_folder

_SETTLE_STEPS = 10
_PLACEMENT_ATTEMPTS = 100
_ASSETS_REMEDY = (
    "Download all of them with `hf download lerobot/libero-assets --repo-type dataset --local-dir FOLDER`, "
    "and name that folder as LIBERO's assets."
)


@contextlib.contextmanager
def _seeded(seed: int, number: int) -> Iterator[None]:
    """Seed NumPy's global generator, with which LIBERO places objects, and restore the caller's state afterwards."""
    saved = np.random.get_state()
    np.random.seed(np.random.SeedSequence([seed, number]).generate_state(4))
    try:
        yield
    finally:
        np.random.set_state(saved)


def load_problem(task: Task, assets: str | Path | None) -> Any:
    """LIBERO's own robosuite environment for `task`, without cameras."""
    if assets is not None and not (Path(assets).expanduser() / "scenes").is_dir():
        raise DatasetError(f"{assets} is not LIBERO's assets folder: it has no folder `scenes`.", _ASSETS_REMEDY)
    folder = use_libero_assets(assets)
    if not Path(folder).is_dir():
        raise DatasetError("LIBERO's assets are not installed and could not be downloaded.", _ASSETS_REMEDY)
    bddl = libero_folder() / "bddl_files" / task.suite / f"{task.file_stem}.bddl"
    try:
        with contextlib.redirect_stdout(io.StringIO()), _seeded(0, 0):
            wrapper = importlib.import_module("libero.libero.envs.env_wrapper").ControlEnv
            return wrapper(str(bddl), use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False).env
    except (FileNotFoundError, ValueError) as error:  # MuJoCo reports a missing mesh as a ValueError
        raise DatasetError(f"The assets in {folder} do not cover {task.name}: {error}.", _ASSETS_REMEDY) from error


def _stored_states(task: Task) -> np.ndarray:
    import torch

    # The file is a pickled NumPy array. Allowing only the parts of an array keeps it from running code.
    arrays = [(np._core.multiarray._reconstruct, "numpy.core.multiarray._reconstruct")]  # type: ignore[attr-defined]
    path = libero_folder() / "init_files" / task.suite / f"{task.file_stem}.pruned_init"
    with torch.serialization.safe_globals([*arrays, np.ndarray, np.dtype, np.dtypes.Float64DType]):
        return np.asarray(torch.load(path, weights_only=True))


def ignore_colour_spaces(model: Any) -> None:
    """Draw textures as MuJoCo did for the demonstrations. From 3.3.3 it darkens a PNG that has an sRGB chunk."""
    if hasattr(model, "tex_colorspace"):
        model.tex_colorspace[:] = mujoco.mjtColorSpace.mjCOLORSPACE_LINEAR


class LiberoEnv(Env):
    settles_from_rest = True  # this moves the hand by a few millimetres, as in the benchmark's own episodes

    def __init__(self, task: Task, controller: str, image_size: int, assets: str | Path | None) -> None:
        self._problem = problem = load_problem(task, assets)
        model, data = problem.sim.model._model, problem.sim.data._data
        ignore_colour_spaces(model)
        self._place(0, 0)
        self._states: np.ndarray | None = None
        self.scene = "libero_" + {"table": "kitchen"}.get(problem._arena_type, problem._arena_type)
        objects = [thing.root_body for thing in problem.objects]
        fixtures = [thing.root_body for thing in problem.fixtures]
        super().__init__(task, controller, image_size, model, data, objects=objects, fixtures=fixtures)

    def start(self, number: int, seed: int = 7) -> Start:
        if self._states is None:
            self._states = _stored_states(self.task)
        if not 0 <= number < len(self._states) or seed < 0:
            raise SettingsError(
                f"{self.task.name} has no start {number} with seed {seed}.",
                f"LIBERO stores {len(self._states)} starts a task, and a seed may not be negative.",
            )
        # The stored states leave out the fixtures, which LIBERO moves a little at every reset.
        self._running = False
        self._place(seed, number)
        return Start(tuple(self._states[number].tolist()), self._fixture_poses(), 0.0, _SETTLE_STEPS)

    def success(self) -> bool:
        return bool(self._problem._check_success())

    def _place(self, seed: int, number: int) -> None:
        no_room = importlib.import_module("robosuite.utils.errors").RandomizationError
        with _seeded(seed, number):
            for _ in range(_PLACEMENT_ATTEMPTS - 1):
                with contextlib.suppress(no_room):
                    self._problem.reset()
                    return
            self._problem.reset()

    def _rest_posture(self, joints: np.ndarray) -> np.ndarray:
        # LIBERO's controller pulls towards the home pose, because it is made before the start's state is loaded.
        return self._problem.robots[0].init_qpos

    def _after_motion(self) -> None:
        self._problem._post_process()  # updates visuals that follow the state, such as the stove's flame
