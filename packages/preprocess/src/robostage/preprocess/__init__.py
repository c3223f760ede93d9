"""Turn demonstrations into a Ctrl-World dataset."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.preprocess.checking.dataset import Verdict, verify
    from robostage.preprocess.checking.episode import Finding
    from robostage.preprocess.checking.preview import preview
    from robostage.preprocess.run import IncompleteError, Summary, preprocess
    from robostage.preprocess.settings import PreprocessSettings
else:
    __getattr__, __all__ = lazy_exports(__name__)
