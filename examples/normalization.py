"""A group norm with its SiLU in one pass, and the gradient of its bias."""

import numpy as np
from arrays import TARGET, random, report, upload

from ckbuilder import ConvolutionBuilder, NormalizationDescriptor

x, dy, gamma, beta = random(2, 8, 8, 32), random(2, 8, 8, 32), random(32), random(32)
affine = {"gamma": upload(gamma), "beta": upload(beta)}
problem = NormalizationDescriptor(
    kind="group", groups=4, layout="NHWC", dtype="fp16", epilogue="silu(acc * gamma + beta)"
)
forward = ConvolutionBuilder(problem, TARGET).build()
y, mean, variance = forward.run(upload(x), **affine)

backward = ConvolutionBuilder(
    problem.model_copy(update={"direction": "backward", "gradients": ["beta"]}), TARGET
).build()
dx, dbeta = backward.run(upload(dy), upload(x), mean, variance, **affine)

groups = x.astype(np.float64).reshape(2, -1, 4, 8)
acc = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
z = acc.reshape(x.shape) * gamma + beta
sigmoid = 1 / (1 + np.exp(-z))
report(forward, y, z * sigmoid)
report(backward, dbeta, (dy * sigmoid * (1 + z * (1 - sigmoid))).sum((0, 1, 2)))
