"""Deadlines, fairness and batch sizes: the real scheduler on a simulated clock, then on devices."""

import collections
import heapq
import itertools
import random
from math import inf

import anyio
import pytest
from support import PATIENCE, X, add_one, build, on, same

import pjrt_async as pa
from pjrt_async._scheduler import Batch, Cost, Flow, Group, Job, Rows, Scheduler


class TimedJob(Job):
    seconds: float


class Simulation:
    """Devices that run their launches one after another, each for its job's `seconds`."""

    def __init__(self, devices=1, slots=2):
        self.scheduler, self.now = Scheduler(devices, slots), 0.0
        self.busy = collections.Counter()  # By flow.
        self.launched, self.expired, self.in_time = [], [], []
        self._free_at, self._ends, self._serial = [0.0] * devices, [], itertools.count()

    def submit(self, flow, seconds, devices=(), priority=0, timeout=inf):
        job = TimedJob(flow, devices, priority, self.now, self.now + timeout)
        job.seconds = seconds
        if self.scheduler.hold(job):
            self.scheduler.enqueue(job, self.now)
        self.advance()
        return job

    def advance(self):
        launched, expired = self.scheduler.advance(self.now)
        self.launched += launched
        self.expired += expired
        for job in launched:
            end = max(self.now, *(self._free_at[d] for d in job.devices)) + job.seconds
            for d in job.devices:
                self._free_at[d] = end
            heapq.heappush(self._ends, (end, next(self._serial), job))

    def run_until(self, time):
        while (
            now := min(self._ends[0][0] if self._ends else inf, self.scheduler.next_alarm())
        ) < time:
            self.now = now
            if self._ends and self._ends[0][0] == now:
                job = heapq.heappop(self._ends)[2]
                self.busy[job.flow] += job.seconds
                if self.scheduler.finish(job, True, now):
                    self.in_time.append(job)
                pieces = zip(job.calls, job.pieces(), strict=True) if isinstance(job, Batch) else ()
                for call, (start, end) in pieces:
                    self.scheduler.finish_rows(call, end - start, True, now)
            self.advance()
        self.now = time

    def alone(self, flow, seconds, **settings):
        job = self.submit(flow, seconds, **settings)
        self.run_until(self.now + seconds * 1.01)
        return job


def test_a_job_that_cannot_finish_in_time_is_refused_at_once():
    world, flow = Simulation(), Flow(100)
    for _ in range(3):
        world.alone(flow, 1.0)
    job = world.submit(flow, 1.0, timeout=0.9)
    assert world.expired == [job]
    assert job.hopeless
    for _ in range(10):
        world.submit(flow, 1.0)
    assert world.submit(flow, 1.0, timeout=3) in world.expired, "it is behind eight others"
    assert world.submit(flow, 1.0, timeout=4, priority=1) not in world.expired


@pytest.mark.parametrize("history", [[9], [9, 9], [9, 1, 1], [1, 1, 1, 9], [1, 1, 1, 9, 9, 9]])
def test_a_slow_first_run_or_an_outlier_locks_nobody_out(history):
    world, flow = Simulation(), Flow(100)
    for seconds in history:
        world.alone(flow, seconds)
    assert world.alone(flow, 1, timeout=1.1) in world.in_time


def test_an_executable_that_has_become_faster_is_tried_again():
    world, flow = Simulation(), Flow(100)
    for _ in range(20):
        world.alone(flow, 1.0)
    jobs = [world.alone(flow, 0.1, timeout=0.5) for _ in range(300)]
    assert jobs[0] in world.expired
    assert all(job in world.in_time for job in jobs[-50:])


@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_at_twice_the_capacity_the_devices_do_useful_work(slots, noise):
    world, flow, chance = Simulation(2, slots), Flow(1024), random.Random(0)
    while world.now < 2000:
        world.run_until(world.now + chance.expovariate(4))
        world.submit(flow, chance.uniform(1 - noise, 1 + noise), timeout=10)
        assert flow.queued < 60
    assert len(world.in_time) > 0.95 * 2 * 2000


@pytest.mark.parametrize("devices", [(), (0,), (0, 1)])
@pytest.mark.parametrize(("flood_seconds", "seconds"), [(1, 1), (5, 0.2), (0.2, 5)])
@pytest.mark.parametrize("asked", [0.2, 2])
def test_a_flood_leaves_another_executable_its_share(devices, flood_seconds, seconds, asked):
    world, flood, other = Simulation(2 if devices else 1), Flow(200), Flow(200)
    world.alone(flood, 500, devices=devices)  # Nobody waited, so this is not held against it.
    world.busy.clear()
    start = world.now
    while world.now < start + 1000:
        while flood.queued < 100:
            world.submit(flood, flood_seconds, devices)
        world.submit(other, seconds, devices[:1])
        world.run_until(world.now + seconds / asked)
    assert world.busy[other] > 0.9 * min(asked, 0.5) * 1000
    assert world.busy[flood] > 0.4 * 1000


def test_a_high_priority_job_waits_only_for_the_launches_in_flight():
    world, flood = Simulation(), Flow(100)
    for _ in range(50):
        world.submit(flood, 1)
    urgent = world.submit(flood, 1, priority=1)
    world.run_until(100)
    assert world.launched.index(urgent) == 2


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(lambda size: size, [32, 1]), (lambda size: 100 + size / 10, [64])],
    ids=["rows are dear", "launches are dear"],
)
def test_measurements_choose_between_one_padded_launch_and_two(seconds, expected):
    class Launch(Batch):
        @property
        def seconds(self):
            return seconds(self.size) / 1000

    world, flow = Simulation(slots=1), Flow(100)
    group = Group({size: Cost() for size in (1, 32, 64)}, 0, lambda p: Launch(flow, (), p))

    def sizes_for(count):
        world.launched.clear()
        for _ in range(count):
            call = Rows(flow, ())
            call.taken = call.finished = 0
            call.group, call.rows = group, 1
            world.scheduler.hold(call)
            world.scheduler.enqueue_rows(call, world.now)
        world.advance()
        world.run_until(world.now + 0.3)
        return [launch.size for launch in world.launched]

    for _ in range(10):
        sizes_for(33)
    assert sizes_for(33) == expected
    assert flow.succeeded == 11 * 33


@pytest.mark.parametrize("batching", [None, pa.Batching(sizes=(4,))], ids=["whole", "batched"])
def test_measured_run_times_refuse_a_call(rt, gate, batching):
    gate.open()
    exe = build(rt, gate.program, X, batching=batching)
    for _ in range(3):
        exe.submit(X).result(PATIENCE)
    future = exe.submit(X, timeout=1e-6)
    assert isinstance(future.exception(0), pa.DeadlineExceeded)
    assert (exe.statistics().launches, exe.statistics().expired) == (3, 1)


@pytest.mark.parametrize("batching", [None, pa.Batching(sizes=(4,))], ids=["whole", "batched"])
def test_after_10000_timeouts_every_device_takes_work(rt, gate, devices, batching):
    exe = build(rt, gate.program, X, batching=batching, max_queued=10_000)
    chance = random.Random(0)
    futures = [exe.submit(X, timeout=chance.uniform(0, 0.02)) for _ in range(10_000)]
    assert all(isinstance(future.exception(PATIENCE), pa.DeadlineExceeded) for future in futures)
    gate.open()
    for device in devices:
        same(exe.submit(X, device=device).result(PATIENCE), X)
    everywhere = build(rt, add_one, X[0], options=on(*[[device] for device in devices]))
    same(everywhere.submit(X.repeat(2)).result(PATIENCE), X.repeat(2) + 1)
    assert exe.statistics().expired == 10_000


def test_a_flood_does_not_starve_another_executable(one_slot, gate):
    flood, other = (build(one_slot, gate.program, X) for _ in range(2))
    futures = [flood.submit(X) for _ in range(100)] + [other.submit(X + 1)]
    gate.open()
    assert all(future.exception(PATIENCE) is None for future in futures)
    assert gate.seen.index(1) <= 2


@pytest.mark.anyio
@pytest.mark.parametrize("settings", [{}, {"timeout": 0}], ids=["full", "late"])
async def test_a_caller_that_retries_at_once_does_not_starve_the_loop(one_slot, gate, settings):
    exe, stopped = await one_slot.compile(gate.program, X, max_queued=1), []
    for _ in range(1 if settings else 2):
        exe.submit(X)

    async def stop():
        await anyio.lowlevel.checkpoint()
        stopped.append(True)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop)
        for _ in range(100_000):
            with pytest.raises((pa.QueueFull, pa.DeadlineExceeded)):
                await exe.run(X, **settings)
            if stopped:
                break
        assert stopped
