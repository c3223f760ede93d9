"""Narrow policies with random weights in the folders that lerobot and openpi write, and those libraries' actions."""

import contextlib
import dataclasses
import json

import numpy as np
import sentencepiece
import torch
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.policies.pi05.modeling_pi05 import PI05Policy
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from benchmarks._pi05_reference import empty_reference, lerobot_sized, random_weights, save_published
from robostage.train import Policy
from robostage.train.model import FlowNoise
from robostage.train.serving.server import PolicyServer
from tests.train.model.support import NARROW, narrow

# Both libraries fix the image encoder's heads at 16, and a file of weights does not show them.
SIZES = narrow(vision=dataclasses.replace(NARROW.vision, heads=16))
SIDE, SEED = SIZES.image_size, 5
IMAGE, WRIST, STATE = "observation.images.image", "observation.images.image2", "observation.state"
LIBERO_ASSET = "physical-intelligence/libero"
TASK = " put the_bowl on the plate"


class PiecesForLerobot:
    """A SentencePiece model behind the call that lerobot makes to a tokenizer of transformers."""

    def __init__(self, file):
        self.pieces = sentencepiece.SentencePieceProcessor(str(file))

    def __call__(self, texts, max_length, **_):
        rows = self.pieces.encode(list(texts), add_bos=True)
        ids = torch.tensor([row + [0] * (max_length - len(row)) for row in rows])
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def random_rows(state_width=8, action_width=7):
    """States with one constant number, and actions in LIBERO's range that end with its gripper."""
    rng = np.random.default_rng(1)
    states = rng.normal(0.2, 0.4, (200, state_width))
    states[:, 2] = 0.25
    actions = rng.uniform(-0.6, 0.9, (200, action_width))
    actions[:, -1] = np.sign(actions[:, -1])
    return states.astype(np.float32), actions.astype(np.float32)


def summary(values):
    levels = {"min": 0, "q01": 0.01, "q10": 0.1, "q90": 0.9, "q99": 0.99, "max": 1}
    quantiles = {name: np.quantile(values, level, axis=0) for name, level in levels.items()}
    return {"mean": values.mean(axis=0), "std": values.std(axis=0), **quantiles}


def lerobot_folder(folder, rows=None, *, mode="MEAN_STD", slots=(IMAGE, WRIST), recorded=None, rename=None, **settings):
    """`slots` are the config's cameras, and `recorded` those of the dataset, where they differ."""
    states, actions = rows or random_rows()
    inputs = {slot: PolicyFeature(FeatureType.VISUAL, (3, 48, 64)) for slot in slots}
    modes = {"VISUAL": "IDENTITY", "STATE": mode, "ACTION": mode}
    config = PI05Config(
        input_features=inputs | {STATE: PolicyFeature(FeatureType.STATE, states.shape[1:])},
        output_features={"action": PolicyFeature(FeatureType.ACTION, actions.shape[1:])},
        normalization_mapping={kind: NormalizationMode(name) for kind, name in modes.items()},
        image_resolution=(SIDE, SIDE),
        device="cpu",
        **{"chunk_size": 12, "n_action_steps": 5, "num_inference_steps": 4, "tokenizer_max_length": 220} | settings,
    )
    with lerobot_sized(SIZES):
        policy = PI05Policy(config)
    policy.model.load_state_dict(random_weights(policy.model), strict=False)
    paligemma = policy.model.paligemma_with_expert.paligemma
    paligemma.lm_head.weight.data.copy_(paligemma.model.language_model.embed_tokens.weight)
    pixels = summary(np.random.default_rng(0).random((9, 3, 1, 1)))
    statistics = {STATE: summary(states), "action": summary(actions), **dict.fromkeys(recorded or slots, pixels)}
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    before.steps[0].rename_map = rename or {}
    for part in (policy, before, after):
        part.save_pretrained(folder)
    return folder


def as_before_lerobot_05(folder, has_train_config=True):
    """Leave only the settings and the steps that lerobot 0.4.4 wrote."""
    with edited(folder / "config.json") as config:
        for name in ("use_relative_actions", "relative_exclude_joints", "action_feature_names"):
            del config[name]
    for name in ("policy_preprocessor.json", "policy_postprocessor.json"):
        with edited(folder / name) as pipeline:
            pipeline["steps"] = [step for step in pipeline["steps"] if "_actions_" not in step["registry_name"]]
    if has_train_config:
        (folder / "train_config.json").write_text(json.dumps({"seed": 1000}))
    return folder


@contextlib.contextmanager
def edited(file):
    contents = json.loads(file.read_text()) if file.exists() else {}
    yield contents
    file.write_text(json.dumps(contents))


def lerobot_actions(folder, request, sizes=SIZES):
    with lerobot_sized(sizes):
        policy = PI05Policy.from_pretrained(folder)
    before, after = make_pre_post_processors(policy.config, pretrained_path=str(folder))
    frame = {key: value if key == "task" else torch.from_numpy(value) for key, value in request.items()}
    frame |= {key: value.permute(2, 0, 1) / 255 for key, value in frame.items() if "image" in key}
    return after(policy.predict_action_chunk(before(frame), noise=noise(policy.config.chunk_size)))[0].numpy()


def openpi_folder(folder, asset_id=LIBERO_ASSET, horizon=10, rows=None, padded_to=0):
    """What openpi's converter writes, with the checkpoint's assets copied in."""
    save_published(random_weights(empty_reference(SIZES)), folder, "openpi")
    with edited(folder / "config.json") as config:
        config |= {"action_dim": 32, "action_horizon": horizon, "precision": "float32"}
    groups = {}
    for key, values in zip(("state", "actions"), rows or random_rows(), strict=True):
        vectors = summary(np.pad(values, ((0, 0), (0, max(padded_to - values.shape[1], 0)))))
        groups[key] = {name: vectors[name].tolist() for name in ("mean", "std", "q01", "q99")}
    (folder / "assets" / asset_id).mkdir(parents=True)
    (folder / "assets" / asset_id / "norm_stats.json").write_text(json.dumps({"norm_stats": groups}))
    return folder


def droid_folder(folder, rows=None):
    return openpi_folder(folder, "droid", 15, rows or random_rows(8, 8), padded_to=32)


def noise(horizon):
    """The first that a policy with `SEED` draws."""
    config = dataclasses.replace(SIZES, action_horizon=horizon)
    return FlowNoise.draw(config, (1,), torch.Generator().manual_seed(SEED)).actions


def pictures(keys, shape=(48, 64)):
    rng = np.random.default_rng(2)
    return {key: rng.integers(0, 256, (*shape, 3), np.uint8) for key in keys}


def lerobot_request(cameras=(IMAGE, WRIST), shape=(48, 64), state=None):
    return pictures(cameras, shape) | {STATE: random_rows()[0][0] if state is None else state, "task": TASK}


def served(folder, tokenizer, request):
    """The actions and the metadata that openpi's client gets from our server."""
    with PolicyServer(Policy.load(folder, device="cpu", seed=SEED, tokenizer=tokenizer), port=0) as server:
        client = WebsocketClientPolicy(server.host, server.port)
        return client.infer(request)["actions"], client.get_server_metadata()


def assert_same_actions(ours, theirs):
    assert ours.shape == theirs.shape
    print(f"Largest difference: {np.abs(ours - theirs).max():.1e}, in actions up to {np.abs(theirs).max():.3g}")
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
