"""The coordination service of `jax.distributed`."""

from __future__ import annotations

from typing import Any

from jax._src import distributed, xla_bridge


def client() -> Any:
    """Its key-value store and roll call, or None without `jax.distributed.initialize`."""
    return distributed.global_state.client


def has_started() -> bool:
    """Whether JAX has made a client. It takes no lock, which a forked child may find held."""
    return bool(xla_bridge._backends)
