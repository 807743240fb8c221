"""What the jobs of an executable share: its queue, and each program that it has compiled."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax

from .._assignment import Fleet
from .._devices.launchers import GangLauncher, Launcher
from .._devices.weights import WeightStore
from .._futures import ResultType
from .._pjrt.arrays import Array, Shape
from .._programs import Program, Tensor
from .._scheduler import Flow, RunTimes
from .speed import Speed


@dataclasses.dataclass(eq=False)
class Queue:
    """An executable's name and its place in the scheduler. It outlives the compiled programs."""

    name: str
    flow: Flow


class Variant:
    """Owns one compiled program: a loaded copy wherever it can run, and its measured speed."""

    def __init__(
        self,
        program: Program,
        queue: Queue,
        fleet: Fleet,
        *,
        weights: WeightStore | None,
        batched: bool,
    ) -> None:
        self.program = program
        self.queue = queue
        self.weights = weights
        self.speed = Speed(program)
        self.times = RunTimes(self.speed.ceiling)
        self.launchers = _load(program, fleet)  # By the devices of a launch.
        self.parameters = program.call_parameters
        if batched:  # A launch consumes the batch, and never a caller's own array.
            self.parameters = tuple(dataclasses.replace(p, donated=False) for p in self.parameters)
        self.donated = [parameter.donated for parameter in self.parameters]
        self.donates = any(self.donated)
        self.has_ordered_effects = program.num_tokens > 0
        # Collectives need one order on all devices, and a side effect can tell the order.
        self.keeps_order = len(program.loaded.devices) > 1 or not self.speed.is_pure

    def weights_on(self, launcher: Launcher) -> list[Array]:
        return [] if self.weights is None else self.weights.current.installed[launcher]


def _load(program: Program, fleet: Fleet) -> dict[tuple[int, ...], Launcher]:
    devices = fleet.devices if program.portable else program.loaded.local
    if not devices:
        return {}
    if len(program.loaded.devices) > 1:
        return {tuple(fleet.positions[device] for device in devices): GangLauncher(program)}
    # Loading on a device takes milliseconds, so none is left for a call to do.
    copies = program.loaded.copies_on([(device,) for device in devices])
    return {(fleet.positions[copy.devices[0]],): Launcher(program, copy) for copy in copies}


def result_type(tree: Any, results: Sequence[Tensor], shapes: Sequence[Shape]) -> ResultType:
    """Of `results` with the given stored `shapes`, as `tree` or, without one, as a list."""
    leaves = [tensor.seen_with(shape) for tensor, shape in zip(results, shapes, strict=True)]
    build: Any = list if tree is None else tree.unflatten
    tree = jax.tree.structure([0] * len(results)) if tree is None else tree
    if all(tensor.is_as_stored for tensor in results):
        is_bare = tree == jax.tree.structure(0)
        return ResultType(tree, leaves, operator.itemgetter(0) if is_bare else build)
    return ResultType(tree, leaves, lambda outputs: build(map(Tensor.presented, results, outputs)))
