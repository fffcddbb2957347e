"""Depthwise convolution: by a sliding window, by Toeplitz matrices on the matrix cores, or by register blocking.

`geometry.py` and `base.py` serve them all. The `sliding_*.py` files, `banded.py`, `banded_strips.py` and `blocked.py`
configure the headers of those names in `kernel_src/depthwise`. The `causal_*.py` files configure `causal.hpp`, which
serves a descriptor of its own.
"""
