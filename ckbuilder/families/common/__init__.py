"""What the kernels' planners share: cost terms, MMA selection, the tile scheduler and split-K."""
