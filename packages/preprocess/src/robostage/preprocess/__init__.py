"""Turn demonstrations into a Ctrl-World dataset."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names
from robostage.preprocess.settings import PreprocessSettings

if TYPE_CHECKING:
    from robostage.preprocess.checking.dataset import Verdict, verify
    from robostage.preprocess.checking.episode import Finding
    from robostage.preprocess.checking.preview import preview
    from robostage.preprocess.run import IncompleteError, Summary, preprocess

__all__ = ["Finding", "IncompleteError", "PreprocessSettings", "Summary", "Verdict", "preprocess", "preview", "verify"]

# Imported on first use, so that `robostage preprocess --help` does not wait for torch.
__getattr__ = lazy_names(
    __name__,
    {
        "checking.episode": ("Finding",),
        "checking.preview": ("preview",),
        "run": ("IncompleteError", "Summary", "preprocess"),
        "checking.dataset": ("Verdict", "verify"),
    },
)
