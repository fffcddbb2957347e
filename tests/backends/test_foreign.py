"""Other libraries' arrays on the CPU. `foreign_scenarios.py` and `test_foreign_gpu.py` have those on a GPU."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

from ckbuilder import ConvolutionBuilder, ProblemDescriptor
from ckbuilder.backends import Importer, dlpack, library_of
from ckbuilder.errors import ArgumentError

X, W = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32) for shape in [(2, 3, 3, 8), (4, 1, 1, 8)])
Y = X.astype(np.float64) @ W.reshape(4, 8).T.astype(np.float64)


def build(dtype="fp32", **fields):
    return ConvolutionBuilder(ProblemDescriptor(layout="NHWC", dtype=dtype, **fields), target="host").build()


def foreign(array, **keywords):
    def export(**given):
        return array.__dlpack__(**given | keywords)

    return SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)


def before_dlpack_1(array):
    return SimpleNamespace(__dlpack__=lambda stream=None: array.__dlpack__(), __dlpack_device__=lambda: (1, 0))


def read_only(array):
    return foreign(np.broadcast_to(array, array.shape))


@given(basic_indices((4, 5, 6), min_dims=1, allow_newaxis=True))
def test_a_view_is_described_as_numpy_describes_it(index):
    array = np.zeros((4, 5, 6), np.int32)[index]
    for wrap in (foreign, before_dlpack_1):
        view = Importer(None).view(wrap(array), "x")
        got, expected = (library_of(each, "x").describe(each, "x") for each in (view, array))
        assert (got.shape, got.element, got.device) == (expected.shape, expected.element, expected.device)
        if array.size:
            assert view.address == array.ctypes.data
            assert all(a == b for a, b, size in zip(got.strides, expected.strides, got.shape, strict=True) if size > 1)


@pytest.mark.parametrize(("dtype", "name"), [("bf16", "bfloat16"), ("fp8", "float8_e4m3fn")])
def test_small_floats(needs, dtype, name):
    needs("torch")
    import torch

    x, w = (foreign(torch.from_numpy(each).to(getattr(torch, name))) for each in (X, W))
    instance, out = build(dtype, out_dtype="bf16"), torch.zeros(Y.shape, dtype=torch.bfloat16)
    result = instance.run(x, w)
    assert isinstance(result, np.ndarray) and np.array_equal(result.astype(np.float64), Y)
    instance.run(x, w, out=foreign(out))
    assert np.array_equal(out.double(), Y)


@pytest.mark.parametrize("name", ["out", "workspace"])
@pytest.mark.parametrize("wrap", [read_only, before_dlpack_1, lambda array: foreign(array, copy=True)])
def test_what_cannot_be_written_is_refused(name, wrap):
    instance, array = build(), np.zeros(Y.shape, np.float32)
    instance.run(X, W, **{name: foreign(array.copy())})  # A writable one of the same layout must not vouch for it.
    for method in (instance.run, instance.check):
        with pytest.raises(ArgumentError, match=f"^{name}: expected a writable array") as caught:
            method(X, W, **{name: wrap(array)})
        assert caught.value.__context__ is None
    assert not array.any()
    assert np.array_equal(instance.run(wrap(X), wrap(W)), Y)


def test_out_is_returned_as_it_was_passed_and_checked_for_overlap():
    instance, array = build(), np.zeros(Y.shape, np.float32)
    out = foreign(array)
    assert instance.run(X, W, out=out) is out and np.array_equal(array, Y)
    assert instance.workspace_size(foreign(X), W, out=out) == instance.workspace_size(X, W)
    with pytest.raises(ArgumentError, match="overlaps x"):
        instance.run(foreign(X), W, out=foreign(X[..., :4]))


def test_an_export_lives_through_the_call_and_no_longer():
    copies = []

    def export_a_temporary(**keywords):
        copy = X.copy()
        copies.append(weakref.ref(copy))
        return copy.__dlpack__(**keywords)

    result = build().run(SimpleNamespace(__dlpack__=export_a_temporary, __dlpack_device__=lambda: (1, 0)), W)
    assert np.array_equal(result, Y)
    assert [copy() for copy in copies] == [None]


def from_the_future(**keywords):
    capsule = X.__dlpack__(**keywords)
    ctypes.c_uint32.from_address(dlpack._capsule_pointer(capsule, b"dltensor_versioned")).value = 2
    return capsule


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (foreign(np.zeros(2, object)), "could not view"),
        (foreign(W.astype(np.float64)), "got float64"),
        (SimpleNamespace(__dlpack__=W.__dlpack__, __dlpack_device__=lambda: (8, 0)), "device type 8"),
        (SimpleNamespace(__dlpack__=lambda **_: None, __dlpack_device__=lambda: (1, 0)), "could not view"),
        (SimpleNamespace(__dlpack__=from_the_future, __dlpack_device__=lambda: (1, 0)), "got version 2"),
        (SimpleNamespace(__cuda_array_interface__={}), "could not view"),
    ],
)
def test_exports_that_are_refused(array, words):
    with pytest.raises(ArgumentError, match=f"^w: .*{words}"):
        build().run(X, array)
