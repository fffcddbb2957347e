"""Reading and allocating arrays on the CPU. CuPy's are in `test_hip.py`."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from ckbuilder.backends import CPU, Array, library_of, stream_handle
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError, DeviceError


@pytest.fixture(scope="module")
def torch(needs):
    needs("torch")
    import torch

    return torch


@pytest.fixture(params=["numpy", "torch"])
def library(request):
    return library_of(np.zeros(1) if request.param == "numpy" else request.getfixturevalue("torch").zeros(1), "x")


def describe(array):
    return library_of(array, "x").describe(array, "x")


def key(array):
    return library_of(array, "x").inspect(array)[1]


@given(basic_indices((4, 5, 6), min_dims=1, allow_newaxis=True), st.permutations(range(3)))
def test_address_and_strides_lead_to_every_element_of_a_view(index, axes):
    base = np.arange(120, dtype=np.int32)
    view = base.reshape([(4, 5, 6)[axis] for axis in axes]).transpose(np.argsort(axes))[index]
    first = (library_of(view, "x").inspect(view)[0] - base.ctypes.data) // 4
    offsets = np.tensordot(describe(view).strides, np.indices(view.shape), 1)
    assert np.array_equal(first + offsets, view)


@pytest.mark.parametrize("element", [each for each in Element if each is not Element.INT64])
def test_allocation(library, element):
    allocate = library.allocator((2, 3, 5), element, CPU)
    first, second = allocate(), allocate()
    assert describe(first) == Array((2, 3, 5), (15, 5, 1), element, CPU, True)
    assert library.address(first) != library.address(second)
    assert library.buffer(first, "x") == (library.address(first), 30 * element.bytes, CPU)
    assert describe(library.allocator((2, 0, 3), element, CPU)()).shape == (2, 0, 3)


@pytest.mark.parametrize("shape", [(1 << 50,), (1 << 40, 1 << 40), (1 << 70,)])
def test_a_failed_allocation_is_a_device_error(library, shape):
    with pytest.raises(DeviceError, match="could not allocate"):
        library.allocator(shape, Element.FP32, CPU)()


FLOATS = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros(4, np.complex64), "got complex64"),
        (np.zeros(4, np.uint16), "got uint16"),
        (np.zeros(4, ml_dtypes.float8_e4m3b11fnuz), "got float8_e4m3b11fnuz"),
        (np.zeros(4, object), "Python objects"),
        (FLOATS.astype(FLOATS.dtype.newbyteorder()), "byte-swapped"),
        (np.zeros(17, np.uint8)[1:].view(np.float32), "multiples of"),
        (np.zeros(4, "f4,i1")["f0"], "multiples of"),
        (np.ma.masked_array(FLOATS), "masked"),
    ],
)
def test_numpy_arrays_that_are_refused(array, words):
    with pytest.raises(ArgumentError, match=f"^x: expected.*{words}"):
        describe(array)
    assert key(array) != key(FLOATS)


def test_read_only_arrays_have_a_key_of_their_own():
    frozen = FLOATS.view()
    frozen.flags.writeable = False
    assert not describe(frozen).writable
    assert key(frozen) != key(FLOATS) == key(FLOATS.copy())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_are_refused(torch):
    plain = torch.zeros(2, 2)
    with torch._subclasses.FakeTensorMode():
        fake = torch.zeros(2, 2)
    for tensor, words in [
        (plain.long(), "got int64"),
        (plain.to_sparse(), "dense"),
        (plain.to_sparse_csr(), "dense"),
        (torch.nested.nested_tensor([plain, plain]), "nested"),
        (plain.to("meta"), "on meta"),
        (plain._neg_view(), "negated"),
        (torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(2, 2), "multiples of"),
        (fake, "no storage"),
    ]:
        with pytest.raises(ArgumentError, match=f"^x: expected.*{words}"):
            describe(tensor)
        assert key(tensor) != key(plain)


def test_parameters_and_expanded_tensors(torch):
    weight = torch.nn.Parameter(torch.zeros(3, 4, dtype=torch.bfloat16))
    assert describe(weight.t()) == Array((4, 3), (1, 4), Element.BF16, CPU, True)
    assert describe(weight.expand(2, 3, 4)).strides == (0, 4, 1)
    assert library_of(weight, "w") is library_of(weight.data, "x")


def test_autograd_notices_a_written_tensor(torch):
    result = torch.ones(2, requires_grad=True).exp()
    library_of(result, "out").mark_written(result)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    with torch.inference_mode():
        untracked = torch.ones(2)
    library_of(untracked, "out").mark_written(untracked)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros(8)[::2], "contiguous"),
        (np.zeros(8)[::-1], "contiguous"),
        (np.frombuffer(bytes(8)), "writable"),
        (np.zeros(8, object), "Python objects"),
    ],
)
def test_workspaces_that_are_refused(array, words):
    with pytest.raises(ArgumentError, match=f"^workspace: expected.*{words}"):
        library_of(array, "workspace").buffer(array, "workspace")


@pytest.mark.parametrize("value", [None, 1.0, np.float32(1), [1.0], "x"])
def test_what_is_no_array_is_refused(value):
    with pytest.raises(ArgumentError, match=f"^w: expected a NumPy.*got {type(value).__name__}"):
        library_of(value, "w")


def test_stream_handles(torch):
    assert stream_handle(1 << 40, "stream") == 1 << 40
    assert stream_handle(SimpleNamespace(cuda_stream=5), "stream") == 5
    assert stream_handle(SimpleNamespace(__cuda_stream__=lambda: (0, 6)), "stream") == 6
    assert stream_handle(SimpleNamespace(__cuda_stream__=(0, 7)), "stream") == 7
    assert stream_handle(SimpleNamespace(ptr=8, wait_event=None), "stream") == 8  # As in CuPy 13.
    assert stream_handle(torch.Stream("cpu"), "stream") == 0


@pytest.mark.parametrize(
    "wrong",
    [
        *(True, -1, 1 << 64, "0", 1.0),
        SimpleNamespace(ptr=8),
        SimpleNamespace(__cuda_stream__=lambda: 6),
        SimpleNamespace(__cuda_stream__=lambda: (1, 6)),
    ],
)
def test_what_is_no_stream_is_refused(wrong):
    with pytest.raises(ArgumentError, match=r"^stream: expected"):
        stream_handle(wrong, "stream")
