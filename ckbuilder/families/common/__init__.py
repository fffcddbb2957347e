"""What the kernels' planners share: cost terms, MMA selection, the tile scheduler, split-K and TMA."""
