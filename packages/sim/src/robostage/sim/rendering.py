"""Off-screen camera images, drawn only on request."""

import atexit
import functools
import importlib
import os
from typing import Any

import numpy as np

from robostage.core.errors import SettingsError
from robostage.sim.errors import RendererError
from robostage.sim.runtime import choose_backend, mujoco
from robostage.sim.tasks import IMAGE_SIZES

_BACKENDS = ("osmesa", "egl", "glfw", "cgl")
_REMEDY = (
    "On a CPU, install OSMesa (`apt-get install libosmesa6`). On an NVIDIA GPU, install `libegl1` and give the "
    "container NVIDIA_DRIVER_CAPABILITIES=all. Leave MUJOCO_GL unset, or set it to osmesa or egl. "
    "Replay and `robostage sim record --no-cameras` need no renderer."
)


@functools.cache
def _open_context() -> tuple[str, Any]:
    """The process's one OpenGL context. Each model draws into a buffer of its own inside it."""
    backend = choose_backend()
    if backend not in _BACKENDS:
        chosen = os.environ.get("MUJOCO_GL")
        cause = f"MUJOCO_GL is {chosen!r}" if chosen else "neither OSMesa nor EGL is installed"
        raise RendererError(f"Camera images cannot be drawn: {cause}.", _REMEDY)
    try:
        base = importlib.import_module(f"mujoco.{backend}").GLContext
        # MuJoCo's finaliser would run after OpenGL is unloaded and print a traceback, so `atexit` frees it instead.
        context = type("GLContext", (base,), {"__del__": lambda self: None})(1, 1)
        context.make_current()
    except Exception as error:  # PyOpenGL reports a missing library in many ways, AttributeError among them
        raise RendererError(
            f"Camera images cannot be drawn: {backend} did not start ({type(error).__name__}: {error}).", _REMEDY
        ) from error
    atexit.register(context.free)
    return backend, context


def check_renderer() -> str:
    """Draw one picture and return the backend's name, or raise `RendererError` with what to install."""
    model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><camera/></worldbody></mujoco>")
    renderer = Renderer(model, mujoco.MjData(model), fast=True)
    renderer.render(0, IMAGE_SIZES.start)
    renderer.close()
    return _open_context()[0]


class Renderer:
    """Draws a model's visual geometry. `fast` leaves out shadows, reflections, markers and anti-aliasing."""

    def __init__(self, model: Any, data: Any, *, fast: bool) -> None:
        self._model, self._data = model, data
        self._scene = mujoco.MjvScene(model, maxgeom=model.ngeom + model.nsite + 100)
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = 0  # robosuite's group for collision shapes
        self._buffers: Any = None
        if fast:
            self._options.sitegroup[:] = 0
            quality = model.vis.quality
            quality.offsamples, quality.shadowsize, quality.numquads, quality.numslices = 0, 0, 1, 12
            flags = mujoco.mjtRndFlag
            for flag in (flags.mjRND_SHADOW, flags.mjRND_REFLECTION, flags.mjRND_SKYBOX, flags.mjRND_HAZE):
                self._scene.flags[flag] = 0

    def render(self, camera: int, size: int) -> np.ndarray:
        """uint8 (size, size, 3): OpenGL's upside-down image turned by 180 degrees, so upright and mirrored."""
        if size not in IMAGE_SIZES:
            raise SettingsError(f"The image size is {size}.", f"Choose {IMAGE_SIZES[0]} to {IMAGE_SIZES[-1]} pixels.")
        backend, context = _open_context()
        context.make_current()
        if self._buffers is None or self._buffers.offWidth < size:
            self._allocate(size, backend)
        self._camera.fixedcamid = camera
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self._model, self._data, self._options, None, self._camera, everything, self._scene)
        viewport, pixels = mujoco.MjrRect(0, 0, size, size), np.empty((size, size, 3), np.uint8)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._buffers)
        mujoco.mjr_render(viewport, self._scene, self._buffers)
        mujoco.mjr_readPixels(pixels, None, viewport, self._buffers)
        return np.ascontiguousarray(pixels[::-1, ::-1])

    def close(self) -> None:
        if self._buffers is not None:
            _open_context()[1].make_current()
            self._buffers.free()
            self._buffers = None

    def _allocate(self, size: int, backend: str) -> None:
        self.close()
        self._model.vis.global_.offwidth = self._model.vis.global_.offheight = size
        try:
            self._buffers = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_50)
        except mujoco.FatalError as error:
            raise RendererError(f"Camera images cannot be drawn with {backend}: {error}.", _REMEDY) from error
