"""Which job the pure scheduler launches next, in cases too rare for random ones to meet."""

import itertools
import sys

import pytest

from pjrt_async._scheduler import UNKNOWN_WORK, AnyOf, Cost, Flow, Job, Scheduler


class World:
    def __init__(self, devices=1, slots=1, memory=0):
        self.scheduler, self.now = Scheduler(devices, slots, memory), 0.0
        self.running, self.launched, self.expired = [], [], []

    def queue(self, flow, devices=(), count=1, **settings):
        """Returns the last of the jobs."""
        for _ in range(count):
            job = Job(flow, devices, arrived=self.now, **settings)
            assert self.scheduler.hold(job)
            self.scheduler.enqueue(job, self.now)
            self.advance()
        return job

    def advance(self):
        launched, expired = self.scheduler.advance(self.now)
        self.running += launched
        self.launched += launched
        self.expired += expired

    def finish(self, count=1, seconds=1):
        for _ in range(count):
            self.now += seconds
            self.scheduler.finish(self.running.pop(0), True, self.now)
            self.advance()


def test_small_jobs_do_not_take_the_memory_that_a_portable_job_waits_for():
    world, small = World(slots=2, memory=10), Flow(9, 4)
    first = world.queue(small, (0,))
    large = world.queue(Flow(9, 10))
    last = world.queue(small, (0,))
    world.finish(2)
    assert world.launched == [first, large, last]


@pytest.mark.parametrize("places", [[(), (0,)], [(0,), ()]])
def test_pinned_and_portable_jobs_take_a_slot_by_arrival(places):
    world = World()
    jobs = [world.queue(Flow(1), devices) for devices in [(0,), *places]]
    world.finish(2)
    assert world.launched == jobs


@pytest.mark.parametrize(("usual", "other"), [((), (0,)), ((0,), ())])
def test_an_executable_cannot_overtake_its_own_jobs_by_pinning_or_not(usual, other):
    world, flow = World(), Flow(9)
    jobs = [world.queue(flow, devices) for devices in [usual] * 4 + [other]]
    world.finish(4)
    assert world.launched == jobs


@pytest.mark.parametrize("devices", [(), (0,)])
def test_a_priority_counts_although_its_executable_is_already_waiting(devices):
    world, one, other = World(), Flow(9), Flow(9)
    world.queue(one, devices, count=2)
    world.queue(other, devices, priority=1)
    urgent = world.queue(one, devices, priority=2)
    world.finish()
    assert world.running == [urgent]


@pytest.mark.parametrize("devices", [(), (0,)])
def test_idling_earns_no_credit(devices):
    world, old, new = World(), Flow(100), Flow(100)
    world.queue(old, devices, count=100)
    world.finish(50)
    world.queue(new, devices, count=50)
    world.finish(20)
    assert 9 <= new.launches <= 11


def test_an_executable_pays_for_the_time_that_it_took_and_not_for_its_fastest_run():
    world, uneven, even = World(), Flow(200), Flow(200)
    times = {uneven: itertools.cycle([0.01, 1, 1, 1]), even: itertools.repeat(1)}
    world.queue(uneven, count=200)
    world.queue(even, count=200)
    while world.now < 100:
        world.finish(seconds=next(times[world.running[0].flow]))
    assert 45 <= even.launches <= 55


def test_a_gang_does_not_wait_for_one_device_to_catch_up_with_another():
    world = World(devices=2)
    world.queue(Flow(1), (0,))
    world.finish(seconds=100)
    world.queue(Flow(50), (1,), count=50)
    gang = world.queue(Flow(1), (0, 1))
    world.finish(2)
    assert gang in world.launched


def test_a_job_that_has_waited_too_long_to_finish_is_not_launched():
    world, flow = World(), Flow(9)
    world.queue(flow, count=4)
    world.finish(3)
    job = world.queue(flow, deadline=world.now + 3)
    assert not world.expired
    world.finish(seconds=2.5)
    assert (world.expired, world.running) == ([job], [])


def flow_of(microseconds):
    flow = Flow(99)
    flow.cost.work = microseconds
    return flow


def fill(scheduler, flow, devices, count=20, priority=0):
    launched = []
    for _ in range(count):
        job = Job(flow, devices, priority)
        assert scheduler.hold(job)
        scheduler.enqueue(job, 0)
        launched += scheduler.advance(0)[0]
    return launched


@pytest.mark.parametrize("devices", [(), (0,)], ids=["portable", "pinned"])
@pytest.mark.parametrize(
    ("max_in_flight", "microseconds", "held"),
    [(None, 300, 6), (None, 1200, 4), (None, 4000, 2), (None, UNKNOWN_WORK, 2), (2, 300, 2)],
)
def test_by_default_a_device_holds_two_launches_or_5_ms(devices, max_in_flight, microseconds, held):
    scheduler = Scheduler(1, max_in_flight)
    assert len(fill(scheduler, flow_of(microseconds), devices)) == held
    assert scheduler.slots_for(devices, microseconds) == held


@pytest.mark.parametrize("flood_on", [(), (0,)], ids=["portable flood", "pinned flood"])
@pytest.mark.parametrize("devices", [(), (0,)], ids=["portable", "pinned"])
def test_short_launches_do_not_keep_a_long_one_from_its_slot(devices, flood_on):
    scheduler = Scheduler(1, None)
    running = fill(scheduler, flow_of(300), flood_on)
    assert not fill(scheduler, long := Flow(1), devices, count=1, priority=1)
    launched = []
    for job in running[:5]:
        scheduler.finish(job, True, 0)
        launched += scheduler.advance(0)[0]
    assert [job.flow for job in launched] == [long]


def measured(seconds, ceiling=1.0):
    flow = Flow(99)
    flow.cost = Cost(ceiling)
    for _ in range(3):
        flow.cost.add(seconds, 0)
    return flow


@pytest.mark.parametrize("place", [(), (1,)])
def test_short_jobs_borrow_a_gangs_idle_device_one_at_a_time(place):
    world = World(devices=2, slots=2)
    world.queue(Flow(9), (0,), count=2)
    gang = world.queue(Flow(9), (0, 1))
    world.queue(measured(1e-4), place, count=3)
    assert [job.devices for job in world.running] == [(0,), (0,), (1,)]
    world.finish(seconds=1e-4)
    assert world.launched[-1] is gang


@pytest.mark.parametrize("flow", [measured(2e-3), measured(1e-4, ceiling=0), Flow(9)])
def test_no_other_job_borrows(flow):
    world = World(devices=2)
    world.queue(Flow(9), (0,))
    world.queue(Flow(9), (0, 1))
    assert world.queue(flow, (1,)) not in world.launched


def test_borrowers_cannot_take_turns_to_keep_a_gang_waiting():
    world, short = World(devices=3), measured(1e-4)
    world.queue(Flow(9), (0,))
    gang = world.queue(Flow(9), (0, 1, 2))
    for device in (1, 2):
        world.queue(short, (device,), count=9)
    world.finish(3, seconds=1e-4)
    assert world.running == [gang]


def lines_run_by(function):
    lines = itertools.count()

    def trace(frame, event, argument):
        next(lines)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(lines)


@pytest.mark.parametrize("waiting_on", [0, 1], ids=["the busy device", "a borrowed device"])
def test_waiting_gangs_and_short_jobs_add_no_work_to_other_events(waiting_on):
    def lines_beside(gangs):
        world, short = World(devices=3 * gangs), measured(1e-4)
        for first in range(0, 3 * gangs, 3):
            world.queue(Flow(9), (first,))
            world.queue(Flow(9), (first, first + 1, first + 2))
            world.queue(short, (first + waiting_on,), count=2)
        assert world.scheduler.waiting >= 2 * gangs
        return lines_run_by(world.advance)

    assert lines_beside(40) == lines_beside(2)


def test_groups_share_a_flood_evenly_and_pass_a_busy_one():
    world, either = World(devices=5, slots=2), AnyOf.these(((0, 1), (2, 3)))
    world.queue(flow := Flow(200), either, count=104)
    assert world.queue(Flow(1), (4,)) in world.running  # They keep no other device waiting.
    world.finish(105)
    groups = [job.devices for job in world.launched if job.flow is flow]
    assert groups[:2] == [(0, 1), (2, 3)]
    assert groups.count((0, 1)) == groups.count((2, 3)) == 52
    world.queue(Flow(2), (1,), count=2)
    world.queue(flow, either, count=10)
    for _ in range(10):
        job = world.running.pop()
        assert job.devices == (2, 3)
        world.scheduler.finish(job, True, world.now)
        world.advance()
    assert not world.scheduler.waiting
