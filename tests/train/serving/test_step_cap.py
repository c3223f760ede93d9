import numpy as np
import pytest

from robostage.core.errors import RobostageError, SettingsError
from robostage.train import Policy
from robostage.train.model import Pi05Config
from robostage.train.policy.realtime import Overlap
from robostage.train.policy.step_cap import slowed
from robostage.train.retime import RetimeSettings
from tests.train.model.support import random_request, scrambled_checkpoint

CAP = 0.1
TARGETS = RetimeSettings(action_space="absolute", gripper_columns=(), action_limit=CAP)


@pytest.fixture(scope="module")
def checkpoint(libero_dataset, tmp_path_factory):
    return scrambled_checkpoint(tmp_path_factory.mktemp("capped"), libero_dataset, Pi05Config.tiny(sampling_steps=2))


def distance_from_path(point, path):
    starts, moves = path[:-1], np.diff(path, axis=0)
    shares = (((point - starts) * moves).sum(axis=1) / (moves**2).sum(axis=1)).clip(0, 1)
    return np.linalg.norm(starts + shares[:, None] * moves - point, axis=1).min()


@pytest.mark.parametrize("seed", range(20))
def test_slowed_targets_keep_to_the_cap_and_to_the_path(seed):
    rng = np.random.default_rng(seed)
    old = np.cumsum(rng.uniform(-CAP, CAP, (7, 3)), axis=0)
    chunk = np.cumsum(rng.normal(0, rng.uniform(0.02, 0.5), (15, 3)), axis=0)
    delay = seed % 4
    overlap = Overlap.of({"prev_chunk_left_over": old[1:], "inference_delay": delay}, 15, 3)
    result = slowed(chunk, old[0], overlap, TARGETS)
    assert result.shape == chunk.shape
    np.testing.assert_array_equal(result[:delay], old[1 : 1 + delay])
    assert np.abs(np.diff(result, axis=0, prepend=old[:1])).max() <= CAP + 1e-9
    path = np.concatenate([old[delay : delay + 1], chunk[delay:]])
    assert max(distance_from_path(point, path) for point in result[delay:]) < 1e-9


def test_a_chunk_within_the_cap_is_unchanged_and_one_at_twice_the_cap_takes_twice_as_long():
    line = np.arange(1, 9)[:, None] * np.array([CAP, CAP / 4])
    np.testing.assert_array_equal(slowed(line / 2, np.zeros(2), None, TARGETS), line / 2)
    np.testing.assert_allclose(slowed(2 * line, np.zeros(2), None, TARGETS), line)


def test_the_policy_slows_deltas_to_the_lower_of_its_cap_and_the_requests(checkpoint):
    policy, request = Policy.load(checkpoint, max_step=0.02), random_request()
    free = Policy.load(checkpoint).infer(request, 1)["actions"]
    for asked, cap in ((None, 0.02), (5, 0.02), (0.01, 0.01)):
        actions = policy.infer(request | {"max_step": asked}, 1)["actions"]
        assert 0.9 * cap < np.abs(actions[:, :6]).max() <= np.float32(cap) < np.abs(free[0, :6]).max()
        np.testing.assert_allclose(actions[0, :6] / free[0, :6], actions[0, 0] / free[0, 0], rtol=1e-4)
        assert actions[0, 6] == free[0, 6]
    for changes in ({"max_step": 0}, {"max_step": "slow"}, {"last_action": [0, 1]}):
        with pytest.raises(SettingsError, match=next(iter(changes))):
            policy.infer(request | changes)


def test_a_chunk_that_is_not_finite_is_an_error(checkpoint):
    policy = Policy.load(checkpoint, max_step=CAP)
    policy.model.action_head.output.bias[0] = np.inf
    with pytest.raises(RobostageError, match="NaN or infinite actions"):
        policy.infer(random_request())
