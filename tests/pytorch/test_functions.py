"""The functions and their operators, against PyTorch in float64."""

import itertools
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F

import ckbuilder.torch as ck
from ckbuilder import ArgumentError
from ckbuilder.backends import cache_info
from ckbuilder.torch import calls

from .nets import DEVICES, assert_close, assert_same_function, conv_arguments, image

full = partial(pytest.param, marks=pytest.mark.full)
ours, theirs = partial(ck.conv2d, padding=1), partial(F.conv2d, padding=1)


@pytest.mark.parametrize("device", DEVICES)
def test_conv_has_first_and_second_derivatives(device, launches):
    assert_same_function(ours, theirs, *conv_arguments(device=device), order=2)
    assert [(each.direction, each.epilogue) for each in launches[:3]] == [
        ("forward", "acc + bias"),
        ("backward_data", None),
        ("backward_weight", None),
    ]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "x", "weight", "options"),
    [
        ("conv1d", (6, 11), (4, 3, 4), {"padding": "same", "dilation": 3, "groups": 2}),
        (
            "conv_transpose3d",
            (2, 4, 2, 3, 2),
            (4, 1, 2, 1, 3),
            {
                "stride": (2, 1, 2),
                "dilation": (1, 3, 1),
                "output_padding": (1, 2, 0),
                "padding": (0, 0, 1),
                "groups": 2,
            },
        ),
        full("conv1d", (2, 3, 11), (5, 3, 3), {"padding": "valid", "stride": [2]}),
        full("conv2d", (2, 8, 9, 6), (8, 1, 3, 3), {"padding": (1, 0), "stride": (2, 3), "groups": 8}),
        full("conv3d", (2, 3, 4, 5, 6), (4, 3, 2, 3, 1), {"padding": "same"}),
        full("conv_transpose1d", (3, 7), (3, 2, 4), {"stride": 3, "padding": 2, "output_padding": 2}),
        full("conv_transpose2d", (2, 4, 5, 3), (4, 6, 4, 4), {"stride": 2, "padding": 1}),
    ],
)
def test_convolutions(name, x, weight, options, device):
    channels = weight[1] * options.get("groups", 1) if "transpose" in name else weight[0]
    tensors = [torch.randn(shape, device=device) for shape in (x, weight, (channels,))]
    assert_same_function(partial(getattr(ck, name), **options), partial(getattr(F, name), **options), *tensors)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_and_channels_last(device):
    x, weight, bias = (each.bfloat16().float() for each in conv_arguments(device=device))
    for tensors in (
        [x.to(memory_format=torch.channels_last), weight],
        [x, weight.to(memory_format=torch.channels_last)],
    ):
        y = assert_same_function(torch.autocast(device, torch.bfloat16)(ours), theirs, *tensors, bias)
        assert y.dtype is torch.bfloat16
        assert y.stride() == theirs(*tensors).stride() == (140, 1, 20, 4)


def test_new_sizes_compile_nothing(empty_cache):
    calls.build.cache_clear()  # An earlier test's instance would have its kernels in memory.
    assert_same_function(ours, theirs, image(5, (7, 11)), *conv_arguments()[1:])
    before = cache_info()
    assert before.entries
    assert_same_function(ours, theirs, image(3, (5, 9)), *conv_arguments()[1:])
    assert cache_info() == before


def test_results_can_be_changed_in_place_and_only_needed_gradients_are_computed(launches):
    x, weight, bias = conv_arguments()
    ours(x, weight.requires_grad_(), bias).relu_().sum().backward()
    exact = weight.detach().double().requires_grad_()
    theirs(x.double(), exact, bias.double()).relu().sum().backward()
    assert_close(weight.grad, exact.grad)
    assert [each.direction for each in launches] == ["forward", "backward_weight"]


def test_an_empty_batch_and_meta_tensors():
    assert ours(*conv_arguments(device="meta")).shape == (2, 4, 7, 5)
    assert ours(image(0), *conv_arguments()[1:]).shape == (0, 4, 7, 5)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script`")
def test_function_transforms_and_forward_mode():
    tensors, tangents = conv_arguments(), conv_arguments()

    def derivatives(conv, x, weight, bias, *tangents):
        loss = lambda weight, x: conv(torch.stack([x, -x]), weight, bias).square().sum()  # noqa: E731
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(conv(forward_ad.make_dual(x, tangents[0]), weight, bias)).tangent
        per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(weight, x)
        return dual, per_sample, torch.func.jvp(conv, (x, weight, bias), tangents)[1]

    exact = derivatives(theirs, *(each.double() for each in (*tensors, *tangents)))
    for got, expected in zip(derivatives(ours, *tensors, *tangents), exact, strict=True):
        assert_close(got, expected)


WINDOW = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 0), "stride": (2, 1)}


@pytest.mark.parametrize("device", DEVICES)
def test_fold_and_unfold(device):
    columns = assert_same_function(
        partial(ck.unfold, **WINDOW), partial(F.unfold, **WINDOW), image(device=device), order=2
    )
    fold = {"output_size": (7, 5), **WINDOW}
    assert_same_function(partial(ck.fold, **fold), partial(F.fold, **fold), torch.randn_like(columns))


def test_unfold_and_fold_in_three_dimensions():
    def unfold(x):
        patches = F.pad(x, (1,) * 6).unfold(2, 2, 2).unfold(3, 2, 2).unfold(4, 2, 2)
        return patches.permute(0, 1, 5, 6, 7, 2, 3, 4).flatten(5).flatten(1, 4)

    x, options = image(size=(4, 2, 6)), {"kernel_size": 2, "padding": 1, "stride": 2}
    columns = assert_same_function(partial(ck.unfold, **options), unfold, x)
    assert torch.equal(ck.fold(columns, (4, 2, 6), **options), x)  # These patches tile the image.


ENDS = [3, 3, 8]
SPANS = [slice(*pair) for pair in itertools.pairwise([0, *ENDS])]
GROUPED = {
    "rows": (
        [(9, 6), (3, 6, 5), (3, 5)],
        lambda a, b, bias: F.pad(torch.cat([a[s] @ b[g] + bias[g] for g, s in enumerate(SPANS)]), (0, 0, 0, 1)),
    ),
    "depth": ([(6, 9), (9, 5), (5,)], lambda a, b, bias: torch.stack([a[:, s] @ b[s] + bias for s in SPANS])),
    "columns": (
        [(3, 5, 6), (6, 9)],
        lambda a, b: F.pad(torch.cat([a[g] @ b[:, s] for g, s in enumerate(SPANS)], 1), (0, 1)),
    ),
    "batched": ([(3, 3, 6), (3, 6, 5), (3, 1, 5)], lambda a, b, bias: a @ b + bias),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["rows", "batched", full("depth"), full("columns")])
def test_grouped_mm(form, device):
    shapes, reference = GROUPED[form]
    offs = None if form == "batched" else torch.tensor(ENDS, dtype=torch.int32, device=device)
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    assert_same_function(lambda a, b, bias=None: ck.grouped_mm(a, b, offs=offs, bias=bias), reference, *tensors)


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
def test_grouped_mm_with_linear_weights_twice_differentiated(device):
    shapes, reference = GROUPED["rows"]
    a, b, bias = (torch.randn(shape, device=device) for shape in shapes)
    offs = torch.tensor(ENDS, dtype=torch.int32, device=device)
    product = lambda a, b, bias: ck.grouped_mm(a, b, offs=offs, bias=bias)  # noqa: E731
    assert_same_function(product, reference, a, b.mT.contiguous().mT, bias, order=2)
    a, b = a.bfloat16(), b.bfloat16()
    wide = ck.grouped_mm(a, b, offs=offs, bias=bias, out_dtype=torch.float32)
    assert wide.dtype is torch.float32
    assert_close(wide, reference(a.double(), b.double(), bias.double()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["convolve", "convolve_fused", "rearrange", "multiply_groups"])
def test_opcheck(name, device):
    options = {"device": device, "requires_grad": name != "convolve_fused"}
    x, weight, bias = conv_arguments(**options)
    window = [2, 4, 7, 5], [1, 1], [1, 1, 1, 1], [1, 1], 1, False
    a, b, per_group = (torch.randn(shape, **options) for shape in [(9, 6), (3, 6, 5), (3, 1, 5)])
    arguments = {
        "convolve": (x, weight, bias, "forward", *window),
        "convolve_fused": (x, weight, [bias], "acc + bias", *window),
        "rearrange": (x, "image_to_column", [2, 24, 12], [3, 2], [2, 1], [1, 1, 0, 0], [1, 2]),
        "multiply_groups": (a, b, per_group, torch.tensor(ENDS, dtype=torch.int32, device=device), torch.float32),
    }
    results = torch.library.opcheck(getattr(torch.ops.ckbuilder, name).default, arguments[name])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", full("inductor")])
def test_all_functions_compile_whole(backend):
    offs = torch.tensor(ENDS, dtype=torch.int32)

    def function(x, weight, bias, a, b, per_group):
        y = ck.conv_transpose2d(ck.conv2d(x, weight, bias, padding="same"), weight, padding=1)
        y = ck.fold(ck.unfold(y, **WINDOW), y.shape[2:], **WINDOW)
        return y * ck.grouped_mm(a, b, offs=offs, bias=per_group).sum()

    tensors = *conv_arguments(), *(torch.randn(shape) for shape in GROUPED["rows"][0])
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    assert_close(compiled(*tensors), function(*tensors))


X, W, B = torch.ones(2, 4, 7, 5), torch.ones(4, 4, 3, 3), torch.ones(4)
M, OFFS = torch.ones(3, 4, 4), torch.tensor(ENDS, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ck.conv2d(X.double(), W.double()), "input: expected float32, float16 or bfloat16; got torch.float64"),
        (lambda: ck.conv2d(X, W.cfloat()), "weight: expected float32.*complex64"),
        (lambda: ck.conv2d(X, W.half()), "weight: expected torch.float32, as input is"),
        (lambda: ck.conv2d(X.numpy(), W), "input: expected a tensor; got ndarray"),
        (lambda: ck.conv3d(X, W), "weight: expected a tensor of 5 axes"),
        (lambda: ck.conv2d(X[:, :3], W), "input: expected 4 channels"),
        (lambda: ck.conv2d(X, W, B[:1]), "bias: expected one value for each of 4 channels; got 1"),
        (lambda: ck.conv2d(X, W, groups=3), "groups: expected a divisor"),
        (lambda: ck.conv2d(X, W, stride=0), "stride: expected a whole number from 1"),
        (lambda: ck.conv2d(X, W, stride=1.5), "stride: expected a whole number"),
        (lambda: ck.conv2d(X, W, padding=(1, 1, 1)), "padding: .* or 2 of them"),
        (lambda: ck.conv2d(X, W, padding="same", stride=2), "padding: .*with a stride of 1"),
        (lambda: ck.conv2d(X, W, dilation=3), "span of 7 pixels along image axis 1"),
        (lambda: ck.conv_transpose2d(X, W, output_padding=1), "output_padding: expected less than"),
        (lambda: ck.conv_transpose2d(X, W, padding=4), "padding: expected some output"),
        (lambda: ck.unfold(X.long(), 2), "input: expected float32"),
        (lambda: ck.fold(X[0], (4, 4), 2), "4 taps, 9 places"),
        (lambda: ck.grouped_mm(M[0], M), "offs: expected ends"),
        (lambda: ck.grouped_mm(M[0], M, offs=OFFS.long()), "offs: expected torch.int32"),
        (lambda: ck.grouped_mm(M[0], M[:2], offs=OFFS), "mat_b: expected 3 groups"),
        (lambda: ck.grouped_mm(M[0], M, offs=OFFS, bias=B[:3]), "bias: expected shape"),
        (lambda: ck.convert("resnet"), "model: expected a torch.nn.Module"),
    ],
)
def test_bad_arguments(call, message, launches):
    with pytest.raises(ArgumentError, match=message):
        call()
    assert not launches
