"""The mean and the variance of a result: `kernel_src/statistics/`."""
