"""How much of a device's memory this process has, and could have."""

from __future__ import annotations

import functools
import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import psutil

from .._assignment import Device
from .._pjrt import platforms

# A container sees its own control group here.
CGROUP = pathlib.Path("/sys/fs/cgroup")
# In versions 2 and 1: the files of its limit and its use, and the line for the cache within that.
_ACCOUNTS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


class Memory(NamedTuple):
    used: int | None
    capacity: int | None


def memory_of(devices: Iterable[Device]) -> Iterator[Memory]:
    of_host = functools.cache(_of_host)
    for device in devices:
        if platforms.of(device).shares_host_memory:  # XLA:CPU keeps no count.
            yield of_host()
            continue
        try:
            counts = platforms.ask(device, "memory_stats") or {}
        except jax.errors.JaxRuntimeError:  # The other metrics matter most when a device fails.
            counts = {}
        yield Memory(counts.get("bytes_in_use"), counts.get("bytes_limit"))


def _of_host() -> Memory:
    try:
        used, free = psutil.Process().memory_info().rss, psutil.virtual_memory().available
    except (OSError, psutil.Error):
        return Memory(None, None)
    return Memory(used, used + min([free, *_free_in_container()]))


def _free_in_container() -> Iterator[int]:
    for limit, use, cache in _ACCOUNTS:
        try:
            free = int((CGROUP / limit).read_text()) - int((CGROUP / use).read_text())
            details = (CGROUP / use).with_name("memory.stat").read_text()
        except (OSError, ValueError):  # There is none, or its limit is "max".
            continue
        yield max(0, free + sum(map(int, re.findall(rf"^{cache} (\d+)", details, re.M))))
