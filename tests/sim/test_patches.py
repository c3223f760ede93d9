"""Each test fails when a library changes an internal that `runtime.py` patches or `envs/libero.py` reads."""

import importlib
import inspect
import runpy
import subprocess
import sys
from importlib.metadata import distribution

import pytest

from robostage.sim.runtime import import_libero, import_robosuite, use_libero_assets


def test_robosuite_still_needs_its_macros_changed_and_obeys_them():
    defaults = runpy.run_path(str(distribution("robosuite").locate_file("robosuite/macros.py")))
    assert (defaults["FILE_LOGGING_LEVEL"], defaults["MUJOCO_GPU_RENDERING"]) == ("DEBUG", True)
    script = """
import logging, os, sys
os.environ |= {"CUDA_VISIBLE_DEVICES": "0", "MUJOCO_EGL_DEVICE_ID": "3"}  # which robosuite refuses
from robostage.sim.runtime import import_robosuite
logger = import_robosuite().utils.log_utils.ROBOSUITE_DEFAULT_LOGGER
assert not any(isinstance(handler, logging.FileHandler) for handler in logger.handlers)
assert "OpenGL" not in sys.modules and os.environ["MUJOCO_EGL_DEVICE_ID"] == "3"
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_libero_takes_its_assets_from_the_folder_that_we_name(tmp_path, monkeypatch):
    pytest.importorskip("libero")
    monkeypatch.setattr(import_libero(), "_assets_path_cache", None)  # fails if the name is gone, and restores it
    assert use_libero_assets(tmp_path) == str(tmp_path.resolve())


def test_the_private_names_that_we_read_exist():
    pytest.importorskip("libero")
    import_libero()
    bindings = import_robosuite().utils.binding_utils
    assert "self._model =" in inspect.getsource(bindings.MjModel.__init__)
    assert "self._data =" in inspect.getsource(bindings.MjData.__init__)
    problem = importlib.import_module("libero.libero.envs").TASK_MAPPING["libero_tabletop_manipulation"]
    assert callable(problem._check_success)
    assert callable(problem._post_process)
    assert "self._arena_type =" in inspect.getsource(problem.__base__.__init__)
