"""Small models and tokenizers that several test files share."""

import dataclasses
import io

import numpy as np
import sentencepiece
import torch
from safetensors.torch import save_file

from robostage.train import RunOptions, get_config, train
from robostage.train.data import DataConfig
from robostage.train.model import Pi05Config, VisionConfig, build_model

# lerobot's architecture, which fixes eight heads, at a size that runs in milliseconds.
NARROW = Pi05Config(
    vision=VisionConfig(image_size=28, width=32, depth=2, heads=2, mlp_width=48),
    depth=3,
    head_dim=8,
    prefix_width=48,
    prefix_mlp_width=80,
    expert_width=32,
    expert_mlp_width=40,
    vocab_size=340,
)


def narrow(**changes):
    return dataclasses.replace(NARROW, **changes)


def scrambled_model(config):
    """A model in which no parameter is zero, so that every input and every weight has an effect."""
    model = build_model(config)
    generator = torch.Generator().manual_seed(3)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def train_sentencepiece(path):
    """A tokenizer with Gemma's settings: BPE, bytes for unknown text, no normalising, and a piece for newline."""
    lines = [
        f"Task: Perform the task at {speed}x speed. {task}, State: 12 255 7 -1; Action: "
        for speed in (0.5, 1, 1.25, 2)
        for task in ("pick up the red cube", "put the bowl on the plate", "open the drawer")
    ]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=NARROW.vocab_size,
        byte_fallback=True,
        split_digits=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["\n"],
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        pad_piece="<pad>",
        eos_piece="<eos>",
        bos_piece="<bos>",
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    return path


def scrambled_checkpoint(root, dataset, model, **data):
    """The checkpoint of one training step from `scrambled_model`'s weights."""
    config = dataclasses.replace(
        get_config("pi05_tiny"),
        model=model,
        data=DataConfig(repo_id=dataset, online_sliding_speeds=(0.5, 1, 2), held_out_share=0, **data),
        batch_size=1,
        num_train_steps=1,
    )
    tokenizer = None if model.tokenizer == "words" else str(train_sentencepiece(root / "pieces.model"))
    base = root / "base.safetensors"
    save_file(scrambled_model(model).state_dict(), base)
    options = RunOptions("run", root, base, tokenizer, wandb_enabled=False, device="cpu")
    return train(config, options).checkpoint.path


def random_request(size=32, prompt="lift the cube"):
    rng = np.random.default_rng(0)
    return {
        "observation/image": rng.integers(0, 256, (size, size, 3), np.uint8),
        "observation/wrist_image": rng.integers(0, 256, (size, size, 3), np.uint8),
        "observation/state": rng.uniform(0, 0.05, 8).astype(np.float32),
        "prompt": prompt,
    }
