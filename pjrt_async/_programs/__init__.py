"""Turns each kind of program into one internal form, `Program`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax
from jaxlib.mlir import ir

from .._errors import CompileError, Error
from .batches import Key
from .family import Family, Request, Step, build_family
from .messages import brief
from .program import Parameter, Program, Tensor

__all__ = [
    "Family",
    "Key",
    "Parameter",
    "Program",
    "Request",
    "Step",
    "Tensor",
    "build_family",
    "compile_errors",
]


@contextlib.contextmanager
def compile_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (brief(str(error)),)
        raise
    except BaseException as error:  # Tracing runs users' code, which can raise anything.
        whole = f"{type(error).__name__}: {error}"
        # A traceback would print the compiler's whole message after all.
        is_compilers = isinstance(error, ir.MLIRError | jax.errors.JaxRuntimeError)
        message = brief(whole)
        raise CompileError(message) from (None if is_compilers and message != whole else error)
