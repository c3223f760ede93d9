"""A look at the trainer's batches before paying for a run."""
# ruff: noqa: F401

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_exports

if TYPE_CHECKING:
    from robostage.train.inspection.inspector import inspect_loader
    from robostage.train.inspection.schema import SchemaError
    from robostage.train.inspection.settings import InspectSettings
else:
    __getattr__, __all__ = lazy_exports(__name__)
