"""An embedded language that emits LLVM IR for the CPU kernels, and its just-in-time compiler."""
