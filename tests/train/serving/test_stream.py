"""The client against a scripted server, on a clock that the test moves."""

import queue
from concurrent.futures import wait
from types import SimpleNamespace

import numpy as np
import pytest

from robostage.core.client import stream
from robostage.train.serving import ActionStream, PolicyClient, PolicyServer, ServerError

HORIZON, RATE = 12, 10


class Scripted:
    """Answers when let. Each action is the tick that it is planned for, the tick it was asked at, and the speed."""

    def __init__(self):
        self.metadata = {"action_horizon": HORIZON, "rate": RATE, "speed_integration": "text", "speeds": [0.5, 2]}
        self.metadata["controller"] = "stock"
        self.model = SimpleNamespace(config=SimpleNamespace(check_speed=float))
        self.permits, self.requests = queue.Queue(), []

    def warm_up(self):
        pass

    def infer(self, request):
        self.requests.append(request)
        scale, tick = self.permits.get(timeout=60), request["tick"]
        return {"actions": scale * np.array([[tick + step, tick, request["speed"]] for step in range(HORIZON)])}


class Loop:
    def __init__(self, policy, server, client):
        self.policy, self.server, self.client, self.tick = policy, server, client, 0

    def run(self, ticks, **request):
        actions = []
        for _ in range(ticks):
            actions.append(self.client.step({"tick": self.tick, "speed": 1} | request))
            self.tick += 1
        return actions

    def answer(self, scale=1.0):
        self.policy.permits.put(scale)
        wait([self.client._coming.reply])


@pytest.fixture
def loop(monkeypatch):
    policy = Scripted()
    with PolicyServer(policy, port=0) as server, ActionStream(server.url, timeout=60, limits=False) as client:
        loop = Loop(policy, server, client)
        monkeypatch.setattr(stream, "monotonic", lambda: loop.tick / RATE)
        assert loop.run(1) == [None]
        loop.answer()
        loop.tick = 0
        yield loop
        policy.permits.put(1.0)


def test_the_arm_keeps_moving_while_chunks_are_fetched_and_each_action_runs_at_its_tick(loop):
    actions = loop.run(4)
    for _ in range(5):
        actions += loop.run(3)
        loop.answer()
        actions += loop.run(1)
    assert [action[0] for action in actions] == list(range(24))
    assert len({action[1] for action in actions}) == 6 and loop.client.missed_steps == 0
    for request in loop.policy.requests[1:6]:
        assert request["prev_chunk_left_over"][0, 0] == request["tick"] == request["last_action"][0] + 1
        assert request["inference_delay"] >= 3


def test_a_new_speed_is_asked_for_at_once(loop):
    loop.run(1)
    assert loop.run(1, speed=2)[0][2] == 1
    loop.answer()
    assert loop.run(1, speed=2)[0].tolist() == [2, 1, 2]


def test_a_late_server_is_reported_and_nothing_stale_runs(loop, capsys):
    actions = loop.run(40)
    assert [action[0] for action in actions[:HORIZON]] == list(range(HORIZON))
    assert all(action is None for action in actions[HORIZON:]) and loop.client.missed_steps == 28
    loop.answer()
    assert loop.run(1) == [None]
    loop.answer()
    assert loop.run(1)[0][1] == 40 and loop.policy.requests[-1].get("prev_chunk_left_over") is None
    log = capsys.readouterr().err
    assert log.count("no fresh action") == 1 and "dropped as stale" in log


def test_a_loop_that_paused_does_not_go_on_with_its_old_chunk(loop):
    loop.run(2)
    loop.tick += 5 * RATE
    assert loop.run(1) == [None]


def test_under_a_cap_a_chunk_is_joined_only_within_its_held_steps(loop):
    loop.run(11, max_step=1)
    loop.answer()
    assert loop.run(1, max_step=1)[0][1] == 0


def test_a_chunk_that_is_not_finite_is_an_error_and_ends_the_old_one_too(loop):
    loop.run(5)
    loop.answer(np.nan)
    with pytest.raises(ServerError, match="finite"):
        loop.run(1)
    assert loop.run(1) == [None]


def test_a_late_reply_never_passes_for_the_next_and_a_server_that_is_gone_is_named():
    policy = Scripted()
    with PolicyServer(policy, port=0) as server:
        client = PolicyClient(server.url, timeout=60)
        client.timeout = 0.05
        with pytest.raises(ServerError, match="is late"):
            client.infer({"tick": 1, "speed": 1})
        client.timeout = 60
        for _ in range(2):
            policy.permits.put(1.0)
        assert client.infer({"tick": 2, "speed": 1})["actions"][0, 1] == 2
    with pytest.raises(ServerError, match=f"{server.url} is gone"):
        client.infer({"tick": 3, "speed": 1})
