"""A program's first argument, resident on its devices."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from .._arguments.leaves import checked_weight
from .._arguments.staging import copy_on_devices
from .._errors import InvalidArgument, unexpected
from .._pjrt import arrays
from .._pjrt.arrays import Array
from .._programs.statics import Static, with_statics
from .._programs.trees import check_limits
from .._telemetry.meters import Label
from .launchers import Launcher


class Snapshot:
    """One tree, as private copies and as what each launcher passes to XLA."""

    def __init__(self, tree: Any, serial: int) -> None:
        self.serial = serial
        self.structure: Any
        try:
            check_limits("weights", tree)
            if type(arrays_only := with_statics("weights", tree)) is Static:
                raise unexpected("weights", "an array or a scalar", tree)
            leaves, self.structure = jax.tree.flatten_with_path(arrays_only)
        except InvalidArgument:
            raise
        except (TypeError, ValueError):
            raise unexpected("weights", "a pytree of arrays", tree) from None
        self.leaves = [_private_copy(path, leaf) for path, leaf in leaves]
        self.installed = weakref.WeakKeyDictionary[Launcher, list[Array]]()
        self._placed = weakref.WeakValueDictionary[Hashable, Array]()

    def install(self, launchers: Iterable[Launcher]) -> None:
        """Block until the weights are on the launchers' devices."""
        checked: dict[int, list[Any]] = {}
        for launcher in launchers:
            program = launcher.program
            if id(program) not in checked:
                pairs = zip(program.parameters, self.leaves, strict=False)
                checked[id(program)] = [checked_weight(program, p, leaf) for p, leaf in pairs]
            installed = launcher.install(checked[id(program)], self._placed)
            try:
                arrays.block_until_ready(installed)
            except jax.errors.JaxRuntimeError as error:
                raise InvalidArgument(f"weights: got an array that has failed: {error}") from None
            self.installed[launcher] = installed


class Weights:
    """A pytree of arrays that executables share: one copy on each device, swapped together.

    The tree is copied, so the caller may change, donate or free its own afterwards. Leaves that
    are not arrays or numbers, such as an Equinox module's activation, are compiled in.
    """

    def __init__(self, tree: Any) -> None:
        self._store = WeightStore(tree)

    def __repr__(self) -> str:
        return f"<Weights of {len(self._store.current.leaves)} arrays>"


def store_of(weights: Any) -> WeightStore:
    """For a `Weights`, or a pytree that is to have a store of its own."""
    return weights._store if isinstance(weights, Weights) else WeightStore(weights)  # noqa: SLF001


class WeightStore:
    """Owns the current snapshot, and keeps it on the devices of every launcher that uses it."""

    def __init__(self, tree: Any) -> None:
        self.serials = itertools.count()  # In the order of the calls that give trees.
        # A launch reads this once, and so never mixes two trees.
        self.current = Snapshot(tree, next(self.serials))
        self.labels: weakref.WeakSet[Label] = weakref.WeakSet()  # Of the versions that use it.
        self._loaded_for: weakref.WeakSet[Label] = weakref.WeakSet()
        self._lock = threading.Lock()  # Held for as long as a transfer takes: never on a loop.

    def example(self) -> Any:
        current = self.current
        return current.structure.unflatten(current.leaves)

    def next_snapshot(self, tree: Any, serial: int) -> Snapshot:
        snapshot, expected = Snapshot(tree, serial), self.current.structure
        if snapshot.structure != expected:
            paths = {path for path, _ in jax.tree.leaves_with_path(self.example())}
            for path, leaf in jax.tree.leaves_with_path(tree):
                if path in paths:
                    _private_copy(path, leaf)  # It names what is no array.
            raise InvalidArgument(
                f"weights: expected the structure {expected}, got {snapshot.structure}"
            )
        return snapshot

    def attach(self, launchers: Iterable[Launcher], label: Label) -> None:
        with self._lock:
            self.labels.add(label)
            self._loaded_for.add(label)
            self.current.install(launchers)

    def is_loaded_for(self, label: Label) -> bool:
        return label in self._loaded_for

    def bytes_on(self, launchers: Iterable[Launcher]) -> int:
        installed = self.current.installed
        distinct = {id(array): array for launcher in launchers for array in installed[launcher]}
        return sum(
            math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize * a.sharding.num_devices
            for a in distinct.values()
        )

    def process_groups(self) -> set[tuple[int, ...]]:
        """The processes of each executable that shares them across processes."""
        loaded = [key.program.loaded for ref in self.current.installed.keyrefs() if (key := ref())]
        return {each.processes for each in loaded if each.is_global}

    def stage(self, snapshot: Snapshot) -> None:
        with self._lock:
            snapshot.install(list(self.current.installed))

    def swap(self, snapshot: Snapshot, version: str | None) -> None:
        with self._lock:
            snapshot.install([k for k in self.current.installed if k not in snapshot.installed])
            if snapshot.serial > self.current.serial:  # Of two calls that overlap, the later wins.
                self.current = snapshot
                for label in list(self.labels) if version is not None else ():
                    label.text = version


def _private_copy(path: Any, leaf: Any) -> Any:
    if isinstance(leaf, bool | int | float | complex):
        return leaf
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
        if not leaf.is_deleted():
            return copy_on_devices(leaf)
        leaf = "an array that has been deleted or donated"
    elif isinstance(leaf, np.ndarray | np.generic) and not (
        isinstance(leaf, np.ma.MaskedArray) or leaf.dtype.kind in "OSUT"
    ):
        copy = arrays.aligned_empty(leaf.shape, leaf.dtype.newbyteorder("="))
        copy[...] = leaf
        return copy
    raise unexpected(f"weights{jax.tree_util.keystr(path)}", "an array or a scalar", leaf)
