import pickle

import huggingface_hub
import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import given
from hypothesis import strategies as st
from lerobot.lerobot_types import TransitionKey
from lerobot.policies.pi05.processor_pi05 import Pi05PrepareStateTokenizerProcessorStep

from robostage.core.errors import SettingsError
from robostage.train.model import Pi05Config, build_model
from robostage.train.tokenizer import TokenizerError, load_tokenizer
from tests.train.model.support import NARROW, narrow, train_sentencepiece


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return train_sentencepiece(tmp_path_factory.mktemp("tokenizer") / "paligemma_tokenizer.model")


def test_a_prompt_is_bos_the_cleaned_text_and_a_newline(file):
    pieces = sentencepiece.SentencePieceProcessor(str(file))
    tokens = load_tokenizer(narrow(speed_integration="text"), file).encode("pick_up the\nred cube ", 1.250)
    assert tokens == [2, *pieces.encode("Perform the task at 1.25x speed. pick up the red cube"), pieces["\n"]]
    assert load_tokenizer(NARROW, file).encode(" open", 2) == [2, *pieces.encode("open"), pieces["\n"]]


@given(st.lists(st.floats(-1.5, 1.5, width=32), min_size=1, max_size=8), st.text("ab_ \né", max_size=12))
def test_the_state_is_spelled_as_lerobot_spells_it(file, state, task):
    transition = {
        TransitionKey.OBSERVATION: {"observation.state": torch.tensor([state])},
        TransitionKey.COMPLEMENTARY_DATA: {"task": [task]},
    }
    [text] = Pi05PrepareStateTokenizerProcessorStep()(transition)[TransitionKey.COMPLEMENTARY_DATA]["task"]
    tokens = load_tokenizer(narrow(state_input=True), file).encode(task, state=np.float32(state))
    assert tokens == sentencepiece.SentencePieceProcessor(str(file)).encode(text, add_bos=True)


@pytest.mark.parametrize("config", [narrow(state_input=True), Pi05Config.tiny()], ids=["paligemma", "tiny"])
def test_a_tokenizer_survives_saving_and_pickling_and_refuses_bad_input(config, file, tmp_path):
    tokenizer = load_tokenizer(config, file)
    tokenizer.save(tmp_path)
    for copy in (load_tokenizer(config, tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        assert copy.encode("打开 the drawer", 1, [0.5]) == tokenizer.encode("打开 the drawer", 1, [0.5])
        assert copy.fingerprint() == tokenizer.fingerprint()
    with pytest.raises(TokenizerError, match="limit is 200"):
        tokenizer.encode("open " * 300, 1, [0.5])
    for speed, state in ((0, [0.5]), (-1, [0.5]), (np.nan, [0.5]), (1, None), (1, [np.nan])):
        with pytest.raises(SettingsError):
            tokenizer.encode("open", speed, state)


def test_tiny_number_tokens_lie_on_a_line():
    config = Pi05Config.tiny(speed_integration="text")
    tokenizer, embedding = load_tokenizer(config), build_model(config).text
    prompts = [tokenizer.encode("Lift it.", speed, [value, 0]) for speed, value in ((0.5, -0.5), (1, 0), (2, 0.5))]
    low, middle, high = embedding(torch.tensor(prompts))
    torch.testing.assert_close(middle, (low + high) / 2)
    assert (low != high).any(dim=1).tolist() == [False, True, False, False, True, False]
    with pytest.raises(TokenizerError, match="takes 128"):
        tokenizer.encode("lift", 1, np.zeros(129))


def test_a_gated_tokenizer_says_how_to_get_it(monkeypatch):
    def refuse(*_):
        raise OSError("401")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(TokenizerError, match="gated.*HF_TOKEN.*--tokenizer"):
        load_tokenizer(Pi05Config())


@pytest.mark.parametrize("content", [None, b"", b'{"model": "BPE"}'])
def test_a_file_that_is_no_tokenizer_is_refused(content, tmp_path):
    if content is not None:
        (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(TokenizerError, match="tokenizer.model"):
        load_tokenizer(NARROW, tmp_path)


def test_another_models_tokenizer_is_never_silent(file, capsys):
    load_tokenizer(Pi05Config(), file)
    assert "not PaliGemma's" in capsys.readouterr().err
    with pytest.raises(TokenizerError, match="at most 100 pieces"):
        load_tokenizer(narrow(vocab_size=100), file)
