"""Other libraries' arrays on a real GPU. Each race has a backlog, so that a missing wait gives a wrong result."""

import os
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, ProblemDescriptor
from ckbuilder.backends import arrays
from ckbuilder.errors import ArgumentError

pytestmark = pytest.mark.gpu

BACKLOG_CYCLES = 2_000_000_000  # About a second.
X, W = (np.random.default_rng(0).integers(-2, 3, size).astype(np.float32) for size in [(4, 32, 32, 32), (32, 1, 1, 32)])
Y = X.astype(np.float64) @ W.reshape(32, 32).T.astype(np.float64)  # Exact in every type that is used here.


@pytest.fixture(scope="module")
def jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Other test processes share the GPU.
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX built for this GPU")
    return jax


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def stream(torch):
    """PyTorch's streams are non-blocking, so the default stream orders nothing for them."""
    yield torch.cuda.Stream()
    torch.cuda.synchronize()


def build(dtype="fp32", **fields):
    return ConvolutionBuilder(ProblemDescriptor(layout="NHWC", dtype=dtype, **fields)).build()


def backlog(torch, stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BACKLOG_CYCLES)


def values(torch, result):
    torch.cuda.synchronize()
    return (result.get() if hasattr(result, "get") else result.double().cpu().numpy()).astype(np.float64)


def by_interface(tensor, stream=None, read_only=False):
    fields = {"version": 3, "stream": stream and stream.cuda_stream, "data": (tensor.data_ptr(), read_only)}
    return SimpleNamespace(tensor=tensor, __cuda_array_interface__=tensor.__cuda_array_interface__ | fields)


@pytest.mark.parametrize("first_is_jax", [True, False])
@pytest.mark.parametrize("names_stream", [True, False])
def test_a_jax_input_that_is_still_being_computed(jax, torch, stream, first_is_jax, names_stream):
    @jax.jit
    def slowly_scale(array, ones, scale):
        for _ in range(40):  # Unrolled, because JAX may run a loop's control on the host.
            ones = jax.numpy.matmul(ones, ones, precision="highest") / len(ones)
        return array * scale * ones[0, 0]

    instance, ones = build(), jax.numpy.ones((4096, 4096))
    x = jax.numpy.asarray(X) if first_is_jax else torch.tensor(X, device="cuda")
    w, keywords = jax.numpy.asarray(W), {"stream": stream} if names_stream else {}
    raced = 0
    for scale in (
        1.0,
        2.0,
        3.0,
        4.0,
        5.0,
    ):  # The first round compiles. Each has values that no earlier one left behind.
        torch.cuda.synchronize()
        pending = slowly_scale(w, ones, scale)
        with torch.cuda.stream(None if names_stream else stream):
            raced += not pending.is_ready() and scale > 1
            result = instance.run(x, pending, **keywords)
        assert np.array_equal(values(torch, result), Y * scale)
    assert raced, "JAX had always finished, so nothing was tested"


@pytest.mark.parametrize("on_default_stream", [True, False])
def test_a_jax_temporary_outlives_a_backlog(jax, torch, stream, on_default_stream):
    instance, x, w = build(), jax.numpy.asarray(X), jax.numpy.asarray(W)
    stream = torch.cuda.default_stream() if on_default_stream else stream
    keywords = {} if on_default_stream else {"stream": stream}
    for is_warm in (False, True, True):  # Compiling and growing memory pools may synchronise, so they come first.
        result = None
        backlog(torch, stream)
        result = instance.run(x + 0, w, **keywords)
        assert not (is_warm and stream.query()), "the call must not wait for the stream"
        jax.block_until_ready([x + 7 for _ in range(8)])  # These take the temporary's memory, if it is free.
        assert np.array_equal(values(torch, result), Y)


def test_a_jax_temporary_is_released_with_no_further_call(jax, torch, stream):
    temporary, freed = jax.numpy.asarray(X) + 0, threading.Event()
    weakref.finalize(temporary, freed.set)
    build().run(temporary, jax.numpy.asarray(W), stream=stream)
    del temporary
    assert freed.wait(60)


@pytest.mark.parametrize("name", ["out", "workspace"])
@pytest.mark.parametrize(("dtype", "type_name"), [("fp32", "float32"), ("bf16", "bfloat16")])
def test_a_jax_array_is_never_written(jax, torch, name, dtype, type_name):
    x, w, frozen = (jax.numpy.asarray(each, type_name) for each in (X, W, np.zeros(Y.shape, np.float32)))
    with pytest.raises(ArgumentError, match=f"^{name}: expected a writable array"):
        build(dtype).run(x, w, **{name: frozen})
    torch.cuda.synchronize()
    assert not frozen.any()


@pytest.mark.parametrize(("dtype", "type_name"), [("bf16", "bfloat16"), ("fp8", "float8_e4m3fn")])
def test_jaxs_small_floats(jax, torch, dtype, type_name):
    x, w = (jax.numpy.asarray(each).astype(type_name) for each in (X, W))
    assert np.array_equal(values(torch, build(dtype, out_dtype="bf16").run(x, w)), Y)


def test_a_capture_with_foreign_arrays(jax, torch, stream):
    """The weight is a temporary of JAX's, the input comes by DLPack, and `out` names a stream outside the graph."""
    instance, graph = build(), torch.cuda.CUDAGraph()
    x, w, out = torch.tensor(X, device="cuda"), jax.numpy.asarray(W), torch.zeros(Y.shape, device="cuda")
    wrapped = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    temporary = w + 0
    instance.run(wrapped, temporary, out=by_interface(out, stream))
    with torch.cuda.graph(graph):
        instance.run(wrapped, temporary, out=by_interface(out, stream), stream=torch.cuda.current_stream())
    del temporary
    jax.block_until_ready([w + 7 for _ in range(8)])
    x.mul_(2)
    graph.replay()
    assert np.array_equal(values(torch, out), 2 * Y)


def test_the_interfaces_stream_is_ordered_both_ways(torch, stream):
    instance, theirs = build(), torch.cuda.Stream()
    x, w, out = torch.tensor(X, device="cuda"), torch.tensor(W, device="cuda"), torch.zeros(Y.shape, device="cuda")
    seen = torch.zeros_like(out)
    for is_warm, busy in [(False, theirs), (True, theirs), (True, stream)]:
        torch.cuda.synchronize()
        backlog(torch, busy)
        with torch.cuda.stream(theirs):
            x.mul_(2)
            instance.run(by_interface(x, theirs), w, out=by_interface(out, theirs), stream=stream)
            assert not (is_warm and busy.query()), "the call must not wait for a stream"
            seen.copy_(out)
        assert np.array_equal(values(torch, seen), values(torch, x) @ W.reshape(32, 32).T)


def test_an_interface_that_says_read_only_is_never_written(torch):
    x, w, out = torch.tensor(X, device="cuda"), torch.tensor(W, device="cuda"), torch.zeros(Y.shape, device="cuda")
    with pytest.raises(ArgumentError, match=r"^out: expected a writable array"):
        build().run(x, w, out=by_interface(out, read_only=True))
    assert not out.any()


def test_a_generic_torch_stream(torch):
    instance, generic = build(), torch.Stream("cuda")
    x, w = torch.tensor(X, device="cuda"), torch.tensor(W, device="cuda")
    for scale in (2, 4):
        torch.cuda.synchronize()
        with generic:
            torch.cuda._sleep(BACKLOG_CYCLES)
            x.mul_(2)
        assert np.array_equal(values(torch, instance.run(x, w, stream=generic)), scale * Y)


def test_pytorch_allocates_where_there_is_no_cupy(jax, torch, monkeypatch):
    monkeypatch.setattr(arrays, "find_spec", lambda module: module == "torch")
    arrays.default_library.cache_clear()
    try:
        result = build().run(jax.numpy.asarray(X), jax.numpy.asarray(W))
    finally:
        arrays.default_library.cache_clear()
    assert isinstance(result, torch.Tensor) and np.array_equal(values(torch, result), Y)
