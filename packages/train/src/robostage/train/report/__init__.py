"""One page across a project's experiments, with its figures as JSON and CSV. It needs no simulator and no torch."""

from robostage.train.evaluation.settings import ReportSettings
from robostage.train.report.page import write_report

__all__ = ["ReportSettings", "write_report"]
