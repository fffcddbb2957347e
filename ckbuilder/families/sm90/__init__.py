"""Hopper's kernel, `kernel_src/sm90/gemm.hpp`, which every `_Wgmma` family runs. docs/hopper.md introduces it.

config.py           a configuration: the tile, the consumers' schedule, and shared memory
convolution.py      how TMA addresses a convolution's arrays, and which of them need a copy
forward.py          forward and backward data as the kernel's GEMM
backward_weight.py  the same for backward weight
grouped_gemm.py     the same for grouped GEMM
plan.py             the generated `Config`, the tensor maps and the launch
family.py, cost.py  selection: enumerate, filter, and rank by the cost model
packing.py          the copies
"""
