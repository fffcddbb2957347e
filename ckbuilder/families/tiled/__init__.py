"""The portable implicit GEMM, with matrix cores (XDL) or dot products (DL): `kernel_src/tiled/`."""
