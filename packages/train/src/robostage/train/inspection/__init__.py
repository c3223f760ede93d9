"""A look at the trainer's batches before paying for a run."""

from typing import TYPE_CHECKING

from robostage.core.lazy import lazy_names
from robostage.train.inspection.settings import InspectSettings

if TYPE_CHECKING:
    from robostage.train.inspection.inspector import inspect_loader
    from robostage.train.inspection.schema import SchemaError

__all__ = ["InspectSettings", "SchemaError", "inspect_loader"]

__getattr__ = lazy_names(__name__, {"inspector": ("inspect_loader",), "schema": ("SchemaError",)})
