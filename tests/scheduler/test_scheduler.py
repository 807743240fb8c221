"""The pure scheduler, against a slow and obvious statement of its rules."""

import collections
from math import inf

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from pjrt_async._scheduler import Flow, Job, Scheduler

DEVICES = 4
MAX_QUEUED = 6
MEMORY = 10
device = st.integers(0, DEVICES - 1)


class Machine(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        slots=st.integers(1, 3), sizes=st.sampled_from([(0, 0), (0, 0), (3, 6), (4, 10)])
    )
    def start(self, slots, sizes):
        self.slots = slots
        self.scheduler = Scheduler(DEVICES, slots, MEMORY)
        self.flows = [Flow(MAX_QUEUED, size) for size in sizes]
        self.now = 0.0
        self.held = []
        self.queued = {}  # Each job's place in the order, and the devices that it asked for.
        self.running = []
        self.arrivals = 0
        self.accepted = []
        self.endings = collections.defaultdict(list)
        self.counted = collections.Counter()
        self.history = [[] for _ in range(DEVICES)]

    def load(self, d):
        return sum(d in job.devices for job in self.running)

    def memory(self, d):
        return sum(job.flow.launch_bytes for job in self.running if d in job.devices)

    def usable(self, job):
        """The devices with room for `job` that no job of its priority or above is waiting for."""
        rivals = [
            other for other in self.queued if other is not job and other.priority >= job.priority
        ]
        reserved = {d for other in rivals for d in self.queued[other][1]}
        free = {d for d in range(DEVICES) if d not in reserved and self.load(d) < self.slots}
        return {d for d in free if self.memory(d) + job.flow.launch_bytes <= MEMORY}

    def must_launch(self, job):
        if any(
            not wanted and o.flow.launch_bytes
            for o, (_, wanted) in self.queued.items()
            if o is not job
        ):
            return False  # Nothing overtakes a portable job that waits for memory.
        wanted = self.queued[job][1]
        return self.usable(job) >= set(wanted) if wanted else bool(self.usable(job))

    def may_borrow(self, job):
        (d,) = job.devices
        gangs = [wanted for _, wanted in self.queued.values() if len(wanted) > 1]
        return job.cost.is_short and not self.load(d) and any(d in gang for gang in gangs)

    def advance(self):
        launched, expired = self.scheduler.advance(self.now)
        for job in expired:
            assert job.deadline <= self.now or (job.hopeless and job not in self.running)
            assert not (job in self.running and job.outlives_deadline)
            self.forget(job)
            self.endings[job].append("expired")
        for job in launched:
            assert job.deadline > self.now
            place, wanted = self.queued[job]
            for other, (other_place, other_wanted) in self.queued.items():
                if set(other_wanted) & set(job.devices) and other.priority > job.priority:
                    assert self.may_borrow(job)
                if other.flow is job.flow and other_wanted in (wanted, job.devices):
                    assert place <= other_place
            if wanted:
                assert job.devices == wanted
            elif self.usable(job) and not any(w for _, w in self.queued.values()):
                best = min((self.load(d), d != job.near) for d in self.usable(job))
                assert (self.load(job.devices[0]), job.devices[0] != job.near) == best
            del self.queued[job]
            self.running.append(job)
            for d in job.devices:
                self.history[d].append(job)
        assert not any(map(self.must_launch, self.queued))
        assert self.running or not self.queued

    def forget(self, job):
        self.queued.pop(job, None)
        if job in self.held:
            self.held.remove(job)

    def enqueue(self, job):
        self.arrivals += 1
        self.queued[job] = ((-job.priority, self.arrivals), job.devices)
        self.scheduler.enqueue(job, self.now)

    @stateful.rule(
        owner=st.integers(0, 1),
        devices=st.lists(device, unique=True),
        priority=st.integers(0, 2),
        timeout=st.sampled_from([inf, inf, 0, 1, 3]),
        near=st.none() | device,
        outlives=st.booleans(),
        held=st.sampled_from([False, False, False, True]),
    )
    def submit(self, owner, devices, priority, timeout, near, outlives, held):
        flow = self.flows[owner]
        job = Job(flow, tuple(devices), priority, self.now, self.now + timeout)
        job.near, job.outlives_deadline = near, outlives
        waiting = sum(other.flow is flow for other in [*self.held, *self.queued])
        assert self.scheduler.hold(job) == (waiting < MAX_QUEUED)
        self.accepted.append(job)
        if waiting >= MAX_QUEUED:
            self.endings[job].append("rejected")
        elif held:
            self.held.append(job)
        else:
            self.enqueue(job)
        self.advance()

    @stateful.precondition(lambda self: self.held)
    @stateful.rule(data=st.data(), timeout=st.sampled_from([inf, 1]))
    def complete_a_held_job(self, data, timeout):
        job = data.draw(st.sampled_from(self.held))
        self.held.remove(job)
        expected = min(job.deadline, self.now + timeout)
        self.scheduler.bring_forward(job, self.now + timeout)
        assert job.deadline == expected
        self.enqueue(job)
        self.advance()

    @stateful.precondition(lambda self: self.running)
    @stateful.rule(index=st.integers(0, 99), succeeded=st.booleans())
    def finish(self, index, succeeded):
        job = self.running.pop(index % len(self.running))
        if self.scheduler.finish(job, succeeded, self.now):
            self.endings[job].append("succeeded" if succeeded else "failed")
        self.advance()

    @stateful.precondition(lambda self: self.accepted)
    @stateful.rule(data=st.data())
    def cancel(self, data):
        job = data.draw(st.sampled_from(self.accepted))
        was_waiting = job in self.held or job in self.queued
        assert self.scheduler.cancel(job, self.now) == was_waiting
        if was_waiting:
            self.forget(job)
            self.endings[job].append("cancelled")
        self.advance()

    @stateful.precondition(lambda self: self.queued)
    @stateful.rule(data=st.data())
    def promote(self, data):
        job = data.draw(st.sampled_from(list(self.queued)))
        (_, arrival), wanted = self.queued[job]
        self.scheduler.promote(job, job.priority + 1, self.now)
        self.queued[job] = ((-job.priority, arrival), wanted)
        self.advance()

    @stateful.rule()
    def tick(self):
        self.now += 1
        self.advance()

    @stateful.rule(
        owner=st.integers(0, 1),
        devices=st.lists(device, unique=True, min_size=1).map(tuple),
        is_seated=st.booleans(),
    )
    def launch_from_a_caller(self, owner, devices, is_seated):
        flow = self.flows[owner]
        awaited = {d for _, wanted in self.queued.values() for d in wanted}
        idle = {d for d in range(DEVICES) if not self.load(d) and d not in awaited}
        assert self.scheduler.open_at[0] == sum(1 << d for d in idle)
        if not idle.issuperset(devices):
            return
        assert all(wanted for _, wanted in self.queued.values()), "overtook a portable job"
        if is_seated:
            job = Job(flow, devices, deadline=self.now + 1)
            job.launched = self.now
            self.scheduler.seat(job)
            self.accepted.append(job)
            self.running.append(job)
            for d in devices:
                self.history[d].append(job)
        else:
            self.scheduler.count(flow, flow.cost, devices, [self.now] * 6)
            self.counted[flow, "succeeded"] += 2
        self.advance()

    @stateful.invariant()
    def no_slot_is_over_used(self):
        assert self.scheduler.load == [self.load(d) for d in range(DEVICES)]
        assert max(self.scheduler.load) <= self.slots
        assert self.scheduler.room == [MEMORY - self.memory(d) for d in range(DEVICES)]
        assert min(self.scheduler.room) >= 0

    @stateful.invariant()
    def all_devices_see_one_order(self):
        for one in self.history:
            for other in self.history:
                assert [j for j in one if j in other] == [j for j in other if j in one]

    @stateful.invariant()
    def no_job_outstays_its_deadline(self):
        exempt = [job for job in self.running if job.outlives_deadline]
        live = [job for job in self.accepted if not self.endings[job] and job not in exempt]
        assert self.scheduler.next_alarm() == min((j.deadline for j in live), default=inf)
        assert self.scheduler.next_alarm() > self.now

    @stateful.invariant()
    def the_counters_are_right(self):
        outcomes = ("succeeded", "failed", "cancelled", "expired", "rejected")
        for c in self.flows:
            for outcome in outcomes:
                count = sum(j.flow is c and self.endings[j] == [outcome] for j in self.accepted)
                assert getattr(c, outcome) == count + self.counted[c, outcome]
            assert c.submitted == sum(getattr(c, o) for o in outcomes) + c.queued + c.running

    def teardown(self):
        """Nothing starves, and every job ends exactly once."""
        if not hasattr(self, "scheduler"):
            return
        while self.held:
            self.enqueue(self.held.pop())
        self.advance()
        while self.running:
            self.finish(0, True)
        assert all(len(self.endings[job]) == 1 for job in self.accepted)


TestInvariants = Machine.TestCase
TestInvariants.settings = hypothesis.settings(
    derandomize=True, max_examples=300, stateful_step_count=60, deadline=None, database=None
)


def queue(scheduler, job):
    assert scheduler.hold(job)
    scheduler.enqueue(job, 0)
    return scheduler.advance(0)[0]


@hypothesis.settings(derandomize=True, database=None, deadline=None)
@hypothesis.given(st.integers(1, 3), st.randoms(use_true_random=False))
def test_a_gang_launches_although_small_jobs_never_stop_coming(slots, random):
    scheduler, flow = Scheduler(DEVICES, slots), Flow(1000)
    running = [job for _ in range(DEVICES * slots) for job in queue(scheduler, Job(flow, ()))]
    gang = Job(flow, tuple(range(DEVICES)))
    queue(scheduler, gang)
    for _ in range(DEVICES * slots):
        queue(scheduler, Job(flow, random.choice([(), (random.randrange(DEVICES),)])))
        scheduler.finish(running.pop(random.randrange(len(running))), True, 1)
        running += scheduler.advance(0)[0]
        if gang in running:
            break
    assert gang in running


def test_ended_jobs_do_not_pile_up_behind_a_stuck_one():
    scheduler, flow = Scheduler(1, 1), Flow(10)
    for _ in range(2):
        queue(scheduler, Job(flow, (0,), deadline=1))
    for _ in range(5000):
        queue(scheduler, job := Job(flow, (0,), deadline=2))
        scheduler.cancel(job, 0)
    assert len(flow.lanes[0,].jobs._entries) < 100
    assert len(scheduler._deadlines._entries) < 100
