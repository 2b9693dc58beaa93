"""Compilation of a kernel for one plan, its cache on disk, and its launch on torch's thread pool."""

import ctypes
import logging
import mmap
import threading
from collections.abc import Callable
from functools import cache
from typing import Protocol

import llvmlite
import llvmlite.binding as llvm
import torch
from llvmlite import ir
from torch import Tensor

from dcnn.ops import disk_cache
from dcnn.ops.codegen.control_flow import (
    ARENA_ADDRESS,
    HEADER_FIELDS,
    NEXT_WORKER,
    SCRATCH_BYTES,
    TASK_COUNT,
    Worker,
    to_pointer,
)
from dcnn.ops.codegen.processor import Processor
from dcnn.ops.codegen.values import Pointer, Value, current_builder, has_bfloat_instructions

logger = logging.getLogger(__name__)

Kernel = Callable[..., None]
Signature = tuple[torch.dtype | type | None, ...]

HUGE_PAGE_BYTES = 2 * 1024 * 1024
# The OpenMP runtime's entry point: GOMP_parallel(function, argument, thread_count, flags).
OPENMP_SYMBOL = "GOMP_parallel"
_OPENMP_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)

_llvm_lock = threading.Lock()


class Specialization(Protocol):
    """The compile-time parameters of a kernel: a frozen dataclass, whose repr is part of the cache key."""

    @property
    def processor(self) -> Processor: ...

    def __hash__(self) -> int: ...


def launch_kernel(kernel: Kernel, plan: Specialization, *arguments: Tensor | int | None) -> None:
    """Run `kernel(worker, plan, *arguments)`, passing dense tensors as Pointers and ints as Values."""
    signature = tuple(a.dtype if isinstance(a, Tensor) else None if a is None else int for a in arguments)
    function, _ = _load_kernel(kernel, plan, signature)
    words = [0] * len(HEADER_FIELDS) + [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
    frame = (ctypes.c_int64 * len(words))(*words)
    function(frame)  # With a null arena, this only fills in TASK_COUNT and SCRATCH_BYTES.
    if not frame[TASK_COUNT]:
        return
    run_parallel = _load_openmp()
    thread_count = min(torch.get_num_threads(), frame[TASK_COUNT]) if run_parallel else 1
    arena = _allocate_arena(thread_count * frame[SCRATCH_BYTES])
    frame[ARENA_ADDRESS], frame[NEXT_WORKER] = arena.data_ptr(), 0
    if run_parallel and thread_count > 1:
        run_parallel(function, frame, thread_count, 0)
    else:
        function(frame)


def advise_huge_pages(tensor: Tensor) -> None:
    """Ask the operating system to back a large `tensor` with huge pages, as NumPy does for its arrays."""
    if tensor.nbytes >= 2 * HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        alignment_offset = -tensor.data_ptr() % HUGE_PAGE_BYTES
        address = tensor.data_ptr() + alignment_offset
        byte_count = (tensor.nbytes - alignment_offset) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(byte_count), mmap.MADV_HUGEPAGE)


def _allocate_arena(byte_count: int) -> Tensor:
    """Allocate at least one byte, because a null address selects the kernel's size query."""
    return torch.empty(max(byte_count, 1), dtype=torch.uint8, device="cpu")


@cache
def _load_openmp() -> Callable[..., None] | None:
    """Return the entry point of torch's OpenMP pool. A second pool would compete with it for cores."""
    try:
        return _OPENMP_PROTOTYPE((OPENMP_SYMBOL, ctypes.CDLL(torch._C.__file__)))
    except AttributeError:
        logger.warning(
            "torch %s does not link an OpenMP runtime that exports %s, so dcnn's CPU kernels use one thread.",
            torch.__version__,
            OPENMP_SYMBOL,
        )
        return None


@cache
def _load_kernel(
    kernel: Kernel, plan: Specialization, signature: Signature
) -> tuple[Callable[..., None], llvm.ExecutionEngine]:
    """Return the compiled function and the execution engine that owns its memory."""
    versions = llvmlite.__version__, disk_cache.compute_source_digest()
    cache_key = repr((kernel.__module__, kernel.__name__, plan, signature, versions))
    with _llvm_lock:
        target_machine = _create_target_machine(plan.processor)
        object_code = disk_cache.read("cpu", cache_key)
        if object_code is None:
            object_code = _compile_ir(_generate_ir(kernel, plan, signature), target_machine)
            disk_cache.write("cpu", cache_key, object_code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("kernel")), engine


def _generate_ir(kernel: Kernel, plan: Specialization, signature: Signature) -> str:
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), "kernel")
    current_builder.set(ir.IRBuilder(function.append_basic_block()))
    has_bfloat_instructions.set(plan.processor.has_feature("avx512bf16"))
    frame = Pointer(Value(function.args[0]), torch.int64)
    arguments: list[Pointer | Value | None] = []
    for word_index, argument_type in enumerate(signature, len(HEADER_FIELDS)):
        word = (frame + word_index).load_index()
        value = to_pointer(word, argument_type) if isinstance(argument_type, torch.dtype) else word
        arguments.append(None if argument_type is None else value)
    kernel(Worker(frame), plan, *arguments)
    current_builder.get().ret_void()
    return str(module)


def _compile_ir(ir_text: str, target_machine: llvm.TargetMachine) -> bytes:
    module = llvm.parse_assembly(ir_text)
    module.data_layout = str(target_machine.target_data)
    module.verify()
    # The kernels are already unrolled and vectorized.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False
    pass_builder = llvm.create_pass_builder(target_machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return target_machine.emit_object(module)


def _create_target_machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(processor.name, processor.features, opt=2, jit=True)
