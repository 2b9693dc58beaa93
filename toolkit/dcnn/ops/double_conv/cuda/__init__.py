"""GPU algorithms for double convolution. `dcnn.ops.double_conv.autotune` selects one for each pass."""
