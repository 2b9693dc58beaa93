"""Double convolution as a function: its definition, the shared-tap algorithm and a kernel for each device."""
