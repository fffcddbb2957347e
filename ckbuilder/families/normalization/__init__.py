"""Norms, and the statistics of a convolution's result: `kernel_src/normalization/`."""
