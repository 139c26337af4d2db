"""A Numba SIMD vector type with one real or complex scalar per lane.

Scalar code on `SimdVector` solves one problem per lane. A comparison returns a `SimdMask`, and
`select` replaces a branch. Arithmetic is lane-wise, so no result depends on the other lanes.

The functions that take a `builder` run at compile time and emit LLVM instructions.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

type Vector = Any  # The annotation of a `SimdVector` value in kernels.
type _Parts = list[Any]  # The real part, and the imaginary part if there is one.

# Two AVX-512 registers: the second hides the latency of the first's square roots and divisions.
VECTOR_BYTES = 128
_FMA_FLAGS = ("contract",)


class SimdVector(types.Type):
    """One number per lane. Complex values have separate real and imaginary vectors (`parts`)."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.real_dtype = getattr(dtype, "underlying_float", dtype)
        self.parts = dtype.bitwidth // self.real_dtype.bitwidth
        self.width = VECTOR_BYTES * 8 // self.real_dtype.bitwidth
        super().__init__(f"SimdVector({dtype})")


class SimdMask(types.Type):
    """One boolean per lane."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"SimdMask({width})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        vector = ir.VectorType(
            manager.lookup(vector_type.real_dtype).get_value_type(), vector_type.width
        )
        super().__init__(manager, vector_type, ir.ArrayType(vector, vector_type.parts))


@register_model(SimdMask)
class _SimdMaskModel(models.PrimitiveModel):
    def __init__(self, manager: Any, mask: SimdMask) -> None:
        super().__init__(manager, mask, ir.VectorType(ir.IntType(1), mask.width))


def emit_shuffle(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    """Emit the elements at `indices` of the concatenation of `first` and `second`."""
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), indices)
    return builder.shuffle_vector(first, second, mask)


def emit_conjugate(builder: Any, value: Any) -> Any:
    """Emit the complex conjugate of a `SimdVector` value."""
    real_part, *rest = cgutils.unpack_tuple(builder, value)
    return cgutils.pack_array(builder, [real_part, *(builder.fneg(part) for part in rest)])


def _promote_types(*numba_types: Any) -> Any:
    """Return the common `SimdVector` type of the operands, or None if there is none."""
    vector_types = [numba_type for numba_type in numba_types if isinstance(numba_type, SimdVector)]
    if vector_types and all(
        isinstance(numba_type, SimdVector | types.Number) for numba_type in numba_types
    ):
        vector_types += [
            SimdVector(numba_type)
            for numba_type in numba_types
            if isinstance(numba_type, types.Complex)
        ]
        return max(vector_types, key=lambda numba_type: numba_type.parts)
    return None


def _emit_operands(context: Any, builder: Any, numba_types: Any, values: Any) -> list[_Parts]:
    """Emit the parts of each operand. A scalar is broadcast to every lane."""
    vector_type = _promote_types(*numba_types)
    undefined = context.get_value_type(vector_type).element(ir.Undefined)

    def emit_parts(value: Any, numba_type: Any) -> _Parts:
        if isinstance(numba_type, SimdVector):
            return list(cgutils.unpack_tuple(builder, value))
        if isinstance(numba_type, types.Complex):
            scalars, numba_type = (
                cgutils.unpack_tuple(builder, value, 2),
                numba_type.underlying_float,
            )
        else:
            scalars = [value]
        scalars = [context.cast(builder, x, numba_type, vector_type.real_dtype) for x in scalars]
        first_lanes = [builder.insert_element(undefined, x, ir.IntType(32)(0)) for x in scalars]
        return [
            emit_shuffle(builder, first, undefined, [0] * vector_type.width)
            for first in first_lanes
        ]

    return [
        emit_parts(value, numba_type) for value, numba_type in zip(values, numba_types, strict=True)
    ]


def _zip_parts(left: _Parts, right: _Parts) -> list[tuple[Any, Any]]:
    zeros = [left[0].type(None)]
    return list(zip(left + zeros, right + zeros, strict=False))[: max(len(left), len(right))]


def _emit_add(builder: Any, left: _Parts, right: _Parts) -> _Parts:
    return [builder.fadd(x, y, flags=_FMA_FLAGS) for x, y in _zip_parts(left, right)]


def _emit_subtract(builder: Any, left: _Parts, right: _Parts) -> _Parts:
    return [builder.fsub(x, y, flags=_FMA_FLAGS) for x, y in _zip_parts(left, right)]


def _emit_multiply(builder: Any, left: _Parts, right: _Parts) -> _Parts:
    products = [builder.fmul(x, y, flags=_FMA_FLAGS) for x in left for y in right]
    if len(products) < 4:
        return products
    return _emit_subtract(builder, products[:1], products[3:]) + _emit_add(
        builder, products[1:2], products[2:3]
    )


def _emit_divide(builder: Any, left: _Parts, right: _Parts) -> _Parts:
    (divisor,) = right
    return [builder.fdiv(x, divisor, flags=_FMA_FLAGS) for x in left]


def _define_binary(
    function: Any, get_result_type: Callable[..., Any], emit: Callable[..., Any]
) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        vector_type = _promote_types(left, right)
        return vector_type and get_result_type(vector_type)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_emit_operands(context, builder, signature.args, values))

    type_callable(function)(lambda context: infer_type)
    for numba_types in (
        (SimdVector, SimdVector),
        (SimdVector, types.Number),
        (types.Number, SimdVector),
    ):
        lower_builtin(function, *numba_types)(lower)


def _define_arithmetic(function: Any, in_place: Any, emit: Callable[..., _Parts]) -> None:
    for variant in function, in_place:
        _define_binary(
            variant, lambda numba_type: numba_type, lambda b, *x: cgutils.pack_array(b, emit(b, *x))
        )


def _define_comparison(function: Any, symbol: str) -> None:
    # As in IEEE 754, NaN is neither above nor below anything, and differs from everything.
    compare = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    _define_binary(
        function,
        lambda numba_type: SimdMask(numba_type.width),
        lambda b, x, y: getattr(b, compare)(symbol, *x, *y),
    )


def _map_parts(builder: Any, value: Any, emit: Callable[[Any], Any]) -> Any:
    return cgutils.pack_array(builder, [emit(x) for x in cgutils.unpack_tuple(builder, value)])


def _call_llvm(builder: Any, name: str, value: Any) -> Any:
    vector = value.type.element
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    callee = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector]), full_name
    )
    return _map_parts(builder, value, lambda part: builder.call(callee, [part]))


def _define_unary(function: Any, emit: Callable[[Any, Any], Any]) -> None:
    type_callable(function)(lambda context: lambda value: _promote_types(value))
    lower_builtin(function, SimdVector)(lambda _, builder, __, values: emit(builder, *values))


_define_arithmetic(operator.add, operator.iadd, _emit_add)
_define_arithmetic(operator.sub, operator.isub, _emit_subtract)
_define_arithmetic(operator.mul, operator.imul, _emit_multiply)
_define_arithmetic(operator.truediv, operator.itruediv, _emit_divide)
_define_comparison(operator.gt, ">")
_define_comparison(operator.lt, "<")
_define_comparison(operator.ne, "!=")
_define_unary(operator.neg, lambda builder, value: _map_parts(builder, value, builder.fneg))
_define_unary(abs, lambda builder, value: _call_llvm(builder, "fabs", value))  # For real lanes.
type_callable(operator.and_)(lambda context: lambda a, b: a if isinstance(a, SimdMask) else None)
lower_builtin(operator.and_, SimdMask, SimdMask)(
    lambda _, builder, __, values: builder.and_(*values)
)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    """Return the square root of each real lane."""
    return value(value), lambda _, builder, __, values: _call_llvm(builder, "sqrt", *values)


@intrinsic
def conj(_: Any, value: Any) -> Any:
    """Return the complex conjugate of each lane."""
    return value(value), lambda _, builder, __, values: emit_conjugate(builder, *values)


@intrinsic
def real(_: Any, value: Any) -> Any:
    """Return the real part of each lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, [builder.extract_value(values[0], 0)])

    return SimdVector(value.real_dtype)(value), lower


@intrinsic
def select(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is set, and `if_false` in the others."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = _zip_parts(*_emit_operands(context, builder, signature.args[1:], values[1:]))
        return cgutils.pack_array(builder, [builder.select(values[0], *pair) for pair in choices])

    vector_type = _promote_types(if_true, if_false)
    return vector_type and (vector_type(mask, if_true, if_false), lower)


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    """Return whether `mask` holds in at least one lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(mask.width))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), lower


@intrinsic
def zeros_like(_: Any, like: Any) -> Any:
    """Return zeros with the dtype of `like`: a `SimdVector`, a `SimdMatrix` or an array."""
    vector_type = SimdVector(like.dtype)
    return vector_type(like), lambda context, *_: context.get_value_type(vector_type)(None)


def _define_finfo_constant(name: str) -> Any:
    """Define an intrinsic that returns `numpy.finfo`'s attribute `name` for an operand's dtype."""

    def get_constant(_: Any, like: Any) -> Any:
        vector_type = SimdVector(SimdVector(like.dtype).real_dtype)
        numbers = [float(getattr(np.finfo(str(vector_type.dtype)), name))] * vector_type.width
        return vector_type(like), lambda context, *_: context.get_value_type(vector_type)([numbers])

    return intrinsic(get_constant)


get_epsilon = _define_finfo_constant("eps")
get_smallest_normal = _define_finfo_constant("smallest_normal")
