"""What Hopper's families share: how TMA sees each problem, the configurations of `sm90/gemm.hpp`, and its launch."""
