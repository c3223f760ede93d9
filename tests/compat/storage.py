"""Outputs as they are committed: with no path of the machine that made them, and with large files made smaller."""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

RELEASES = [Path(__file__).parent / name for name in ("v0.1.0", "e7f62e0")]  # oldest first
PLACEHOLDER = b"<ROOT>"

_TEXT = (".json", ".jsonl", ".csv", ".html")
_LEFT_OUT = ("tracks_preview.png",)  # large, and never read
_CUT, _COMPRESSED = ".cut", ".xz"
_LARGEST_WEIGHTS, _LARGEST_UNCOMPRESSED = 1_000_000, 200_000
_NUMBERS_KEPT = 31  # a prime, so that the rows of a restored matrix differ


def store(folder, target, root):
    """Copy `folder`, which is inside `root`, to `target`."""
    for file in (file for file in folder.rglob("*") if file.is_file() and file.name not in _LEFT_OUT):
        copy = target / file.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        content = file.read_bytes()
        if file.suffix == ".safetensors" and len(content) > _LARGEST_WEIGHTS:
            _cut(file, copy.with_name(copy.name + _CUT))
            continue
        if file.suffix in _TEXT:
            content = content.replace(bytes(root), PLACEHOLDER)
        assert bytes(root) not in content, file
        if len(content) > _LARGEST_UNCOMPRESSED:
            copy, content = copy.with_name(copy.name + _COMPRESSED), lzma.compress(content)
        copy.write_bytes(content)


def restore(stored, folder, root):
    """Make `folder`, which is inside `root`, hold what `store` kept and nothing else."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(stored, folder)
    for file in list(folder.rglob(f"*{_COMPRESSED}")):
        file.with_suffix("").write_bytes(lzma.decompress(file.read_bytes()))
        file.unlink()
    for file in list(folder.rglob("*")):
        if file.suffix in _TEXT and file.is_file():
            file.write_bytes(file.read_bytes().replace(PLACEHOLDER, bytes(root)))
        elif file.suffix == _CUT:
            _fill(file, file.with_suffix(""))
            file.unlink()


def _cut(file, target):
    """A sweep trains only presets, and the smallest saves 14 MB. Keep each tensor's name, shape and first numbers."""
    tensors = load_file(file)
    with safe_open(file, "np") as opened:
        whole = {"shapes": {name: tensor.shape for name, tensor in tensors.items()}, "metadata": opened.metadata()}
    starts = {name: tensor.ravel()[:_NUMBERS_KEPT] for name, tensor in tensors.items()}
    save_file(starts, target, {"whole": json.dumps(whole)})


def _fill(file, target):
    with safe_open(file, "np") as opened:
        whole = json.loads(opened.metadata()["whole"])
    tensors = {name: np.resize(start, whole["shapes"][name]) for name, start in load_file(file).items()}
    save_file(tensors, target, whole["metadata"])
