"""Direct convolution from a patch in shared memory, for small groups and few channels: `kernel_src/direct/`.

`geometry` states any direction as one GEMM and lays a tile out in shared memory, and `views` finds that tile in the
arrays. `config` adds waves and stages, `search` picks configurations by `cost`, and `plan` generates one.
"""
