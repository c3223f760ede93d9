"""Checkpoints in the layouts that lerobot and openpi load."""

from robostage.train.export.folder import ExportError, export_checkpoint

__all__ = ["ExportError", "export_checkpoint"]
