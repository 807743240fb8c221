"""Ties a runtime to a registry."""

from __future__ import annotations

import os
import threading

from prometheus_client import REGISTRY, CollectorRegistry

from .._api.runtime import Runtime, accounts_of
from .._errors import InvalidArgument, unexpected
from ._collector import Collector, ask_in_filtered_scrapes, collectors_in
from ._multiprocess import SharedCollector

_lock = threading.Lock()


def register(runtime: Runtime, registry: CollectorRegistry = REGISTRY) -> None:
    """Export the metrics of `runtime`, from its start, in `registry`.

    Runtimes in one registry are added together, and registering one again changes nothing. When
    one closes, its counts stay and its gauges go. If `PROMETHEUS_MULTIPROC_DIR` is set, the
    metrics go to that folder, and `registry` reports the totals of all processes.
    """
    if not isinstance(runtime, Runtime):
        raise unexpected("runtime", "a Runtime", runtime)
    if not isinstance(registry, CollectorRegistry):
        raise unexpected("registry", "a prometheus_client.CollectorRegistry", registry)
    accounts_of(runtime).dispatcher.require_open()
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR", os.environ.get("prometheus_multiproc_dir"))  # noqa: SIM112
    if folder is not None and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise unexpected("PROMETHEUS_MULTIPROC_DIR", "a folder that can be written to", folder)
    with _lock:
        _collector_of(registry, folder).add(runtime)


def _collector_of(registry: CollectorRegistry, folder: str | None) -> Collector | SharedCollector:
    for known in collectors_in(registry):
        if isinstance(known, Collector | SharedCollector):
            return known
    collector = Collector() if folder is None else SharedCollector(registry, folder)
    try:
        registry.register(collector)
    except ValueError as error:
        raise InvalidArgument(
            f"registry: expected no other metrics with this package's names, got: {error}"
        ) from None
    if folder is not None:
        ask_in_filtered_scrapes(registry, collector)
    return collector


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
