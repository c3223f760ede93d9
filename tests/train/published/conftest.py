import pytest
from lerobot.processor import tokenizer_processor

from tests.train.model.support import train_sentencepiece
from tests.train.published.folders import PiecesForLerobot


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    return train_sentencepiece(tmp_path_factory.mktemp("tokenizer") / "pieces.model")


@pytest.fixture
def paligemma(pieces, monkeypatch):
    """Our small tokenizer, which lerobot also gets when it asks the Hub for PaliGemma's gated one."""
    real = tokenizer_processor.AutoTokenizer.from_pretrained

    def load(name):
        return PiecesForLerobot(pieces) if name.startswith("google/") else real(name)

    monkeypatch.setattr(tokenizer_processor.AutoTokenizer, "from_pretrained", load)
    return pieces
