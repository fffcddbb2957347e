"""A decoder's step: upsample by 2, pad by replication, convolve, and give the next group norm its statistics."""

import numpy as np
from arrays import TARGET, random, report, upload, windows

from ckbuilder import ConvolutionBuilder, ProblemDescriptor

x, w = random(2, 8, 8, 32), random(16, 3, 3, 32)
problem = ProblemDescriptor(layout="NHWC", dtype="fp16", upsample=2, padding=1, padding_mode="replicate", statistics=4)
instance = ConvolutionBuilder(problem, TARGET).build()
y, mean, variance = instance.run(upload(x), upload(w))

image = np.pad(x.repeat(2, 1).repeat(2, 2), [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
expected = np.einsum("nhwcyx,kyxc->nhwk", windows(image, 3, 0), w)
report(instance, y, expected)
report(instance, variance, expected.reshape(2, -1, 4, 4).var((1, 3)))
