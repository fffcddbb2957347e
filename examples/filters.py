"""Filtering an image and a signal, as scipy.ndimage and scipy.signal do. Each is one channel of a batch of one."""

import numpy as np
from arrays import TARGET, random, report, upload
from numpy.lib.stride_tricks import sliding_window_view

from ckbuilder import ConvolutionBuilder, ProblemDescriptor

# This is ndimage.correlate(image, taps, mode="mirror"). Its "nearest" is "replicate" here, and its "wrap" "circular".
image, taps = random(120, 200, dtype=np.float32), random(15, 15, dtype=np.float32)
problem = ProblemDescriptor(layout="NCHW", dtype="fp32", padding="same", padding_mode="reflect")
instance = ConvolutionBuilder(problem, TARGET).build()
filtered = instance.run(upload(image)[None, None], upload(taps)[None, None])[0, 0]
windows = sliding_window_view(np.pad(image.astype(np.float64), 7, "reflect"), taps.shape)
report(instance, filtered, np.einsum("hwyx,yx->hw", windows, taps), tolerance=1e-5)

# This is signal.lfilter(taps, 1, signal): an FIR filter is padded at the start, and its taps are flipped.
signal, taps = random(20_000, dtype=np.float32), random(255, dtype=np.float32)
instance = ConvolutionBuilder(ProblemDescriptor(layout="NCW", dtype="fp32", padding=[254, 0]), TARGET).build()
filtered = instance.run(upload(signal)[None, None], upload(taps[::-1].copy())[None, None])[0, 0]
report(instance, filtered, np.convolve(signal.astype(np.float64), taps)[: len(signal)], tolerance=1e-5)
