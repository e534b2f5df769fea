"""Single-precision numbers that a kernel adds and multiplies as one, such as a value in each of eight chains.

LLVM vectorises long loops by itself, but unrolls a short one and leaves it scalar.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

WIDTH = 8
intrinsic: Any = extending.intrinsic  # what it makes is called without the first argument


class _Lanes(types.Type):
    def __init__(self, width: int) -> None:
        self.width, self.vector = width, ir.VectorType(ir.FloatType(), width)
        super().__init__(f"lanes{width}")


register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def of_width(width: int) -> tuple[Any, Any]:
    """`load(array, row)`, of an array taken as (row, width), and `every(number)`, which has it in all lanes."""

    @intrinsic
    def load(_: Any, array: Any, row: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(_address(context, builder, signature, arguments, _Lanes(width)), align=4)

        return (_Lanes(width)(array, row), build) if _holds_lanes(array) else None

    @intrinsic
    def every(_: Any, number: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _as_lanes(context, builder, arguments[0], number, _Lanes(width))

        return _Lanes(width)(number), build

    return load, every


load, every = of_width(WIDTH)


@intrinsic
def store(_: Any, array: Any, row: Any, values: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments, values), align=4)
        return context.get_dummy_value()

    return (types.none(array, row, values), build) if _holds_lanes(array) and isinstance(values, _Lanes) else None


@intrinsic
def all_below(_: Any, values: Any, limit: Any) -> Any:
    """False for NaN."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        below = builder.fcmp_ordered("<", arguments[0], _as_lanes(context, builder, arguments[1], limit, values))
        return builder.icmp_signed("==", builder.bitcast(below, bits := ir.IntType(values.width)), bits(-1))

    return types.boolean(values, limit), build


def _holds_lanes(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


def _address(context: Any, builder: Any, signature: Any, arguments: Any, lanes: _Lanes) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    first = builder.gep(data, [builder.mul(row, row.type(lanes.width))])
    return builder.bitcast(first, lanes.vector.as_pointer())


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, lanes: _Lanes) -> Any:
    if kind == lanes:
        return value
    single, word = context.cast(builder, value, kind, types.float32), ir.IntType(32)
    first = builder.insert_element(lanes.vector(ir.Undefined), single, word(0))
    return builder.shuffle_vector(first, first, ir.VectorType(word, lanes.width)([0] * lanes.width))


def _define(instruction: str, *operators: Callable[[Any, Any], Any]) -> None:
    @intrinsic
    def combine(_: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, _Lanes) else right

        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            both = (_as_lanes(context, builder, *pair, lanes) for pair in zip(arguments, signature.args, strict=True))
            return getattr(builder, instruction)(*both, flags=("contract",))

        return lanes(left, right), build

    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: combine(a, b)) if _Lanes in (type(a), type(b)) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul)
