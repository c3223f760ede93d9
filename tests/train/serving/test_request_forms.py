import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from robostage.train import Policy
from robostage.train.model import Pi05Config
from robostage.train.policy.request_forms import RequestForms
from robostage.train.serving import PolicyServer
from tests.train.model.support import scrambled_checkpoint
from tests.train.synthetic import AGENT_VIEW, WRIST_VIEW

pytestmark = pytest.mark.filterwarnings("ignore:.*connect.*:DeprecationWarning")

rng = np.random.default_rng(0)
MAIN, WRIST, OTHER = (rng.integers(0, 256, (*size, 3), np.uint8) for size in ((180, 320), (45, 33), (8, 8)))
STATE, TASK = rng.uniform(0, 0.05, 8), "lift the cube"
FORMS = {
    "LIBERO": {"observation/image": MAIN, "observation/wrist_image": WRIST, "observation/state": STATE, "prompt": TASK},
    "ALOHA": {
        "images": {"cam_low": OTHER, "cam_left_wrist": WRIST.transpose(2, 0, 1), "cam_high": MAIN.transpose(2, 0, 1)},
        "state": STATE,
        "prompt": TASK,
    },
    "DROID": {
        "observation/exterior_image_1_left": MAIN,
        "observation/wrist_image_left": WRIST,
        "observation/joint_position": STATE[:7],
        "observation/gripper_position": STATE[7],
        "prompt": TASK,
    },
    "lerobot": {AGENT_VIEW: MAIN.transpose(2, 0, 1) / 255, WRIST_VIEW: WRIST, "observation.state": STATE, "task": TASK},
}


@pytest.fixture(scope="module")
def checkpoint(libero_dataset, tmp_path_factory):
    model = Pi05Config.tiny(speed_integration="text", sampling_steps=2)
    return scrambled_checkpoint(tmp_path_factory.mktemp("forms"), libero_dataset, model)


def test_openpis_client_gets_the_same_actions_in_every_form(checkpoint, capsys):
    local = Policy.load(checkpoint)
    with PolicyServer(Policy.load(checkpoint), port=0) as server:
        client = WebsocketClientPolicy(server.url)
        for request in FORMS.values():
            np.testing.assert_array_equal(client.infer(request)["actions"], local.infer(FORMS["LIBERO"])["actions"])
    assert f"images/cam_left_wrist as {WRIST_VIEW}" in capsys.readouterr().err


def test_a_wrong_request_is_told_the_keys(checkpoint):
    with PolicyServer(Policy.load(checkpoint), port=0) as server:
        client = WebsocketClientPolicy(server.url)
        expected = client.get_server_metadata()["request_forms"]
        assert expected.keys() == FORMS.keys()
        for name, request in FORMS.items():
            with pytest.raises(RuntimeError, match=f"It needs: {', '.join(expected[name])}"):
                client.infer(request | {list(request)[1]: None})
        with pytest.raises(RuntimeError, match="keys are picture") as refusal:
            client.infer({"picture": MAIN})
    assert all(", ".join(keys) in str(refusal.value) for keys in expected.values())


@pytest.mark.parametrize(
    ("cameras", "aloha"),
    [
        ("top right_wrist left_wrist", "cam_high cam_right_wrist cam_left_wrist"),
        ("cam_low cam_high", "cam_low cam_high"),
        ("front side wrist", "cam_high side cam_left_wrist"),
        ("side cam_high", "side cam_high"),
    ],
)
def test_cameras_match_by_name_then_by_role_and_never_share_an_image(cameras, aloha):
    forms = RequestForms([f"observation.images.{name}" for name in cameras.split()], "abc", "state", False, None)
    assert forms.keys["ALOHA"] == [*(f"images/{name}" for name in aloha.split()), "prompt"]
