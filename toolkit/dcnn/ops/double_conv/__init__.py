"""The double convolution operator and its CPU and CUDA kernels."""
