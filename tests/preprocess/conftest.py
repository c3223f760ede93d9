import shutil

import pytest
import torch

from tests.preprocess.support import SPATIAL, convert, make_episodes, write_shards


@pytest.fixture(scope="session")
def episodes():
    return make_episodes()


@pytest.fixture(scope="session")
def rlds_root(tmp_path_factory, episodes):
    root = tmp_path_factory.mktemp("rlds")
    write_shards(root / SPATIAL, episodes)
    return root


@pytest.fixture(scope="session")
def reference(tmp_path_factory, rlds_root):
    """An uninterrupted conversion of `rlds_root` with the default settings. Do not change it."""
    out = tmp_path_factory.mktemp("reference") / "libero"
    convert(rlds_root, out)
    return out


@pytest.fixture
def output(tmp_path, reference):
    """A copy of the reference to change."""
    return shutil.copytree(reference, tmp_path / "copy" / "libero")


@pytest.fixture(scope="session")
def svd_folder(tmp_path_factory):
    """A narrow VAE with the real one's four levels, saved as Stable Video Diffusion is."""
    from diffusers import AutoencoderKLTemporalDecoder

    folder = tmp_path_factory.mktemp("svd")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoencoderKLTemporalDecoder(
            down_block_types=("DownEncoderBlock2D",) * 4, block_out_channels=(32,) * 4, scaling_factor=0.3
        )
    model.save_pretrained(folder / "vae")
    return folder
