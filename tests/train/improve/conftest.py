from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from robostage.pbrl import PairSettings, ReplayBuffer, build_pairs
from tests.train.synthetic import libero_episodes
from tests.train.training.support import run, small_config


def with_outcomes(episodes, speeds=None):
    rng = np.random.default_rng(len(episodes))
    for number, episode in enumerate(episodes):
        columns = {"next.reward": rng.random(len(episode), np.float32)}
        if speeds:
            columns["speed"] = np.full(len(episode), speeds[number % len(speeds)], np.float32)
        # A blank camera earns no progress. Only red is varied, since green and blue say which frame this is.
        frames = {
            name: own ^ np.random.default_rng(number).integers(0, (128, 1, 1), own.shape[1:], np.uint8)
            for name, own in episode.frames.items()
        }
        yield replace(episode, columns={**episode.columns, **columns}, frames=frames)


@pytest.fixture(scope="session")
def paired(make_dataset, tmp_path_factory):
    """Demonstrations, rollouts at 1x and 2x of which some are shorter than a segment, and pairs of the two."""
    demos = make_dataset(with_outcomes(libero_episodes()))
    rollouts = make_dataset(with_outcomes(libero_episodes(count=8, length=18, seed=1), speeds=(1, 1, 2, 2)))
    pairs = tmp_path_factory.mktemp("pairs")
    settings = PairSettings(sequence_length=22, num_queries=40, val_ratio_data1=0.3, val_ratio_data2=0.25)
    build_pairs(pairs, ReplayBuffer.open(demos), ReplayBuffer.open(rollouts), settings=settings)

    def config(objective, *, pairs_settings=None, data=None, **changes):
        small = small_config(demos, data={"augment": False, "held_out_share": 0} | (data or {}), **changes)
        return small.updated({"objective": objective, "pairs": {"folders": [pairs]} | (pairs_settings or {})})

    return SimpleNamespace(demos=demos, rollouts=rollouts, pairs=pairs, config=config)


@pytest.fixture(scope="session")
def lora_start(paired, tmp_path_factory):
    """A policy whose adapters are not zero, so that switching them off would give another policy."""
    return run(small_config(paired.demos, trainable="lora"), tmp_path_factory.mktemp("start")).checkpoint.path
