import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from robostage.core.errors import RobostageError
from robostage.pbrl import ReplayBuffer
from robostage.pbrl.encoding import encoders, objects
from tests.pbrl.support import TINY_ENCODER, write_rollouts


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOSTAGE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def tiny_dinov2(request, monkeypatch):
    def load_network():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return timm.create_model("test_vit", img_size=224, patch_size=28, depth=9, embed_dim=16, num_classes=0)

    if "real_dinov2" not in request.fixturenames:
        monkeypatch.setattr(objects, "load_network", load_network)


@pytest.fixture
def real_dinov2():
    try:
        objects.load_network()
    except RobostageError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), path)
    return path


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    write_rollouts(folder / "demos", [np.linspace(0, 1, steps) for steps in (24, 20, 22, 26, 18)])
    rollouts = [np.linspace(0, 1, 40), np.minimum(np.linspace(0, 1, 24), 0.4), 0.7 * np.sin(np.linspace(0, 3, 30))]
    write_rollouts(folder / "rollouts", [*rollouts, np.linspace(0, 1, 28)], extra_frame=True, seed=50)
    return folder


@pytest.fixture
def pools(recorded, tmp_path, tiny_weights):
    """A copy of demonstrations and rollouts with videos, and the arguments that label them."""
    demos, rollouts = (shutil.copytree(recorded / n, tmp_path / n) / "data.hdf5" for n in ("demos", "rollouts"))
    return SimpleNamespace(
        demos=demos,
        rollouts=rollouts,
        out=tmp_path / "out",
        build=[
            *("build", "--dataset-1", demos, "--dataset-2", rollouts, "--output-dir", tmp_path / "out"),
            *("--sequence-length", 8, "--num-queries", 200),
        ],
        video=["--feature-extractor", TINY_ENCODER, "--encoder-weights", tiny_weights],
        arguments={
            "replay_buffer_1": ReplayBuffer.open(demos),
            "replay_buffer_2": ReplayBuffer.open(rollouts),
            "sequence_length": 8,
            "num_queries": 200,
            "pseudo_preference": True,
            "feature_extractor": TINY_ENCODER,
            "encoder_weights": tiny_weights,
            "n_demos_for_preference": 3,
        },
    )


@pytest.fixture
def encoder_use(monkeypatch):
    """Counts of the encoders that were loaded and the frames that they encoded."""
    use = SimpleNamespace(loads=0, frames=0, fail_after=None)

    class Counted(encoders.Encoder):
        def __init__(self, settings):
            use.loads += 1
            super().__init__(settings)

        def __call__(self, frames):
            if use.fail_after is not None and use.frames >= use.fail_after:
                raise KeyboardInterrupt
            use.frames += len(frames)
            return super().__call__(frames)

    monkeypatch.setattr(encoders, "Encoder", Counted)
    return use
