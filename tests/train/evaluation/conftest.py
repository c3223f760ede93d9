import dataclasses

import pytest

from robostage.sim import RecordSettings, RendererError, check_renderer, record
from robostage.train import RunOptions, get_config, train
from robostage.train.experiments import select_experiments


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    """One demonstration of each task, with no pictures."""
    settings = RecordSettings(episodes=1, cameras=(), seed=3)
    return record(tmp_path_factory.mktemp("recording") / "demos", settings, workers=0)


@pytest.fixture(scope="session")
def filmed_recording(tmp_path_factory):
    try:
        check_renderer()
    except RendererError as error:
        pytest.skip(str(error))
    settings = RecordSettings(tasks=("lift",), episodes=1, image_size=32, video=False, object_state=True)
    return record(tmp_path_factory.mktemp("filmed") / "demos", settings, workers=0)


@pytest.fixture(scope="session")
def train_briefly():
    """Train `range_mid_pilot` for two steps on a dataset, and give the checkpoint's folder."""

    def run(root, dataset, config="pi05_tiny", **data):
        [experiment], preset = select_experiments(["range_mid_pilot"]), get_config(config)
        data = {"repo_id": dataset, "online_sliding_speeds": experiment.speeds, "action_space": "delta"} | data
        data = dataclasses.replace(preset.data, held_out_share=0, **data)
        short = dataclasses.replace(preset, data=data, batch_size=2, num_train_steps=2, log_interval=1, eval_samples=2)
        train(short, RunOptions(experiment.exp_name, root, wandb_enabled=False))
        return root / "checkpoints" / config / experiment.exp_name / "2"

    return run


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, filmed_recording, train_briefly):
    """A policy for `lift` that has learnt nothing. Tests keep their results under a root of their own."""
    return train_briefly(tmp_path_factory.mktemp("project"), filmed_recording)
