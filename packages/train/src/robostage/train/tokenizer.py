"""Prompts as token ids: PaliGemma's tokenizer and the tiny model's, behind one interface."""

import functools
import math
import re
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from robostage.core.errors import RobostageError, SettingsError
from robostage.core.files import atomic_file, refuse_lfs_pointer
from robostage.core.fingerprints import bytes_fingerprint
from robostage.core.progress import say
from robostage.core.robot.speeds import AUTO, Speed, speed_prompt
from robostage.train.model.config import LEVELS_PER_UNIT, NUMBER_LEVELS, ModelConfig

__all__ = ["Tokenizer", "TokenizerError", "load_tokenizer", "speed_prompt"]

PALIGEMMA_REPO = "google/paligemma-3b-pt-224"
TOKENIZER_FILE = "tokenizer.model"

_STATE_BINS = 256
_BIN_EDGES = np.linspace(-1, 1, _STATE_BINS + 1)[:-1]
_SPEED_SENTENCE = re.compile(r"Perform the task at (up to )?(\d+(?:\.\d+)?(?:e[+-]\d{1,2})?)x speed\.")
_LONGEST_PROMPT = 20_000
_LARGEST_FILE = 64 * 2**20
_GIVE_A_FILE = f"pass --tokenizer with PaliGemma's {TOKENIZER_FILE} (openpi calls it paligemma_tokenizer.model)."


class TokenizerError(RobostageError):
    """The tokenizer cannot be had, or a prompt does not fit it."""


def clean(prompt: str) -> str:
    # A lone surrogate, which JSON allows, is not text that any tokenizer can take.
    return prompt.strip().replace("_", " ").replace("\n", " ").encode(errors="replace").decode()


def with_state(prompt: str, state_bins: list[int]) -> str:
    return f"Task: {prompt}, State: {' '.join(map(str, state_bins))};\nAction: "


class Tokenizer:
    """Turns a task, a speed and a state into the ids that the model of `config` reads. This base class gives none."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    def prompt(self, task: str, speed: Speed = 1.0) -> str:
        """`task` as the model is told it: with the speed, under `text` conditioning."""
        return speed_prompt(task, speed) if self.config.speed_integration == "text" else task

    def encode(self, task: str, speed: Speed = 1.0, state: ArrayLike | None = None) -> list[int]:
        """Unpadded ids. `state` is normalised, at its own width, and ignored by a model without state input."""
        self.config.check_speed(speed)
        text = clean(self.prompt(task.strip(), speed))
        if len(text) > _LONGEST_PROMPT:
            raise TokenizerError(f"A prompt of {len(text)} characters is too long for any model.", "Shorten it.")
        tokens = self._encode(text, _state_bins(state) if self.config.state_input else None)
        if len(tokens) > self.config.max_tokens:
            shown = text if len(text) <= 80 else f"{text[:77]}..."
            with_what = " with the state" if self.config.state_input else ""
            raise TokenizerError(
                f"The prompt {shown!r} takes {len(tokens)} tokens{with_what}, "
                f"and the model's limit is {self.config.max_tokens}.",
                "Shorten it, or train with a higher --model.max-tokens. Prompts are never cut.",
            )
        return tokens

    def _encode(self, text: str, state_bins: list[int] | None) -> list[int]:
        return []

    def save(self, folder: str | Path) -> None:
        """Write whatever `load_tokenizer(config, folder)` needs."""

    def fingerprint(self) -> str:
        return "none"


class PaliGemmaTokenizer(Tokenizer):
    def __init__(self, config: ModelConfig, file: Path) -> None:
        import sentencepiece

        super().__init__(config)
        refuse_lfs_pointer(file)
        try:
            if not 0 < file.stat().st_size <= _LARGEST_FILE:
                raise RuntimeError("implausible size")
            self._model = file.read_bytes()
            self._pieces = sentencepiece.SentencePieceProcessor(model_proto=self._model)
        except RuntimeError as error:
            raise TokenizerError(f"{file} is not a SentencePiece model.", f"Instead, {_GIVE_A_FILE}") from error
        size = self._pieces.vocab_size()
        if size > config.vocab_size or self._pieces.bos_id() < 0:
            raise TokenizerError(
                f"{file} does not fit the model, which needs a BOS token and at most {config.vocab_size} pieces.",
                f"Instead, {_GIVE_A_FILE}",
            )
        if size < config.vocab_size:
            say(
                f"Warning: {file} has {size} pieces and the model has {config.vocab_size}, so it is not PaliGemma's "
                "tokenizer. Pretrained weights will not understand its ids."
            )

    def _encode(self, text: str, state_bins: list[int] | None) -> list[int]:
        if state_bins is None:
            return self._pieces.encode(text, add_bos=True) + self._pieces.encode("\n")
        return self._pieces.encode(with_state(text, state_bins), add_bos=True)

    def save(self, folder: str | Path) -> None:
        with atomic_file(Path(folder) / TOKENIZER_FILE) as partial:
            partial.write_bytes(self._model)

    def fingerprint(self) -> str:
        return bytes_fingerprint(self._model)


class TinyTokenizer(Tokenizer):
    """One token for each word, by its hash, and one number token for the speed and for each value of the state.

    It needs no file and no fitting. The fixed wording around the speed and the state tells a model nothing, so it
    gets no tokens.
    """

    _START = 1
    _FIRST_WORD = 2

    def _encode(self, text: str, state_bins: list[int] | None) -> list[int]:
        tokens = [self._START]
        if (sentence := _SPEED_SENTENCE.match(text)) and float(sentence[2]) > 0:
            tokens.append(self._number(0, round(math.log2(float(sentence[2])) * LEVELS_PER_UNIT)))
            text = (f"{AUTO} " if sentence[1] else "") + text[sentence.end() :]
        buckets = self.config.vocab_size - self._FIRST_WORD
        tokens += [self._FIRST_WORD + word % buckets for word in _word_hashes(text)]
        if state_bins is not None and len(state_bins) >= self.config.number_slots:
            raise TokenizerError(
                f"The state has {len(state_bins)} values, and the tiny model takes {self.config.number_slots - 1}.",
                "Choose a narrower state column.",
            )
        return tokens + [self._number(slot, bin - _STATE_BINS // 2) for slot, bin in enumerate(state_bins or (), 1)]

    def _number(self, slot: int, level: int) -> int:
        level = min(max(level + NUMBER_LEVELS // 2, 0), NUMBER_LEVELS - 1)
        return self.config.vocab_size + slot * NUMBER_LEVELS + level

    def fingerprint(self) -> str:
        return "tiny-1"


def load_tokenizer(config: ModelConfig, path: str | Path | None = None) -> Tokenizer:
    """The tokenizer of `config`. PaliGemma's comes from `path`, a file or its folder, or else from the Hub."""
    if config.tokenizer != "paligemma":
        return TinyTokenizer(config) if config.tokenizer == "words" else Tokenizer(config)
    if path is None:
        return PaliGemmaTokenizer(config, _download())
    path = Path(path).expanduser()
    file = path / TOKENIZER_FILE if path.is_dir() else path
    if not file.is_file():
        raise TokenizerError(f"The tokenizer {file} does not exist.", f"Check the path, or {_GIVE_A_FILE}")
    return PaliGemmaTokenizer(config, file)


def _download() -> Path:
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(PALIGEMMA_REPO, TOKENIZER_FILE), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(PALIGEMMA_REPO, TOKENIZER_FILE))
    except Exception as error:  # Which errors mean "refused" or "unreachable" varies with the version and the proxy.
        raise TokenizerError(
            f"PaliGemma's tokenizer could not be downloaded from {PALIGEMMA_REPO}, a gated repository "
            f"({type(error).__name__}).",
            f"Accept its licence on the Hugging Face Hub and set HF_TOKEN, or {_GIVE_A_FILE}",
        ) from error


def _state_bins(state: ArrayLike | None) -> list[int]:
    """The bin of each value. As in the published model, one below -1 is in bin -1, and one above 1 in the last."""
    if state is None:
        raise SettingsError("This model reads the state, and none was given.")
    values = np.asarray(state)
    if values.ndim != 1 or not np.isfinite(values).all():
        raise SettingsError(f"The state must be one row of finite numbers, not {np.array2string(values, threshold=8)}.")
    return (np.searchsorted(_BIN_EDGES, values, side="right") - 1).tolist()


@functools.lru_cache(maxsize=1024)
def _word_hashes(text: str) -> tuple[int, ...]:
    return tuple(zlib.crc32(word.encode()) for word in re.findall(r"\w+", text.casefold()))
