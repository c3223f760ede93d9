"""Each named encoder against the network that its authors used, through a file laid out as theirs is."""

import argparse

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch.nn import functional
from torchvision.transforms import functional as transforms

from robostage.core import RobostageError, SettingsError
from robostage.pbrl import VideoSettings
from robostage.pbrl.encoding.encoders import Encoder
from tests.pbrl.support import TINY_ENCODER

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FRAMES = np.random.default_rng(0).integers(0, 256, (1, 48, 67, 3), np.uint8)
PIXELS = torch.from_numpy(FRAMES).permute(0, 3, 1, 2) / 255


def encode(name, weights, frames=FRAMES, **settings):
    return Encoder(VideoSettings(feature_extractor=name, encoder_weights=weights, device="cpu", **settings))(frames)


def assert_same(found, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(found["pooled"], expected, atol=1e-4 * np.abs(expected).max())


def prefixed(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


@pytest.fixture(scope="module")
def resnet18():
    torch.manual_seed(0)
    network = torchvision.models.resnet18().eval()
    network.fc = torch.nn.Identity()
    return network


def test_imagenet_resnet18(resnet18, tmp_path):
    save_file({**resnet18.state_dict(), "fc.weight": torch.ones(1000, 512)}, tmp_path / "weights")
    assert_same(encode("imagenet_resnet18", tmp_path / "weights"), resnet18(transforms.normalize(PIXELS, *IMAGENET)))


def test_r3m_in_both_layouts_and_with_the_published_scale(resnet18, tmp_path):
    torch.save(prefixed("convnet.", resnet18), tmp_path / "hub.bin")
    training = {**prefixed("module.convnet.", resnet18), "module.lang_rew.pred.0.weight": torch.ones(1)}
    torch.save({"r3m": training, "global_step": 5}, tmp_path / "model.pt")
    assert_same(encode("r3m_resnet18", tmp_path / "hub.bin"), resnet18(transforms.normalize(PIXELS, *IMAGENET)))
    undivided = resnet18(transforms.normalize(PIXELS * 255, *IMAGENET))
    assert_same(encode("r3m_resnet18", tmp_path / "model.pt", published=True), undivided)


def test_vip_resizes_unless_the_frames_are_224(tmp_path):
    network = torchvision.models.resnet50(num_classes=1024).eval()
    torch.save({"vip": prefixed("module.convnet.", network)}, tmp_path / "model.pt")
    encoder = Encoder(VideoSettings(feature_extractor="vip_resnet50", encoder_weights=tmp_path / "model.pt"))
    resized = transforms.center_crop(transforms.resize(PIXELS, 256), 224)
    assert_same(encoder(FRAMES), network(transforms.normalize(resized, *IMAGENET)))
    exact = (resized * 255).byte()
    assert_same(encoder(exact.permute(0, 2, 3, 1).numpy()), network(transforms.normalize(exact / 255, *IMAGENET)))


def clip_resnet50(pixels):
    """CLIP's image tower as plain functions, with the random weights that it used under CLIP's own names."""
    weights = {}

    def new(name, *shape, scale=1.0):
        return weights.setdefault(name, torch.randn(shape) * scale)

    def layer(x, conv, norm, width, size=1, stride=1):
        kernel = new(f"{conv}.weight", width, x.shape[1], size, size, scale=(x.shape[1] * size**2) ** -0.5)
        weights[f"{norm}.running_var"], weights[f"{norm}.weight"] = torch.rand(2, width) + 0.5
        mean, bias = new(f"{norm}.running_mean", width, scale=0.1), new(f"{norm}.bias", width, scale=0.1)
        x = functional.conv2d(x, kernel, stride=stride, padding=size // 2)
        return functional.batch_norm(x, mean, weights[f"{norm}.running_var"], weights[f"{norm}.weight"], bias)

    def linear(x, name, width=2048):
        return x @ new(f"attnpool.{name}.weight", width, 2048, scale=0.01).T + new(f"attnpool.{name}.bias", width)

    x = pixels
    for number, width in enumerate((32, 32, 64), 1):
        x = layer(x, f"conv{number}", f"bn{number}", width, 3, 2 if number == 1 else 1).relu()
    x = functional.avg_pool2d(x, 2)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            at, width, pool = f"layer{stage + 1}.{block}.", 64 << stage, 2 if stage and not block else 1
            y = layer(layer(x, f"{at}conv1", f"{at}bn1", width).relu(), f"{at}conv2", f"{at}bn2", width, 3).relu()
            y = layer(functional.avg_pool2d(y, pool), f"{at}conv3", f"{at}bn3", 4 * width)
            if not block:
                x = layer(functional.avg_pool2d(x, pool), f"{at}downsample.0", f"{at}downsample.1", 4 * width)
            x = (x + y).relu()
    tokens = x[0].flatten(1).T
    tokens = torch.cat([tokens.mean(0, keepdim=True), tokens]) + new("attnpool.positional_embedding", 50, 2048)
    q, k, v = (linear(tokens, f"{name}_proj").view(50, 32, 64).transpose(0, 1) for name in "qkv")
    return linear(((q[:, :1] @ k.mT / 8).softmax(-1) @ v).reshape(1, 2048), "c_proj", 1024), weights


def test_liv(tmp_path):
    torch.manual_seed(0)
    resized = transforms.center_crop(transforms.resize(PIXELS, 224, antialias=False), 224)
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    expected, weights = clip_resnet50(transforms.normalize(resized, mean, std))
    layout = {f"module.model.visual.{key}": value for key, value in weights.items()}
    torch.save({"liv": {**layout, "module.model.logit_scale": torch.ones(())}}, tmp_path / "model.pt")
    assert_same(encode("liv_resnet50", tmp_path / "model.pt"), expected)


@pytest.mark.parametrize("model", ["test_resnet", "test_vit", "test_convnext", "test_mambaout", "sequencer2d_s"])
def test_any_timm_model(model, tmp_path):
    network = timm.create_model(model).eval()
    save_file(network.state_dict(), tmp_path / "weights")
    config, state = network.pretrained_cfg, torch.random.get_rng_state()
    pixels = transforms.resize(PIXELS, config["input_size"][1:]) if config.get("fixed_input_size") else PIXELS
    last = network.forward_features(transforms.normalize(pixels, config["mean"], config["std"]))
    found = encode(f"timm:{model}", tmp_path / "weights")
    assert_same(found, network.forward_head(last, pre_logits=True))
    assert found["deep"].shape[:2] == (1, 64) and found["pixels"].shape == (1, 1024, 3)
    assert torch.equal(torch.random.get_rng_state(), state)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights: weights.pop("bn1.weight"), "bn1.weight is missing"),
        (lambda weights: weights.update(extra=torch.ones(1)), "extra is not part"),
        (lambda weights: weights.update({"bn1.bias": torch.ones(1)}), r"bn1.bias is \(1,\)"),
        (lambda weights: weights["bn1.bias"].fill_(torch.nan), "bn1.bias has NaN"),
        (lambda weights: weights.update(args=argparse.Namespace()), "not a file of plain tensors"),
    ],
)
def test_weights_load_strictly(spoil, message, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    spoil(weights)
    torch.save(weights, tmp_path / "model.pt")
    with pytest.raises(SettingsError, match=message):
        encode(TINY_ENCODER, tmp_path / "model.pt")


def test_weights_that_cannot_be_had_say_where_to_get_them(tiny_weights, tmp_path, monkeypatch):
    def offline(*_):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    (tmp_path / "cut").write_bytes(tiny_weights.read_bytes()[:5000])
    for name, weights, message in [
        ("r3m_resnet18", None, "huggingface.co/surajnair/r3m-18"),
        ("liv_resnet50", tmp_path / "absent.pt", "no file .*absent.pt.*jasonyma/LIV"),
        ("vip_resnet50", None, "models/rl/vip/model.pt .non-commercial"),
        ("r3m_resnet18", tiny_weights, "not a checkpoint of r3m_resnet18"),
        (TINY_ENCODER, tmp_path / "cut", "truncated or damaged"),
        ("timm:no_such_net", None, "timm has no model"),
        ("timm:resnet18.no_such_tag", None, "timm has no weights"),
    ]:
        with pytest.raises(RobostageError, match=message):
            encode(name, weights)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_half_precision_on_a_gpu_agrees_with_the_cpu(tiny_weights):
    on_gpu = Encoder(VideoSettings(feature_extractor=TINY_ENCODER, encoder_weights=tiny_weights, device="cuda"))(FRAMES)
    expected = encode(TINY_ENCODER, tiny_weights)["pooled"]
    np.testing.assert_allclose(on_gpu["pooled"], expected, atol=0.02 * np.abs(expected).max())
