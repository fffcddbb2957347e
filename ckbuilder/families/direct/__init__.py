"""Direct convolution from a patch in shared memory, for small groups and few channels: `kernel_src/direct/`."""
