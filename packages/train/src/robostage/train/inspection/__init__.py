"""A look at the trainer's batches before paying for a run."""

from robostage.train.inspection.inspector import InspectSettings, inspect_loader
from robostage.train.inspection.schema import SchemaError

__all__ = ["InspectSettings", "SchemaError", "inspect_loader"]
