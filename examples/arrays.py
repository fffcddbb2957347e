"""What the examples share: their arrays go to the GPU if PyTorch or CuPy has one, and else stay in NumPy."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np

if find_spec("torch") and import_module("torch").cuda.is_available():
    TARGET, upload, download = None, lambda x: import_module("torch").tensor(x).cuda(), lambda x: x.cpu().numpy()
elif find_spec("cupy") and import_module("cupy").is_available():
    TARGET, upload, download = None, import_module("cupy").asarray, import_module("cupy").asnumpy
else:
    TARGET, upload, download = "host", np.asarray, np.asarray

_generator = np.random.default_rng(0)


def random(*shape, dtype=np.float16):
    return _generator.standard_normal(shape).astype(dtype)


def windows(x, taps, padding):
    """The filter's view of an NHWC image from each output pixel, as (N, H, W, C, Y, X) in float64."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), axis=(1, 2))


def report(instance, result, expected, tolerance=1e-3):
    """Print the kernels and their error. The default tolerance is about one unit in fp16's last place."""
    result = result if isinstance(result, np.ndarray) else download(result)
    error = np.abs(result - expected).max() / np.abs(expected).max()
    print(f"{' then '.join(instance.kernel_names())}\n  on {instance.target}: {error:.1e} from float64")
    if not error <= tolerance:
        raise SystemExit("The result is wrong.")
