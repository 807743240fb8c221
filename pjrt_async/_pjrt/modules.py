"""MLIR modules: reading, writing and converting them."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any, TypeAlias

from jax._src.interpreters import mlir
from jaxlib import _hlo, _jax  # type: ignore[attr-defined]
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from .serialized import fields

Module: TypeAlias = Any
Operation: TypeAlias = Any

# That of the oldest jaxlib that we support, so that each reads what the others save.
_OLDEST_STABLEHLO = "1.17.0"


def parse(source: bytes) -> Module:
    """Text, bytecode or a portable artifact, in a context of its own."""
    module = ir.Module.parse(source, context=mlir.make_ir_context())
    if any(op.operation.name.startswith("vhlo.") for op in module.body.operations):
        with mlir.make_ir_context() as context:
            return _jax.mlir.deserialize_portable_artifact(to_bytecode(module), context)
    return module


def to_bytecode(module: Module) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(output)
    return output.getvalue()


def anonymous_bytecode(module: Module) -> bytes:
    """The same for the same program, whatever it is called and wherever its source lies."""
    with module.context:
        clone = module.operation.clone()
        clone.attributes["sym_name"] = ir.StringAttr.get("main")
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(clone.operation)
        return to_bytecode(clone)


def to_portable(module: Module) -> bytes:
    """Plain bytecode is readable only by the version of jaxlib that wrote it."""
    bytecode = to_bytecode(module)
    try:
        return bytes(_jax.mlir.serialize_portable_artifact(bytecode, _OLDEST_STABLEHLO, True))
    except RuntimeError:  # It has an operation that is newer.
        version = stablehlo.get_current_version()
        return bytes(_jax.mlir.serialize_portable_artifact(bytecode, version, True))


def refined(module: Module) -> Module:
    """With every shape fixed, given that those of the arguments are."""
    return parse(_jax.mlir.refine_polymorphic_shapes(to_bytecode(module), enable_shardy=True))


def hlo_from_text(text: str) -> Any:
    return _hlo.hlo_module_from_text(text)


def hlo_from_proto(data: bytes) -> Any:
    """From an HloModuleProto, or the HloProto around one that XLA dumps."""
    _, first = next(fields(data))
    is_name = first.decode(errors="replace").isprintable()
    return _hlo.HloModule.from_serialized_hlo_module_proto(data if is_name else first)


def from_hlo(hlo: Any) -> Module:
    return parse(_jax.mlir.hlo_to_stablehlo(hlo.as_serialized_hlo_module_proto()))


def from_mhlo(module: Module) -> Module:
    return parse(_jax.mlir.mhlo_to_stablehlo(to_bytecode(module)))


def functions(module: Module) -> dict[str, Operation]:
    return {
        ir.StringAttr(op.attributes["sym_name"]).value: op.operation
        for op in module.body.operations
        if op.operation.name == "func.func"
    }


def type_of(function: Operation) -> Any:
    return ir.FunctionType(ir.TypeAttr(function.attributes["function_type"]).value)


def attributes_of(function: Operation, key: str, count: int) -> list[dict[str, Any]]:
    """Its `arg_attrs` or `res_attrs`."""
    if key not in function.attributes:
        return [{} for _ in range(count)]
    return [{named.name: named.attr for named in each} for each in function.attributes[key]]


def set_attributes(function: Operation, key: str, attributes: list[dict[str, Any]]) -> None:
    function.attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in attributes])


def walk(op: Operation) -> Iterator[Operation]:
    """`op` and all the operations inside it."""
    pending = [op]
    while pending:
        op = pending.pop()
        yield op
        pending += (inner.operation for region in op.regions for block in region for inner in block)


def constant(array: Any) -> Any:
    """A value at the current insertion point, with the array's exact type."""
    return stablehlo.constant(mlir.ir_attribute(array))
