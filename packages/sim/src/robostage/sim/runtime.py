"""Imports MuJoCo, robosuite and LIBERO without their side effects. The rest of the package takes them from here.

The two places marked `Patch` rely on a library's internals; tests/sim/test_patches.py fails if those change.
"""

import contextlib
import ctypes.util
import importlib.util
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.metadata import distribution
from pathlib import Path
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


@contextlib.contextmanager
def _environment(name: str, value: str | None) -> Iterator[None]:
    saved = os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if saved is not None:
            os.environ[name] = saved


def import_robosuite() -> Any:
    """robosuite without OpenGL, and without /tmp/robosuite.log, which a second user of the machine could not open."""
    if "robosuite" not in sys.modules:
        # Patch: robosuite acts on these two settings while it is imported, and 1.4.0 ignores them in macros_private.py.
        # So its settings module is imported on its own first.
        spec: Any = PathFinder.find_spec("robosuite.macros", [str(distribution("robosuite").locate_file("robosuite"))])
        macros: Any = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(macros)
        macros.FILE_LOGGING_LEVEL, macros.MUJOCO_GPU_RENDERING = None, False
        sys.modules[spec.name] = macros
        # Silence robosuite's advice to create macros_private.py.
        logging.getLogger("robosuite_logs").addFilter(lambda record: "macro" not in record.getMessage())
        with (
            _environment("MUJOCO_GL", _NO_BACKEND),
            # robosuite asserts that this is in CUDA_VISIBLE_DEVICES, although EGL numbers the GPUs in its own way.
            _environment("MUJOCO_EGL_DEVICE_ID", None),
            warnings.catch_warnings(action="ignore"),
        ):
            vars(importlib.import_module("robosuite"))["macros"] = macros
    return sys.modules["robosuite"]


def import_libero() -> Any:
    """LIBERO. Without a config file its import prompts and writes to the home folder, so it gets an empty one."""
    import_robosuite()
    if (Path(os.environ.get("LIBERO_CONFIG_PATH") or "~/.libero").expanduser() / "config.yaml").is_file():
        return importlib.import_module("libero.libero")
    with tempfile.TemporaryDirectory() as folder, _environment("LIBERO_CONFIG_PATH", folder):
        (Path(folder) / "config.yaml").write_text("{}")
        return importlib.import_module("libero.libero")


def use_libero_assets(folder: str | Path | None) -> str:
    """Point LIBERO at its assets and return their folder. Given None, it looks in its own and then downloads them."""
    libero = import_libero()
    # Patch: LIBERO has no setting for this folder, but it first looks where it cached the last one found.
    libero._assets_path_cache = None if folder is None else str(Path(folder).expanduser().resolve())
    with contextlib.redirect_stdout(sys.stderr):
        return libero.get_assets_path()


# Physics must work on a machine with no renderer, so OpenGL is loaded only for the first image.
with _environment("MUJOCO_GL", _NO_BACKEND):
    mujoco: Any = importlib.import_module("mujoco")
# By default MuJoCo appends its warnings to a file in the working folder.
mujoco.set_mju_user_warning(logging.getLogger("robostage.sim").warning)
