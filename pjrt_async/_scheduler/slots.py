"""Gives the devices' slots to queued jobs.

Each lane holds one ticket, and tickets stand in one total order: by priority, then by the device
time that the lane has had (start-time fair queueing), then by arrival. A lane with fixed devices
launches when it heads the queue of each and each has a free slot. So all devices see overlapping
gangs in one order, which collectives need, and no gang starves. A portable lane takes the least
loaded device whose queue it is ahead of. A slot is free only if the memory budget has room.

Jobs that may take any of several groups have a lane for each, and go by the first that can launch.

A device that is idle only because its gang waits for another may be borrowed, by one short launch
at a time. The gang then waits for at most one such launch on each device.

Devices are numbered from 0.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from math import inf

from .cost import UNKNOWN_WORK
from .heap import Entry, Heap
from .jobs import AnyOf, Flow, Job, Lane

# Without a `max_in_flight`, a device takes launches beyond the usual ones while all that it holds
# are measured to end within this many microseconds. They keep it busy while threads wake.
_USUAL_SLOTS, _MOST_SLOTS, _MOST_WORK = 2, 6, 5000


def _may_borrow(job: Job | None) -> bool:
    return job is not None and job.cost.is_short and job.has_its_inputs()


class Slots:
    def __init__(self, num_devices: int, max_in_flight: int | None, memory_limit: int) -> None:
        """No flow may have more `launch_bytes` than `memory_limit`."""
        self.load = [0] * num_devices
        self.room = [memory_limit] * num_devices
        self.launches = [0] * num_devices
        self.waiting = 0  # Jobs in lanes.
        self._slots = max_in_flight or _USUAL_SLOTS  # For any launch.
        self._most_slots = max_in_flight or _MOST_SLOTS
        self._work = [0] * num_devices  # In flight.
        self._busy = [0.0] * num_devices  # Up to when each was last idle.
        self._busy_since = [0.0] * num_devices
        self._serial = itertools.count()
        # A job that came while none waited, and its place. Most never have to enter a queue.
        self._lone: tuple[Job, int] | None = None
        self._queues = [Heap[Lane]() for _ in range(num_devices)]
        self._portable = Heap[Lane]()
        # A device with a free slot offers it to the ticket that heads its queue...
        self._offered: dict[int, Entry] = {}
        # ...and, if its queue is empty, has its bit set in the mask for its load.
        self.open_at = [(1 << num_devices) - 1] + [0] * self._most_slots
        # Tickets that have had an offer from all their devices. Some may have lost one.
        self._ready: list[Entry] = []
        # The lanes whose first job was short, by their one device or none.
        self._short: dict[tuple[int, ...], set[Lane]] = collections.defaultdict(set)
        self._lendable: dict[int, Lane] = {}  # Each idle device that is offered to a gang.
        self._wanted: set[int] = set()  # Those that have such a lane of their own.
        self._borrowed: set[int] = set()
        # A lane's service is never behind its devices' clocks, so that idling earns no credit.
        self._clocks = [0.0] * num_devices
        self._latest_clock = 0.0
        self._last_finished = [(-inf, -inf)] * num_devices  # When it was launched, and ended.

    def slots_for(self, devices: tuple[int, ...], work: int = UNKNOWN_WORK) -> int:
        """How many launches of one lane can be in flight."""
        each = max(self._slots, min(self._most_slots, _MOST_WORK // work))
        places = devices.groups if isinstance(devices, AnyOf) else self.load
        return each * (1 if devices else len(places))

    def set_launch_bytes(self, flow: Flow, nbytes: int) -> None:
        flow.launch_bytes = nbytes
        for lane in flow.lanes.values():
            self._renew(lane)

    def busy_seconds(self, device: int, now: float) -> float:
        return self._busy[device] + (now - self._busy_since[device] if self.load[device] else 0)

    def _launch_lone(self, now: float) -> Job | None:
        """What `_add`, `_next` and `_occupy` would do, if that is to launch it."""
        assert self._lone is not None
        job, devices = self._lone[0], None
        flow = job.flow
        if job.deadline >= now + job.cost.least and not flow.launch_bytes:
            if not job.devices and not isinstance(job.devices, AnyOf):
                devices = None if (d := self._least_open(job)) is None else (d,)
            elif len(job.devices) == 1 and self._has_slot(job.devices[0], flow):
                devices = job.devices
        if devices is None:
            self._queue_lone()
            return None
        self._lone, self.waiting = None, 0
        lane = flow.lanes.get(job.devices) or self._new_lane(job)
        clock = self._clocks[devices[0]] if job.devices else self._latest_clock
        if clock > lane.service:
            lane.service = clock
        self._charge(lane, job, devices, lane.service, now)
        self.open_at[self.load[devices[0]]] |= 1 << devices[0]
        return job

    def _queue_lone(self) -> None:
        if (lone := self._lone) is not None:
            self._lone, self.waiting = None, 0
            self._add(*lone)

    def _new_lane(self, job: Job) -> Lane:
        groups = job.devices.groups if isinstance(job.devices, AnyOf) else (job.devices,)
        lanes = tuple(
            Lane(job.flow, devices, [self._queues[d] for d in devices] or [self._portable])
            for devices in groups
        )
        for lane in lanes if len(lanes) > 1 else ():
            lane.jobs, lane.siblings = lanes[0].jobs, lanes
        job.flow.lanes[job.devices] = lanes[0]
        return lanes[0]

    def _add(self, job: Job, order: int) -> None:
        if self._lone is not None:
            self._queue_lone()
        lane = job.flow.lanes.get(job.devices) or self._new_lane(job)
        if not lane.jobs.size or job.priority < lane.floor:
            lane.floor = job.priority
        job.lane, job.entry = lane, [-job.priority, order, job]
        lane.jobs.push(job.entry)
        self.waiting += 1
        if not lane.ticket or -job.priority < lane.ticket[0]:
            self._renew(lane)

    def _remove(self, job: Job) -> None:
        self._queue_lone()
        lane = job.lane
        assert lane is not None
        lane.jobs.remove(job.entry)
        self.waiting -= 1
        if (head := lane.jobs.head()) is None or -head.priority != lane.ticket[0]:
            self._renew(lane)

    def _next(self) -> tuple[Lane, Job, tuple[int, ...]] | None:
        """The first lane that can launch, the job whose turn that is, and its devices."""
        ready = self._ready
        while ready and ((lane := ready[0][-1]) is None or lane.offers < len(lane.devices)):
            heapq.heappop(ready)
        lane, device = self._portable.head(), None
        if lane is not None and (not ready or lane.ticket < ready[0]):
            device = self._least_loaded(lane)
            if device is None:
                # Later jobs could take each bit of room as it comes, for ever.
                return self._next_borrower() if self._lendable else None
        if device is not None:
            devices = (device,)
        elif ready:
            lane = ready[0][-1]
            if lane.siblings:
                lane = self._least_loaded_sibling(lane)
            devices = lane.devices
        else:
            return self._next_borrower() if self._lendable else None
        return lane, self._first_job(lane, devices), devices

    def _least_loaded_sibling(self, lane: Lane) -> Lane:
        """Of those that can launch."""
        job = lane.jobs.head()
        assert job is not None
        return min(
            (each for each in lane.siblings if each.offers == len(each.devices)),
            key=lambda each: (
                max(self.load[device] for device in each.devices),
                job.near not in each.devices,
                self.launches[each.devices[0]],
            ),
        )

    def _first_job(self, lane: Lane, devices: tuple[int, ...]) -> Job:
        """An executable's pinned and portable jobs reach a device in their order of arrival."""
        job = lane.jobs.head()
        assert job is not None
        rival = None if devices[1:] else lane.flow.lanes.get(() if lane.devices else devices)
        if rival is not None and (other := rival.jobs.head()) and other.entry < job.entry:
            return other
        return job

    def _next_borrower(self) -> tuple[Lane, Job, tuple[int, ...]] | None:
        """Like `_next`, when no lane can launch in its turn."""
        lanes = self._short[()].union(*(self._short[device,] for device in self._wanted))
        for lane in sorted(lanes, key=lambda lane: lane.ticket):
            if not _may_borrow(head := lane.jobs.head()):
                continue
            for device in lane.devices or self._lendable:
                job = self._first_job(lane, (device,))
                if (job is head or _may_borrow(job)) and self._is_held_up(self._lendable[device]):
                    self._borrowed.add(device)
                    return lane, job, (device,)
        return None

    def _is_held_up(self, gang: Lane) -> bool:
        """By more than borrowers, who could otherwise take turns to keep it waiting for ever."""
        return any(
            self._offered.get(device) is not gang.ticket
            and not (device in self._borrowed and self.load[device])
            for device in gang.devices
        )

    def _occupy(self, lane: Lane, job: Job, devices: tuple[int, ...], now: float) -> None:
        clocks, start = self._clocks, lane.ticket[1]
        if job.lane is lane or job.lane in lane.siblings:
            lane.jobs.remove(job.entry)
            self.waiting -= 1
        else:
            self._remove(job)
        if len(devices) > 1:
            start = max(start, *(clocks[device] for device in devices))
            lane.service = max(lane.service, start)
        self._charge(lane, job, devices, start, now)
        self._renew(lane)
        if not lane.devices:
            self._refresh(devices[0])

    def _charge(
        self, lane: Lane, job: Job, devices: tuple[int, ...], start: float, now: float
    ) -> None:
        flow, clocks = job.flow, self._clocks
        job.lane, job.devices, job.launched, job.charged = lane, devices, now, flow.charge
        lane.service += flow.charge
        flow.launches += 1
        if start > self._latest_clock:
            self._latest_clock = start
        for device in devices:
            if start > clocks[device]:
                clocks[device] = start
            self._take(job, device, now)

    def _has_slot(self, device: int, flow: Flow) -> bool:
        load = self.load[device]
        return flow.launch_bytes <= self.room[device] and (
            load < self._slots
            or (load < self._most_slots and self._work[device] + flow.cost.work <= _MOST_WORK)
        )

    def _take(self, job: Job, device: int, now: float) -> None:
        load = self.load[device]
        job.work = job.cost.work
        self._work[device] += job.work
        if not load:
            self._busy_since[device] = now
        else:
            job.has_waited = True
        self.launches[device] += 1
        self.room[device] -= job.cost.nbytes
        if not self._queues[device].size:  # Otherwise it is in no mask.
            self.open_at[load] &= ~(1 << device)
        self.load[device] = load + 1

    def _vacate(self, job: Job, now: float) -> None:
        flow, lane, began = job.flow, job.lane, job.launched
        flow.cost = job.cost
        for device in job.devices:
            # A device that runs launches in order starts on this one when it ends the one ahead.
            launched, ended = self._last_finished[device]
            if launched <= job.launched and ended > began:
                began = ended
            self._last_finished[device] = (job.launched, now)
            self._free(job, device, now)
        if lane is None:
            return
        lane.service += now - began - job.charged
        flow.charge = min(now - began, job.cost.lately)
        for device in job.devices:
            if not self.load[device] and not self._portable.size and not self._queues[device].size:
                # It kept nobody waiting, so it owes nothing.
                self._clocks[device] = max(self._clocks[device], lane.service)
                self._latest_clock = max(self._latest_clock, lane.service)

    def _free(self, job: Job, device: int, now: float) -> None:
        self.room[device] += job.cost.nbytes
        self._work[device] -= job.work
        if self._borrowed:
            self._borrowed.discard(device)
        if not self._queues[device].size:
            self.open_at[self.load[device]] &= ~(1 << device)
        self.load[device] -= 1
        if not self.load[device]:
            self._busy[device] += now - self._busy_since[device]
        self._refresh(device)

    def _renew(self, lane: Lane) -> None:
        if lane.siblings:
            for sibling in lane.siblings:
                self._renew_ticket(sibling)
        else:
            self._renew_ticket(lane)

    def _renew_ticket(self, lane: Lane) -> None:
        """Replace the lane's ticket with one for its first job, if it has any."""
        devices = lane.devices
        queues = lane.queues
        if lane.ticket:
            for queue in queues:
                queue.remove(lane.ticket)
            lane.ticket, lane.offers = [], 0
            if len(devices) < 2:
                self._short[devices].discard(lane)
        if (head := lane.jobs.head()) is not None:
            # By its fastest clock, a gang would keep that device idle until the others caught up.
            clock = self._clocks[devices[0]] if devices else self._latest_clock
            if len(devices) > 1:
                clock = min(map(self._clocks.__getitem__, devices))
            elif head.cost.is_short:
                self._short[devices].add(lane)
            if clock > lane.service:
                lane.service = clock
            lane.ticket = [-head.priority, lane.service, head.entry[1], next(self._serial), lane]
            for queue in queues:
                queue.push(lane.ticket)
        for device in devices:
            self._refresh(device)

    def _least_loaded(self, lane: Lane) -> int | None:
        job = lane.jobs.head()
        assert job is not None
        load, near, ticket = self.load, job.near, lane.ticket
        if lane.flow.launch_bytes:
            candidates = [
                d
                for d, queue in enumerate(self._queues)
                if self._has_slot(d, lane.flow)
                and ((head := queue.head()) is None or ticket < head.ticket)
            ]
        elif not self._offered:
            return self._least_open(job)
        else:
            candidates = [
                d
                for d, other in self._offered.items()
                if ticket < other and self._has_slot(d, lane.flow)
            ]
            if (best := self._least_open(job)) is not None:
                candidates.insert(0, best)  # In a tie, leave the waiting gang its device.
        return min(candidates, key=lambda d: (load[d], d != near)) if candidates else None

    def _least_open(self, job: Job) -> int | None:
        """Of the devices that no other job waits for."""
        near = job.near
        for load in range(self._most_slots):
            if mask := self.open_at[load]:
                is_near = near is not None and mask >> near & 1
                device = (mask & -mask).bit_length() - 1 if near is None or not is_near else near
                return device if load < self._slots or self._has_slot(device, job.flow) else None
        return None

    def _refresh(self, device: int) -> None:
        """Bring `_offered`, `open_at`, `_ready` and what can be lent up to date with a device."""
        load, lane, ticket = self.load[device], self._queues[device].head(), None
        if device in self._lendable:
            del self._lendable[device]
            self._wanted.discard(device)
        if lane is None:
            self.open_at[load] |= 1 << device
        else:
            self.open_at[load] &= ~(1 << device)
            if load < self._most_slots and self._has_slot(device, lane.flow):
                ticket = lane.ticket
                if not load and len(lane.devices) > 1:
                    self._lendable[device] = lane
                    if self._short[device,]:
                        self._wanted.add(device)
        previous = self._offered.get(device)
        if ticket is previous:
            return
        if previous is not None:
            del self._offered[device]
            if previous[-1] is not None:
                previous[-1].offers -= 1
        if lane is not None and ticket is not None:
            self._offered[device] = ticket
            lane.offers += 1
            if lane.offers == len(lane.devices):
                heapq.heappush(self._ready, ticket)
