import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["WANDB_MODE"] = "offline"
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """What the readers cache, and any labels, stay out of the user's folder.

    Downloaded models are still found there.
    """
    from robostage.core import cache

    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(cache.FOLDER_VARIABLE, str(folder))
        patch.setenv("ROBOSTAGE_LABELS", str(folder / "labels"))
        yield folder


@pytest.fixture(scope="session")
def real_data():
    """The folder of datasets that other people's tools wrote; docs/development.md lists them."""
    folder = os.environ.get("ROBOSTAGE_TEST_DATA")
    if not folder:
        pytest.skip("ROBOSTAGE_TEST_DATA is not set")
    return Path(folder).resolve()
