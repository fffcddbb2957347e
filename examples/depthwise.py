"""A 7x7 depthwise convolution: as many groups as channels."""

import numpy as np
from arrays import TARGET, random, report, upload, windows

from ckbuilder import ConvolutionBuilder, ProblemDescriptor

x, w = random(2, 14, 14, 96), random(96, 7, 7, 1)
problem = ProblemDescriptor(layout="NHWC", dtype="fp16", groups=96, padding="same")
instance = ConvolutionBuilder(problem, TARGET).build()
report(instance, instance.run(upload(x), upload(w)), np.einsum("nhwcyx,cyx->nhwc", windows(x, 7, 3), w[..., 0]))
