"""The steps of an expert layer around its grouped GEMMs: `kernel_src/experts/`."""
