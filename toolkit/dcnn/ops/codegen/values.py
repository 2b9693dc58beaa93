"""Scalars, vectors and pointers whose operators emit LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

current_builder: ContextVar[ir.IRBuilder] = ContextVar("current_builder")
has_bfloat_instructions: ContextVar[bool] = ContextVar("has_bfloat_instructions")

INDEX_TYPE = ir.IntType(64)
ELEMENT_TYPES = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.bfloat16: ir.IntType(16),  # Only stored and moved; arithmetic is in float32.
    torch.int64: INDEX_TYPE,
    torch.int32: ir.IntType(32),
    torch.uint8: ir.IntType(8),
}


class _BFloatType(ir.Type):
    """LLVM's bfloat type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT_TYPE = _BFloatType()


def _make_operator(instruction: str, *leading_args: str) -> Callable[[Value, Any], Value]:
    def emit_instruction(self: Value, other: Value | int) -> Value:
        emit = getattr(current_builder.get(), instruction)
        return Value(emit(*leading_args, self.llvm, self.coerce(other).llvm))

    return emit_instruction


@dataclass(frozen=True, eq=False)
class Value:
    """An index, a condition or a vector whose content is known only when the kernel runs."""

    llvm: Any

    __mul__ = __rmul__ = _make_operator("mul")
    __sub__ = _make_operator("sub")
    __floordiv__ = _make_operator("udiv")  # Kernels never divide a negative number.
    __mod__ = _make_operator("urem")
    __and__ = _make_operator("and_")
    __lt__ = _make_operator("icmp_signed", "<")
    __ge__ = _make_operator("icmp_signed", ">=")
    equals = _make_operator("icmp_signed", "==")

    def __add__(self, other: Value | int) -> Value:
        is_float = isinstance(getattr(self.llvm.type, "element", None), ir.FloatType | ir.DoubleType)
        return _make_operator("fadd" if is_float else "add")(self, other)

    __radd__ = __add__

    def __bool__(self) -> bool:
        raise TypeError("A Value has no truth value at compile time. Use emit_if() or where().")

    def __len__(self) -> int:
        return self.llvm.type.count

    def __getitem__(self, lanes: slice) -> Value:
        return self.shuffle_lanes(range(len(self))[lanes])

    def coerce(self, other: Value | int) -> Value:
        """Return `other` as a Value. An integer becomes a constant of this value's type."""
        return other if isinstance(other, Value) else Value(ir.Constant(self.llvm.type, other))

    def shuffle_lanes(self, lane_indices: Iterable[int], second: Value | int = 0) -> Value:
        """Select `lane_indices` from the concatenation of this vector and `second`."""
        indices = list(lane_indices)
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(indices)), indices)
        return Value(current_builder.get().shuffle_vector(self.llvm, self.coerce(second).llvm, mask))

    def broadcast(self, lane_count: int) -> Value:
        """Return a vector that repeats lane 0 `lane_count` times."""
        return self.shuffle_lanes([0] * lane_count)

    def is_greater_or_nan(self, other: Value) -> Value:
        """Compare lane by lane as torch's max pooling does: `self > other or isnan(self)`."""
        builder = current_builder.get()
        is_nan = builder.fcmp_unordered("uno", self.llvm, self.llvm)
        return Value(builder.or_(builder.fcmp_ordered(">", self.llvm, other.llvm), is_nan))


Index = Value | int


def to_index(value: Index) -> Value:
    return value if isinstance(value, Value) else Value(INDEX_TYPE(value))


def full(lane_count: int, fill_value: int, dtype: torch.dtype) -> Value:
    return Value(ir.Constant(ir.VectorType(ELEMENT_TYPES[dtype], lane_count), fill_value))


def where(condition: Value, if_true: Index, if_false: Index) -> Value:
    true_value = to_index(if_true)
    false_value = true_value.coerce(if_false)
    return Value(current_builder.get().select(condition.llvm, true_value.llvm, false_value.llvm))


def minimum(a: Index, b: Index) -> Value:
    return where(to_index(a) < b, a, b)


def maximum(a: Index, b: Index) -> Value:
    return where(to_index(a) < b, b, a)


def reduce_argmax(values: Sequence[Value], indices: Sequence[int]) -> tuple[Value, Value]:
    """Return each lane's maximum over `values` and its entry of `indices` (uint8). Ties select the first."""
    if len(values) == 1:
        return values[0], full(len(values[0]), indices[0], torch.uint8)
    half = len(values) // 2
    left_max, left_index = reduce_argmax(values[:half], indices[:half])
    right_max, right_index = reduce_argmax(values[half:], indices[half:])
    selects_right = right_max.is_greater_or_nan(left_max)
    return where(selects_right, right_max, left_max), where(selects_right, right_index, left_index)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def concatenate(vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    half = ceil_div(len(vectors), 2)
    head, tail = concatenate(vectors[:half]), concatenate(vectors[half:])
    # LLVM shuffles only vectors of equal length.
    padded_tail = tail.shuffle_lanes(min(i, len(tail)) for i in range(len(head)))
    return head.shuffle_lanes(range(len(head) + len(tail)), padded_tail)


def interleave(vectors: Sequence[Value]) -> Value:
    """Transpose `vectors` into one: lane 0 of each, then lane 1 of each, and so on."""
    if len(vectors) > 2 and len(vectors) % 2 == 0:
        vectors = [interleave(vectors[::2]), interleave(vectors[1::2])]
    lane_count = len(vectors[0])
    lane_indices = (i * lane_count + j for j in range(lane_count) for i in range(len(vectors)))
    return concatenate(vectors).shuffle_lanes(lane_indices)


def multiply_add(a: Value, b: Value, accumulator: Value, paired: bool = False) -> Value:
    """Return `total + a * b`. If `paired`, each lane of `a` and `b` holds two bfloat16 factors."""
    if not paired:
        name = f"llvm.fmuladd.v{len(a)}{a.llvm.type.element.intrinsic_name}"
        return _call_intrinsic(name, a.llvm, b.llvm, accumulator.llvm)
    pairs = [current_builder.get().bitcast(factor.llvm, ir.VectorType(BFLOAT_TYPE, 32)) for factor in (a, b)]
    return _call_intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", accumulator.llvm, *pairs)


def _to_bfloat(value: Value) -> Value:
    """Round float32 to the nearest bfloat16, ties to even."""
    builder = current_builder.get()
    if has_bfloat_instructions.get():
        return Value(builder.fptrunc(value.llvm, ir.VectorType(BFLOAT_TYPE, len(value))))
    # Without the instructions, fptrunc calls a runtime-library function that the process may not have loaded.
    bits = Value(builder.bitcast(value.llvm, ir.VectorType(ir.IntType(32), len(value))))
    rounded = (bits + 0x7FFF + (bits // 2**16 & 1)) // 2**16
    is_not_nan = Value(builder.fcmp_ordered("ord", value.llvm, value.llvm))
    result_type = ir.VectorType(ELEMENT_TYPES[torch.bfloat16], len(value))
    return Value(builder.trunc(where(is_not_nan, rounded, 0x7FC0).llvm, result_type))


def _call_intrinsic(name: str, *operands: Any, result_type: ir.Type | None = None) -> Value:
    builder = current_builder.get()
    signature = ir.FunctionType(result_type or operands[0].type, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder.call(function, operands))


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of elements of `dtype`. Loads widen bfloat16 to float32, and stores narrow as needed."""

    address: Value
    dtype: torch.dtype

    def __add__(self, offset: Index) -> Pointer:
        address = current_builder.get().gep(
            self.address.llvm, [to_index(offset).llvm], source_etype=ELEMENT_TYPES[self.dtype]
        )
        return Pointer(Value(address), self.dtype)

    def view(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.address, dtype)

    def load_index(self) -> Value:
        """Load one unsigned integer and zero-extend it to an index."""
        builder = current_builder.get()
        return Value(builder.zext(builder.load(self.address.llvm, typ=ELEMENT_TYPES[self.dtype]), INDEX_TYPE))

    def load_raw(self, lane_count: int) -> Value:
        """Load `lane_count` elements without widening them."""
        vector_type = ir.VectorType(ELEMENT_TYPES[self.dtype], lane_count)
        return Value(current_builder.get().load(self.address.llvm, typ=vector_type, align=1))

    def load(self, lane_count: int) -> Value:
        raw = self.load_raw(lane_count)
        if self.dtype != torch.bfloat16:
            return raw
        builder = current_builder.get()
        words = Value(builder.zext(raw.llvm, ir.VectorType(ir.IntType(32), lane_count))) * (1 << 16)
        return Value(builder.bitcast(words.llvm, ir.VectorType(ir.FloatType(), lane_count)))

    def store(self, value: Value) -> None:
        builder, llvm_value, element_type = current_builder.get(), value.llvm, ELEMENT_TYPES[self.dtype]
        if not isinstance(llvm_value.type, ir.VectorType):
            llvm_value = builder.trunc(llvm_value, element_type)
        elif self.dtype == torch.bfloat16 and llvm_value.type.element != element_type:
            llvm_value = _to_bfloat(value).llvm
        builder.store(llvm_value, self.address.llvm, align=1)

    def accumulate(self, value: Value) -> None:
        """Add the vector `value` to the elements in memory."""
        self.store(self.load(len(value)) + value)

    def fill_zeros(self, element_count: Index) -> None:
        byte_count = to_index(element_count * self.dtype.itemsize).llvm
        operands = (
            self.address.llvm,
            ir.IntType(8)(0),
            byte_count,
            ir.IntType(1)(0),
        )  # The last is `volatile`.
        _call_intrinsic("llvm.memset.p0.i64", *operands, result_type=ir.VoidType())

    def prefetch(self) -> None:
        flags = (ir.IntType(32)(flag) for flag in (0, 3, 1))  # Read access, highest locality, data cache.
        _call_intrinsic("llvm.prefetch.p0", self.address.llvm, *flags, result_type=ir.VoidType())
