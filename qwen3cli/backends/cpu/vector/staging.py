"""Teaches Numba about tiles and pointers.

A `@staged` function runs while a kernel is being compiled, and what it does to its tiles becomes inline code.
Its integer arguments are Python ints where the kernel passes constants, so its own loops unroll.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import types
from numba.core.datamodel import default_manager
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from qwen3cli.backends.cpu.vector.values import BYTE, FLOAT, LONG, Pointer, Tile, current_builder, emit

Function = TypeVar("Function", bound=Callable[..., Any])


class TileType(types.Type):
    def __init__(self, layout: ir.ArrayType) -> None:
        self.layout = layout
        super().__init__(f"Tile{layout}")


class PointerType(types.Type):
    def __init__(self, kind: str) -> None:
        self.kind, self.layout = kind, BYTE.as_pointer()
        super().__init__(f"Pointer[{kind}]")


class ConstantType(types.Type):
    def __init__(self, value: int) -> None:
        self.literal_value, self.layout = value, LONG
        super().__init__(f"Constant[{value}]")


@register_model(ConstantType)
@register_model(TileType)
@register_model(PointerType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: ConstantType | TileType | PointerType) -> None:
        super().__init__(manager, numba_type, numba_type.layout)


def _from_numba(numba_type: types.Type, value: ir.Value) -> Any:
    if isinstance(numba_type, TileType):
        return Tile([emit().extract_value(value, row) for row in range(numba_type.layout.count)])
    if isinstance(numba_type, PointerType):
        return Pointer(value, numba_type.kind)
    return numba_type.literal_value if isinstance(numba_type, types.Literal | ConstantType) else value


def _to_numba(result: Any) -> tuple[types.Type, ir.Value]:
    if isinstance(result, Tile):
        rows = ir.ArrayType(result.rows[0].type, len(result.rows))(None)
        for index, row in enumerate(result.rows):
            rows = emit().insert_value(rows, row, index)
        return TileType(rows.type), rows
    if isinstance(result, Pointer):
        return PointerType(result.kind), result.address
    if isinstance(result, int):
        return ConstantType(result), LONG(result)
    if result is None:
        return types.none, BYTE.as_pointer()(None)
    return {FLOAT: types.float32, LONG: types.int64, ir.IntType(1): types.boolean}[result.type], result


def _run(
    function: Callable[..., Any], builder: ir.IRBuilder, numba_types: Sequence[types.Type], values: Sequence[ir.Value]
) -> tuple[types.Type, ir.Value]:
    current_builder.set(builder)
    return _to_numba(function(*map(_from_numba, numba_types, values)))


def _register(function: Callable[..., Any], body: Callable[..., Any], *leading: type) -> None:
    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, arguments: Sequence[types.Type], _keywords: Any) -> Any:
            if not all(map(isinstance, arguments, leading)):
                return None
            # The result's type is whatever a trial run into a scratch function returns.
            layouts = [default_manager[each].get_value_type() for each in arguments]
            scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), layouts), "scratch")
            result, _ = _run(body, ir.IRBuilder(scratch.append_basic_block()), arguments, scratch.args)
            return signature(result, *arguments)

    infer_global(function, types.Function(Template))

    @lower_builtin(function, *leading, types.VarArg(types.Any))
    def lower(_context: Any, builder: ir.IRBuilder, called: Any, values: Sequence[ir.Value]) -> ir.Value:
        return _run(body, builder, called.args, values)[1]


def staged(function: Function) -> Function:
    _register(function, function)
    return function


@staged
def constant(value: int) -> int:
    """An integer that stays known at compile time inside the functions it is passed to."""
    return value


def jit(function: Function) -> Function:
    """Compile with Numba, for other kernels to call. Nothing in a kernel allocates or raises."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(**options)(function))


for _name in ("add", "sub", "mul", "truediv"):
    _register(getattr(operator, _name), getattr(operator, _name), TileType)
for _operator in (operator.add, operator.iadd, operator.getitem, operator.setitem):
    _register(_operator, _operator, PointerType)
