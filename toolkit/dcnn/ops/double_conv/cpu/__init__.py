"""CPU kernels for double convolution. Each is a Python function that emits vector code for one layer.

In every kernel, feature maps are (batch, height, width, channels) and meta filters (filters, taps, channels).
"""
