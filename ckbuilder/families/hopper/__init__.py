"""What Hopper's families share: how TMA sees each problem, the configurations of `hopper_gemm.hpp`, and its launch."""
