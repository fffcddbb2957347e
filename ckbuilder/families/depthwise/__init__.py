"""Depthwise convolution, by a sliding window in registers or by Toeplitz matrices on the matrix cores.

`geometry.py` and `base.py` serve both of those. The `sliding_*.py` files configure `kernel_src/depthwise/sliding.hpp`,
and `banded.py` configures `kernel_src/depthwise/banded.hpp`. The `causal_*.py` files configure
`kernel_src/depthwise/causal.hpp`, which serves a descriptor of its own.
"""
