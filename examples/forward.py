"""A 3x3 convolution with a bias and ReLU: on matrix cores, and then without them."""

import numpy as np
from arrays import TARGET, random, report, upload, windows

from ckbuilder import ConvolutionBuilder, ProblemDescriptor

x, w, bias = random(2, 28, 28, 64), random(128, 3, 3, 64), random(128)
expected = np.maximum(np.einsum("nhwcyx,kyxc->nhwk", windows(x, 3, 1), w, optimize=True) + bias, 0)

for gemm in ("auto", "dl"):
    problem = ProblemDescriptor(layout="NHWC", dtype="fp16", gemm=gemm, padding=1, epilogue="relu(acc + bias)")
    instance = ConvolutionBuilder(problem, TARGET).build()
    y = instance.run(upload(x), upload(w), bias=upload(bias))
    report(instance, y, expected)
