"""Decides which job launches when, and where. It has no thread, clock, JAX or event loop."""

from .batches import Batch, Group, Rows
from .jobs import ENDED, HELD, QUEUED, RUNNING, UNKNOWN_WORK, Flow, Job
from .run_times import SHORT_SECONDS, RunTimes
from .scheduler import Scheduler

__all__ = [
    "ENDED",
    "HELD",
    "QUEUED",
    "RUNNING",
    "SHORT_SECONDS",
    "UNKNOWN_WORK",
    "Batch",
    "Flow",
    "Group",
    "Job",
    "Rows",
    "RunTimes",
    "Scheduler",
]
