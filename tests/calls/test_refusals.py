"""A bad call gets an error that names the argument, from `run` and from `check`, and nothing is written."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from calls.small import CONVOLUTION, FOLD, GROUPS, SIZES, build, ends, whole
from ckbuilder import ArgumentError

X, W, BIAS, COLUMNS = whole(2, 6, 6, 8), whole(8, 3, 3, 8), whole(8), whole(72, 72)
A, B = whole(5, 8), whole(2, 4, 8)
BIASED = CONVOLUTION | {"epilogue": "bias"}
OUT = np.full(X.shape, 7, np.float32)


def refused(instance, message, *operands, **keywords):
    values = [each for x in (*operands, *keywords.values()) for each in (x if isinstance(x, list) else [x])]
    arrays = [each for each in values if isinstance(each, np.ndarray)]
    before = [each.tobytes() for each in arrays]
    for action in (instance.run, instance.check, instance.run):
        with pytest.raises(ArgumentError, match=message):
            action(*operands, **keywords)
    assert [each.tobytes() for each in arrays] == before


def askew(array):
    return np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    ("message", "operands", "keywords"),
    [
        (r"expected the operands \(x, w\); got 1", (X,), {}),
        (r"expected the operands \(x, w\); got 3", (X, W, BIAS), {}),
        (r"w: operands are positional", (X,), {"w": W}),
        (r"x: expected a NumPy, PyTorch or CuPy array; got NoneType", (None, W), {}),
        (r"w: expected a NumPy, PyTorch or CuPy array; got float", (X, 1.0), {}),
        (r"x: expected one array; got a list", ([X], W), {}),
        (r"w: expected an array; got a list of numbers", (X, [1.0] * 8), {}),
        (r"x\[0\]: expected a NumPy, PyTorch or CuPy array; got list", (X.tolist(), W), {}),
        (r"x: expected 4 axes \(NHWC\); got shape \(6, 6, 8\)", (X[0], W), {}),
        (r"w: expected shape \(8, 3, 3, 8\) \(KYXC\).* got \(8, 3, 3, 4\)", (X, W[..., :4]), {}),
        (r"x: only the batch can be empty", (X[..., :0], W[..., :0]), {}),
        (r"x: a filter of 9 .* has only 8", (X, whole(8, 9, 9, 8)), {}),
        (r"x: expected float32 \(the problem's dtype\); got float16", (X.astype(np.float16), W), {}),
        (r"w: expected fp32 \(the problem's dtype\); got int64", (X, W.astype(np.int64)), {}),
        (r"w: expected float32 \(the problem's dtype\); got float64", (X, W.astype(np.float64)), {}),
        (r"x: .* byte-swapped", (X.astype(">f4"), W), {}),
        (r"x: expected an address and strides that are multiples", (askew(X), W), {}),
        (r"x: .* masked", (np.ma.masked_less(X, 0), W), {}),
        (r"out: expected shape \(2, 6, 6, 8\) .* got \(2, 5, 6, 8\)", (X, W), {"out": OUT[:, 1:]}),
        (r"out: expected float32 \(the problem's out_dtype\); got int32", (X, W), {"out": OUT.view(np.int32)}),
        (r"out: expected a writable array", (X, W), {"out": np.broadcast_to(OUT, OUT.shape)}),
        (r"out: .* byte-swapped", (X, W), {"out": OUT.view(">f4")}),
        (r"out: expected an address and strides that are multiples", (X, W), {"out": askew(OUT)}),
        (r"out: expected a NumPy, PyTorch or CuPy array; got int", (X, W), {"out": 0}),
        (r"out: .* elements do not overlap", (X, W), {"out": as_strided(OUT, strides=(0, 192, 32, 4))}),
        (r"out: .* elements do not overlap", (X, W), {"out": as_strided(OUT, strides=(1152, 192, 28, 4))}),
        (r"out: expected memory of its own; it overlaps x", (OUT, W), {}),
        (r"out: expected memory of its own; it overlaps w", (X, OUT.reshape(W.shape)[::-1]), {}),
        (r"'bias' is not a keyword", (X, W), {"bias": BIAS}),
        (r"'offsets' is not a keyword", (X, W), {"offsets": ends(2)}),
        (r"'accumulate' is not a keyword", (X, W), {"accumulate": True}),
        (r"stream: expected a PyTorch or CuPy stream.* got str", (X, W), {"stream": "main"}),
    ],
)
def test_a_convolutions_arrays(message, operands, keywords):
    instance = build(CONVOLUTION)
    instance.check(X, W, out=OUT)  # A good call that came before must not let a bad one through.
    refused(instance, message, *operands, **{"out": OUT} | keywords)


@pytest.mark.parametrize(
    ("message", "keywords"),
    [
        (r"bias: the problem's expressions name it", {}),
        (r"'bais' is not a keyword.*bias", {"bais": BIAS}),
        (r"'alpha' is not a keyword", {"bias": BIAS, "alpha": 1.0}),
        (r"bias: expected a number, a vector of the 8 channels.* got shape \(6,\)", {"bias": BIAS[:6]}),
        (r"bias: .* an array of 4 axes .* got shape \(6, 8\)", {"bias": X[0, 0]}),
        (r"bias: .* got NoneType", {"bias": None}),
        (r"bias: .* got str", {"bias": "1"}),
        (r"bias: .* got complex", {"bias": 1j}),
        (r"bias: .* got void", {"bias": np.void(b"1234")}),
        (r"bias: expected one array", {"bias": [BIAS]}),
        (r"out: .* overlaps bias", {"bias": OUT[0, 0, 0]}),
        (r"out: .* overlaps bias", {"bias": OUT[:1]}),
        (r"out: .* overlaps bias", {"bias": OUT.swapaxes(1, 2)}),
    ],
)
def test_the_epilogues_arguments(message, keywords):
    refused(build(BIASED), message, X, W, out=OUT, **keywords)


def test_out_may_not_be_what_an_operands_expression_reads():
    refused(build(CONVOLUTION, epilogue="acc + r", a_op="a + r"), "overlaps r", X, W, r=OUT, out=OUT)


@pytest.mark.parametrize("field", [*SIZES, "groups"])
def test_arrays_that_contradict_a_declared_size(field):
    refused(build(CONVOLUTION, **{field: 4}), r"[xw]: expected shape", X, W, out=OUT)


def test_sizes_that_nothing_tells():
    refused(build(CONVOLUTION, direction="backward_data"), "input_size: .* Declare it, or pass out=", X, W)
    refused(build(CONVOLUTION, direction="backward_weight"), "filter_size: .* Declare it, or pass out=", X, X)
    refused(build(FOLD, filter_size=None), "filter_size: .* Declare it$", COLUMNS, out=OUT)
    refused(build(CONVOLUTION, groups=3), r"x: .* a multiple of the groups \(3\)", X, W)


@pytest.mark.parametrize(("target", "wrong"), [("host:gfx942", "float8_e4m3fn"), ("host:gfx950", "float8_e4m3fnuz")])
def test_the_other_fp8_and_bare_bytes(target, wrong):
    instance = build(CONVOLUTION, target, dtype="fp8")
    refused(instance, f"x: .* two formats.* got {wrong}$", *(x.astype(getattr(ml_dtypes, wrong)) for x in (X, W)))
    refused(instance, "x: .* got int8", X.astype(np.int8), W.astype(np.int8))


def test_cpu_arrays_for_a_gpu_target():
    refused(build(CONVOLUTION, "gfx942"), "x: target='gfx942' runs arrays on a GPU .* got arrays on cpu", X, W)


def test_accumulate():
    refused(build(FOLD), "accumulate: expected out=", COLUMNS, accumulate=True)
    refused(build(FOLD), "accumulate: expected True or False; got str", COLUMNS, out=OUT, accumulate="no")


@pytest.mark.parametrize(
    ("message", "workspace"),
    [
        ("expected at least 4608 bytes .* got 4600", np.zeros(4600, np.uint8)),
        ("at a multiple of 16", np.zeros(5000, np.uint8)[4:]),
        ("expected a contiguous array", np.zeros(10000, np.uint8)[::2]),
        ("expected a writable array", np.frombuffer(bytes(5000), np.uint8)),
        ("got bytearray", bytearray(5000)),
    ],
)
def test_the_workspace(message, workspace):
    instance = build(CONVOLUTION, implementation={"split_k": 2})
    instance.check(X, W, out=OUT, workspace=np.zeros(4996, np.uint8))
    refused(instance, f"workspace: .*{message}", X, W, out=OUT, workspace=workspace)


def test_a_workspace_that_overlaps():
    instance, pool = build(CONVOLUTION, implementation={"split_k": 2}), np.zeros((4, *X.shape), np.float32)
    refused(instance, "workspace: .* overlaps out", X, W, out=pool[1], workspace=pool)
    refused(instance, "workspace: .* overlaps x", pool[1], W, workspace=pool)
    instance.check(pool[2], W, out=pool[3], workspace=pool)


@pytest.mark.parametrize(
    ("message", "operands", "keywords"),
    [
        (r"a: expected a list of matrices, or a packed array together with offsets=", (A, B), {}),
        (r"a: expected an array, or one for each of 1 to \d+ groups; got 0", ([], []), {}),
        (r"b: expected a list of 2 arrays, one for each group; got 1", ([A, A], [B[0]]), {}),
        (r"b\[1\]: expected shape \(4, 8\) \(N, K in layout RCR\)", ([A, A], [B[0], B[1, :, :4]]), {}),
        (r"a\[1\]: expected float32", ([A, A.astype(np.float16)], list(B)), {}),
        (r"out: expected a list of 2 arrays", ([A, A], list(B)), {"out": whole(2, 5, 4)}),
        (r"out\[\d\]: .* overlaps out\[\d\]", ([A, A], list(B)), {"out": [whole(5, 4)] * 2}),
        (r"a: expected one array; got a list", ([A], B), {"offsets": ends(2, 5)}),
        (r"offsets: expected int32 .* got float32", (A, B), {"offsets": whole(2)}),
        (r"offsets: .*int32.* got int64", (A, B), {"offsets": np.array([2, 5])}),
        (r"offsets: expected an array; got a list of numbers", (A, B), {"offsets": [2, 5]}),
        (r"offsets: expected a vector with one end for each group", (A, B), {"offsets": ends()}),
        (r"b: expected shape \(3, 4, 8\)", (A, B), {"offsets": ends(0, 2, 5)}),
        (r"'accumulate' is not a keyword", (A, B), {"offsets": ends(2, 5), "accumulate": True}),
    ],
)
def test_a_grouped_gemms_arrays(message, operands, keywords):
    refused(build(GROUPS), message, *operands, **keywords)


def test_groups_that_contradict_the_declared_sizes():
    instance = build(GROUPS, sizes=[[5, 4, 8], [5, 2, 8]])
    refused(instance, "a: expected the 2 groups that sizes declares; got 1", [A], [B[0]])
    refused(instance, r"b\[1\]: expected shape \(2, 8\)", [A, A], list(B))
    refused(instance, "offsets: packed groups share one N", A, B, offsets=ends(2, 5))


def test_a_residual_may_be_only_its_own_groups_result():
    instance, out = build(GROUPS, epilogue="acc + r"), [whole(5, 4), whole(5, 4)]
    instance.check([A, A], list(B), r=out, out=out)
    refused(instance, r"overlaps r\[\d\]", [A, A], list(B), r=out[::-1], out=out)
    refused(instance, "overlaps r$", [A, A], list(B), r=out[0], out=out)


@pytest.fixture(scope="module")
def products():
    return build(GROUPS)


MATRICES = st.tuples(st.integers(100, 180), st.sampled_from([-9, 0, 1, 3, 12, 24]), st.sampled_from([-1, 1, 2, 12]))


@given(st.integers(1, 3).flatmap(lambda groups: st.lists(MATRICES, min_size=2 * groups, max_size=2 * groups)))
def test_overlap_is_refused_just_when_elements_meet(products, matrices):
    def view(memory, start, *strides):
        return as_strided(memory[start:], (2, 3), [4 * stride for stride in strides])

    groups, memory, places = len(matrices) // 2, np.zeros(300, np.float32), np.arange(300, dtype=np.int32)
    views, held = ([view(base, *each) for each in matrices] for base in (memory, places))
    written = np.ravel(held[groups:]).tolist()
    call = views[:groups], [whole(3, 3)] * groups
    if len(set(written)) < len(written) or set(written) & set(np.ravel(held[:groups]).tolist()):
        refused(products, "overlap", *call, out=views[groups:])
    else:
        products.check(*call, out=views[groups:])
