"""Small datasets for the training tests. Those of session scope are shared, so never change them."""

import pytest

from robostage.core.writers import write_dataset
from tests.train.synthetic import libero_episodes


@pytest.fixture(scope="session")
def make_dataset(tmp_path_factory):
    """Write episodes, by default `libero_episodes(**settings)`, as LeRobot with lossless frames; give the path."""

    def make(episodes=None, *, format="lerobot", video=False, fps=20, **settings):
        path = tmp_path_factory.mktemp("dataset") / ("demos.hdf5" if format == "hdf5" else "demos")
        episodes = libero_episodes(**settings) if episodes is None else episodes
        write_dataset(path, episodes, format=format, video=video, fps=fps)
        return path

    return make


@pytest.fixture(scope="session")
def libero_dataset(make_dataset):
    """Six episodes of 30 to 35 steps on two tasks, in LIBERO's conventions, with two 32x32 cameras."""
    return make_dataset()


@pytest.fixture(scope="session")
def tracked_dataset(make_dataset):
    """The same with the four published track columns."""
    return make_dataset(tracks=True)
