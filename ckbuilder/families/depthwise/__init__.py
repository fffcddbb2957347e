"""Depthwise convolution, with a sliding window or on matrix cores: `kernel_src/depthwise/`."""
