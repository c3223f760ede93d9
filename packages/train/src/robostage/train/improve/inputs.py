"""The datasets that a loop was given, which must stay the same once anything has been made from them."""

from pathlib import Path

from robostage.core import open_dataset
from robostage.core.errors import DatasetError, SettingsError
from robostage.core.files import path_stamp, write_json
from robostage.core.fingerprints import bytes_fingerprint, fingerprint
from robostage.core.outputs import read_versioned
from robostage.core.pairs import MANIFEST
from robostage.train.checkpoint import saved_steps
from robostage.train.improve.folder import LoopFolder, policy_name

_FILE, _VERSION = "inputs.json", 1


def require_same_inputs(loop: LoopFolder) -> None:
    """A dataset may move. It is read again only if its files have been touched."""
    if not saved_steps(loop.start) and loop.settings.policy is None:
        return
    file, rounds = loop.root / _FILE, range(1, loop.settings.rounds + 1)
    saved = read_versioned(file, _VERSION)["inputs"] if file.is_file() else {}
    given = {"the demonstrations": (loop.demonstrations, rounds)}
    for number, path in enumerate(loop.settings.rollouts, 1):
        given[f"the rollouts of round {number}"] = path, range(number, number + 1)
    for name, (path, its_rounds) in given.items():
        stamp = path.exists() and path_stamp(path)
        if not stamp or stamp == saved.get(name, {}).get("stamp"):  # the step that needs a missing one says so
            continue
        content = _content(path)
        has_changed = content != saved.get(name, {}).get("content", content)
        if has_changed and any(_has_begun(loop, number) for number in its_rounds):
            raise SettingsError(
                f"{path} has other episodes than those that {loop.root} has used as {name}.",
                "Put those back, and add any new rollouts as a further round. Or choose another --project-root (for "
                "Make, OUT).",
            )
        saved[name] = {"stamp": stamp, "content": content}
    write_json(file, {"format_version": _VERSION, "inputs": saved})


def _has_begun(loop: LoopFolder, number: int) -> bool:
    """Whether the round has pairs or a checkpoint. Until then, a dataset that failed can still be mended."""
    variants = loop.settings.variants
    has_pairs = any((folder / MANIFEST).exists() for variant in variants for folder in loop.pairs(variant, number))
    return has_pairs or any(saved_steps(loop.run(policy_name(variant, number))) for variant in variants)


def _content(path: Path) -> str:
    """Damaged and excluded episodes are for the steps to judge, so here one only counts as unreadable."""
    source, episodes = open_dataset(path), []
    for episode in source:
        try:
            columns = bytes_fingerprint(*(episode.column(name).tobytes() for name in sorted(source.columns)))
            pictures = [episode.probe_camera(name) or episode.camera_fingerprint(name) for name in source.cameras]
            episodes.append([episode.task, columns, pictures])
        except DatasetError:
            episodes.append([])
    return fingerprint(episodes)
