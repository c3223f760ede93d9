"""Turn demonstrations into a Ctrl-World dataset."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names
from robostage.preprocess.settings import PreprocessSettings

if TYPE_CHECKING:
    from robostage.preprocess.inspection import Finding
    from robostage.preprocess.previews import preview
    from robostage.preprocess.run import IncompleteError, Summary, preprocess
    from robostage.preprocess.verification import Verdict, verify

__all__ = ["Finding", "IncompleteError", "PreprocessSettings", "Summary", "Verdict", "preprocess", "preview", "verify"]

# Imported on first use, so that `robostage preprocess --help` does not wait for torch.
__getattr__ = lazy_names(
    __name__,
    {
        "inspection": ("Finding",),
        "previews": ("preview",),
        "run": ("IncompleteError", "Summary", "preprocess"),
        "verification": ("Verdict", "verify"),
    },
)
