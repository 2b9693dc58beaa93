"""Benchmarks against the fastest alternative. Each module runs as `python -m benchmarks.NAME`."""
