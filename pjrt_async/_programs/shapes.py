"""All the programs of one executable: with resident weights, and for each shape of a batch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from .._assignment import Fleet
from .._batching import Batching, every_bucket, padded_axes
from .._errors import CompileError, InvalidArgument, unexpected
from .._options import BuildOptions
from .container import Reader
from .examples import abstract, check_examples
from .functions import prepare
from .program import Program, describe
from .saved import restore, saved_batching
from .single import build
from .sources import is_function, opened

# The most rows that a launch takes, and the length of each padded axis.
Key: TypeAlias = tuple[int, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Family:
    programs: dict[Key, Program]  # Ascending. Without batching there is one, under any key.
    batching: Batching | None

    @property
    def largest(self) -> Program:
        return self.programs[next(reversed(self.programs))]


def build_family(
    source: object,
    examples: Sequence[Any],
    weights: Sequence[Any],
    batching: Batching | None,
    options: BuildOptions,
    fleet: Fleet,
    checkpoint: Callable[[], None],
) -> Family:
    """Compile `source`, for as long as XLA takes. `weights` holds their tree, or is empty.

    `checkpoint` is called before each shape, and raises if nobody wants it any more.
    """
    found, name = opened(source)
    resizable = bool(examples) or is_function(found)
    given = [*weights, *examples] if resizable else []
    if isinstance(found, Reader):
        batching = saved_batching(found, batching, bool(weights))
        made = restore(found, weights, options, fleet)
        if batching is None:
            check_examples(given, made[0])
    elif batching is None or not resizable:
        made = [build(found, name, given, options, fleet)]
    else:
        made = []
        for shape in _shapes(batching, options.num_replicas):
            checkpoint()
            resized = _resized(found, given, len(weights), batching, *shape)
            try:
                made.append(build(found, name, resized, options, fleet))
            except InvalidArgument as error:
                raise InvalidArgument(f"for a batch of {shape[0]} rows: {error}") from None
            if not is_function(found):
                found, _ = opened(source)  # Compiling changes a module.
    made = [_with_weights(program, weights, is_function(found)) for program in made]
    if batching is None:
        return Family({(0, ()): made[0]}, None)
    programs = _by_key(made, batching)
    if is_function(found) and len({size for size, _ in programs}) == 1:
        _try_another_size(found, given, len(weights), batching, made[0])
    return Family(programs, batching)


def _sizes(batching: Batching, replicas: int) -> dict[int, int]:
    """From one replica's rows to the largest of the sizes that round up to them."""
    return {-(-size // replicas): size for size in batching.sizes}


def _shapes(batching: Batching, replicas: int) -> list[Key]:
    return [(rows, b) for rows in _sizes(batching, replicas) for b in every_bucket(batching)]


def _resized(
    found: Any, given: list[Any], first: int, batching: Batching, rows: int, bucket: tuple[int, ...]
) -> list[Any]:
    """The examples from index `first` on with `rows` rows, and padded to `bucket`."""
    lengths = {0: rows, **dict(zip(batching.pad_to or (), bucket, strict=True))}
    if is_function(found):
        names = prepare(found, given)[2]
    else:
        names = {i: f"argument {i}" for i in range(len(given))}

    def resized(name: str, example: Any) -> Any:
        def leaf(path: Any, type_: jax.ShapeDtypeStruct) -> Any:
            if not type_.shape:
                where = f"the example for {name}{jax.tree_util.keystr(path)}"
                raise InvalidArgument(f"{where}: expected rows along axis 0, got a scalar")
            shape = tuple(lengths.get(axis, n) for axis, n in enumerate(type_.shape))
            return type_.update(shape=shape)

        return jax.tree.map_with_path(leaf, abstract(name, example))

    return [resized(names[i], x) if i >= first and i in names else x for i, x in enumerate(given)]


def _try_another_size(
    function: Any, given: list[Any], first: int, batching: Batching, program: Program
) -> None:
    """With one size, a result may have as many rows as the arguments by chance."""
    rows = 2 * batching.sizes[0]
    resized = _resized(function, given, first, batching, rows, next(every_bucket(batching)))
    jitted, types, _ = prepare(function, resized)
    results = []
    with contextlib.suppress(Exception):  # It need not work at another size, or without its mesh.
        results = jax.tree.leaves(jitted.eval_shape(*types))
    for i, result in enumerate(results):
        own = program.results[i].as_users_see_it().shape[program.num_replicas > 1 :]
        if result.shape != (rows, *own[1:]):
            raise _without_rows(i, rows, result)


def _with_weights(program: Program, weights: Sequence[Any], is_traced: bool) -> Program:
    if not weights:
        return program
    if not program.has_whole_arrays:
        raise InvalidArgument("weights: expected None for a program with manual sharding")
    (tree,) = weights
    structure: Any = jax.tree.structure(tree)
    arguments = program.in_tree.children()
    if arguments and arguments[0] == structure:
        return dataclasses.replace(program, weight_arguments=1)
    # StableHLO and HLO have only flat arguments, so a list stands for the first few.
    if (
        not is_traced
        and type(tree) in (list, tuple)
        and arguments[: len(tree)] == structure.children()
    ):
        return dataclasses.replace(program, weight_arguments=len(tree))
    expected = f"the structure {arguments[0]}" if arguments else "None"
    raise InvalidArgument(
        f"weights: expected {expected} of the program's first argument, got {structure}"
    )


def _by_key(made: list[Program], batching: Batching) -> dict[Key, Program]:
    made[0].require_reduced()
    replicas = made[0].num_replicas
    found = {_shape_of(program, batching): program for program in made}
    sizes, programs = _sizes(batching, replicas), {}
    for rows, bucket in _shapes(batching, replicas):
        if (program := found.get((rows, bucket))) is None:
            fixed = {"sizes": sorted({n * replicas for n, _ in found})}
            for i, axis in enumerate(batching.pad_to or ()):
                fixed[f"pad_to[{axis}]"] = sorted({lengths[i] for _, lengths in found})
            raise InvalidArgument(
                f"batching: expected the shapes that the program is fixed to, {fixed}, "
                f"got {batching}"
            )
        programs[sizes[rows], bucket] = program
        first = next(p for (_, b), p in programs.items() if b == bucket)
        for i, (tensor, like) in enumerate(zip(program.results, first.results, strict=True)):
            result, skipped = tensor.as_users_see_it(), int(replicas > 1)
            if result.shape[skipped:] != (rows, *like.as_users_see_it().shape[skipped + 1 :]):
                raise _without_rows(i, rows, result.update(shape=result.shape[skipped:]))
    return programs


def _shape_of(program: Program, batching: Batching) -> Key:
    """One replica's rows, and the bucket."""
    lengths: dict[int, int] = {}
    for parameter in program.call_parameters:
        seen = parameter.tensor.as_users_see_it()
        shape = seen.shape[program.num_replicas > 1 :]
        for axis in (0, *padded_axes(batching, len(shape))):
            if not shape or lengths.setdefault(axis, shape[axis]) != shape[axis]:
                raise InvalidArgument(
                    f"batching: expected every argument to have one length along axis {axis}, "
                    f"got {describe(shape, seen.dtype)} for {parameter.name}"
                )
    for axis in (0, *(batching.pad_to or ())):
        if axis not in lengths:
            raise unexpected(
                "batching", f"a program with an argument that has axis {axis}", batching
            )
    return lengths[0], tuple(lengths[axis] for axis in batching.pad_to or ())


def _without_rows(index: int, rows: int, result: Any) -> CompileError:
    return CompileError(
        f"with batching, axis 0 of every result must be the rows, and no other axis may depend on "
        f"them; for {rows} rows, result {index} is {describe(result.shape, result.dtype)}"
    )
