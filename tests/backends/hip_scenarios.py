"""What `test_hip.py` runs with the real CuPy-ROCm wheel over the stand-in runtime: `hip_scenarios.py NAME`.

CuPy's own kernels cannot run there, so the scenarios only allocate, copy and take views.
"""

import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ckbuilder
from backends import standin, tiny
from ckbuilder.backends import Array, current_device, hip, library_of, stream_handle
from ckbuilder.elements import Element
from ckbuilder.errors import CkBuilderError
from ckbuilder.kernel import GRID_ROW

runtime = standin.Runtime()
random = np.random.default_rng(0)


def halves(*shape):
    """Small whole numbers, whose products and sums are exact."""
    return cp.asarray(random.integers(-2, 3, shape).astype(np.float16))


def exact(array):
    return array.get().astype(np.float64)


def windows(x):
    """The 3x3 windows of a padded NHWC image, as (N, H, W, C, Y, X)."""
    return sliding_window_view(np.pad(exact(x), [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), axis=(1, 2))


def assert_equal(result, expected):
    assert isinstance(result, cp.ndarray)
    np.testing.assert_array_equal(result.get(), expected.astype(np.float16), strict=True)


def refusal(function, *arguments):
    try:
        function(*arguments)
    except CkBuilderError as error:
        return str(error)
    raise AssertionError("it was not refused")


def arrays():
    library, gpu = library_of(halves(1), "x"), current_device()
    assert (str(gpu), gpu.target.name, gpu.target.multiprocessors) == ("hip:0", "gfx942:sramecc+:xnack-", 228)
    for element in Element:
        for device in (gpu, hip.device(1)):
            array = library.allocator((2, 3, 5), element, device)()
            assert library.describe(array, "x", element.value) == Array((2, 3, 5), (15, 5, 1), element, device, True)
            assert library.buffer(array, "x") == (array.data.ptr, 30 * element.bytes, device)
    base = halves(4, 6)
    assert library.describe(base[::-1, 1::2], "x").strides == (-6, 2)
    assert library.inspect(base[::-1, 1::2])[0] == base.data.ptr + 2 * 19
    assert "could not allocate" in refusal(library.allocator((1 << 40,), Element.FP32, gpu))
    assert "got int64" in refusal(library.describe, cp.empty(3, np.int64), "x")

    stream, current = cp.cuda.Stream(), library.current_stream(gpu)
    with library.on_stream(stream_handle(stream, "stream"), gpu):
        assert current() == stream.ptr
        with library.on_stream(0, gpu):
            assert current() == 0
    assert current() == 0


def launches():
    for index in (0, 1):
        with cp.cuda.Device(index):
            out, stream, gpu = cp.zeros(2 * GRID_ROW, np.int32), cp.cuda.Stream(), current_device()
        function = gpu.load(tiny.kernel(), gpu.target)  # Device 0 is current from here on.
        function.launch(0, tiny.pack(out.data.ptr), 0)
        function.launch(GRID_ROW + 1, tiny.pack(out.data.ptr, 2), 0)
        ThreadPoolExecutor().submit(function.launch, 3, tiny.pack(out.data.ptr, 5), stream.ptr).result()
        assert runtime.launches == [("tiny", (GRID_ROW, 2, 1), 0, index), ("tiny", (3, 1, 1), stream.ptr, index)]
        assert out.get()[[0, 2, 3, -1]].tolist() == [7, 7, 2, 2]
        assert cp.cuda.Device().id == 0
        runtime.launches.clear()
    assert "hipModuleLaunchKernel failed on hip:1" in refusal(function.launch, 1, tiny.pack(0), cp.cuda.Stream().ptr)


def readme_example():
    """On an MI300's architecture and then on a Radeon's."""
    example = re.search(r"```python\n(.*?)```", (tiny.TESTS.parent / "README.md").read_text(), re.DOTALL)[1]
    for index in (0, 1):
        with cp.cuda.Device(index), cp.cuda.Stream() as stream:
            x, w, b = halves(2, 9, 7, 32), halves(48, 3, 3, 32), halves(48)
            names = {"x": x, "w": w, "b": b}
            exec(example, names)
            assert names["x"] is x, "the example should leave its arrays to the reader"
            sums = np.einsum("nhwcyx,kyxc->nhwk", windows(x), exact(w))
            assert_equal(names["y"], np.maximum(sums + exact(b), 0))
            assert {(launch.stream, launch.device) for launch in runtime.launches} == {(stream.ptr, index)}
        runtime.launches.clear()


def grouped_gemm():
    """The list form, whose table is uploaded: directly, and in a graph that is replayed on new values."""
    instance = ckbuilder.ConvolutionBuilder(ckbuilder.GroupedGemmDescriptor(layout="RCR", dtype="fp16")).build()
    sizes = [(70, 40, 64), (0, 16, 8), (5, 136, 24)]
    a, b = [halves(m, k) for m, _, k in sizes], [halves(n, k) for _, n, k in sizes]

    def check(results):
        for result, left, right in zip(results, a, b, strict=True):
            assert_equal(result, exact(left) @ exact(right).T)

    stream = cp.cuda.Stream()
    check(instance.run(a, b, stream=stream))
    assert [launch.stream for launch in runtime.launches] == [stream.ptr]
    with stream, runtime.capture(stream) as replay:
        results = instance.run(a, b)
    instance.run(a[::-1], b[::-1])
    gc.collect()
    for _ in range(2):
        a[0].set(halves(*a[0].shape).get())
        replay()
        check(results)


def backward_weight():
    """Two stages with a workspace between them, on a device that is not current."""
    problem = ckbuilder.ProblemDescriptor(
        direction="backward_weight",
        layout="NHWC",
        dtype="fp16",
        filter_size=3,
        padding=1,
        implementation={"split_k": 2},
    )
    with cp.cuda.Device(1):
        x, dy = halves(4, 12, 10, 16), halves(4, 12, 10, 24)
    dw = ckbuilder.ConvolutionBuilder(problem).build().run(x, dy)
    assert [launch.device for launch in runtime.launches] == [1, 1]
    assert (dw.device.id, cp.cuda.Device().id) == (1, 0)
    assert_equal(dw, np.einsum("nhwcyx,nhwk->kyxc", windows(x), exact(dy)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
