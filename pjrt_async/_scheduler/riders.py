"""Jobs that last for any number of launches, and the launches that they share."""

from __future__ import annotations

from .jobs import Carrier, Job


class Rider(Job):
    """It takes no slot itself, so it can end at any time. Its former keeps the queue for it."""

    __slots__ = ()


class Turn(Carrier):
    """Some riders' place in a lane."""

    def fill(self, now: float) -> None:
        """It is about to get its slots: choose its riders, and so its `cost`."""
        raise NotImplementedError
