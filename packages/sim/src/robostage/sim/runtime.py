"""Imports MuJoCo and robosuite. Both pick their OpenGL backend on import, so the package takes them from here."""

import ctypes.util
import importlib
import logging
import os
import runpy
import sys
import warnings
from importlib.metadata import distribution
from pathlib import Path
from types import ModuleType
from typing import Any

_LIBRARIES = {"osmesa": "OSMesa", "egl": "EGL"}
_NO_BACKEND = "disable"


def choose_backend() -> str:
    """The user's MUJOCO_GL; else EGL beside a GPU and OSMesa otherwise, or whichever of the two is installed."""
    chosen = (os.environ.get("MUJOCO_GL") or os.environ.get("PYOPENGL_PLATFORM", "")).lower().strip()
    if chosen:
        return chosen
    if sys.platform != "linux":
        return "cgl" if sys.platform == "darwin" else "glfw"
    has_gpu = Path("/dev/nvidiactl").exists() and ctypes.util.find_library("EGL_nvidia")
    order = ("egl", "osmesa") if has_gpu else ("osmesa", "egl")
    return next((name for name in order if ctypes.util.find_library(_LIBRARIES[name])), _NO_BACKEND)


def _import_without_opengl(name: str) -> Any:
    """Physics must work where no renderer does, so OpenGL is loaded only for the first picture."""
    saved = os.environ.get("MUJOCO_GL")
    os.environ["MUJOCO_GL"] = _NO_BACKEND
    try:
        return importlib.import_module(name)
    finally:
        if saved is None:
            del os.environ["MUJOCO_GL"]
        else:
            os.environ["MUJOCO_GL"] = saved


def import_robosuite() -> Any:
    """robosuite, without its warnings, its forced EGL and its log file, which two users of a machine cannot share."""
    if "robosuite" in sys.modules:
        return sys.modules["robosuite"]
    # It reads these settings while it is imported, so they are loaded and changed ahead of the package.
    macros = ModuleType("robosuite.macros")
    vars(macros).update(runpy.run_path(str(distribution("robosuite").locate_file("robosuite/macros.py"))))
    vars(macros).update(__name__="robosuite.macros", FILE_LOGGING_LEVEL=None, MUJOCO_GPU_RENDERING=False)
    sys.modules["robosuite.macros"] = macros
    sys.modules["robosuite.macros_private"] = ModuleType("robosuite.macros_private")
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # a backslash in its logo
        robosuite = _import_without_opengl("robosuite")
    robosuite.macros = macros
    return robosuite


mujoco: Any = _import_without_opengl("mujoco")
# By default MuJoCo appends its warnings to a file in the working folder.
mujoco.set_mju_user_warning(logging.getLogger("robostage.sim").warning)
