"""Compiles one program, of whichever kind."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from .._assignment import Fleet
from .._options import BuildOptions
from .examples import check_examples
from .exported import compile_exported
from .files import Location
from .functions import trace_function
from .program import Program
from .saved_model import compile_saved_model
from .sources import is_function
from .stablehlo import compile_stablehlo
from .staged import compile_stage


class Examples(NamedTuple):
    arguments: Sequence[Any]
    keywords: Sequence[str] = ()  # The names of the last few.
    mapped: Sequence[Any] | None = None  # `in_axes`, for a function that is written for one row.


def traced(
    found: Any, name: str, examples: Examples, options: BuildOptions, fleet: Fleet
) -> Callable[[], Program]:
    """Run the user's code, if any, and give the rest. `found` and `name` are from `opened`."""
    if is_function(found):
        return trace_function(found, options, fleet, *examples)
    return functools.partial(_compile, found, name, examples, options, fleet)


def _compile(
    found: Any, name: str, examples: Examples, options: BuildOptions, fleet: Fleet
) -> Program:
    given = examples.arguments
    if isinstance(found, Location):
        program = compile_saved_model(found, given, options, fleet)
    elif isinstance(found, jax.export.Exported):
        program = compile_exported(found, given, options, fleet)
    elif isinstance(found, jax.stages.Lowered | jax.stages.Compiled):
        program = compile_stage(found, options, fleet)
    else:
        program = compile_stablehlo(found, name, given, options, fleet)
    check_examples(given, examples.keywords, program)
    return program
