"""Spatial max pooling with kernels for channels-last tensors."""
