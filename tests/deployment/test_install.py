"""Each stage alone, in a new environment outside the checkout. Run with `make test-install`; git gives HEAD."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).resolve().parents[2]
# Each stage's job on the sample, a file that the job makes, and packages that the stage must not bring.
STAGES = {
    "preprocess": (
        "preprocess run --rlds-dir demos --output-dir out --svd-path stand-in --episodes 0-2",
        "meta_info/out/stat.json",
        {"mujoco", "robosuite", "lerobot", "timm"},
    ),
    "train": (
        "train ablate --only range_wide --train-config pi05_tiny --data-root demos --project-root out "
        "--num-train-steps 2",
        "checkpoints/pi05_tiny/pi05_online_sliding_range_wide_text/2/model.safetensors",
        {"mujoco", "tensorflow-cpu", "lerobot", "diffusers"},
    ),
    "pbrl": (
        "pbrl build --dataset-1 demos --episodes-1 0 2 4 6 --n-demos-for-preference 3 --num-queries 100 "
        "--feature-extractor timm:resnet18.a1_in1k --output-dir out",
        "pairs.npz",
        {"mujoco", "tensorflow-cpu", "tensorflow", "lerobot"},
    ),
}
# It never names the plugin: lerobot must find it, as its commands do.
RUN_THE_PLUGIN = """
import torch
from lerobot.policies import get_policy_class
from lerobot.utils.import_utils import register_third_party_plugins

register_third_party_plugins()
policy = get_policy_class("robostage").from_pretrained("exported")
batch = {key: torch.zeros(1, *feature.shape) for key, feature in policy.config.input_features.items()}
print(tuple(policy.select_action(batch | {"task": "lift"}).shape))
"""


def run(*command, cwd):
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    result = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    run("uv", "build", "--all-packages", "--wheel", "--out-dir", folder, cwd=ROOT)
    return folder


@pytest.mark.parametrize("origin", ["wheels", "git"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_installs_alone_and_runs(stage, origin, wheels, tmp_path):
    job, product, unwanted = STAGES[stage]
    if origin == "wheels":
        requirements = [next(wheels.glob(f"robostage_{name}-*.whl")) for name in ("core", stage)]
    else:
        requirements = [f"git+{ROOT.as_uri()}#subdirectory=packages/{name}" for name in ("core", stage)]
    run("uv", "venv", "--python", sys.executable, cwd=tmp_path)
    run("uv", "pip", "install", "--constraint", ROOT / "requirements/pins.txt", *requirements, cwd=tmp_path)
    installed = {package["name"] for package in json.loads(run("uv", "pip", "list", "--format=json", cwd=tmp_path))}
    assert {name for name in installed if "robostage" in name} == {"robostage-core", f"robostage-{stage}"}
    assert not installed & unwanted

    robostage = tmp_path / ".venv/bin/robostage"
    run(robostage, "sample", "demos", "--format", "rlds" if stage == "preprocess" else "lerobot", cwd=tmp_path)
    run(robostage, *job.split(), cwd=tmp_path)
    assert (tmp_path / "out" / product).stat().st_size


@pytest.mark.parametrize("origin", ["wheels", "git"])
def test_the_plugin_installs_and_lerobot_runs_it(origin, wheels, tmp_path):
    if origin == "wheels":
        names = ("robostage_core", "robostage_train", "lerobot_policy_robostage")
        requirements = [next(wheels.glob(f"{name}-*.whl")) for name in names]
    else:
        names = ("core", "train", "lerobot_policy_robostage")
        requirements = [f"git+{ROOT.as_uri()}#subdirectory=packages/{name}" for name in names]
    run("uv", "venv", "--python", sys.executable, cwd=tmp_path)
    run("uv", "pip", "install", "--constraint", ROOT / "requirements/pins.txt", *requirements, cwd=tmp_path)
    checkpoint = ROOT / "tests/compat/v0.1.0/finished/training/checkpoints/pi05_tiny/run"
    programs = tmp_path / ".venv/bin"
    run(programs / "robostage", "train", "export", checkpoint, "exported", "--format", "lerobot-plugin", cwd=tmp_path)
    assert run(programs / "python", "-c", RUN_THE_PLUGIN, cwd=tmp_path).strip() == "(1, 7)"
