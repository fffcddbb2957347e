"""List the kernels for three AMD architectures, and run one's own source on the CPU's model of its lanes."""

import numpy as np
from arrays import random, windows

from ckbuilder import ConvolutionBuilder, ProblemDescriptor

sizes = {"batch": 2, "in_channels": 64, "out_channels": 64, "input_size": 14, "filter_size": 3}
problem = ProblemDescriptor(layout="NHWC", dtype="int8", padding=1, **sizes)
for target in ("gfx906", "gfx942", "gfx1100"):
    print(f"{target}: {ConvolutionBuilder(problem, target).kernel_names()[0]}")

x, w = ((30 * random(*shape)).clip(-128, 127).astype(np.int8) for shape in ((2, 14, 14, 64), (64, 3, 3, 64)))
instance = ConvolutionBuilder(problem, "host:gfx942").build()
np.testing.assert_array_equal(instance.run(x, w), np.einsum("nhwcyx,kyxc->nhwk", windows(x, 3, 1), w, optimize=True))
print(f"{instance.configuration['instruction']}, modelled on the CPU, gives the exact sums")
