"""Hopper's families: each trait is compiled anywhere, and checked against float64 on a Hopper GPU and on its model."""

import struct
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, UnsupportedProblem, parse_problem
from ckbuilder.backends import CPU, compile_kernel
from ckbuilder.binding import Reader, bind
from ckbuilder.elements import Element
from ckbuilder.families import FAMILIES, rank
from ckbuilder.families.sm90.convolution import pack_where_needed
from ckbuilder.families.sm90.packing import PackingLaunch
from ckbuilder.instance import Instance
from ckbuilder.reference import make_case
from ckbuilder.selection import choose
from ckbuilder.targets import HOST, parse_target
from ckbuilder.tuning.declared import dense_arguments, usual_form
from kernels.trial import Trial, check, reaches

SM_90, MODEL = parse_target("sm_90"), parse_target("host:sm_90")
LAYER = {"layout": "NHWC", "dtype": "bf16", "batch": 32, "in_channels": 64, "out_channels": 64, "input_size": 56}
THREE = LAYER | {"filter_size": 3, "padding": 1}
ONE = LAYER | {"filter_size": 1}
DEEP = {"in_channels": 512, "out_channels": 512, "input_size": 7, "batch": 128}
DATA, WEIGHT = {"direction": "backward_data"}, {"direction": "backward_weight"}
STRIDED = ONE | {"layout": "NCHW", "dtype": "fp16", "batch": 3, "stride": 2, "padding": 0}
UNALIGNED, CP_ASYNC = {"layout": "NCHW", "batch": 128, "input_size": 14}, {"cp_async": True}
FAST = {"dtype": "fp8", "implementation": {"fast_sums": True}}
TF32 = {"dtype": "fp32", "implementation": {"tf32": True}}
VOLUME = {"layout": "NDHWC", "batch": 1, "in_channels": 96, "out_channels": 96, "input_size": [3, 64, 64]}
EXPERTS = {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16"}
GATED = EXPERTS | {"gather": "a", "gate": "swiglu", "sizes": [[m, 4096, 1024] for m in (700, 0, 1301, 77)]}

# A problem, and settings that one of its candidates must have.
TRAITS = {
    "patches with resident filters": (THREE, {"halo": "patch", "resident": True, "in_turn": True}),
    "patches backward": (THREE | DATA, {"halo": "patch", "swapped": True}),
    "planes of padding left out": (THREE | DATA | VOLUME | {"padding": [0, 1, 1]}, {"halo": "patch", "tile_k": 96}),
    "im2col in a cluster": (THREE | DEEP, {"halo": None, "multicast": "a"}),
    "shared filters in a cluster": (ONE | {"out_channels": 128}, {"halo": None, "multicast": "b"}),
    "split K": (THREE | DEEP | {"batch": 1, "implementation": {"split_k": 3}}, {"split_k": 3}),
    "ping-pong": (THREE, {"halo": None, "in_turn": True, "resident": False}),
    "phases": (THREE | DATA | {"stride": 2}, {"phases": 4}),
    "split K, channels first": (
        THREE | DEEP | {"layout": "NCHW", "batch": 3, "implementation": {"split_k": 4}},
        {"split_k": 4},
    ),
    "a tile wider than the result": (
        ONE | {"batch": 1, "out_channels": 128, "implementation": {"tile": [16, 192, 64]}},
        {},
    ),
    "a residual": (ONE | {"epilogue": "relu(acc + bias + residual)"}, {"shuffles": True}),
    "moments beside a residual": (ONE | {"epilogue": "acc + residual", "statistics": "channel"}, {"shuffles": True}),
    "a residual by patches": (THREE | {"epilogue": "acc + residual"}, {"halo": "patch", "swapped": True}),
    "a residual by patches that break its vectors": (
        THREE | {"layout": "NCHW", "input_size": [8, 5], "epilogue": "acc + residual"},
        {"halo": "patch", "shuffles": False},
    ),
    "two large arrays": (ONE | {"epilogue": "acc * gate + residual"}, {"shuffles": True}),
    "an fp32 result": (ONE | {"out_dtype": "fp32", "epilogue": "acc + bias"}, {"two_stage": False}),
    "weight gradient by patches": (THREE | WEIGHT, {"halo": "patch", "two_stage": True}),
    "weight gradient by im2col": (THREE | WEIGHT | DEEP, {"halo": None}),
    "channels first in place": (ONE | {"layout": "NCHW"}, {}),
    "planes by cp.async": (ONE | UNALIGNED | {"in_channels": 200}, {"cp_async": True, "swapped": True}),
    "cp.async beside resident filters": (
        ONE | DATA | UNALIGNED | {"batch": 1024, "input_size": [7, 4]},
        CP_ASYNC | {"resident": True},
    ),
    "cp.async in a cluster": (ONE | UNALIGNED | {"out_channels": 256}, CP_ASYNC | {"multicast": "b"}),
    "cp.async with split K": (
        ONE | UNALIGNED | {"in_channels": 512, "implementation": {"split_k": 3}},
        CP_ASYNC | {"split_k": 3},
    ),
    "both operands by cp.async": (ONE | WEIGHT | UNALIGNED | {"in_channels": 200, "out_channels": 136}, CP_ASYNC),
    "a gradient by cp.async beside a copy": (STRIDED | WEIGHT | {"input_size": 28}, CP_ASYNC),
    "channels first by lines": (THREE | {"layout": "NCHW", "batch": 2, "input_size": 256}, {"halo": "line"}),
    "channels first by rows": (THREE | {"layout": "NCHW", "epilogue": "acc + residual"}, {"halo": "rows"}),
    "rows of odd length, backward": (
        THREE | DATA | {"layout": "NCDHW", "batch": 2, "out_channels": 96, "input_size": [3, 19, 125]},
        {"halo": "rows", "blocks_m": 2, "parts_m": 2},
    ),
    "odd planes in fp32": (ONE | DEEP | TF32 | {"layout": "NCHW"}, {"shuffles": True, "swapped": False}),
    "fp32 in whole lines": (THREE | TF32 | {"epilogue": "acc + bias"}, {"shuffles": True, "swapped": True}),
    "weight gradient by stacks": (THREE | WEIGHT | {"input_size": 28}, {"halo": "stack", "tile_k": 112}),
    "strided stacks, the last one short": (
        THREE | WEIGHT | {"batch": 60, "input_size": 14, "stride": 2},
        {"halo": "stack"},
    ),
    "a gradient by planes beside im2col": (THREE | WEIGHT | {"layout": "NCHW", "out_channels": 128}, {"halo": None}),
    "a thinned image beside planes": (STRIDED | WEIGHT, {}),
    "a thinned result": (STRIDED | DATA, {"phases": 1}),
    "phases, channels first": (THREE | DATA | {"layout": "NCHW", "stride": 2, "epilogue": "acc + bias"}, {}),
    "int8, requantised": (
        THREE | {"dtype": "int8", "out_dtype": "int8", "epilogue": "acc * scale"},
        {"shuffles": True},
    ),
    "int8 backward": (THREE | DATA | DEEP | {"dtype": "int8"}, {}),
    "TF32": (THREE | TF32, {}),
    "TF32 through registers": (ONE | TF32 | {"layout": "NCHW"}, {"a_in_registers": True, "parts_m": 2}),
    "two atoms from registers, staged": (
        ONE | DATA | TF32 | {"layout": "NCHW", "out_dtype": "bf16", "epilogue": "acc + residual"},
        {"a_in_registers": True, "blocks_m": 2},
    ),
    "TF32 weight gradient by planes": (ONE | WEIGHT | TF32 | {"layout": "NCHW"}, {"tile_k": 32}),
    "batch-minor copies": (THREE | WEIGHT | TF32 | {"layout": "NCHW", "stride": 2}, {"tile_k": 32}),
    "an odd number of taps in a cluster": (
        THREE | WEIGHT | TF32 | {"out_channels": 256},
        {"tile_n": 192, "multicast": "b"},
    ),
    "half a multicast box past the last channel": (
        ONE | WEIGHT | {"layout": "NCHW", "in_channels": 640, "out_channels": 256, "input_size": [8, 7]},
        {"tile_n": 192, "multicast": "b"},
    ),
    "a thinned batch-minor copy": (STRIDED | WEIGHT | TF32, {"tile_k": 8}),
    "fp8 as fp16": (THREE | {"dtype": "fp8"}, {"halo": "patch", "tile_k": 64}),
    "fp8 widened in registers": (THREE | {"dtype": "fp8", "out_dtype": "bf16"}, {"a_in_registers": True, "parts_m": 3}),
    "two widened atoms, in phases": (
        THREE | DATA | {"dtype": "fp8", "stride": 2, "out_channels": 128},
        {"a_in_registers": True, "blocks_m": 2},
    ),
    "fp8 with fast sums": (THREE | DEEP | FAST, {"tile_k": 128}),
    "fp8 experts": (EXPERTS | FAST | {"sizes": [[m, 4096, 1024] for m in (700, 0, 1301, 77)]}, {"tile_k": 128}),
    "widened experts": (
        EXPERTS | {"dtype": "fp8", "sizes": [[m, 4096, 1024] for m in (700, 0, 1301, 77)]},
        {"a_in_registers": True, "tile_k": 64},
    ),
    "widened experts with few tokens": (
        EXPERTS | {"dtype": "fp8", "out_dtype": "bf16", "sizes": [[m, 4096, 1024] for m in (5, 0, 17, 1) * 2]},
        {"a_in_registers": True, "tile_k": 128},
    ),
    "ragged K with a residual": (
        EXPERTS | {"layout": "CRR", "epilogue": "acc + residual", "sizes": [[128, 136, k] for k in (64, 600, 333)]},
        {"multicast": "a"},
    ),
    "ragged K": (EXPERTS | {"layout": "CRR", "sizes": [[520, 1024, k] for k in (700, 0, 1301, 7)]}, {}),
    "few tokens": (EXPERTS | {"sizes": [[m, 4096, 1024] for m in (5, 0, 17, 1) * 2]}, {"swapped": True}),
    "many tokens": (EXPERTS | {"sizes": [[m, 4096, 1024] for m in (700, 0, 1301, 77)]}, {"tile_k": 64}),
    "gathered and gated": (GATED | {"keep_ungated": True}, {"tile_n": 256, "multicast": "b"}),
    "an interleaved gate": (GATED | {"layout": "RRR", "gate_layout": "interleaved"}, {"in_turn": True}),
    "block scales": (GATED | FAST | {"block_scales": True}, {"tile_m": 256}),
    "gathered K": (
        EXPERTS | {"layout": "CRR", "gather": "b", "sizes": [[512, 1024, k] for k in (700, 0, 1301, 7)]},
        {"in_turn": True},
    ),
}

# On the model a problem has these sizes instead, which a CPU gets through in a moment.
SMALL = {"batch": 2, "input_size": [24, 20]}
MODEL_SIZES = {
    "planes of padding left out": {"input_size": [3, 16, 16]},
    "im2col in a cluster": {"batch": 8, "input_size": 23, "in_channels": 16, "out_channels": 256},
    "shared filters in a cluster": {"batch": 9, "input_size": 31},
    "split K": {"in_channels": 128, "out_channels": 80},
    "split K, channels first": {"in_channels": 128, "out_channels": 80},
    "a tile wider than the result": {"input_size": 12},
    "a residual by patches that break its vectors": {"batch": 6},
    "weight gradient by patches": {"batch": 8, "input_size": [32, 24]},
    "weight gradient by im2col": {"batch": 5, "in_channels": 128, "out_channels": 128},
    "planes by cp.async": {"batch": 5},
    "cp.async beside resident filters": {"batch": 27},
    "cp.async in a cluster": {"batch": 43},
    "cp.async with split K": {"batch": 2},
    "both operands by cp.async": {"batch": 5},
    "a gradient by cp.async beside a copy": {},
    "channels first by lines": {"batch": 1, "input_size": [5, 256]},
    "channels first by rows": {"batch": 1, "input_size": [7, 72]},
    "rows of odd length, backward": {"batch": 1, "input_size": [2, 5, 67]},
    "odd planes in fp32": {"batch": 7, "in_channels": 64, "out_channels": 72},
    "weight gradient by stacks": {"batch": 8, "input_size": [5, 28]},
    "strided stacks, the last one short": {"batch": 15},
    "TF32 through registers": {"batch": 5, "input_size": 14},
    "batch-minor copies": {"batch": 30, "input_size": [7, 6]},
    "an odd number of taps in a cluster": {"batch": 16, "input_size": [3, 4]},
    "half a multicast box past the last channel": {"input_size": [8, 7]},
    "int8 backward": {"batch": 5, "in_channels": 128, "out_channels": 256},
    "fp8 with fast sums": {"batch": 16, "in_channels": 256, "out_channels": 128},
    "fp8 experts": {"sizes": [[m, 256, 512] for m in (170, 0, 301, 77)]},
    "widened experts": {"sizes": [[m, 256, 208] for m in (170, 0, 301, 77)]},
    "widened experts with few tokens": {"sizes": [[m, 256, 272] for m in (5, 0, 17, 1) * 3]},
    "ragged K with a residual": {},
    "ragged K": {"sizes": [[136, 256, k] for k in (200, 0, 301, 7)]},
    "few tokens": {"sizes": [[m, 256, 256] for m in (5, 0, 17, 1) * 9]},
    "many tokens": {"sizes": [[m, 256, 256] for m in (170, 0, 301, 77)]},
    "gathered and gated": {"sizes": [[m, 512, 320] for m in (170, 0, 301, 77)]},
    "an interleaved gate": {"sizes": [[m, 272, 256] for m in (170, 0, 301, 77)]},
    "block scales": {"sizes": [[m, 256, 272] for m in (270, 0, 141)]},
    "gathered K": {"sizes": [[136, 256, k] for k in (200, 0, 601, 7)]},
}
# The traits that run on the model without `--full`.
MODEL_SAMPLE = (
    "patches with resident filters",
    "patches backward",
    "planes of padding left out",
    "im2col in a cluster",
    "shared filters in a cluster",
    "split K",
    "ping-pong",
    "phases",
    "a residual",
    "two large arrays",
    "channels first in place",
    "planes by cp.async",
    "both operands by cp.async",
    "channels first by lines",
    "channels first by rows",
    "odd planes in fp32",
    "weight gradient by patches",
    "strided stacks, the last one short",
    "a thinned result",
    "int8, requantised",
    "TF32",
    "TF32 through registers",
    "fp8 widened in registers",
    "batch-minor copies",
    "half a multicast box past the last channel",
    "fp8 with fast sums",
    "ragged K",
    "few tokens",
    "block scales",
)
ORDERS = ("", "reverse", "shuffle")


@pytest.fixture(autouse=True)
def every_configuration(monkeypatch):
    """Only the cheapest few are listed otherwise, and the cost model would decide what is tested."""
    monkeypatch.setattr("ckbuilder.families.sm90.family.MAX_CANDIDATES", 1000)


def form_of(problem):
    return "ragged" if problem.layout == "CRR" else usual_form(problem)


def candidate_for(name, target):
    fields, wanted = TRAITS[name]
    problem = parse_problem(fields | MODEL_SIZES.get(name, SMALL) if target.on_host else fields)
    work = bind(problem, target.fp8, dense_arguments(problem, target, form_of(problem))).work
    listed = (each for each in rank(work, target) if each.family.endswith("Wgmma"))
    return problem, next(each for each in listed if not each.refusal and wanted.items() <= each.settings.items())


@pytest.mark.parametrize("name", TRAITS)
@pytest.mark.sample(every=4)
def test_a_trait_compiles_without_spills(needs, name):
    needs("nvrtc")
    for launch in candidate_for(name, SM_90)[1]._plan().launches:
        used = compile_kernel(launch.kernel, SM_90).resources
        assert used.spills == 0 and used.shared_bytes <= SM_90.shared_bytes
        # Consumers would wait for ever for registers that the block was never given.
        if "consumer_registers = 0" not in launch.kernel.source and launch.maps:
            assert used.registers == 65536 // launch.kernel.threads // 8 * 8


@pytest.fixture
def target(request):
    """Hopper or its model, by name."""
    if request.param == SM_90.name and request.getfixturevalue("gpu") != SM_90.name:
        pytest.skip("needs a Hopper GPU")
    return parse_target(request.param)


def on_both_targets(cases, sample):
    """Every case on a GPU. On the model, those outside the sample need `--full`."""
    on_gpu = [pytest.param(SM_90.name, case, marks=pytest.mark.gpu) for case in cases]
    return on_gpu + [pytest.param(MODEL.name, case, marks=() if case in sample else pytest.mark.full) for case in cases]


def verdicts_on(name, target, monkeypatch):
    """Of a trait's problem. The model runs it with its threads in each order."""
    problem, candidate = candidate_for(name, target)
    case, instance = make_case(problem, target.name, form=form_of(problem)), Instance(problem, target, candidate)
    for order in ORDERS if target.on_host else [""]:
        monkeypatch.setenv("CKBUILDER_HOST_ORDER", order)
        yield case.check(instance)


@pytest.mark.parametrize(("target", "name"), on_both_targets(TRAITS, MODEL_SAMPLE), indirect=["target"])
def test_a_trait_matches_float64(monkeypatch, target, name):
    for verdict in verdicts_on(name, target, monkeypatch):
        assert verdict, verdict.complaint


def test_the_sample_has_every_family_and_trait():
    sample = [candidate_for(name, MODEL)[1] for name in MODEL_SAMPLE]
    assert {each.family for each in sample} == {family.name for family in FAMILIES if family.name.endswith("Wgmma")}
    reached = {item for each in sample for item in each.settings.items()}
    flags = ("in_turn", "swapped", "resident", "shuffles", "two_stage")
    wanted = {(flag, value) for flag in flags for value in (False, True)}
    wanted |= {("halo", form) for form in (None, "line", "patch", "rows", "stack")}
    assert wanted | {("multicast", "a"), ("multicast", "b"), ("phases", 4)} <= reached


def drawn_trial(number, random):
    """The whole space's draws are mostly too small or too odd to reach these traits."""
    pick = lambda *values: random.choice(values)  # noqa: E731
    dtype = pick("bf16", "bf16", "fp16", "fp16", "fp8", "int8", "fp32")
    how = {"fp32": {"tf32": True}, "fp8": pick({}, {"fast_sums": True})}.get(dtype, {})
    problem = {"dtype": dtype, "out_dtype": pick(None, None, None, "bf16", "fp32", dtype), "implementation": how}
    if epilogue := pick(None, None, "acc * scale + bias", "relu(acc) + residual"):
        problem["epilogue"] = epilogue
    if number % 6 == 0:
        form, n, k = pick("packed", "ragged"), pick(136, 256, 528), pick(128, 400, 1024)
        lengths = [600, *(pick(0, 1, 63, 64, 200, 333) for _ in range(pick(1, 4)))]
        random.shuffle(lengths)
        sizes = [[each, n, k] if form == "packed" else [k, n, each] for each in lengths]
        problem |= {"op": "grouped_gemm", "layout": "CRR" if form == "ragged" else pick("RCR", "RRR"), "sizes": sizes}
        return Trial(problem, "sm_90", "torch:cuda", form=form, spare_rows=pick(0, 9), wildcard=True, seed=number)
    rank, groups, taps = pick(1, 2, 2, 2, 2, 3), pick(1, 1, 1, 2), pick(1, 1, 3, 3, 2)
    stride, axes = pick(1, 1, 2, 2, 3), "DHW"[-rank:]
    size = [pick(2, 3), pick(4, 7, 8), pick(6, 7, 8, 14, 16, 64 if rank == 1 else 5)][-rank:]
    problem |= {
        "direction": pick("forward", "backward_data", *["backward_weight"] * 2 * ("8" not in dtype)),
        "layout": pick(f"N{axes}C", f"NC{axes}"),
        "batch": pick(2, 8, 15, 16),
        "groups": groups,
        "in_channels": groups * pick(32, 64, 96, 160),
        "out_channels": groups * pick(32, 64, 128, 160),
        "input_size": [each * stride - pick(0, 0, stride - 1) for each in size],
        "filter_size": taps,
        "stride": stride,
        "dilation": pick(1, 1, 1, 2),
        "padding": "same",
    }
    left_open = pick([], [], ["batch", "input_size"])
    return Trial(problem, "sm_90", "torch:cuda", open=left_open, wildcard=True, seed=number)


def reaching_trial(number, target):
    """A draw and its filter: a Hopper family must be able to run it, for a third of the numbers with a halo."""

    def is_wanted(candidate):
        return candidate.family.endswith("Wgmma") and (number % 3 != 1 or candidate.settings["halo"] is not None)

    random = Random(number)
    draws = (drawn_trial(number, random) for _ in range(200))
    if target.on_host:
        draws = (replace(each, target=target.name, library="numpy", order=ORDERS[number % 3]) for each in draws)
    return next(trial for trial in draws if reaches(trial, is_wanted)), is_wanted


def test_a_trial_fails_if_it_cannot_reach_what_it_asks_for():
    with pytest.raises(AssertionError, match="no candidate is of the wanted kind"):
        check(Trial(ONE | {"batch": 1, "input_size": 2}), lambda each: each.family.endswith("Wgmma"))


@pytest.mark.parametrize(("target", "number"), on_both_targets(range(180), [1, 5]), indirect=["target"])
def test_drawn_problems_match_float64(target, number):
    assert check(*reaching_trial(number, target))


@pytest.mark.parametrize(("target", "number"), on_both_targets(range(40), []), indirect=["target"])
def test_drawn_operands_that_wgmma_cannot_take_as_they_are(target, number):
    """TF32 with channels first in each direction, and fp8 with exact sums in the two that widen it in registers."""
    random, is_tf32 = Random(number), number % 5 < 3
    direction = ("forward", "backward_data", "backward_weight")[number % 5 % 3]

    def is_wanted(candidate):
        is_wgrad = direction == "backward_weight"
        return candidate.family.endswith("Wgmma") and (is_wgrad or "a_in_registers" in candidate.settings)

    def draw():
        trial = drawn_trial(1, random)
        axes = "DHW"[-len(trial.problem["input_size"]) :]
        changes = TF32 | {"layout": f"NC{axes}"} if is_tf32 else {"dtype": "fp8", "implementation": {}}
        changes |= {"direction": direction, "out_dtype": random.choice([None, None, "bf16"])}
        trial = replace(trial, problem=trial.problem | changes)
        return replace(trial, target=target.name, library="numpy") if target.on_host else trial

    assert check(next(trial for trial in (draw() for _ in range(200)) if reaches(trial, is_wanted)), is_wanted)


@pytest.mark.parametrize(("channels", "is_by_tma"), [(72, True), (76, False)])
def test_tma_stores_only_rows_of_whole_16_bytes(channels, is_by_tma):
    fields = ONE | {"batch": 1, "input_size": 1, "out_channels": channels}
    instance = Instance(parse_problem(fields | {"implementation": {"family": "GroupedConvFwd_Wgmma"}}), SM_90, None)
    assert (len(instance._expected.plan.launches[0].maps) == 3) == is_by_tma


def test_an_instance_of_a_packed_candidate_knows_its_target():
    problem, candidate = candidate_for("few tokens", SM_90)
    assert Instance(problem, SM_90, candidate).target == "sm_90"


def test_open_image_sizes_share_a_few_weight_gradients():
    problem = parse_problem(THREE | WEIGHT | {"dtype": "fp16", "batch": None, "input_size": None})
    kernels = set()
    for size in range(16, 65, 2):
        x = np.empty((32, size, size, 64), np.float16)
        bound = bind(problem, SM_90.fp8, Reader(problem).describe((x, x), None, {})[0])
        kernels.add(tuple(choose(bound, SM_90).kernels))
    assert len(kernels) <= 10


@pytest.mark.parametrize(
    ("batch", "side", "channels", "filters", "dilation"), [(24, 17, 1024, 128, 4), (32, 13, 320, 768, 6)]
)
def test_a_weight_gradient_with_much_padding_loads_few_lines_for_its_products(batch, side, channels, filters, dilation):
    """On an H100, tiles with 192 channels and under 128 filters took 1.3 times as long."""
    sizes = {"batch": batch, "input_size": side, "in_channels": channels, "out_channels": filters, "filter_size": 3}
    fields = {
        "direction": "backward_weight",
        "layout": "NHWC",
        "dtype": "bf16",
        "dilation": dilation,
        "padding": dilation,
    }
    assert ConvolutionBuilder(fields | sizes, "sm_90").candidates()[0].settings["tile_m"] >= 128


def test_only_what_tma_cannot_address_is_copied():
    def kernels(fields):
        return [name.partition("<")[0] for name in ConvolutionBuilder(parse_problem(fields), "sm_90").kernel_names()]

    assert kernels(THREE) == kernels(ONE | {"layout": "NCHW"}) == ["GroupedConvFwd_Wgmma"]
    assert kernels(ONE | TF32 | {"layout": "NCHW", "in_channels": 512, "out_channels": 512}) == ["GroupedConvFwd_Wgmma"]
    assert kernels(THREE | {"layout": "NCHW"}) == ["DevicePackOperand", "GroupedConvFwd_Wgmma"]
    in_tf32 = WEIGHT | TF32 | {"implementation": {"tf32": True, "family": "GroupedConvBwdWeightTwoStage_Wgmma"}}
    assert "DevicePackOperand" not in kernels(ONE | in_tf32 | {"layout": "NCHW"})
    assert kernels(ONE | in_tf32).count("DevicePackOperand") == 1
    assert kernels(STRIDED | DATA | {"batch": 128}) == ["GroupedConvBwdData_Wgmma", "DeviceUnpackResult"]


@pytest.mark.parametrize(
    ("changes", "target", "reason"),
    [
        ({}, "sm_80", "need sm_90"),
        ({"dtype": "fp32"}, "sm_90", "no matrix instruction for float32"),
        ({"groups": 16}, "sm_90", "channels in multiples of 8"),
        ({"stride": 9}, "sm_90", "strides up to 8"),
    ],
)
def test_a_refusal_gives_its_reason(changes, target, reason):
    problem = parse_problem(THREE | changes | {"implementation": {"family": "GroupedConvFwd_Wgmma"}})
    with pytest.raises(UnsupportedProblem, match=reason):
        ConvolutionBuilder(problem, target).build()


def copies_on_host(fields, element):
    """Runs the copies around Hopper's kernel on the host. Gives each one's array, channels last, and its copy."""
    problem = parse_problem(THREE | {"dtype": "fp16", "batch": 3} | fields)
    packings, case = pack_where_needed(bind(problem, HOST.fp8).work, element).packings, make_case(problem)
    arrays = [*case.operands, case.blank()]
    workspace = np.random.default_rng(0).integers(0, 100, packings[-1].end, np.uint8)
    addresses = struct.pack("4Q", *(each.ctypes.data for each in (*arrays, workspace)))
    for copies in [
        *PackingLaunch.group([each for each in packings if not each.is_result]),
        *PackingLaunch.group([each for each in packings if each.is_result]),
    ]:
        launch = copies.launch(HOST)
        CPU.load(launch.kernel, HOST).launch(launch.blocks, addresses + bytes(launch.constants), 0)
    for packing in packings:
        array, copy = arrays[packing.array.tensor.address], workspace[packing.start : packing.end]
        array = np.moveaxis(array, 1, -1) if problem.layout.value.startswith("NC") else array
        yield (
            array,
            copy.view(np.float16 if element is Element.FP16 and not packing.is_result else array.dtype),
            packing,
        )


def padded(array, dtype):
    """Channels to 16 bytes."""
    rows = array.reshape(-1, array.shape[-1]).astype(dtype)
    return np.pad(rows, ((0, 0), (0, -array.shape[-1] % (16 // rows.itemsize)))).ravel()


@pytest.mark.parametrize(
    ("fields", "element"),
    [
        ({"layout": "NCHW", "in_channels": 70, "input_size": [6, 4]}, Element.FP16),
        ({"layout": "NCHW", "in_channels": 3, "input_size": 7}, Element.FP16),
        ({"in_channels": 5, "input_size": [5, 3]}, Element.FP16),
        ({"layout": "NCHW", "dtype": "fp8", "in_channels": 20, "input_size": [4, 8]}, Element.FP16),
        ({"layout": "NCHW", "dtype": "int8", "in_channels": 130, "input_size": [4, 8]}, Element.INT8),
        ({"layout": "NCHW", "dtype": "fp32", "in_channels": 6, "input_size": [5, 2]}, Element.FP32),
    ],
)
def test_a_copy_is_channels_last_and_padded_with_zeros(fields, element):
    copies = list(copies_on_host(fields, element))
    assert len(copies) == 2
    for array, copy, _ in copies:
        expected = padded(array, copy.dtype)
        assert np.array_equal(copy[: expected.size], expected)


@pytest.mark.parametrize(
    "fields",
    [
        STRIDED | {"input_size": [9, 6]},
        STRIDED | DATA | {"input_size": 14, "in_channels": 72},
        STRIDED | DATA | {"input_size": [7, 9], "in_channels": 3, "out_dtype": "fp32", "stride": [2, 3]},
    ],
)
def test_the_copy_for_one_strided_tap_has_only_the_pixels_that_it_meets(fields):
    array, copy, packing = next(copies_on_host(fields, Element.FP16))
    met = np.s_[:, :: packing.steps["h"], :: packing.steps["w"]]
    kept = copy[: padded(array[met], copy.dtype).size].reshape(*array[met].shape[:-1], -1)
    assert np.array_equal(kept[..., : array.shape[-1]], array[met]) and array[met].size < array.size / 3
    if packing.is_result:
        array[met] = 0
        assert not array.any()
