"""A checkpoint's SentencePiece tokenizer in the form that transformers loads, with our prompt rules built in.

lerobot passes a task straight to its tokenizer, so this is the one place where the speed's sentence, the cleaning and
the closing newline can be added without code of ours on its side.
"""

from pathlib import Path

import sentencepiece
import tokenizers
from tokenizers import Regex, normalizers

from robostage.core.files import write_json
from robostage.core.robot.speeds import Speed
from robostage.train.checkpoint import Checkpoint
from robostage.train.model import ModelConfig
from robostage.train.tokenizer import TOKENIZER_FILE, TokenizerError, clean, speed_prompt, with_state

_SPACE = "▁"
_NAMES_A_SPEED = r"Perform the task at (?:up to )?[0-9.e+-]+x speed\."
_TRIAL_TASK = "pick up the black_bowl\nand place it on the plate "


def write_hub_tokenizer(checkpoint: Checkpoint, folder: Path, speed: Speed) -> None:
    """Tasks that do not start with a speed's sentence get that of `speed`."""
    config, ours = checkpoint.config.model, checkpoint.tokenizer()
    file = checkpoint.tokenizer_path / TOKENIZER_FILE
    pieces = sentencepiece.SentencePieceProcessor(str(file))
    start, padding = pieces.id_to_piece([pieces.bos_id(), max(pieces.pad_id(), 0)])
    ending = [] if config.state_input else pieces.encode("\n")

    # lerobot spells only the state's own numbers. Zeros, which are bin 128, follow where training padded them.
    zeros = max(checkpoint.config.data.prompt_state_width - checkpoint.statistics().state.width, 0)
    rules = _prompt_rules(config, speed)
    if config.state_input and zeros:
        rules.append(normalizers.Replace(Regex(r";\nAction: \z"), " 128" * zeros + ";\nAction: "))

    converted = tokenizers.Tokenizer(_byte_pair_model(pieces))
    converted.normalizer = normalizers.Sequence([*rules, normalizers.Replace(" ", _SPACE)])
    converted.post_processor = tokenizers.processors.TemplateProcessing(
        single="start $A end",
        special_tokens=[
            ("start", pieces.bos_id()),
            {"id": "end", "ids": ending, "tokens": pieces.id_to_piece(ending)},
        ],
    )
    for task in (_TRIAL_TASK, *checkpoint.prompts):
        text = with_state(clean(task), [128]) if config.state_input else task
        if converted.encode(text).ids != ours.encode(task, speed, [0.0] * (1 + zeros)):
            raise TokenizerError(
                f"{file} cannot be converted for lerobot: the task {task!r} would get other ids there.",
                "Only a tokenizer with PaliGemma's settings converts. Use --format openpi or `robostage train serve`.",
            )
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": start, "pad_token": padding}
    write_json(folder / "tokenizer_config.json", names)
    converted.save(str(folder / "tokenizer.json"), pretty=False)


def _byte_pair_model(pieces: sentencepiece.SentencePieceProcessor) -> tokenizers.models.BPE:
    """SentencePiece joins whichever neighbours make the best-scoring piece, which a ranked list of merges restates."""
    ids = {pieces.id_to_piece(index): index for index in range(pieces.vocab_size())}
    ranked = sorted(ids, key=lambda piece: -pieces.get_score(ids[piece]))
    splits = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    unknown = pieces.id_to_piece(pieces.unk_id())
    return tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)


def _prompt_rules(config: ModelConfig, speed: Speed) -> list[normalizers.Normalizer]:
    sentence = speed_prompt("", speed)
    names_speed = config.speed_integration == "text"
    if config.state_input:  # lerobot's own step has cleaned the task and put it in the template.
        add_speed = normalizers.Replace(Regex(rf"\ATask: (?!{_NAMES_A_SPEED})"), f"Task: {sentence}")
        return [add_speed] if names_speed else []
    rules: list[normalizers.Normalizer] = [normalizers.Strip()]
    if names_speed:
        rules += [
            normalizers.Prepend(sentence),
            normalizers.Replace(Regex(rf"\A{_NAMES_A_SPEED} (?={_NAMES_A_SPEED})"), ""),
        ]
    return [*rules, normalizers.Replace(Regex(r"[_\n]"), " ")]
