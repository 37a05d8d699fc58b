"""Explicit SIMD vectors for Numba kernels, for the loops that LLVM does not vectorize well automatically.

All operations emit generic LLVM vector code, which compiles for any CPU. Arrays must be C-contiguous, indices are
flat, and bounds are not checked.

The body of an `@intrinsic` runs at compile time. It receives the typing context and the Numba *types* of the arguments,
and returns the signature and a function that emits the LLVM IR. The docstrings describe the call inside a kernel.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

HAS_AVX512 = bool(get_host_cpu_features().get("avx512f"))  # 32 registers of 16 floats, instead of 16 registers of 8
_INT32 = ir.IntType(32)

type _Intrinsic = tuple[Signature, Callable[..., Value | None]]  # the signature and the code generator
type _BinaryEmitter = Callable[[IRBuilder, Value, Value], Value]


class Vector(types.Type):
    """The Numba type of a SIMD vector with `lane_count` elements of `dtype`."""

    def __init__(self, dtype: types.Number, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Represents a `Vector` as an LLVM vector."""

    def __init__(self, manager: DataModelManager, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


def _emit_pointer(
    context: BaseContext, builder: IRBuilder, array_type: types.Array, array: Value, index: Value, pointee_type: ir.Type
) -> Value:
    """Emit the address of array.flat[index], as a pointer to `pointee_type`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee_type.as_pointer())


def _emit_shuffle(builder: IRBuilder, vector: Value, lane_indices: Sequence[int]) -> Value:
    """Emit vector[lane_indices]."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lane_indices))(list(lane_indices)))


def _emit_broadcast(builder: IRBuilder, scalar: Value, lane_count: int) -> Value:
    """Emit a vector that has `scalar` in each of `lane_count` lanes."""
    single_lane = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT32(0))
    return _emit_shuffle(builder, single_lane, [0] * lane_count)


def _emit_vector_operand(
    context: BaseContext, builder: IRBuilder, value: Value, value_type: types.Type, vector_type: Vector
) -> Value:
    """Return `value` if it is a vector. If it is a scalar, emit its cast and broadcast to `vector_type`."""
    if isinstance(value_type, Vector):
        return value
    return _emit_broadcast(builder, context.cast(builder, value, value_type, vector_type.dtype), vector_type.lane_count)


def _emit_llvm_call(builder: IRBuilder, name: str, vector_type: Vector, *arguments: Value) -> Value:
    """Emit a call of the LLVM intrinsic llvm.<name>, whose `arguments` and result are floats of `vector_type`."""
    full_name = f"llvm.{name}.v{vector_type.lane_count}f{vector_type.dtype.bitwidth}"
    function_type = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, full_name), arguments)


def _emit_add(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.fadd(left, right, flags=["contract"])


def _emit_subtract(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.fsub(left, right)


def _emit_multiply(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.fmul(left, right, flags=["contract"])


def _emit_multiply_add(builder: IRBuilder, left: Value, right: Value, addend: Value) -> Value:
    return _emit_add(builder, _emit_multiply(builder, left, right), addend)


def _emit_maximum(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_minimum(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@intrinsic(prefer_literal=True)
def load(_: Context, array: types.Array, index: types.Integer, lane_count: types.Integer) -> _Intrinsic | None:
    """Return array.flat[index : index + lane_count] as a vector. `lane_count` must be a compile-time constant."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    result_type = Vector(array.dtype, lane_count.literal_value)

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
        llvm_type = context.get_value_type(result_type)
        return builder.load(_emit_pointer(context, builder, array, arguments[0], arguments[1], llvm_type), align=1)

    return result_type(array, types.intp, lane_count), generate_code


@intrinsic
def store(_: Context, array: types.Array, index: types.Integer, vector: Vector) -> _Intrinsic:
    """Write the lanes of `vector` to array.flat[index:]."""

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> None:
        pointer = _emit_pointer(context, builder, array, arguments[0], arguments[1], arguments[2].type)
        builder.store(arguments[2], pointer, align=1)

    return types.void(array, types.intp, Vector(array.dtype, vector.lane_count)), generate_code


@intrinsic
def prefetch(_: Context, array: types.Array, index: types.Integer) -> _Intrinsic:
    """Prefetch array.flat[index] into the L2 cache. `index` may be out of bounds."""

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> None:
        pointer = _emit_pointer(context, builder, array, arguments[0], arguments[1], ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", (), function_type)
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])  # for reading, locality 2, data cache

    return types.void(array, types.intp), generate_code


@intrinsic(prefer_literal=True)
def get_lane_count(_: Context, array: types.Array, byte_count: types.Integer) -> _Intrinsic | None:
    """Return how many elements of `array` fit in `byte_count` bytes. Both numbers are compile-time constants."""
    if not isinstance(byte_count, types.IntegerLiteral):
        return None
    lane_count = 8 * byte_count.literal_value // array.dtype.bitwidth

    def generate_code(context: BaseContext, *_: object) -> Value:
        return context.get_constant(types.intp, lane_count)

    return types.literal(lane_count)(array, byte_count), generate_code


@intrinsic(prefer_literal=True)
def zeros(_: Context, like: types.Array, lane_count: types.Integer) -> _Intrinsic | None:
    """Return a vector of zeros with the dtype of the array `like`. `lane_count` must be a compile-time constant."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    result_type = Vector(like.dtype, lane_count.literal_value)

    def generate_code(context: BaseContext, *_: object) -> Value:
        return context.get_value_type(result_type)(None)

    return result_type(like, lane_count), generate_code


@intrinsic
def transpose_8x8(
    _: Context, source: types.Array, row: types.Integer, column: types.Integer, target: types.Array
) -> _Intrinsic | None:
    """Set target[column : column + 8, row : row + 8] = source[row : row + 8, column : column + 8].T."""
    if source.dtype != target.dtype:
        return None

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> None:
        source_array, row_index, column_index, target_array = arguments
        llvm_type = context.get_value_type(Vector(source.dtype, 8))

        def emit_row_pointers(array_type: types.Array, array: Value, top: Value, left: Value) -> list[Value]:
            """Emit the addresses of array[top : top + 8, left]."""
            width = builder.extract_value(context.make_array(array_type)(context, builder, array).shape, 1)
            pointers = []
            for i in range(8):
                start = builder.add(builder.mul(builder.add(top, top.type(i)), width), left)
                pointers.append(_emit_pointer(context, builder, array_type, array, start, llvm_type))
            return pointers

        source_pointers = emit_row_pointers(source, source_array, row_index, column_index)
        tile = [builder.load(pointer, align=1) for pointer in source_pointers]
        for bit in (1, 2, 4):  # each round swaps one bit of the row index with that bit of the column index
            lanes = [8 + lane - bit if lane & bit else lane for lane in range(8)]
            mask_if_clear = ir.VectorType(_INT32, 8)(lanes)
            mask_if_set = ir.VectorType(_INT32, 8)([lane + bit for lane in lanes])
            tile = [
                builder.shuffle_vector(tile[i & ~bit], tile[i | bit], mask_if_set if i & bit else mask_if_clear)
                for i in range(8)
            ]
        target_pointers = emit_row_pointers(target, target_array, column_index, row_index)
        for tile_row, pointer in zip(tile, target_pointers, strict=True):
            builder.store(tile_row, pointer, align=1)

    return types.void(source, types.intp, types.intp, target), generate_code


def maximum(left: Vector, right: Vector | float) -> Vector:
    """Return the element-wise maximum of `left` and `right`. A lane in which either is NaN gets `right`."""
    raise NotImplementedError("simd.maximum can only be called from a compiled kernel")


def minimum(left: Vector, right: Vector | float) -> Vector:
    """Return the element-wise minimum of `left` and `right`. A lane in which either is NaN gets `right`."""
    raise NotImplementedError("simd.minimum can only be called from a compiled kernel")


def _register_binary_operation(operation: Callable[..., Any], emit: _BinaryEmitter) -> None:
    """Overload operation(float vector, vector or scalar) in kernels with the element-wise code that `emit` emits."""

    @intrinsic
    def apply_operation(_: Context, left: Vector, right: types.Type) -> _Intrinsic:
        def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
            return emit(builder, arguments[0], _emit_vector_operand(context, builder, arguments[1], right, left))

        return left(left, right), generate_code

    # Numba requires the selector and the implementation to have identical signatures, so neither has annotations.
    overload(operation)(lambda a, b: (lambda a, b: apply_operation(a, b)) if isinstance(a, Vector) else None)


_register_binary_operation(operator.add, _emit_add)
_register_binary_operation(operator.sub, _emit_subtract)
_register_binary_operation(operator.mul, _emit_multiply)
_register_binary_operation(maximum, _emit_maximum)
_register_binary_operation(minimum, _emit_minimum)


def _create_reduction(emit: _BinaryEmitter) -> Callable[..., Any]:
    """Return an intrinsic that reduces a vector to a scalar, by repeatedly combining its two halves with `emit`."""

    @intrinsic
    def reduce_lanes(_: Context, vector: Vector) -> _Intrinsic:
        def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
            partial = arguments[0]
            while half := partial.type.count // 2:
                lower_half = _emit_shuffle(builder, partial, range(half))
                upper_half = _emit_shuffle(builder, partial, range(half, 2 * half))
                partial = emit(builder, lower_half, upper_half)
            return builder.extract_element(partial, _INT32(0))

        return vector.dtype(vector), generate_code

    return reduce_lanes


reduce_max = _create_reduction(_emit_maximum)
reduce_sum = _create_reduction(_emit_add)


@intrinsic
def sqrt(_: Context, vector: Vector) -> _Intrinsic:
    """Return the element-wise square root of `vector`."""

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
        return _emit_llvm_call(builder, "sqrt", vector, arguments[0])

    return vector(vector), generate_code


@intrinsic
def copysign(_: Context, magnitudes: Vector, signs: Vector) -> _Intrinsic:
    """Return `magnitudes` with the sign of the corresponding lane of `signs`."""

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
        return _emit_llvm_call(builder, "copysign", magnitudes, *arguments)

    return magnitudes(magnitudes, signs), generate_code


@intrinsic
def round_to_int16(_: Context, vector: Vector) -> _Intrinsic:
    """Round each lane of `vector` to the nearest integer, and return them as int16."""
    result_type = Vector(types.int16, vector.lane_count)

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
        rounded = _emit_llvm_call(builder, "rint", vector, arguments[0])
        integers = builder.fptosi(rounded, ir.VectorType(_INT32, vector.lane_count))
        return builder.trunc(integers, context.get_value_type(result_type))

    return result_type(vector), generate_code


@intrinsic
def convert_to_float(_: Context, vector: Vector) -> _Intrinsic:
    """Convert an int32 `vector` to float32. A floating-point `vector` is returned unchanged."""
    result_type = Vector(types.float32, vector.lane_count) if vector.dtype == types.int32 else vector

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
        if result_type == vector:
            return arguments[0]
        return builder.sitofp(arguments[0], context.get_value_type(result_type))

    return result_type(vector), generate_code


@intrinsic
def mask_greater_equal(_: Context, vector: Vector, bound: types.Type) -> _Intrinsic:
    """Return a uint64 whose bit i is set if vector[i] >= bound. `vector` has 64 lanes; `bound` may be a vector too."""

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
        bounds = _emit_vector_operand(context, builder, arguments[1], bound, vector)
        return builder.bitcast(builder.fcmp_ordered(">=", arguments[0], bounds), ir.IntType(64))

    return types.uint64(Vector(vector.dtype, 64), bound), generate_code


@intrinsic
def compute_truncated_exp(_: Context, vector: Vector, lower_bound: types.Type) -> _Intrinsic:
    """Return eˣ for each lane x of `vector`, or 0 where x < `lower_bound` or x is NaN. x must be at most about zero.

    With x·log₂e = n + f for an integer n, eˣ = 2ⁿ·Σ_i (f·log 2)ⁱ / i!.
    """
    bit_width = vector.dtype.bitwidth
    mantissa_bits, degree = {32: (23, 6), 64: (52, 12)}[bit_width]

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
        x = arguments[0]
        integer_type = ir.VectorType(ir.IntType(bit_width), vector.lane_count)
        base2_exponent = builder.fmul(x, x.type(math.log2(math.e)))
        integer_part = _emit_llvm_call(builder, "rint", vector, base2_exponent)
        fraction = builder.fsub(base2_exponent, integer_part)

        coefficients = [x.type(math.log(2) ** i / math.factorial(i)) for i in range(degree, -1, -1)]
        series = coefficients[0]
        for coefficient in coefficients[1:]:
            series = _emit_multiply_add(builder, series, fraction, coefficient)

        # Multiply by 2ⁿ by adding n to the exponent field.
        exponent = builder.sext(builder.fptosi(integer_part, ir.VectorType(_INT32, vector.lane_count)), integer_type)
        exponent_bits = builder.shl(exponent, integer_type(mantissa_bits))
        result = builder.bitcast(builder.add(builder.bitcast(series, integer_type), exponent_bits), x.type)
        bounds = _emit_vector_operand(context, builder, arguments[1], lower_bound, vector)
        return builder.select(builder.fcmp_ordered(">=", x, bounds), result, x.type(None))

    return vector(vector, lower_bound), generate_code


@intrinsic
def multiply_accumulate(_: Context, accumulator: Vector, vector: Vector, scalar: types.Number) -> _Intrinsic:
    """Return accumulator + vector·scalar.

    An int32 is treated as a pair of int16, and two pairs are multiplied as a dot product: one instruction with VNNI.
    """
    lane_count = accumulator.lane_count

    def generate_code(context: BaseContext, builder: IRBuilder, _: Signature, arguments: Sequence[Value]) -> Value:
        left = arguments[1]
        right = _emit_broadcast(builder, arguments[2], lane_count)
        if accumulator.dtype != types.int32:
            return _emit_multiply_add(builder, left, right, arguments[0])
        int16_type = ir.VectorType(ir.IntType(16), 2 * lane_count)
        int32_type = ir.VectorType(_INT32, 2 * lane_count)
        widened_left = builder.sext(builder.bitcast(left, int16_type), int32_type)
        widened_right = builder.sext(builder.bitcast(right, int16_type), int32_type)
        products = builder.mul(widened_left, widened_right)
        even_products = _emit_shuffle(builder, products, range(0, 2 * lane_count, 2))
        odd_products = _emit_shuffle(builder, products, range(1, 2 * lane_count, 2))
        return builder.add(arguments[0], builder.add(even_products, odd_products))

    return accumulator(accumulator, accumulator, accumulator.dtype), generate_code
