"""Other libraries' GPU arrays, with the real CuPy-ROCm wheel over the stand-in runtime: `foreign_scenarios.py NAME`.

The stand-in runs a kernel at once, so these check what the runtime is told. `test_foreign_gpu.py` has the real races.
"""

import gc
import sys
import threading
import warnings
import weakref
from types import SimpleNamespace

import cupy as cp
import numpy as np

import ckbuilder
from backends.hip_scenarios import assert_equal, exact, halves, refusal, runtime
from ckbuilder.backends import library_of

WAIT_SECONDS = 30

problem = ckbuilder.GroupedGemmDescriptor(layout="RCR", dtype="fp16", epilogue="acc + bias")
instance = ckbuilder.ConvolutionBuilder(problem).build()
A, B, BIAS, ENDS = halves(8, 16), halves(1, 8, 16), halves(8), cp.asarray(np.int32([8]))
EXPECTED = exact(A) @ exact(B)[0].T + exact(BIAS)


class ByDlpack:
    """Notes the streams that it is told, and the device that is current meanwhile."""

    def __init__(self, array, versioned=True):
        self.array, self.versioned, self.told = array, versioned, []
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, *, stream=None, max_version=None, **others):
        self.told.append(stream)
        self.current_device = cp.cuda.Device().id
        return self.array.__dlpack__(stream=-1, max_version=max_version if self.versioned else None)


class ByInterface:
    def __init__(self, array, stream=None, read_only=False, **fields):
        self.array = array
        fields = {"stream": stream, "data": (array.data.ptr, read_only), **fields}
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | fields


def run_packed(a=A, b=B, bias=BIAS, offsets=ENDS, **keywords):
    return instance.run(a, b, bias=bias, offsets=offsets, **keywords)


def every_argument():
    return {"a": A, "b": B, "bias": BIAS, "offsets": ENDS, "out": halves(8, 8), "workspace": cp.empty(4096, np.uint8)}


def ordering():
    ours, theirs = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    for name in every_argument():
        arguments = every_argument()
        array, out = arguments[name], arguments["out"]
        arguments[name] = producer = ByDlpack(array)
        assert run_packed(**arguments, stream=ours) is arguments["out"]
        with theirs:
            run_packed(**arguments)
        run_packed(**arguments)
        assert producer.told == [ours.ptr, theirs.ptr, 0], name
        assert_equal(out, EXPECTED)

        # Each wait is (the stream that waits, the stream that it waits for, the launches so far).
        for named, handle in [(theirs.ptr, theirs.ptr), (1, 0), (ours.ptr, None), (None, None)]:
            runtime.launches.clear()
            runtime.waits.clear()
            run_packed(**arguments | {name: ByInterface(array, named)}, stream=ours)
            assert runtime.waits == ([] if handle is None else [(ours.ptr, handle, 0), (handle, ours.ptr, 1)]), name

    a, b, out = ByDlpack(A), ByInterface(B[0], theirs.ptr), [ByDlpack(halves(8, 8))]
    runtime.waits.clear()
    assert instance.run([a], [b], bias=BIAS, out=out, stream=ours) is out
    assert a.told == out[0].told == [ours.ptr]
    assert [wait[:2] for wait in runtime.waits] == [(ours.ptr, theirs.ptr), (theirs.ptr, ours.ptr)]
    assert_equal(out[0].array, EXPECTED)

    with cp.cuda.Device(1):
        far = halves(8, 16)
    for foreign in (ByInterface(far), ByDlpack(far)):
        assert "b[0]: expected an array on hip:0" in refusal(lambda b: instance.run([A], [b], bias=BIAS), foreign)
    assert (foreign.current_device, cp.cuda.Device().id) == (1, 0)
    for fields, words in [
        ({"mask": A}, "masked"),
        ({"typestr": ">f2"}, "byte-swapped"),
        ({"strides": (2,)}, "strides (2,)"),
        ({"data": (0, False)}, "at 0x0"),
        ({"stream": "main"}, "could not view"),
    ]:
        assert words in refusal(run_packed, ByInterface(A, **fields))
    assert instance.run([ByInterface(halves(0, 16))], [B[0]], bias=BIAS)[0].shape == (0, 8)


def lifetime():
    busy, idle = cp.cuda.Stream(), cp.cuda.Stream()

    def run_on_temporary(wrap, stream):
        temporary, freed = wrap(cp.asarray(A.get())), threading.Event()
        weakref.finalize(temporary.array, freed.set)
        assert_equal(run_packed(temporary, stream=stream), EXPECTED)
        return freed

    for wrap in (ByDlpack, ByInterface):
        with runtime.backlog(busy):
            behind_backlog = [run_on_temporary(wrap, busy) for _ in range(3)]
            assert run_on_temporary(wrap, idle).wait(WAIT_SECONDS), "a backlog on one stream holds up no other"
            gc.collect()
            assert not any(freed.is_set() for freed in behind_backlog)
        assert all(freed.wait(WAIT_SECONDS) for freed in behind_backlog), "they go with no further call"


def read_only():
    class JaxArray(ByDlpack):
        pass

    sys.modules["jax"] = SimpleNamespace(Array=JaxArray)

    def says_read_only_beside_dlpack(array):
        both = ByDlpack(array, versioned=False)
        both.__cuda_array_interface__ = ByInterface(array, read_only=True).__cuda_array_interface__
        return both

    writable = [ByDlpack, ByInterface, lambda array: ByDlpack(array, versioned=False)]
    frozen = [
        lambda array: ByInterface(array, read_only=True),
        lambda array: JaxArray(array, versioned=False),
        says_read_only_beside_dlpack,
    ]
    for name in ("out", "workspace"):
        for wrap in writable:
            arguments = every_argument()
            run_packed(**arguments | {name: wrap(arguments[name])})
            assert_equal(arguments["out"], EXPECTED)
        runtime.launches.clear()
        for wrap in frozen:
            keywords = {name: wrap(every_argument()[name])}
            assert refusal(lambda each: run_packed(**each), keywords).startswith(f"{name}: expected a writable array")
        assert not runtime.launches
    for wrap in frozen:
        assert_equal(run_packed(wrap(A)), EXPECTED)


def capture():
    ours, theirs = cp.cuda.Stream(), cp.cuda.Stream()
    a, b = ByDlpack(cp.asarray(A.get())), ByInterface(cp.asarray(B.get()), theirs.ptr)
    with runtime.capture(ours) as replay:
        result = run_packed(a, b, stream=ours)
    assert a.told == [-1] and not runtime.waits
    arrays = [weakref.ref(a.array), weakref.ref(b.array)]
    del a, b
    gc.collect()
    assert all(array() is not None for array in arrays)
    replay()
    assert_equal(result, EXPECTED)


def cupy_13():
    """Its streams have no `__cuda_stream__`, and its `Stream` has no `from_external`."""
    warnings.simplefilter("ignore", DeprecationWarning)
    stream = cp.cuda.Stream()
    old_module = SimpleNamespace(**vars(cp.cuda) | {"Stream": SimpleNamespace(null=cp.cuda.Stream.null)})
    library_of(A, "a")._cupy = SimpleNamespace(ndarray=cp.ndarray, cuda=old_module)
    assert_equal(run_packed(stream=SimpleNamespace(ptr=stream.ptr, wait_event=stream.wait_event)), EXPECTED)
    assert [launch.stream for launch in runtime.launches] == [stream.ptr]
    assert "got Event" in refusal(lambda event: run_packed(stream=event), cp.cuda.Event())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
