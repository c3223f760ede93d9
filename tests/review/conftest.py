import shutil

import pytest

from benchmarks.planting import plant
from robostage.core.sample import sample_path
from tests.review.support import BLACK, FROZEN, IDLE, SWAPPED


@pytest.fixture(autouse=True)
def labels_lie_beside_their_dataset(monkeypatch, tmp_path):
    monkeypatch.delenv("ROBOSTAGE_LABELS")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    faults = {BLACK: "black", FROZEN: "frozen", SWAPPED: "swapped", IDLE: "idle start"}
    return plant(sample_path(), tmp_path_factory.mktemp("planted") / "demos", faults)


@pytest.fixture
def faulty(planted, tmp_path):
    """The bundled sample, with a black, a frozen and a swapped camera, and an idle start."""
    return shutil.copytree(planted, tmp_path / "demos")


@pytest.fixture
def demos(tmp_path):
    return shutil.copytree(sample_path(), tmp_path / "sound")
