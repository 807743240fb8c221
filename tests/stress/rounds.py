"""One runtime, from its first compile to a close under load, and what must hold afterwards."""

import contextlib
import faulthandler
import gc
import os
import sys
import threading
from time import monotonic, sleep

import anyio
import jax
import prometheus_client
import psutil
import trio
import uvloop

import pjrt_async as pa

from . import clients
from .ledger import OUTCOMES, Ledger
from .programs import DEVICES, Programs

LOOPS = ["asyncio", *(loop.__name__ for loop in (uvloop, trio))]
TASKS_A_LOOP = 3
THREADS = 2
HANG_SECONDS = 60


class _Abort(Exception):
    """Leaves the runtime in the way that cancels its queued jobs."""


class Round:
    def __init__(self, seed, jobs, max_in_flight, aborts):
        self.ledger = Ledger()
        self.resident = []  # Samples of the jobs so far, and the bytes of resident memory.
        self._seed, self._jobs, self._aborts = seed, jobs, aborts
        self._max_in_flight = max_in_flight
        self._runtime = pa.Runtime(jax.devices("cpu")[:DEVICES], max_in_flight=max_in_flight)
        self._programs = Programs()
        self._registry = prometheus_client.CollectorRegistry()
        self._clients = []
        self._closed, self._over = threading.Event(), threading.Event()
        self._scraped = {}

    def play(self):
        runtime, ledger = self._runtime, self.ledger
        pa.prometheus.register(runtime, self._registry)
        with contextlib.suppress(_Abort), runtime:
            anyio.run(self._programs.compile, runtime)
            threads = self._threads()
            watchdog = threading.Thread(target=self._watch, daemon=True)
            began = monotonic()
            for thread in [*threads, watchdog]:
                thread.start()
            try:
                while ledger.jobs < self._jobs and not ledger.problems:
                    self.resident.append((ledger.jobs, psutil.Process().memory_info().rss))
                    self._look()
                    sleep(0.05 if len(self.resident) < 20 else 0.5)
            finally:
                ledger.closing = True
            if self._aborts:
                raise _Abort
        at_close = runtime.statistics()
        self._closed.set()
        for thread in threads:
            thread.join()
        self._over.set()
        watchdog.join()
        self.seconds = monotonic() - began
        assert not ledger.problems, "\n".join(ledger.problems)
        assert runtime.statistics() == at_close, "a job was counted after the close"
        self._check_counters(at_close)
        self._check_nothing_is_left()

    def _threads(self):
        def client(kind, name):
            made = kind(name, self._seed, self._runtime, self._programs, self.ledger)
            self._clients.append(made)
            return made

        work = [
            (clients.play_in_thread, client(clients.Thread, f"thread {i}")) for i in range(THREADS)
        ]
        for loop in LOOPS:
            tasks = [client(clients.Task, f"{loop} {i}") for i in range(TASKS_A_LOOP)]
            if loop == LOOPS[-1]:
                tasks.append(client(clients.Keeper, "keeper"))
            work.append((clients.play_on_loop, loop, tasks))
        return [
            threading.Thread(target=target, args=(*args, self._closed), daemon=True)
            for target, *args in work
        ]

    def _look(self):
        """What must hold at any moment."""
        statistics, most = self._runtime.statistics(), self._max_in_flight or 6
        for counters in statistics.executables.values():
            parts = [getattr(counters, name) for name in (*OUTCOMES, "queued", "running")]
            assert min(parts) >= 0, counters
            assert counters.submitted == sum(parts), counters
        assert all(0 <= d.in_flight <= most for d in statistics.devices.values())
        before, self._scraped = self._scraped, self._scrape()
        assert all(self._scraped[key] >= value for key, value in before.items()), "a counter fell"

    def _scrape(self):
        return {
            (name, labels.get("executable"), labels.get("outcome"), labels.get("device")): value
            for family in self._registry.collect()
            for name, labels, value, *_ in family.samples
            if name.endswith(("_total", "_count"))
        }

    def _watch(self):
        while not self._over.wait(1):
            late = monotonic() - HANG_SECONDS
            if stuck := [c for c in self._clients if c.busy_with and c.since < late]:
                print(*(f"{c.name} hangs in {c.busy_with}" for c in stuck), sep="\n")
                print(*self.ledger.problems, sep="\n", flush=True)
                faulthandler.dump_traceback(sys.stderr)
                os._exit(1)

    def _check_counters(self, statistics):
        self.ledger.compare(statistics)
        scraped = self._scrape()
        for name, counters in statistics.executables.items():
            assert counters.queued == counters.running == 0, f"{name}: {counters}"
            for outcome in OUTCOMES:
                count = scraped["pjrt_async_jobs_total", name, outcome, None]
                assert count == getattr(counters, outcome), f"{name}: {count} {outcome}, {counters}"
            timed = scraped["pjrt_async_job_seconds_count", name, None, None]
            assert timed == counters.submitted - counters.rejected, f"{name}: {timed}, {counters}"
        assert not any(device.in_flight for device in statistics.devices.values()), "a slot is held"

    def _check_nothing_is_left(self):
        ours = [t.name for t in threading.enumerate() if t.name.startswith("pjrt_async")]
        assert not ours, f"threads are left: {ours}"
        for program in [*self._programs.every, self._programs.passing]:
            program.exe.delete()
        gc.collect()
        assert not jax.live_arrays(), f"{len(jax.live_arrays())} arrays are left"
