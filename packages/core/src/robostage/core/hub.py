"""Datasets by their name on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from robostage.core.cache import cache_folder
from robostage.core.errors import DatasetError, import_extra
from robostage.core.progress import say

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_name(path: str | Path) -> bool:
    """Whether `path` is like user/name. One that starts in a folder that is here is a path, even if it is mistyped."""
    return _NAME.fullmatch(os.fspath(path)) is not None and not os.path.lexists(Path(path).parent)


def local_dataset(path: str | Path) -> Path:
    """The absolute path of a dataset. A Hub name means lerobot's copy if there is one, and otherwise our own."""
    if not is_hub_name(path):
        return Path(path).expanduser().absolute()
    hub_home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface")
    lerobots = Path(os.environ.get("HF_LEROBOT_HOME") or hub_home / "lerobot").expanduser().absolute() / path
    return lerobots if lerobots.is_dir() else _downloaded(os.fspath(path))


def _downloaded(name: str) -> Path:
    """A finished download is never updated, so that the runs on it can be resumed whatever its owner pushes."""
    import filelock

    folder = cache_folder("datasets").absolute() / name
    if folder.is_dir():
        return folder
    hub = import_extra("huggingface_hub", "core[hub]", f"Downloading {name}")
    partial = folder.with_name(f".{folder.name}.partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Every rank of a run comes here, and the others wait for the first.
    with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():
            return folder
        try:
            # Asked first, since without the Hub, snapshot_download would return a half-filled folder as it is.
            revision = hub.HfApi().dataset_info(name).sha
            say(f"Downloading {name} from the Hugging Face Hub to {folder}.")
            hub.snapshot_download(name, repo_type="dataset", revision=revision, local_dir=partial)
        except Exception as error:  # the Hub's errors and its HTTP client's share no base class
            raise DatasetError(
                f"There is no dataset at {name}: that path does not exist, and the Hub did not give one of that name. "
                + " ".join(str(error).split()),
                "Check its spelling and the network. A private dataset needs `hf auth login` or HF_TOKEN. "
                "The same command goes on with a download that was cut short.",
            ) from error
        partial.rename(folder)
    return folder
