import http.client
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from click.testing import CliRunner
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from robostage.train import Policy
from robostage.train.commands.serve import command
from robostage.train.model import Pi05Config
from robostage.train.serving import PolicyServer
from tests.train.model.support import random_request, scrambled_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*connect.*:DeprecationWarning")

REQUEST = random_request()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, libero_dataset):
    model = Pi05Config.tiny(speed_integration="text", sampling_steps=2)
    return scrambled_checkpoint(tmp_path_factory.mktemp("served"), libero_dataset, model, action_limit=1.0)


@pytest.fixture
def server(checkpoint):
    with PolicyServer(Policy.load(checkpoint, seed=3), port=0, max_request_mb=0.5) as server:
        yield server


def client_of(server):
    return WebsocketClientPolicy(server.host, server.port)


def health(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", "/healthz")
    response = connection.getresponse()
    return response.status, response.read()


def test_openpis_client_gets_the_policys_own_actions(server, checkpoint):
    client, local = client_of(server), Policy.load(checkpoint, seed=3)
    assert server.host == "127.0.0.1"
    metadata = client.get_server_metadata()
    assert (metadata["controller"], metadata["speeds"], metadata["stand_in"]) == ("stock", [0.5, 1, 2], True)
    for told, speed in (({}, 1), ({"speed": np.float32(1.5)}, 1.5), ({"speed_label": "0p75x"}, 0.75)):
        reply = client.infer({**REQUEST, **told})
        assert (reply["actions"].shape, reply["actions"].dtype, reply["speed"]) == ((10, 7), np.float32, speed)
        np.testing.assert_allclose(reply["actions"], local.infer({**REQUEST, "speed": speed})["actions"], atol=1e-4)


def test_each_bad_request_gets_an_error_and_the_connection_goes_on(server):
    client = client_of(server)
    for changes, message in (
        ({"observation/wrist_image": None}, "observation/wrist_image"),
        ({"observation/image": np.zeros((32, 32), np.uint8)}, "shape"),
        ({"observation/image": np.zeros((500, 500, 3), np.uint8)}, "limit is 0.5 MB"),
        ({"observation/state": np.full(8, np.nan)}, "NaN"),
        ({"observation/state": np.zeros(7)}, "8 numbers"),
        ({"prompt": "word " * 300}, "limit is 200"),
        ({"prompt": "x" * 100_000}, "too long"),
        ({"prompt": 7}, "text"),
        ({"speed": 0}, "speed"),
        ({"speed": "fast"}, "not a number"),
        ({"speed_label": "quick"}, "0p75x"),
    ):
        with pytest.raises(RuntimeError, match=message):
            client.infer({**REQUEST, **changes})
    assert client.infer(REQUEST)["actions"].shape == (10, 7)


def test_frames_that_are_no_request_get_an_error(server):
    def array(**fields):
        return msgpack.packb(
            {"observation/image": {b"__ndarray__": True, **{k.encode(): v for k, v in fields.items()}}}
        )

    whole = msgpack_numpy.packb(REQUEST)
    frames = ["{}", b"", whole[:-9], whole + whole, msgpack.packb([1]), b"\x91" * 5000, array(dtype="|u1")]
    frames += [array(dtype="O", shape=[1], data=bytes(8)), array(dtype="|u1", shape=[9, 9, 3], data=b"short")]
    with connect(server.url) as connection:
        connection.recv()
        for frame in frames:
            connection.send(frame)
            assert "as openpi-client does" in connection.recv()
        connection.send(whole)
        assert "actions" in msgpack_numpy.unpackb(connection.recv())


def test_a_request_too_large_to_read_ends_only_its_own_connection(server):
    bystander = client_of(server)
    with pytest.raises(ConnectionClosed, match="too big"):
        client_of(server).infer({**REQUEST, "observation/image": np.zeros((1000, 1000, 3), np.uint8)})
    assert "actions" in bystander.infer(REQUEST)


def test_the_server_outlives_a_fault_in_the_model(server, monkeypatch):
    client = client_of(server)
    with monkeypatch.context() as patch:
        patch.setattr(Policy, "infer", lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            client.infer(REQUEST)
    assert "actions" in client.infer(REQUEST)


def test_health_checks_and_new_clients_do_not_wait_for_the_model(server, monkeypatch):
    started, finish = threading.Event(), threading.Event()

    def slow(_, request):
        started.set()
        finish.wait(60)
        return {"actions": np.full(1, request["speed"])}

    monkeypatch.setattr(Policy, "infer", slow)
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(client_of(server).infer, {"speed": speed}) for speed in (0.5, 2)]
        assert started.wait(60)
        assert health(server.port) == (200, b"OK\n")
        assert client_of(server).get_server_metadata()["action_dim"] == 7
        finish.set()
        assert [reply.result()["actions"][0] for reply in replies] == [0.5, 2]


def test_a_web_page_cannot_connect(server):
    with pytest.raises(InvalidStatus, match="403"):
        connect(server.url, origin="http://127.0.0.1")


def test_a_policy_that_takes_no_speed_does_not_pretend_to(libero_dataset, tmp_path):
    policy = Policy.load(scrambled_checkpoint(tmp_path, libero_dataset, Pi05Config.tiny(sampling_steps=1)))
    with PolicyServer(policy, port=0) as server:
        assert "actions" in client_of(server).infer(REQUEST)
        with pytest.raises(RuntimeError, match="cannot be told a speed"):
            client_of(server).infer({**REQUEST, "speed": 0.5})


def test_a_taken_port_and_a_missing_checkpoint_each_get_one_message(server, checkpoint, tmp_path):
    taken = CliRunner().invoke(command, [str(checkpoint), "--port", str(server.port)])
    missing = CliRunner().invoke(command, [str(tmp_path / "absent"), "--port", "0"])
    assert taken.exit_code == missing.exit_code == 1
    assert "another --port" in taken.output and "does not exist" in missing.output


def test_the_command_serves_a_copied_checkpoint_and_stops_on_sigterm(checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint, tmp_path / "a copy")
    arguments = [sys.executable, "-m", "robostage.core", "train", "serve", copy, "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("ws://127.0.0.1:")
            client = WebsocketClientPolicy(url)
            assert client.infer({**REQUEST, "speed": 3})["actions"].shape == (10, 7)
            process.send_signal(signal.SIGTERM)
            _, log = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
    assert "stand-in" in log and "outside the speeds" in log and "Traceback" not in log
