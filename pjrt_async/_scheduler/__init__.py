"""Decides which job launches when, and where. It has no thread, clock, JAX or event loop."""

from .batches import Batch, Group, Rows
from .cost import SHORT_SECONDS, UNKNOWN_WORK, Cost
from .jobs import ENDED, HELD, QUEUED, RUNNING, AnyOf, Flow, Job
from .riders import Rider, Turn
from .scheduler import Scheduler

__all__ = [
    "ENDED",
    "HELD",
    "QUEUED",
    "RUNNING",
    "SHORT_SECONDS",
    "UNKNOWN_WORK",
    "AnyOf",
    "Batch",
    "Cost",
    "Flow",
    "Group",
    "Job",
    "Rider",
    "Rows",
    "Scheduler",
    "Turn",
]
