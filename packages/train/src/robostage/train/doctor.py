"""Training's part of `robostage doctor`."""

from collections.abc import Iterator

from robostage.core.doctor.check import Check
from robostage.core.doctor.hub import check_hub_file
from robostage.train.tokenizer import PALIGEMMA_REPO, TOKENIZER_FILE


def model_checks() -> Iterator[Check]:
    yield check_hub_file("PaliGemma tokenizer", PALIGEMMA_REPO, TOKENIZER_FILE, "Or give its file as --tokenizer.")
    yield check_hub_file(
        "PI0.5 base weights", "lerobot/pi05_base", "model.safetensors", "Or give a copy as PI05_BASE or --pi05-base."
    )
