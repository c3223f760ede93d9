import numpy as np
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from robostage.core.errors import SettingsError
from robostage.core.files import write_json
from robostage.train import Policy
from robostage.train.data import Demonstrations, Loader
from robostage.train.model import FlowNoise, Pi05Config
from robostage.train.policy import request_speed
from robostage.train.policy.sampler import Sampler
from robostage.train.serving import PolicyServer
from robostage.train.tracks import Calibration, CalibrationSet, Camera, query_points
from robostage.train.tracks.calibration import RECORD_FILE
from tests.train.model.support import random_request, scrambled_checkpoint
from tests.train.synthetic import AGENT_VIEW, BLUE_PER_STEP, GREEN_PER_EPISODE, TASKS, WRIST_VIEW, libero_episodes

REQUEST = random_request(prompt=TASKS[0])
TRACKS = Pi05Config.tiny(track_head_dim=78, action_horizon=16, sampling_steps=2)


def calibration_at(distance):
    pose = np.eye(4)
    pose[2, 3] = -distance
    camera = Camera([[30, 0, 16], [0, 30, 16], [0, 0, 1]], (32, 32), pose)
    return Calibration(camera, camera)


@pytest.mark.parametrize(
    ("told", "speed"),
    [
        ({}, 1),
        ({"speed": 2}, 2),
        ({"speed": np.array([0.5])}, 0.5),
        ({"speed_label": "0p75x"}, 0.75),
        ({"speed_label": b"1p0x"}, 1),
        ({"speed_label": "1.25X", "speed": None}, 1.25),
        ({"speed_label": "0p6x", "speed": np.float32(0.6)}, 0.6),
    ],
)
def test_ways_to_give_a_speed(told, speed):
    assert request_speed(told) == speed


@pytest.mark.parametrize(
    "told",
    [
        *({"speed": speed} for speed in (0, -1, np.nan, np.inf, True, "2", [1, 2], np.ones(2))),
        *({"speed_label": label} for label in ("", "0x", "-1x", "1p2p3x", 2)),
        {"speed": 1, "speed_label": "2x"},
    ],
)
def test_speeds_that_cannot_be_read_are_refused(told):
    with pytest.raises(SettingsError):
        request_speed(told)


@pytest.mark.parametrize("integration", ["text", "soft_prompt", "modulation"])
def test_a_reply_depends_on_its_speed_and_seed_and_not_on_its_batch(integration, libero_dataset, tmp_path):
    model = Pi05Config.tiny(speed_integration=integration, soft_prompt_speeds=(0.5, 2), sampling_steps=2)
    policy = Policy.load(scrambled_checkpoint(tmp_path, libero_dataset, model).parent)
    requests = [REQUEST, {**REQUEST, "speed": 1.6}, REQUEST, random_request(48, "a longer task " * 5)]
    seeds = [1, 1, 2, 1]
    together = [reply["actions"] for reply in policy.infer_batch(requests, seeds)]
    alone = [policy.infer(request, seed)["actions"] for request, seed in zip(requests, seeds, strict=True)]
    np.testing.assert_allclose(together, alone, atol=1e-3)
    assert all(np.abs(other - together[0]).max() > 1e-2 for other in together[1:])
    if integration == "soft_prompt":
        with pytest.raises(SettingsError, match="0.5 to 2"):
            policy.infer({**REQUEST, "speed": 2.5})


def test_a_request_reaches_the_model_as_the_same_frame_does_in_training(libero_dataset, tmp_path):
    model = Pi05Config.tiny(speed_integration="text", sampling_steps=2)
    policy = Policy.load(scrambled_checkpoint(tmp_path, libero_dataset, model, augment=False))
    demos = Demonstrations.open(policy.checkpoint.config.data)
    observation = Loader(demos, policy.transforms, batch_size=1, seed=0).batch(0).observation
    _, green, blue = observation.images["base_0_rgb"][0, 0, 0].tolist()
    episode = libero_episodes()[green // GREEN_PER_EPISODE]
    step = blue // BLUE_PER_STEP
    request = {
        "observation/image": episode.frames[AGENT_VIEW][step],
        "observation/wrist_image": episode.frames[WRIST_VIEW][step],
        "observation/state": episode.columns["observation.state"][step],
        "prompt": episode.task,
        "speed": float(observation.speed),
    }
    noise = FlowNoise.draw(model, (1,), torch.Generator().manual_seed(5))
    expected = Sampler(policy.checkpoint.load_model(), "float32")(observation, noise).actions
    np.testing.assert_array_equal(policy.infer(request, 5)["actions"], policy.transforms.raw_actions(expected)[0])


@pytest.mark.filterwarnings("ignore:.*connect.*:DeprecationWarning")
def test_the_server_works_out_query_points_from_the_checkpoints_calibration(make_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    dataset, near, far = make_dataset(tracks=True), calibration_at(0.5), calibration_at(2)
    scenes = CalibrationSet({"near": near, "far": far}, {TASKS[0]: ("far",), TASKS[1]: ("near",)})
    write_json(dataset / RECORD_FILE, scenes.to_json())
    checkpoint = scrambled_checkpoint(tmp_path, dataset, TRACKS, query_points=True, include_track_targets=True)
    (dataset / RECORD_FILE).unlink()

    with PolicyServer(Policy.load(checkpoint), port=0) as server:
        client = WebsocketClientPolicy(server.url)
        assert "observation/state" in client.get_server_metadata()["request_keys"]
        reply = client.infer(REQUEST)
        with pytest.raises(RuntimeError, match="8 finite numbers"):
            client.infer({**REQUEST, "observation/state": "here"})
    points = query_points(REQUEST["observation/state"], far)
    expected = Policy.load(checkpoint).infer({**REQUEST, "observation/query_state": points})
    assert reply["tracks"].shape == (16, 39, 2)
    for part in ("actions", "tracks"):
        np.testing.assert_allclose(reply[part], expected[part], atol=1e-4)


def test_tracks_labelled_elsewhere_need_query_points_or_a_calibration(tracked_dataset, tmp_path):
    checkpoint = scrambled_checkpoint(tmp_path, tracked_dataset, TRACKS, query_points=True, include_track_targets=True)
    with pytest.raises(SettingsError, match="query_state.*--calibration"):
        Policy.load(checkpoint).infer(REQUEST)
    assert Policy.load(checkpoint, calibration=calibration_at(1)).infer(REQUEST)["actions"].shape == (16, 7)
