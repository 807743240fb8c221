"""Makes jobs of calls, and launches of jobs: one for one, from parts, or from rows."""

from .parts import PartsFormer, PartsJob
from .rows import RowsFormer
from .whole import WholeFormer

__all__ = ["PartsFormer", "PartsJob", "RowsFormer", "WholeFormer"]
