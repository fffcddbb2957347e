"""The benchmark's parts, on the CPU."""

import time

import pytest
import torch

from ckbuilder import ConvolutionBuilder
from ckbuilder.bench import Layer, Row, rotate, select, summarise, time_calls, time_run, vary
from ckbuilder.bench.floor import work
from ckbuilder.bench.peer import FUSED, make_peer
from ckbuilder.bench.sweep import sweep
from ckbuilder.errors import ArgumentError
from ckbuilder.problem import load_problems, parse_problem
from ckbuilder.reference import CupyArrays, NumpyArrays, TorchArrays, make_case

WINDOW = {"dtype": "fp32", "batch": 2, "groups": 2, "input_size": 7, "filter_size": 3, "stride": 2}
CONV = {**WINDOW, "in_channels": 4, "out_channels": 6}
GEMM = {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp32"}
PADDINGS = {"NWC": [2, 0], "NCHW": [[0, 1], [2, 1]], "GNHWC": 1, "NDHWC": "same"}
PROBLEMS = [
    *(
        {**CONV, "layout": layout, "padding": padding, "direction": direction}
        for layout, padding in PADDINGS.items()
        for direction in ("fwd", "dgrad", "wgrad")
    ),
    *(
        {**WINDOW, "op": op, "channels": 4, "layout": layout, "padding": PADDINGS[layout]}
        for layout in ("NWC", "NCHW", "GNHWC")
        for op in ("im2col", "col2im")
    ),
    *({**CONV, "layout": layout, "padding": padding, "epilogue": FUSED} for layout, padding in PADDINGS.items()),
    {**GEMM, "sizes": [[3, 4, 5], [0, 4, 5], [2, 4, 5]]},
    {**GEMM, "layout": "CRC", "sizes": [[3, 4, 5], [2, 6, 1]]},
]


class Writes:
    """An instance that writes a given result."""

    def __init__(self, case, result):
        self.case, self.result = case, result

    def run(self, *operands, out, **arguments):
        for target, values in zip(self.case.as_list(out), self.result, strict=True):
            target.copy_(values)


@pytest.mark.parametrize("fields", PROBLEMS)
def test_the_peer_computes_the_same_problem(fields):
    layer = Layer(parse_problem(fields), "host")
    case, peer = layer.case, make_peer(layer.case)
    expected = case.as_list(case.expected())
    for storages, wanted, got in zip(case.storages, expected, peer.logical(peer.call(*peer.inputs)), strict=True):
        torch.testing.assert_close(got, storages[-1].view(case.arrays, wanted).float())
    assert layer.time_peer() > 0
    assert not layer.check(Writes(case, expected))
    expected[0].view(-1)[0] += 0.01
    assert layer.check(Writes(case, expected)).startswith("1 of")


@pytest.mark.parametrize(
    ("layout", "form"), [("NHWC", torch.channels_last), ("NWC", torch.channels_last), ("NCHW", torch.contiguous_format)]
)
def test_the_peer_keeps_the_layout(layout, form):
    peer = make_peer(make_case(parse_problem({**CONV, "layout": layout}), arrays=TorchArrays()))
    assert all(each.is_contiguous(memory_format=form) for each in (*peer.inputs, peer.call(*peer.inputs)))


def test_the_floor_counts_only_what_must_be_read():
    strided = parse_problem({**CONV, "layout": "NHWC", "filter_size": 1})
    assert work(strided) == (2 * (2 * 16 * 6) * 2, 4 * (2 * 16 * 4 + 6 * 2 + 2 * 16 * 6))
    assert work(parse_problem({**GEMM, "sizes": [[2, 3, 4], [0, 3, 4]]})) == (48, 4 * (8 + 12 + 6))


@pytest.mark.parametrize("library", [NumpyArrays, TorchArrays])
def test_rotation_exceeds_the_cache(library):
    arrays = library()
    arrays.on_gpu = True
    copies = rotate(arrays, ((arrays.zeros((10**7,)),), {"alpha": 2.0}))
    copies[0][0][0][0] = 1
    assert [(float(operands[0][0]), keywords) for operands, keywords in copies] == [
        (x, {"alpha": 2.0}) for x in (1, 0, 0)
    ]


def test_times_are_in_microseconds():
    assert 2000 <= time_calls(NumpyArrays(), time.sleep, [0.002]) < 200_000


def test_summary():
    rows = [
        Row("a", "forward", 3, ours=1.0, peer=8.0, floor=0.5),
        Row("b", "forward", 1, ours=4.0, peer=2.0, floor=2.0),
        Row("c", "forward", 1, peer=100.0, failure="wrong"),
    ]
    (summary,) = summarise(rows)
    assert (summary.speedup, summary.floor_share) == pytest.approx((2, 0.5))
    assert (summary.ours_total, summary.peer_total, summary.worst, summary.failures) == (7, 26, "b", 1)


def test_selecting_and_varying():
    entries = load_problems("resnet50")
    assert len(select(entries, ["b128/1"])) == 11
    varied = vary(select(entries, ["resnet50_b128/1"]), direction="all", batch=2, channels_first=True)
    assert [(x.problem.direction, x.problem.batch, x.problem.layout) for x in varied] == [
        (direction, 2, "NCHW") for direction in ("forward", "backward_data", "backward_weight")
    ]
    assert vary(load_problems("moe"), direction="all", batch=2) == load_problems("moe")
    with pytest.raises(ArgumentError, match="dtype: expected one of"):
        vary(entries, dtype="fp128")


def test_the_sweep_is_seeded_varied_and_modest():
    entries = sweep(150, 1)
    assert entries[:20] == sweep(20, 1) != sweep(20, 2)
    problems = [entry.problem for entry in entries]
    assert [len({getattr(each, field) for each in problems}) for field in ("layout", "dtype", "direction")] == [6, 3, 3]
    assert all(flop < 2e11 and size < 1e9 for flop, size in map(work, problems))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_checking_and_timing_on_a_gpu(library, dtype, needs):
    needs(library)
    fields = {"layout": "NHWC", "dtype": dtype, "input_size": 200, "epilogue": "gelu(acc + bias)"}
    problem = parse_problem({**CONV, **fields})
    instance = ConvolutionBuilder(problem).build()
    case = make_case(problem, instance.target, arrays=TorchArrays("cuda") if library == "torch" else CupyArrays())
    assert case.check(instance)
    assert not case.compare(case.blank())
    assert 0.5 < time_run(case, instance) < 10_000


def test_portable_keeps_to_the_tiled_families():
    for name in ("resnet50", "depthwise"):
        (entry,) = vary(load_problems(name)[:1], portable=True)
        assert ConvolutionBuilder(entry.problem, "sm_90").kernel_names()[0].startswith("GroupedConvFwdMultipleABD_Xdl")
