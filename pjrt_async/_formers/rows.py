"""Calls that share launches, each with some of the rows."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Mapping
from math import inf
from typing import Any, cast

import jax
import numpy as np
from numpy import ndarray

from .._arguments.signature import Chained, Signature
from .._batching import Batching, every_bucket
from .._core import Dispatcher, Job, Launch, Terms, Variant, as_error
from .._core.inputs import readiness
from .._core.launch import Endings
from .._core.variant import result_type
from .._errors import Error, InvalidArgument, unexpected
from .._futures import Promise, ResultType
from .._loops import Loop
from .._pjrt.arrays import Array, download, is_ready
from .._pjrt.debugging import refuse_forbidden
from .._pjrt.executables import has_side_effects
from .._programs import Key
from .._scheduler import Batch, Group, Rows, Scheduler
from .._telemetry.meters import LaunchRecord
from .columns import Column, HostArray, Split, paddings

# What joining and splitting may take for each call: less than that call itself took.
_SECONDS_A_CALL = 4e-6


class _Bucket:
    """The variants for one length of each padded axis."""

    def __init__(self, variants: dict[int, Variant], padding: list[Any], repeats: bool) -> None:
        """`variants` are keyed by size, in ascending order."""
        self.variants = variants
        self.largest = variants[max(variants)]
        self.times = {size: variant.times for size, variant in variants.items()}
        self.flops = {size: variant.program.flops for size, variant in variants.items()}
        program = self.largest.program
        self.replicas = program.num_replicas
        self.repeats = repeats  # Whether a batch is filled with a real row, and not with zeros.
        pairs = zip(program.call_parameters, padding, strict=True)
        self.arguments = [Column.of(program, p.tensor, value) for p, value in pairs]
        tree, tensors = program.out_tree, program.results
        results = [Column.of(program, tensor) for tensor in tensors]

        @functools.lru_cache(256)
        def type_for(rows: int, flat: bool) -> ResultType:
            shapes = [(rows, *column.row_shape) for column in results]
            return result_type(None if flat else tree, tensors, shapes)

        self.type_for = type_for
        self.present = [type_for(1, flat).present for flat in (False, True)]
        self.is_bare = tree == jax.tree.structure(0) and tensors[0].jax_dtype is None


class RowsFormer:
    """Owns the groups in which a batched executable's calls wait for one another."""

    def __init__(
        self,
        variants: Mapping[Key, Variant],
        batching: Batching,
        signature: Signature,
        dispatcher: Dispatcher,
    ) -> None:
        self._signature, self._dispatcher = signature, dispatcher
        self._max_wait = batching.max_wait
        program = variants[max(variants)].program
        self._parameters = program.call_parameters
        skipped = int(program.num_replicas > 1)
        ranks = [p.tensor.as_users_see_it().ndim - skipped for p in self._parameters]
        # Each padded axis, its buckets, and the leaves that have it.
        self._axes = [
            (axis, lengths, [i for i, rank in enumerate(ranks) if axis < rank])
            for axis, lengths in (batching.pad_to or {}).items()
        ]
        padding = paddings(batching, program, ranks)
        repeats = batching.filler == "repeat" or (
            batching.filler is None and not any(map(_could_tell, variants.values()))
        )
        self._buckets = {
            lengths: _Bucket(
                {n: v for (n, own), v in variants.items() if own == lengths}, padding, repeats
            )
            for lengths in every_bucket(batching)
        }
        self._groups: dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[_Bucket, Group]] = {}

    def new_job(
        self, values: list[Any], terms: Terms, arrived: float, loop: Loop | None
    ) -> _RowsJob:
        rows, on_host = values[0].shape[0], not terms.forbidden
        for value in values:
            if type(value) is not ndarray:
                on_host = False
            if value.shape[0] != rows:
                raise self._uneven(values)
        key = (self._lengths(values) if self._axes else (), terms.devices)
        bucket, group = self._groups.get(key) or self._new_group(*key)
        job = _RowsJob(bucket.largest, values, terms, arrived)
        job.group, job.rows, job.on_host, job.split = group, rows, on_host, None
        job.taken = job.finished = 0
        if loop is None:
            job.answer_to(None, bucket.type_for(rows, terms.flat))
        else:
            job.loop, job.place = loop, loop.new_place()
        if not on_host and type(values) is Chained:
            job.signature = self._signature
        return job

    def start(self, values: list[Any], terms: Terms, arrived: float, loop: Loop | None) -> Job:
        """The job, once it has been admitted."""
        job = self.new_job(values, terms, arrived, loop)
        if job.on_host:
            may_join = loop is not None and job.group.turn is loop and terms.timeout == inf
            if not (may_join and self._dispatcher.join(job)):
                self._dispatcher.admit(job)
            return job
        # A batch must not wait for one caller's array.
        unready = [v for v in values if type(v) not in (ndarray, Promise) and not is_ready(v)]
        self._dispatcher.admit(
            job, [readiness(unready, self._dispatcher.workers)] if unready else ()
        )
        return job

    def _lengths(self, values: list[Any]) -> tuple[int, ...]:
        return tuple(
            lengths[bisect.bisect_left(lengths, max(values[i].shape[axis] for i in leaves))]
            for axis, lengths, leaves in self._axes
        )

    def _new_group(
        self, lengths: tuple[int, ...], devices: tuple[int, ...]
    ) -> tuple[_Bucket, Group]:
        bucket = self._buckets[lengths]
        group = Group(bucket.times, self._max_wait, functools.partial(_Batch, bucket, devices))
        return self._groups.setdefault((lengths, devices), (bucket, group))  # Threads may race.

    def _uneven(self, values: list[Any]) -> InvalidArgument:
        parameters, rows = self._parameters, values[0].shape[0]
        i = next(i for i, value in enumerate(values) if value.shape[0] != rows)
        expected = f"{rows} rows, as in {parameters[0].name}"
        return unexpected(parameters[i].name, expected, values[i].shape[0])


def _could_tell(variant: Variant) -> bool:
    """Whether it would act twice on a row that is repeated."""
    program = variant.program
    return not variant.speed.is_pure and (
        program.num_tokens > 0 or has_side_effects(program.loaded.native)
    )


class _RowsJob(Job, Rows):
    __slots__ = ("on_host", "split")
    on_host: bool  # Whether all its values are numpy's, and its results need no check.
    split: Split | None

    def enqueue(self, scheduler: Scheduler, now: float) -> None:
        # Only a task that is still in its call can see to its batch, and only to one on the host.
        is_present = self.on_host and not self.variant.has_ordered_effects
        self.gathers = scheduler.enqueue_rows(self, now, self.loop if is_present else None)

    def on_split(self) -> None:
        weights = self.variant.weights
        self.split = Split(self.rows, None if weights is None else weights.current)

    def host_values(self, start: int, end: int) -> list[HostArray] | None:
        values = self.values  # Read once: its deadline may empty it at any time.
        if not values or self.ended_at < inf:
            return None
        if self.on_host:
            return values if end - start == self.rows else [value[start:end] for value in values]
        for value, parameter in zip(values, self.variant.parameters, strict=True):
            if type(value) is not ndarray and value.is_deleted():
                raise InvalidArgument(
                    f"{parameter.name} was deleted or donated before its job launched"
                )
        return [np.array(np.asarray(value)[start:end]) for value in values]


class _Batch(Batch):
    def __init__(self, bucket: _Bucket, devices: tuple[int, ...], priority: int) -> None:
        super().__init__(bucket.largest.queue.flow, devices, priority)
        self.bucket, self.flops_by_size = bucket, bucket.flops

    def form(self) -> Launch:
        return _RowsLaunch(
            self, cast("list[_RowsJob]", self.calls), self.bucket.variants[self.size]
        )


class _RowsLaunch(Launch):
    seat: _Batch
    jobs: list[_RowsJob]

    def __init__(self, seat: _Batch, jobs: list[_RowsJob], variant: Variant) -> None:
        super().__init__(seat, jobs, variant)
        # Whether all its jobs are whole, on the host, and can end only with it.
        self._is_plain = seat.spans is None and seat.owner is not None
        self._left_out: dict[_RowsJob, Error | None] = {}  # None for a job that has ended.

    @property
    def excused(self) -> float:
        return len(self.jobs) * _SECONDS_A_CALL

    def suits(self, job: Job) -> bool:
        return job.loop is not None and self.seat.owner is job.loop

    def conclude(self, scheduler: Scheduler, now: float) -> Endings:
        batch = self.seat
        scheduler.finish(batch, self.succeeded, now)
        if self._is_plain and self.succeeded and not self._left_out:
            scheduler.finish_all_rows(batch, now)
            return ((self.jobs, None),)
        endings = []
        for job, (start, end) in zip(self.jobs, batch.pieces(), strict=True):
            error = self._left_out.get(job) or self.error
            succeeded = self.succeeded and job not in self._left_out
            if scheduler.finish_rows(job, end - start, succeeded, now):
                endings.append(([job], error))
        return endings

    def record(self, now: float) -> LaunchRecord:
        return super().record(now)._replace(rows=self.seat.rows, size=self.seat.size)

    def _start(self) -> list[Array] | None:
        batch, bucket = self.seat, self.seat.bucket
        if self._is_plain and self.jobs[0].ended_at == inf:  # They end together, if given up on.
            rows, table = batch.rows, [job.values for job in self.jobs]
        else:
            rows, table = self._rows_on_host()
        if not table:
            return None
        replicas = bucket.replicas
        each = -(-batch.size // replicas)
        values = [
            column.joined(parts, rows, each * replicas, bucket.repeats)
            for column, parts in zip(bucket.arguments, zip(*table, strict=True), strict=True)
        ]
        if replicas > 1:
            values = [value.reshape(replicas, each, *value.shape[1:]) for value in values]
        launcher = self.variant.launchers[batch.devices]
        snapshot = (split := self.jobs[0].split) and split.weights
        weights = snapshot.installed[launcher] if snapshot else self.variant.weights_on(launcher)
        return launcher.run(weights, values, True)

    def _rows_on_host(self) -> tuple[int, list[list[HostArray]]]:
        rows, table = 0, []
        for job, (start, end) in zip(self.jobs, self.seat.pieces(), strict=True):
            try:
                values = job.host_values(start, end)
            except Exception as error:
                self._left_out[job] = as_error(error)
                continue
            if values is None:
                self._left_out[job] = None
            else:
                table.append(values)
                rows += end - start
        return rows, table

    def _distribute(self) -> None:
        """Each job gets copies: a view would keep the batch alive, and show its mates' rows."""
        bucket, stop = self.seat.bucket, 0
        hosts = list(map(download, self.outputs))
        if bucket.replicas > 1:
            hosts = [host.reshape(host.shape[0] * host.shape[1], *host.shape[2:]) for host in hosts]
        if self._is_plain and bucket.is_bare:  # A task never asks for a flat list.
            (host,) = hosts
            for job in self.jobs:
                job.result = host[stop : (stop := stop + job.rows)].copy()
            return
        for job, (start, end) in zip(self.jobs, self.seat.pieces(), strict=True):
            if job in self._left_out:
                continue
            first, stop = stop, stop + end - start
            give = functools.partial(self._give, job)
            try:
                if end - start == job.rows:
                    give([host[first:stop].copy() for host in hosts])
                elif (split := job.split) is not None:
                    split.fill(start, end, [host[first:stop] for host in hosts], give)
            except Exception as error:
                self._left_out[job] = as_error(error)

    def _give(self, job: _RowsJob, leaves: list[HostArray]) -> None:
        refuse_forbidden(job.terms.forbidden, self.variant.queue.name, leaves)
        job.result = self.seat.bucket.present[job.terms.flat](leaves)
