"""Depthwise convolution, by a sliding window in registers or by Toeplitz matrices on the matrix cores.

`geometry.py` and `base.py` serve both kernels. The `sliding_*.py` files configure `kernel_src/depthwise/sliding.hpp`,
and `banded.py` configures `kernel_src/depthwise/banded.hpp`.
"""
