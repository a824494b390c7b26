"""Explicit SIMD vectors for Numba: a whole factor row is one LLVM value, held in registers.

A kernel takes `lanes`, a tuple whose length is the padded width, so that one source is compiled
for each width and dtype. Complex vectors are interleaved, as in NumPy.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

# Numba's own annotation counts the typing context among an intrinsic's arguments.
intrinsic: Any = numba.extending.intrinsic

_FAST = ["fast"]
_INT = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        self.is_complex = isinstance(dtype, types.Complex)
        self.real = dtype.underlying_float if self.is_complex else dtype
        self.count = width * (1 + self.is_complex)
        super().__init__(name=f"Vector({dtype}, {width})")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(
            ir.FloatType() if self.real.bitwidth == 32 else ir.DoubleType(), self.count
        )


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        super().__init__(manager, vector_type, vector_type.llvm)


def _emit_address(
    context: Any, builder: Any, vector_type: Vector, array_type: Any, array: Any, row: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, vector_type.llvm.as_pointer()), [row])


def _emit_shuffle(builder: Any, value: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(_INT, len(order))(order))


def _emit_pair_swap(builder: Any, vector_type: Vector, value: Any) -> Any:
    return _emit_shuffle(builder, value, [lane ^ 1 for lane in range(vector_type.count)])


def _emit_conjugate(builder: Any, vector_type: Vector, value: Any) -> Any:
    return builder.fmul(value, vector_type.llvm([1.0, -1.0] * vector_type.width), flags=_FAST)


def _emit_scaling(builder: Any, vector_type: Vector, scalar: Any, value: Any) -> Any:
    first_lane = builder.insert_element(vector_type.llvm(ir.Undefined), scalar, _INT(0))
    return builder.fmul(
        _emit_shuffle(builder, first_lane, [0] * vector_type.count), value, flags=_FAST
    )


def _emit_sum(builder: Any, vector_type: Vector, value: Any) -> Any:
    count = vector_type.count
    while count > 1:
        count //= 2
        halves = (
            _emit_shuffle(builder, value, [*range(index, index + count)]) for index in (0, count)
        )
        value = builder.fadd(*halves, flags=_FAST)
    return builder.extract_element(value, _INT(0))


@intrinsic
def load(_: Any, array: Any, row: Any, lanes: Any) -> Any:
    """Load a row of a C-contiguous array that is `len(lanes)` wide."""
    vector_type = Vector(array.dtype, len(lanes))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, vector_type, array, *args[:2]), align=4)

    return vector_type(array, types.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, row: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[2], _emit_address(context, builder, vector, array, *args[:2]), align=4)

    return types.none(array, types.intp, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, row: Any, lanes: Any) -> Any:
    """Prefetch a row into the cache."""
    vector_type = Vector(array.dtype, len(lanes))

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _emit_address(context, builder, vector_type, array, *args[:2])
        first = builder.bitcast(address, cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        call = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for line in range(0, min(vector_type.count * vector_type.real.bitwidth // 8, 256), 64):
            builder.call(call, [builder.gep(first, [_INT(line)]), _INT(0), _INT(3), _INT(1)])

    return types.none(array, types.intp, lanes), emit


@intrinsic
def zeros(_: Any, array: Any, lanes: Any) -> Any:
    """Return a zero vector with the array's dtype."""
    vector_type = Vector(array.dtype, len(lanes))
    return vector_type(array, lanes), lambda *_: vector_type.llvm(None)


@intrinsic
def scale_vector(_: Any, scalar: Any, vector: Any) -> Any:
    is_complex = isinstance(scalar, types.Complex)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if not is_complex:
            return _emit_scaling(builder, vector, *args)
        z = context.make_complex(builder, vector.dtype, args[0])
        rotated = _emit_pair_swap(builder, vector, _emit_conjugate(builder, vector, args[1]))
        parts = (
            _emit_scaling(builder, vector, z.real, args[1]),
            _emit_scaling(builder, vector, z.imag, rotated),
        )
        return builder.fadd(*parts, flags=_FAST)

    return vector(vector.dtype if is_complex else vector.real, vector), emit


@intrinsic
def conj(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _emit_conjugate(builder, vector, args[0]) if vector.is_complex else args[0]

    return vector(vector), emit


@intrinsic
def zero_lane(_: Any, vector: Any, lane: Any) -> Any:
    """Return `vector` with a zero at index `lane`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        integers = ir.VectorType(_INT, vector.count)
        first_lane = builder.insert_element(integers(ir.Undefined), args[1], _INT(0))
        numbers = integers([index // (1 + vector.is_complex) for index in range(vector.count)])
        is_target = builder.icmp_signed(
            "==", numbers, _emit_shuffle(builder, first_lane, [0] * vector.count)
        )
        return builder.select(is_target, vector.llvm(None), args[0])

    return vector(vector, types.int32), emit


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Any:
    """Return the sum of products, with nothing conjugated."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def emit_dot(second: Any) -> Any:
            return _emit_sum(builder, a, builder.fmul(args[0], second, flags=_FAST))

        if not a.is_complex:
            return emit_dot(args[1])
        z = context.make_complex(builder, a.dtype)
        z.real = emit_dot(_emit_conjugate(builder, a, args[1]))
        z.imag = emit_dot(_emit_pair_swap(builder, a, args[1]))
        return z._getvalue()

    return a.dtype(a, a), emit


def _define_elementwise(instruction: str) -> Any:
    def operation(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=_FAST)

        return a(a, a), emit

    operation.__name__ = instruction
    return intrinsic(operation)


add, subtract = _define_elementwise("fadd"), _define_elementwise("fsub")
# These two are for real vectors only.
multiply, divide = _define_elementwise("fmul"), _define_elementwise("fdiv")
