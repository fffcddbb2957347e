"""Both gradients of a convolution. The fields describe the forward one in every direction."""

import numpy as np
from arrays import TARGET, random, report, upload, windows

from ckbuilder import ConvolutionBuilder, ProblemDescriptor

x, w, dy = random(2, 28, 28, 64), random(128, 3, 3, 64), random(2, 28, 28, 128)
layer = {"layout": "NHWC", "dtype": "fp16", "input_size": 28, "filter_size": 3, "padding": 1}

data = ConvolutionBuilder(ProblemDescriptor(direction="backward_data", **layer), TARGET).build()
dx = data.run(upload(dy), upload(w))
report(data, dx, np.einsum("nhwkyx,kyxc->nhwc", windows(dy, 3, 1), w[:, ::-1, ::-1], optimize=True))

weight = ConvolutionBuilder(ProblemDescriptor(direction="backward_weight", **layer), TARGET).build()
dw = weight.run(upload(x), upload(dy))
report(weight, dw, np.einsum("nhwcyx,nhwk->kyxc", windows(x, 3, 1), dy, optimize=True))
