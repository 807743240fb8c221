"""Makes jobs of calls, and launches of jobs: one for one, from parts, or from rows."""

from .direct import WholeFormer
from .parts import PartsFormer, PartsJob
from .rows import RowsFormer

__all__ = ["PartsFormer", "PartsJob", "RowsFormer", "WholeFormer"]
