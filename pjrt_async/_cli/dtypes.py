"""The names that numpy, JAX, XLA, MLIR and safetensors give to the types of elements."""

from __future__ import annotations

import re
from typing import Any

import jax.numpy as jnp
import numpy as np

_KINDS = {
    **dict.fromkeys(("s", "i", "si"), "int"),
    **dict.fromkeys(("u", "ui"), "uint"),
    **{"f": "float", "bf": "bfloat", "c": "complex"},
}
_IRREGULAR = {
    "pred": "bool",
    "i1": "bool",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    # safetensors leaves out their endings.
    "f8_e4m3": "float8_e4m3fn",
    "f8_e8m0": "float8_e8m0fnu",
}


def dtype_named(spelling: str) -> np.dtype[Any]:
    name = _IRREGULAR.get(spelling.lower(), spelling.lower())
    if (short := re.fullmatch(r"([a-z]+)(\d+)(?:_?(e\w+))?", name)) and short[1] in _KINDS:
        name = _KINDS[short[1]] + short[2] + (f"_{short[3]}" if short[3] else "")
    scalar = getattr(jnp, name) if name in dir(jnp) else None
    if not isinstance(scalar, type(jnp.float32)):
        raise ValueError(f"JAX has no dtype for {spelling}")
    dtype: np.dtype[Any] = np.dtype(scalar)
    return dtype
