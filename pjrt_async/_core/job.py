"""One caller's call, from its admission until the caller has been told how it ended."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, Any, cast

from numpy import ndarray

from .. import _scheduler
from .._arguments.staging import copy_on_devices
from .._errors import Error
from .._futures import Callbacks, Dependent, Outcome, Promise, ResultType
from .._loops import Loop, Place
from .._pjrt.arrays import is_ready
from .._scheduler import ENDED, Cost, Scheduler
from .variant import ON_HOST, TREE, Queue, Variant

if TYPE_CHECKING:
    from .._arguments.signature import Signature
    from .donations import Claim
    from .inputs import Input
    from .launch import Launch


@dataclasses.dataclass(slots=True)
class Terms:
    """What a call asks for beside its arguments, checked. Calls may share one."""

    priority: int = 0
    timeout: float = inf
    devices: tuple[int, ...] = ()  # Empty for wherever its program runs.
    key: str | None = None
    form: int = TREE
    forbidden: tuple[str, ...] = ()  # In the result: "nan" and "inf", by JAX's debug settings.


USUAL = Terms()  # Of a call that asks for nothing.


class Job(_scheduler.Job):
    """Owns a caller's arguments, its result, and the count of the conditions that it waits for.

    Its caller waits in one of two ways: through `outcomes`, which futures show, or, which is
    several times cheaper, as the one task that is parked at `place`.
    """

    __slots__ = (
        "bound",
        "claims",
        "ended_at",
        "error",
        "gathers",
        "inputs",
        "launch",
        "loop",
        "outcomes",
        "place",
        "result",
        "signature",
        "terms",
        "values",
        "variant",
        "waits",
    )
    place: Place  # If it has a `loop`.
    result: Any
    noun = "a job"  # In messages.

    def __init__(self, variant: Variant, values: list[Any], terms: Terms, arrived: float) -> None:
        flow, deadline = variant.queue.flow, arrived + terms.timeout if terms.timeout < inf else inf
        devices = terms.devices or variant.devices
        _scheduler.Job.__init__(
            self, flow, devices, terms.priority, arrived, deadline, variant.cost
        )
        self.outlives_deadline = variant.donates  # Its result is the only copy of its state.
        if flow.max_queued_bytes:
            self.nbytes = sum(value.nbytes for value in values if type(value) is not Promise)
        self.variant = variant
        self.values = values
        self.terms = terms
        self.loop: Loop | None = None
        self.outcomes: Sequence[Outcome[Any]] = ()
        self.error: Error | None = None
        self.ended_at = inf
        self.waits = 0  # What keeps it out of its queue: inputs, parts, an earlier effect, a vote.
        self.signature: Signature | None = None  # If there are promises, to check their arrays.
        self.inputs: Sequence[Input] = ()
        self.claims: Sequence[Claim] = ()
        self.bound = False  # Whether other processes count on its launch.
        self.gathers = False  # Whether its task is to end the turn in which a batch gathers.
        self.launch: Launch | None = None  # One that its task is to see through.

    @property
    def is_quick(self) -> bool:
        return self.variant.speed.quick

    @property
    def needs_a_worker(self) -> bool:
        """Whether there is more to do with its outputs than a caller's loop can spare."""
        terms = self.terms
        return bool(terms.forbidden) or (terms.form == ON_HOST and not self.variant.is_on_host)

    def answer_to(self, loop: Loop | None, type_: ResultType) -> None:
        """The task that runs on `loop` or, without one, a future."""
        if loop is None:
            self.outcomes = (Outcome(type_, self.flow.meter),)
        else:
            self.loop, self.place = loop, loop.new_place()

    def placeable_values(self) -> list[Any]:
        """With a copy of each array that it donates while an earlier job still reads it."""
        spared = {key for claim in self.claims for key in claim.spared} if self.claims else None
        if not spared:
            return self.values
        return [copy_on_devices(value) if id(value) in spared else value for value in self.values]

    def has_its_inputs(self) -> bool:
        return all(type(value) is ndarray or is_ready(value) for value in self.values)

    def settle(self) -> Callbacks:
        return self.outcomes[0].settle(None if self.error else self.result, self.error)

    # The dispatcher calls these under its lock.

    def leader(self) -> Job | None:
        """An earlier job that this one is only a part of."""
        return None

    def absorb(self, part: Any) -> None:
        raise NotImplementedError

    def on_admission(self) -> None:
        pass

    def on_end(self) -> None:
        pass

    def lacks_a_part(self) -> bool:
        return False

    def enqueue(self, scheduler: Scheduler, now: float) -> None:
        """It waits for nothing more."""
        scheduler.enqueue(self, now)

    def form(self) -> Launch:
        """It has got its slots."""
        raise NotImplementedError


class Rider(Job, _scheduler.Rider):
    """A job that may last for many launches. The dispatcher calls these under its lock."""

    __slots__ = ()

    @property
    def is_quick(self) -> bool:
        return False

    def board(self) -> bool:
        """Accept it without a pass, if that decides nothing."""
        return False

    def lateness(self) -> Error:
        """Its deadline has come."""
        raise NotImplementedError

    def on_close(self, now: float) -> None:
        """The runtime now waits for it to end."""

    def leave(self, now: float) -> None:
        """It has been ended from outside."""


def no_variant(queue: Queue) -> Variant:
    """All that the dispatcher asks of the variant of a job that has no launch of its own."""
    facts = types.SimpleNamespace(
        queue=queue,
        devices=(),
        cost=Cost(0),
        donates=False,
        has_ordered_effects=False,
        parameters=[types.SimpleNamespace(name="an argument", donated=False)],
    )
    return cast(Variant, facts)


def tell(news: list[Job | Dependent], here: Loop | None = None) -> Callbacks:
    """Wake the callers of the jobs that have ended, and call the dependents. Twice does no harm.

    `here` is the loop that runs this, if that is known. Others are woken last: that releases the
    GIL, and they would go on with only a few of their tasks.
    """
    callbacks: Callbacks = []
    loops: dict[Loop, None] = {}
    for job in news:
        if not isinstance(job, Job):
            callbacks += job()
            continue
        if job.state is ENDED:  # Not under the lock: freeing an array can run users' code.
            job.values = []
        if (loop := job.loop) is None:
            callbacks += job.settle()
        elif loop is not here:
            loop.places.append(job.place)
            loops[loop] = None
        elif not job.place.done():  # Its task may have been cancelled.
            job.place.set_result(None)
    for loop in loops:
        callbacks += loop.arm()
    news.clear()
    return callbacks
