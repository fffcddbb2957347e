"""Filtering an image and a signal, as scipy.ndimage and scipy.signal do. Each is one channel of a batch of one.

With CuPy and a GPU, it goes on to time large ones beside cupyx.scipy.
"""

from importlib import import_module
from importlib.util import find_spec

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


def time_beside_cupyx():
    import cupy as cp
    from cupyx.profiler import benchmark
    from cupyx.scipy import ndimage
    from cupyx.scipy.signal import correlate

    def compare(problem, theirs, shape, all_taps):
        instance, x = ConvolutionBuilder(problem).build(), cp.asarray(random(*shape, dtype=np.float32))

        def ours(x, w):
            return instance.run(x[None, None], w[None, None])[0, 0]

        for taps in all_taps:
            w = cp.asarray(random(*[taps] * x.ndim, dtype=np.float32))
            expected = theirs(x, w)
            if not cp.abs(ours(x, w) - expected).max() <= 1e-4 * cp.abs(expected).max():
                raise SystemExit("The result is not that of cupyx.")
            own, other = (1e6 * benchmark(each, (x, w), n_repeat=20).gpu_times.min() for each in (ours, theirs))
            print(f"{shape} with taps {w.shape}: {own:.0f} us, and cupyx {other:.0f} us; speed-up {other / own:.1f}")

    mirrored = ProblemDescriptor(layout="NCHW", dtype="fp32", padding="same", padding_mode="reflect")
    compare(mirrored, lambda x, w: ndimage.correlate(x, w, mode="mirror"), (4096, 4096), (3, 5, 9, 15, 31))
    valid = ProblemDescriptor(layout="NCW", dtype="fp32")
    compare(valid, lambda x, w: correlate(x, w, "valid", "direct"), (2**24,), (15, 63, 255, 1023))


if find_spec("cupy") and import_module("cupy").is_available():
    time_beside_cupyx()
