"""Control flow for kernels. `for i in emit_for(n)` emits a loop; `for i in range(n)` is unrolled."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from llvmlite import ir

from dcnn.ops.codegen.values import Index, Pointer, Value, ceil_div, current_builder, to_index

CACHE_LINE_BYTES = 64
# Indices of the int64 words that precede a kernel's arguments. `jit.launch_kernel` writes ARENA_ADDRESS and
# reads the last two.
HEADER_FIELDS = NEXT_TASK, NEXT_WORKER, ARENA_ADDRESS, SCRATCH_BYTES, TASK_COUNT = range(5)


class Variable:
    """A value that changes between loop iterations. LLVM promotes it to a register."""

    def __init__(self, initial_value: Index) -> None:
        builder = current_builder.get()
        with builder.goto_entry_block():
            self._stack_slot = builder.alloca(to_index(initial_value).llvm.type)
        self.set(initial_value)

    def get(self) -> Value:
        return Value(current_builder.get().load(self._stack_slot))

    def set(self, value: Index) -> None:
        current_builder.get().store(to_index(value).llvm, self._stack_slot)


def emit_if(condition: Value) -> AbstractContextManager:
    return current_builder.get().if_then(condition.llvm)


def emit_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = current_builder.get()
    condition_block, body_block, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(condition_block)
    builder.position_at_end(condition_block)
    builder.cbranch(condition().llvm, body_block, exit_block)
    builder.position_at_end(body_block)
    yield
    builder.branch(condition_block)
    builder.position_at_end(exit_block)


def emit_for(stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Value]:
    counter = Variable(start)
    for _ in emit_while(lambda: counter.get() < stop):
        yield counter.get()
        counter.set(counter.get() + step)


class Worker:
    """One of the threads that run a kernel. It allocates all its scratch memory, then iterates over tasks."""

    def __init__(self, header: Pointer) -> None:
        self._header = header
        self._arena_address = (header + ARENA_ADDRESS).load_index()
        worker_index = self._fetch_and_increment(NEXT_WORKER)
        self._scratch_address = self._arena_address + worker_index * (header + SCRATCH_BYTES).load_index()
        self._allocated_bytes = to_index(0)

    def allocate_scratch(self, dtype: torch.dtype, element_count: Index) -> Pointer:
        """Reserve thread-private memory, which is zeroed before the first task."""
        pointer = to_pointer(self._scratch_address + self._allocated_bytes, dtype)
        self._allocated_bytes += ceil_div(element_count * dtype.itemsize, CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return pointer

    def iter_tasks(self, task_count: Index) -> Iterator[Value]:
        """Loop over the task indices that this worker claims from the shared counter.

        With a null arena, the kernel instead writes SCRATCH_BYTES and TASK_COUNT to the header and returns.
        """
        with emit_if(self._arena_address.equals(0)):
            (self._header + SCRATCH_BYTES).store(self._allocated_bytes)
            (self._header + TASK_COUNT).store(to_index(task_count))
            current_builder.get().ret_void()
        to_pointer(self._scratch_address, torch.uint8).fill_zeros(self._allocated_bytes)
        task = Variable(self._fetch_and_increment(NEXT_TASK))
        for _ in emit_while(lambda: task.get() < task_count):
            yield task.get()
            task.set(self._fetch_and_increment(NEXT_TASK))

    def _fetch_and_increment(self, header_field: int) -> Value:
        address = (self._header + header_field).address.llvm
        return Value(current_builder.get().atomic_rmw("add", address, to_index(1).llvm, "monotonic"))


def to_pointer(address: Value, dtype: torch.dtype) -> Pointer:
    return Pointer(Value(current_builder.get().inttoptr(address.llvm, ir.PointerType())), dtype)
