"""The reference against PyTorch, and its bound against right and subtly wrong results."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.problem import GroupedGemmDescriptor, Layout, ProblemDescriptor, parse_problem
from ckbuilder.problem.enums import weight_layouts
from ckbuilder.problem.expression import FUNCTIONS, parse_expression
from ckbuilder.reference import NumpyArrays, TorchArrays, make_case
from ckbuilder.reference.bounds import Bounded, evaluate

SEEDED = settings(max_examples=120, derandomize=True, deadline=None)
LIBRARIES = st.sampled_from([NumpyArrays, TorchArrays])


@st.composite
def windows(draw):
    layout = draw(st.sampled_from(list(Layout)))

    def each_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(layout.rank)]

    taps, dilation = each_axis(1, 3), each_axis(1, 2)
    return {
        "layout": layout,
        "dtype": "fp32",
        "batch": draw(st.integers(1, 2)),
        "groups": draw(st.integers(1, 3)),
        "filter_size": taps,
        "dilation": dilation,
        "stride": each_axis(1, 3),
        "input_size": [(t - 1) * d + extra for t, d, extra in zip(taps, dilation, each_axis(1, 4), strict=True)],
        "padding": list(zip(each_axis(0, 2), each_axis(0, 2), strict=True)),
    }


def in_torch_order(array, letters, order):
    """A stored array as PyTorch wants it: groups merged into the letter that follows G in `order`."""
    order = [letter for letter in order if letter in letters]
    tensor = torch.as_tensor(array).double().permute([letters.index(letter) for letter in order])
    return tensor.flatten(order.index("G"), order.index("G") + 1) if "G" in letters else tensor


def padded(image, problem):
    return F.pad(image, [end for ends in reversed(problem.padding) for end in ends])


def small_chunks(library, chunk):
    arrays = library()
    arrays.chunk = chunk
    return arrays


@SEEDED
@given(windows(), st.data(), LIBRARIES, st.sampled_from([150, 2**20]))
def test_three_directions_match_pytorch(fields, data, library, chunk):
    layout, groups = fields["layout"], fields["groups"]
    weight = data.draw(st.sampled_from(weight_layouts(layout.rank)))
    problem = ProblemDescriptor(**fields, weight_layout=weight, in_channels=2 * groups, out_channels=3 * groups)
    arrays = small_chunks(library, chunk)
    forward = make_case(problem, arrays=arrays)
    x, w = forward.operands
    backward = make_case(problem.model_copy(update={"direction": "backward_data"}), arrays=arrays, seed=1)
    dy = backward.operands[0]
    dx = replace(backward, operands=(dy, w)).expected()
    dw = replace(forward, problem=problem.model_copy(update={"direction": "wgrad"}), operands=(x, dy)).expected()

    image = in_torch_order(x, layout, "NGCDHW").requires_grad_()
    taps = in_torch_order(w, weight, "GKCZYX").requires_grad_()
    convolve = getattr(F, f"conv{layout.rank}d")
    y = convolve(padded(image, problem), taps, None, problem.stride, 0, problem.dilation, groups)
    y.backward(in_torch_order(dy, layout.output, "NGKDHW"))
    torch.testing.assert_close(in_torch_order(forward.expected(), layout.output, "NGKDHW"), y.detach())
    torch.testing.assert_close(in_torch_order(dx, layout, "NGCDHW"), image.grad)
    torch.testing.assert_close(in_torch_order(dw, weight, "GKCZYX"), taps.grad)


@SEEDED
@given(windows(), LIBRARIES, st.sampled_from([40, 2**20]))
def test_rearrangements_match_pytorch(fields, library, chunk):
    layout, groups, rank = fields["layout"], fields["groups"], fields["layout"].rank
    problem = parse_problem({**fields, "op": "image_to_column", "channels": 2 * groups})
    unfold = make_case(problem, arrays=small_chunks(library, chunk))
    fold = make_case(parse_problem({**fields, "op": "col2im", "channels": 2 * groups}), arrays=unfold.arrays)

    image = in_torch_order(unfold.operands[0], layout, "NGCDHW").requires_grad_()
    patches = padded(image, problem)
    for axis, (taps, stride, step) in enumerate(
        zip(problem.filter_size, problem.stride, problem.dilation, strict=True)
    ):
        patches = patches.unfold(2 + axis, (taps - 1) * step + 1, stride)[..., ::step]
    patches = patches.flatten(2 + rank).flatten(2, 1 + rank).unflatten(1, (groups, 2))  # N, G, C, L, T
    if layout.channels_first:
        columns = patches.permute(0, 1, 2, 4, 3).flatten(1, 3)
    else:
        columns = patches.permute(0, 3, 1, 4, 2).flatten(3).flatten(0, 1)
        if layout.startswith("G"):
            columns = columns.transpose(0, 1)
        elif not layout.has_groups:
            columns = columns.squeeze(1)
    torch.testing.assert_close(torch.as_tensor(unfold.expected()), columns.detach())
    columns.backward(torch.as_tensor(fold.operands[0]).double())
    torch.testing.assert_close(in_torch_order(fold.expected(), layout, "NGCDHW"), image.grad)


def test_same_padding_puts_the_odd_pixel_after():
    fields = {"layout": "NWC", "dtype": "fp32", "batch": 1, "in_channels": 1, "out_channels": 1, "filter_size": 4}
    same, explicit = (
        make_case(ProblemDescriptor(**fields, input_size=7, stride=2, padding=padding)) for padding in ("same", [1, 2])
    )
    assert same.expected().shape == (1, 4, 1)
    np.testing.assert_array_equal(same.expected(), explicit.expected())


@pytest.mark.parametrize("layout", ["RRR", "RCR", "CRR", "CCC"])
@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        ("list", [(3, 4, 5), (0, 2, 3), (2, 6, 0), (2, 0, 2)]),
        ("packed", [(3, 4, 5), (0, 4, 5), (7, 4, 5)]),
        ("ragged", [(3, 4, 5), (3, 4, 0), (3, 4, 2)]),
    ],
)
def test_grouped_gemm(layout, form, sizes):
    problem = GroupedGemmDescriptor(layout=layout, dtype="fp32", sizes=sizes, epilogue="acc + bias")
    case = make_case(problem, arrays=small_chunks(NumpyArrays, 10), form=form)

    def logical(stored, order):
        turn = (lambda x: x.swapaxes(-1, -2)) if order == "C" else (lambda x: x)
        return [turn(each).astype(np.float64) for each in stored] if form == "list" else turn(stored).astype(np.float64)

    a, b, e = map(logical, [*case.operands, case.expected()], layout)
    bias = case.arguments["bias"]
    if form != "list":
        cuts, bias = case.arguments["offsets"][:-1], [bias] * 3
        a = np.split(a, cuts, axis=form == "ragged")
        b, e = (b, np.split(e, cuts)) if form == "packed" else (np.split(b, cuts), e)
    for group in range(len(sizes)):
        np.testing.assert_allclose(e[group], a[group] @ b[group] + bias[group], rtol=1e-12)


def test_packed_rows_past_the_last_end_are_zero_and_experts_have_their_own_bias():
    problem = GroupedGemmDescriptor(layout="RRR", dtype="fp32", sizes=[(2, 3, 4)] * 2, epilogue="bias")
    case = make_case(problem, form="packed")
    bias = np.arange(6, dtype=np.float32).reshape(2, 1, 3)
    case = replace(case, arguments={"offsets": np.array([1, 3], np.int32), "bias": bias})
    a, b = (each.astype(np.float64) for each in case.operands)
    wanted = np.vstack([a[:1] @ b[0] + bias[0], a[1:3] @ b[1] + bias[1], np.zeros((1, 3))])
    np.testing.assert_allclose(case.expected(), wanted)
    assert case.compare(wanted.astype(np.float32))
    wanted[3, 1] = 1
    assert "M=3, N=1" in case.compare(wanted.astype(np.float32)).complaint


def layer(**changes):
    sizes = {"batch": 2, "in_channels": 512, "out_channels": 8, "input_size": 6, "filter_size": 3, "padding": 1}
    return ProblemDescriptor(**{"layout": "NCHW", "dtype": "fp32", **sizes, **changes})


def fp32_convolution(x, w):
    return F.conv2d(x.float(), w.float(), padding=1)


IN_TORCH = {
    **{name: getattr(F, name, None) or getattr(torch, name, None) for name in FUNCTIONS},
    "min": torch.minimum,
    "max": torch.maximum,
    "step": lambda x: torch.heaviside(x, x.new_zeros(())),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "elu": lambda x, alpha: torch.where(x > 0, x, alpha * torch.expm1(x)),
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_functions_accept_fp32_and_refuse_a_small_error(function):
    names = ["p", "q"][: FUNCTIONS[function] - 1]
    problem = layer(in_channels=4, epilogue=f"{function}({', '.join(['acc', *names])})")
    case = make_case(problem, arrays=TorchArrays())
    result = IN_TORCH[function](fp32_convolution(*case.operands), *(case.arguments[name] for name in names))
    assert case.compare(result)
    assert not case.compare(result * 1.0001)
    in_numpy = replace(
        case,
        arrays=NumpyArrays(),
        operands=tuple(each.numpy() for each in case.operands),
        arguments={name: each.numpy() for name, each in case.arguments.items()},
    )
    assert in_numpy.compare(result.numpy())


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "fp8", "int8"])
def test_the_bound_passes_fp32_sums_and_catches_one_lost_term(dtype):
    case = make_case(layer(dtype=dtype), arrays=TorchArrays())
    x, w = (each.float().clone() for each in case.operands)

    def verdict(x, w):
        exact = F.conv2d(x.double(), w.double(), padding=1)
        return case.compare(
            case.arrays.store(exact if dtype == "int8" else fp32_convolution(x, w), case.result_element)
        )

    assert verdict(x, w)
    w[:, 100, 1, 1] = 0
    assert verdict(x, w).wrong > 300  # Of 576.
    assert case.compare(case.blank()).wrong == 576


def test_tf32_passes_only_on_request():
    case = make_case(layer(), arrays=TorchArrays())
    result = fp32_convolution(*((each.view(torch.int32) & ~0x1FFF).view(torch.float32) for each in case.operands))
    assert not case.compare(result)
    assert replace(case, problem=layer(implementation={"tf32": True})).compare(result)


def test_fast_sums_pass_only_on_request():
    problem = layer(dtype="fp8", out_dtype="fp32")
    case = make_case(problem, arrays=TorchArrays())
    result = (fp32_convolution(*case.operands).view(torch.int32) & ~0x3FF).view(torch.float32) * (1 - 2**-11)
    assert not case.compare(result)
    fast = replace(case, problem=problem.model_copy(update={"implementation": {"fast_sums": True}}))
    assert fast.compare(result) and not fast.compare(result * 1.02)


@pytest.mark.parametrize("text", ["leaky_relu(x, -3)", "elu(x, -1)", "abs(x)", "hardswish(x)", "silu(x)", "gelu(x)"])
def test_a_range_holds_the_extreme_between_its_ends(text):
    arrays, tree = NumpyArrays(), parse_expression(text, "x").tree
    whole = evaluate(arrays, tree, {"x": Bounded(np.array(0.5), np.array(-2.0), np.array(1.0))})
    each = evaluate(arrays, tree, {"x": Bounded.exactly(np.linspace(-2, 1, 3001))}).value
    assert whole.low == pytest.approx(each.min(), abs=1e-5) and whole.high == pytest.approx(each.max(), abs=1e-5)


def test_truncating_the_result_or_a_wrong_type_fails():
    case = make_case(layer(dtype="bf16", in_channels=8), arrays=TorchArrays())
    result = fp32_convolution(*case.operands)
    assert not case.compare((result.view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16())
    assert "expected results of" in case.compare(result).complaint


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_operand_expressions_round_before_the_product_and_spare_the_padding(dtype):
    problem = layer(dtype=dtype, in_channels=16, a_op="a * 0.5 + a_bias", b_op="tanh(b) * 3", out_dtype="fp32")
    case = make_case(problem, arrays=TorchArrays())
    x, w = (each.float() for each in case.operands)
    x, w = x * 0.5 + case.arguments["a_bias"].float()[:, None, None], torch.tanh(w) * 3
    element = case.arrays.element(case.operands[0])
    assert case.compare(fp32_convolution(case.arrays.store(x, element), case.arrays.store(w, element)))
    assert not case.compare(fp32_convolution(x, w))


def test_integer_expressions_wrap():
    case = make_case(layer(dtype="int8", in_channels=4, epilogue="acc * 2000000011 + 1"), arrays=TorchArrays())
    result = fp32_convolution(*case.operands).int() * 2000000011 + 1
    assert case.compare(result)
    assert not case.compare(result - 1)


def test_nan_must_be_exactly_where_it_belongs():
    case = make_case(layer(in_channels=2, epilogue="relu(acc)"), arrays=TorchArrays())
    case.operands[0][0, 0, 0, 0] = torch.nan
    result = fp32_convolution(*case.operands).relu()
    assert case.compare(result)
    assert case.compare(result.nan_to_num()).wrong == 8 * 4


def test_accumulating_fold():
    fields = {"layout": "NCHW", "dtype": "fp32", "batch": 1, "channels": 2, "input_size": 5, "filter_size": 2}
    case = make_case(parse_problem({"op": "col2im", **fields}), arrays=TorchArrays())
    folded, initial = F.fold(case.operands[0], 5, 2), torch.ones(1, 2, 5, 5)
    assert case.compare(folded)
    assert replace(case, initial=initial).compare(folded + initial)
    assert not replace(case, initial=initial).compare(folded)


@pytest.mark.parametrize("element", [Element.BF16, *(each for each in Element if each.is_float8)])
def test_small_floats_round_as_ml_dtypes_does(element):
    arrays, dtype = NumpyArrays(), getattr(ml_dtypes, element.value)
    values = np.append((np.arange(2**17, dtype=np.uint32) << 15).view(np.float32), np.float32([1.004, -0.3]))
    largest = np.inf if element is Element.BF16 else float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        wanted = values.clip(-largest, largest).astype(dtype).astype(np.float64)
        np.testing.assert_array_equal(arrays.rounded(values, element), wanted)


def test_cases_follow_the_target_and_need_sizes():
    assert make_case(layer(dtype="fp8"), "host:gfx942").operands[0].dtype == ml_dtypes.float8_e4m3fnuz
    empty = make_case(layer(batch=0, direction="backward_weight", epilogue="acc + 1"))
    assert empty.compare(np.ones((8, 512, 3, 3), np.float32))
    with pytest.raises(ArgumentError, match="missing batch"):
        make_case(layer(batch=None))
