"""Results that do not exist yet: the runtime's side of one, and the user's."""

from .future import Future, outcome_of, stand_in
from .outcome import Callbacks, Dependent, Outcome, Promise, ResultType, run_all

__all__ = [
    "Callbacks",
    "Dependent",
    "Future",
    "Outcome",
    "Promise",
    "ResultType",
    "outcome_of",
    "run_all",
    "stand_in",
]
