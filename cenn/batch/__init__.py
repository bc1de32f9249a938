"""Batch processing of image and video files, locally or on a cluster."""

from cenn.batch.executor import run_plan
from cenn.batch.jobs import Job, Report
from cenn.batch.operations import Operation, Outcome, OutputType
from cenn.batch.planning import Plan, make_plan
from cenn.batch.read_options import ReadOptions

__all__ = [
    "Job",
    "Operation",
    "Outcome",
    "OutputType",
    "Plan",
    "ReadOptions",
    "Report",
    "make_plan",
    "run_plan",
]
