"""pbrl's image encoder, which runs in half precision on a GPU, against the CPU's."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from robostage.pbrl import VideoSettings
from tests.gpu.support import DEVICE, needs_device

pytestmark = needs_device


def test_half_precision_on_a_gpu_agrees_with_the_cpu(tmp_path):
    timm = pytest.importorskip("timm")
    from robostage.pbrl.encoding.encoders import Encoder

    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "tiny.safetensors")
    frames = np.random.default_rng(0).integers(0, 256, (3, 48, 67, 3), np.uint8)
    found, expected = (
        Encoder(VideoSettings(feature_extractor="timm:test_resnet", encoder_weights=weights, device=device))(frames)
        for device in (DEVICE, "cpu")
    )
    np.testing.assert_allclose(found["pooled"], expected["pooled"], atol=0.02 * np.abs(expected["pooled"]).max())
