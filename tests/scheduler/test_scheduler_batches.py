"""The pure scheduler's rules for batched calls, on one device with one slot."""

from math import inf

import pytest

from pjrt_async._scheduler import Batch, Cost, Flow, Group, Job, Rows, Scheduler

LOOP, OTHER_LOOP = object(), object()


class Call(Rows):
    splits = 0

    def on_split(self):
        self.splits += 1


class World:
    def __init__(self, seconds=None, max_wait=0, max_queued=10):
        """`seconds` is the measured run time of each size, or 0."""
        self.scheduler, self.flow, self.now = Scheduler(1, 1), Flow(max_queued), 0.0
        self.running, self.expired = None, []
        times = {}
        for size, measured in (seconds or {4: 0}).items():
            times[size] = Cost()
            for _ in range(3 if measured else 0):
                times[size].add(measured, 0)
        self.group = Group(times, max_wait, lambda priority: Batch(self.flow, (), priority))

    def new_call(self, rows=1, priority=0, timeout=inf):
        call = Call(self.flow, (), priority, self.now, self.now + timeout)
        call.group, call.rows, call.taken, call.finished = self.group, rows, 0, 0
        return call

    def call(self, *args, loop=None, **settings):
        call = self.new_call(*args, **settings)
        assert self.scheduler.hold(call)
        self.scheduler.enqueue_rows(call, self.now, loop)
        self.advance()
        return call

    def other_job(self, priority=0):
        job = Job(Flow(1), (), priority)
        assert self.scheduler.hold(job)
        self.scheduler.enqueue(job, self.now)
        self.advance()
        return job

    def advance(self, seconds=0):
        self.now += seconds
        launched, expired = self.scheduler.advance(self.now)
        self.expired += expired
        if launched:
            (self.running,) = launched

    def finish(self, succeeded=True):
        """Returns the calls that end."""
        job, self.running = self.running, None
        self.scheduler.finish(job, succeeded, self.now)
        pieces = zip(job.calls, job.pieces(), strict=True) if isinstance(job, Batch) else ()
        ended = [
            call
            for call, (start, end) in pieces
            if self.scheduler.finish_rows(call, end - start, succeeded, self.now)
        ]
        self.advance()
        return ended


def test_a_call_that_cannot_finish_in_time_is_refused_without_waiting_for_a_slot():
    world = World({4: 1})
    world.other_job()
    too_short = world.call(timeout=0.5)
    world.call(12)
    behind = world.call(timeout=2.5)
    world.call(timeout=2.5, priority=1)
    assert world.expired == [too_short, behind]


def test_a_call_that_has_waited_too_long_is_dropped_and_no_launch_is_empty():
    world = World({4: 1})
    world.other_job()
    call = world.call(timeout=3)
    world.advance(2.5)
    world.finish()
    assert (world.expired, world.running, world.flow.launches) == ([call], None, 0)


def test_a_short_timeout_keeps_its_batch_small():
    world = World({1: 0.2, 4: 1})
    world.other_job()
    hurried, _ = world.call(timeout=1.5), world.call(3)
    world.finish()
    assert world.running.calls == [hurried]


@pytest.mark.parametrize("cancels", [False, True])
def test_a_batch_has_the_priority_of_its_first_call(cancels):
    world = World()
    world.other_job()
    rival = world.other_job(priority=1)
    world.call()
    urgent = world.call(priority=2)
    if cancels:
        world.scheduler.cancel(urgent, 0)
    world.finish()
    assert (world.running is rival) == cancels


@pytest.mark.parametrize("other", [OTHER_LOOP, None])
def test_a_loop_gathers_and_owns_only_its_own_calls(other):
    world = World()
    first = world.call(loop=LOOP)
    assert world.running is None
    assert not world.scheduler.join(world.new_call(), OTHER_LOOP)
    second = world.call(loop=other)
    assert (world.running.calls, world.running.owner) == ([first, second], None)


@pytest.mark.parametrize(
    ("settings", "rows", "joins"),
    [({}, 2, True), ({}, 3, False), ({"max_queued": 1}, 1, False), ({"max_wait": 1}, 1, False)],
    ids=["plain", "fills the batch", "full queue", "max_wait"],
)
def test_only_a_call_that_decides_nothing_joins_by_the_short_way(settings, rows, joins):
    world = World(**settings)
    world.call(loop=LOOP)
    assert world.scheduler.join(world.new_call(rows), LOOP) == joins


def test_a_split_call_is_told_once_and_ends_with_its_last_piece():
    world = World()
    call = world.call(10)
    assert [world.finish() for _ in range(3)] == [[], [], [call]]
    assert (call.splits, world.flow.queued, world.flow.running) == (1, 0, 0)


@pytest.mark.parametrize("outcome", ["failed", "expired"])
def test_the_rest_of_a_call_that_has_ended_is_not_launched(outcome):
    world = World()
    call = world.call(10, timeout=1 if outcome == "expired" else inf)
    world.advance(2)
    assert world.finish(succeeded=False) + world.expired == [call]
    assert (world.running, world.flow.running, getattr(world.flow, outcome)) == (None, 0, 1)
    assert world.group.rows == 0


def test_the_rest_of_a_call_does_not_expire_twice():
    world = World()
    call = world.call(10, timeout=1)
    world.advance(2)
    assert (world.group.rows, world.scheduler.waiting, world.expired) == (0, 0, [call])


@pytest.mark.parametrize("priority", [0, 1])
def test_the_rest_of_a_call_shares_no_launch(priority):
    """It keeps the weights that it began with, which are too old for a later call."""
    world = World({2: 0.1, 8: 1})
    world.call(3)
    assert world.running.pieces() == [(0, 2)]
    world.call(priority=priority)
    world.advance(1000)
    world.finish()
    assert len(world.running.calls) == 1


def test_a_size_that_was_measured_as_slow_is_tried_again():
    world = World({2: 0.1, 8: 1})
    world.advance(1000)
    world.call(3)
    assert world.running.size == 8


@pytest.mark.parametrize("timeout", [inf, 1])
def test_a_launched_call_is_in_no_cycle_that_would_keep_its_arguments(timeout):
    call = World().call(timeout=timeout)
    assert call not in call.entry


def test_the_rest_of_a_call_does_not_wait_for_mates_but_the_next_call_does():
    world = World(max_wait=10)
    world.call(6)
    world.advance(1)
    world.call()
    world.finish()
    assert world.running.pieces() == [(4, 6)]
    world.finish()
    assert (world.running, world.scheduler.next_alarm()) == (None, 11)


def test_max_wait_runs_from_the_oldest_call_that_is_left():
    world = World(max_wait=10)
    world.call(3)
    world.advance(5)
    world.call(3)
    world.finish()
    assert (world.running, world.scheduler.next_alarm()) == (None, 15)


def test_a_batch_that_has_been_full_does_not_go_back_to_waiting():
    world = World(max_wait=10)
    world.other_job()
    urgent, left = world.call(3, priority=1), world.call()
    world.scheduler.cancel(urgent, 0)
    world.finish()
    assert world.running.calls == [left]


def test_calls_that_are_cheaper_in_two_launches_fill_the_smaller_size_exactly():
    world = World({2: 1, 8: 10})
    world.other_job()
    calls = [world.call() for _ in range(3)]
    world.finish()
    assert world.running.size == 2
    assert [world.finish(), world.finish()] == [calls[:2], calls[2:]]


def test_no_batch_waits_for_more_calls_once_none_can_come():
    world = World(max_wait=10)
    call = world.call()
    world.scheduler.hurry(0)
    world.advance()
    assert world.finish() == [call]
