"""Gathered sums: column to image, image to column and the split-K reduction: `kernel_src/gather/`."""
