"""JAX's settings that make a call fail: `debug_nans`, `debug_infs` and the transfer guards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config

from .._errors import ExecutionError

debug_nans: Any = config.debug_nans
debug_infs: Any = config.debug_infs


def forbidden_values() -> tuple[str, ...]:
    """By this thread's settings."""
    return ("nan",) * debug_nans.value + ("inf",) * debug_infs.value  # type: ignore[no-any-return]


def refuse_forbidden(forbidden: tuple[str, ...], name: str, results: Iterable[Any]) -> None:
    for index, result in enumerate(results if forbidden else ()):
        if jnp.issubdtype(result.dtype, np.inexact):
            is_host = isinstance(result, np.ndarray)
            parts = [result] if is_host else [shard.data for shard in result.addressable_shards]
            for kind in forbidden:
                if any(getattr(np, f"is{kind}")(np.asarray(part)).any() for part in parts):
                    raise ExecutionError(
                        f"invalid value ({kind}) in result {index} of {name!r}, with "
                        f"jax_debug_{kind}s on; call the function under jax.jit to find its source"
                    )


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """For a thread that serves many callers. Its transfers are those that they asked for."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
        yield
