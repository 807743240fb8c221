"""Jobs, and the queues that they wait in."""

from __future__ import annotations

import enum
from math import inf

from .._telemetry.meters import Meter
from .._telemetry.stats import Counters
from .cost import Cost
from .heap import Entry, Heap


class State(enum.Enum):
    HELD = enum.auto()  # Accepted, but not yet in a queue.
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    OVERDUE = enum.auto()  # Expired while running: XLA cannot stop it, so it keeps its slots.
    ENDED = enum.auto()


# Looking a member up on its enum is slow on Python 3.11.
HELD, QUEUED, RUNNING, OVERDUE, ENDED = State


class AnyOf(tuple[int, ...]):
    """The devices of a job that may take any one of some groups. Like a portable job's, empty."""

    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def these(cls, groups: tuple[tuple[int, ...], ...]) -> AnyOf:
        choice = cls()
        choice.groups = groups
        return choice

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyOf) and self.groups == other.groups

    def __ne__(self, other: object) -> bool:
        return not self == other  # A tuple's own would find any two alike.

    def __hash__(self) -> int:
        return hash(self.groups)


class Flow(Counters):
    """An executable, as the scheduler sees it."""

    __slots__ = (
        "charge",
        "cost",
        "lanes",
        "last_bytes",
        "launch_bytes",
        "max_queued",
        "max_queued_bytes",
        "meter",
        "queued_bytes",
        "steps",
    )

    def __init__(
        self,
        max_queued: int,
        launch_bytes: int = 0,
        max_queued_bytes: int | None = None,
    ) -> None:
        super().__init__()
        self.meter = Meter()
        self.max_queued, self.max_queued_bytes = max_queued, max_queued_bytes
        self.queued_bytes = 0
        self.steps = 0  # That its sequences have taken.
        self.last_bytes = 0  # Of the last job that came. The next is expected to be like it.
        self.launch_bytes = launch_bytes  # The most that one of its launches takes on a device.
        self.lanes: dict[tuple[int, ...], Lane] = {}
        self.cost = Cost(nbytes=launch_bytes)  # Of its last launch, as a guess at the next.
        self.charge = 0.0  # The device time that a launch is charged before it has been measured.

    def has_room(self, nbytes: int) -> bool:
        """An empty queue takes a job of any size, which could otherwise never run."""
        most = self.max_queued_bytes
        return self.queued < self.max_queued and (
            most is None or not self.queued_bytes or self.queued_bytes + nbytes <= most
        )


class Job:
    # The last four are for `Rows`: two bases of one class cannot both add slots.
    __slots__ = (  # noqa: RUF023
        "alarm",
        "arrived",
        "charged",
        "cost",
        "deadline",
        "devices",
        "entry",
        "flow",
        "has_waited",
        "hopeless",
        "lane",
        "launched",
        "nbytes",
        "near",
        "outlives_deadline",
        "priority",
        "state",
        "work",
        "finished",
        "group",
        "rows",
        "taken",
    )
    entry: Entry  # In its lane or group: [-priority, order of arrival, job].
    launched: float
    charged: float
    work: int

    def __init__(
        self,
        flow: Flow,
        devices: tuple[int, ...],
        priority: int = 0,
        arrived: float = 0.0,
        deadline: float = inf,
        cost: Cost | None = None,
    ) -> None:
        self.flow = flow
        self.cost = cost or flow.cost
        self.devices = devices  # Empty, or an `AnyOf`, until a job with a choice launches.
        self.priority = priority
        self.arrived = arrived
        self.deadline = deadline
        self.state = HELD
        self.near: int | None = None  # What a portable job prefers among equally loaded devices.
        self.outlives_deadline = False  # Once launched.
        self.nbytes = 0  # Of its arguments, if its flow limits them.
        self.has_waited = False  # Whether its launch may have, for an input or another launch.
        self.hopeless = False  # Whether it was ended ahead of its deadline.
        self.lane: Lane | None = None
        self.alarm: Entry | None = None

    def has_its_inputs(self) -> bool:
        """Whether a launch would not wait on its device for an argument to be computed."""
        return True


class Carrier(Job):
    """Takes slots for other jobs, and learns which when it gets them. It is not counted as one."""


class Lane:
    """One executable's jobs for the same devices. Only the first competes with other lanes."""

    __slots__ = (
        "devices",
        "floor",
        "flow",
        "jobs",
        "offers",
        "queues",
        "service",
        "siblings",
        "ticket",
    )

    def __init__(self, flow: Flow, devices: tuple[int, ...], queues: list[Heap[Lane]]) -> None:
        self.flow = flow
        self.devices = devices
        self.queues = queues  # Those that its ticket stands in.
        self.jobs = Heap[Job]()
        self.siblings: tuple[Lane, ...] = ()  # For an `AnyOf`: each group's, with the same `jobs`.
        self.floor = 0  # No job in it has a lower priority.
        self.service = 0.0  # The device time that it has had, on the devices' virtual clocks.
        self.ticket: Entry = []  # [-priority, service, order of arrival, serial, lane], if any.
        self.offers = 0  # How many of its devices keep a free slot for the ticket.
