"""The metrics, and their values in a reading of one runtime."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias

from prometheus_client.utils import floatToGoString

from .._telemetry.meters import ROWS, SECONDS, Distribution, ExecutableReading

Labels: TypeAlias = tuple[tuple[str, str], ...]
# One number, or for a histogram the count in each bucket alone and then the sum.
Value: TypeAlias = tuple[float, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    bounds: tuple[str, ...] = ()  # A histogram's values of the label `le`.
    combine: Callable[[float, float], float] = operator.add  # Across runtimes and processes.

    @property
    def sample_name(self) -> str:
        return f"{self.name}_total" if self.kind == "counter" else self.name


Series: TypeAlias = tuple[Metric, Labels]


def _counter(name: str, help: str) -> Metric:
    return Metric(f"pjrt_async_{name}", "counter", help)


def _gauge(name: str, help: str, combine: Callable[[float, float], float] = operator.add) -> Metric:
    return Metric(f"pjrt_async_{name}", "gauge", help, combine=combine)


def _histogram(name: str, help: str, bounds: Sequence[float] = SECONDS) -> Metric:
    return Metric(f"pjrt_async_{name}", "histogram", help, (*map(floatToGoString, bounds), "+Inf"))


METRICS = (
    SUBMITTED := _counter("jobs_submitted", "Calls made with valid arguments."),
    JOBS := _counter("jobs", "Jobs that have ended, by outcome."),
    LAUNCHES := _counter("launches", "Launches. A batch is one, and so is a gang."),
    PADDED_ROWS := _counter("padded_rows", "Rows of padding added to batches."),
    FLOPS := _counter("flops", "Floating-point operations done, by XLA's cost analysis."),
    QUEUED := _gauge("jobs_queued", "Jobs that wait for a device or for their arguments."),
    RUNNING := _gauge("jobs_running", "Jobs that have been launched and have not ended."),
    LONGEST := _gauge("longest_launch_seconds", "The age of the oldest launch in flight.", max),
    WEIGHTS := _gauge("weights_bytes", "The size of the weights, over all devices."),
    CODE := _gauge("executable_bytes", "The size of the compiled code, over all batch shapes."),
    INFO := _gauge("executable_info", "1 for each executable that is loaded.", max),
    QUEUE := _histogram("queue_seconds", "From a call to its launch."),
    EXECUTE := _histogram("execute_seconds", "From a launch to its end."),
    WAKE := _histogram("wake_seconds", "From the end of a job until a task that awaits it runs."),
    JOB := _histogram("job_seconds", "From a call to the end of its job."),
    COMPILE := _histogram("compile_seconds", "Compiling or loading, with all batch shapes."),
    BATCH_ROWS := _histogram("batch_rows", "Rows in a batch, without padding.", ROWS),
    DEVICE_BUSY := _counter("device_busy_seconds", "Time with at least one launch in flight."),
    DEVICE_LOAD := _gauge("device_launches_in_flight", "Launches that the device holds."),
)

_OUTCOMES = ("succeeded", "failed", "cancelled", "expired", "rejected")


def of_executable(
    name: str, reading: ExecutableReading, common: Labels
) -> Iterator[tuple[Series, Value]]:
    # One lone surrogate would otherwise fail the whole page, which is UTF-8.
    labels = (("executable", name.encode(errors="backslashreplace").decode()), *common)
    jobs = reading.statistics
    for outcome in _OUTCOMES:
        yield (JOBS, (*labels, ("outcome", outcome))), (getattr(jobs, outcome),)
    yield (SUBMITTED, labels), (jobs.submitted,)
    yield (LAUNCHES, labels), (jobs.launches,)
    yield (PADDED_ROWS, labels), (reading.rows_padded,)
    yield (FLOPS, labels), (reading.flops,)
    yield (QUEUE, labels), _flat(reading.queue_seconds)
    yield (EXECUTE, labels), _flat(reading.execute_seconds)
    yield (WAKE, labels), _flat(reading.wake_seconds)
    yield (JOB, labels), _flat(reading.job_seconds)
    yield (COMPILE, labels), _flat(reading.compile_seconds)
    yield (BATCH_ROWS, labels), _flat(reading.batch_rows)
    # Jobs outlive a deleted executable, and a launch outlives a job that has expired.
    if reading.residents or jobs.queued or jobs.running or reading.longest_launch_seconds:
        yield (QUEUED, labels), (jobs.queued,)
        yield (RUNNING, labels), (jobs.running,)
        yield (LONGEST, labels), (reading.longest_launch_seconds,)
    for resident in reading.residents:
        yield (WEIGHTS, labels), (resident.weight_bytes,)
        yield (CODE, labels), (resident.executable_bytes,)
        facts = (
            ("fingerprint", resident.fingerprint),
            ("replicas", str(resident.replicas)),
            ("partitions", str(resident.partitions)),
        )
        yield (INFO, (*labels, *facts)), (1,)


def _flat(distribution: Distribution) -> Value:
    return (*distribution.counts, distribution.total)
