"""The processor that a kernel is compiled for."""

from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Processor:
    """A compilation target: LLVM's CPU name and its feature string, such as "+avx,+avx2,-avx512f"."""

    name: str
    features: str

    def has_feature(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has_feature("avx512f") else 32 if self.has_feature("avx") else 16

    @cached_property
    def register_count(self) -> int:
        return 32 if self.has_feature("avx512f") or self.has_feature("neon") else 16


@cache
def get_host_processor() -> Processor:
    return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
