import pytest

from robostage.train.data import DataConfig, Demonstrations, Loader, Transforms
from robostage.train.data.assets import compute_statistics
from robostage.train.model import Pi05Config
from robostage.train.tokenizer import load_tokenizer


@pytest.fixture
def make_loader():
    """A loader for the tiny model with text conditioning. `model` changes the model, and other keywords the data."""

    def make(path, *, batch_size=8, seed=0, shuffle=True, eval_speeds=(), model=None, **data):
        demos = Demonstrations.open(DataConfig(repo_id=path, **data))
        model = Pi05Config.tiny(**{"speed_integration": "text", **(model or {})})
        transforms = Transforms(demos.config, model, compute_statistics(demos), load_tokenizer(model))
        return Loader(demos, transforms, batch_size=batch_size, seed=seed, shuffle=shuffle, eval_speeds=eval_speeds)

    return make
