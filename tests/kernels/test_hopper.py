"""Hopper's families: each trait is compiled anywhere, and checked against float64 on a Hopper GPU."""

import struct

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, UnsupportedProblem, parse_problem
from ckbuilder.backends import CPU, compile_kernel
from ckbuilder.binding import bind
from ckbuilder.families import rank
from ckbuilder.families.hopper.convolution import Access
from ckbuilder.instance import Instance
from ckbuilder.reference import make_case
from ckbuilder.targets import HOST, parse_target
from ckbuilder.tuning.declared import bind_usual

SM_90 = parse_target("sm_90")
LAYER = {"layout": "NHWC", "dtype": "bf16", "batch": 32, "in_channels": 64, "out_channels": 64, "input_size": 56}
THREE = LAYER | {"filter_size": 3, "padding": 1}
ONE = LAYER | {"filter_size": 1}
DEEP = {"in_channels": 512, "out_channels": 512, "input_size": 7, "batch": 128}
DATA, WEIGHT = {"direction": "backward_data"}, {"direction": "backward_weight"}
VOLUME = {"layout": "NDHWC", "batch": 1, "in_channels": 96, "out_channels": 96, "input_size": [3, 64, 64]}
EXPERTS = {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16"}

# A problem, and settings that one of its candidates must have.
TRAITS = {
    "patches with resident filters": (THREE, {"halo": "patch", "resident": True, "in_turn": True}),
    "patches backward": (THREE | DATA, {"halo": "patch", "swapped": True}),
    "planes of padding left out": (THREE | DATA | VOLUME | {"padding": [0, 1, 1]}, {"halo": "patch", "tile_k": 96}),
    "im2col in a cluster": (THREE | DEEP, {"halo": None, "multicast": "a"}),
    "phases": (THREE | DATA | {"stride": 2}, {"phases": 4}),
    "a tile wider than the result": (
        ONE | {"batch": 1, "out_channels": 128, "implementation": {"tile": [16, 192, 64]}},
        {},
    ),
    "a residual": (ONE | {"epilogue": "relu(acc + bias + residual)"}, {"shuffles": True}),
    "an fp32 result": (ONE | {"out_dtype": "fp32", "epilogue": "acc + bias"}, {"two_stage": False}),
    "weight gradient by patches": (THREE | WEIGHT, {"halo": "patch", "two_stage": True}),
    "weight gradient by im2col": (THREE | WEIGHT | DEEP, {"halo": None}),
    "channels first in place": (ONE | {"layout": "NCHW"}, {}),
    "channels first by rows": (THREE | {"layout": "NCHW", "batch": 2, "input_size": 256}, {"halo": "line"}),
    "few tokens": (EXPERTS | {"sizes": [[m, 4096, 1024] for m in (5, 0, 17, 1) * 2]}, {"swapped": True}),
    "many tokens": (EXPERTS | {"sizes": [[m, 4096, 1024] for m in (700, 0, 1301, 77)]}, {"tile_k": 64}),
}


def candidate_for(name, target):
    fields, wanted = TRAITS[name]
    problem = parse_problem(fields)
    listed = (each for each in rank(bind_usual(problem, target).work, target) if each.family.endswith("Wgmma"))
    return problem, next(each for each in listed if not each.refusal and wanted.items() <= each.settings.items())


@pytest.mark.parametrize("name", TRAITS)
def test_a_trait_compiles_without_spills(needs, name):
    needs("nvrtc")
    for launch in candidate_for(name, SM_90)[1]._plan().launches:
        used = compile_kernel(launch.kernel, SM_90).resources
        assert used.spills == 0 and used.shared_bytes <= SM_90.shared_bytes
        # Consumers would wait for ever for registers that the block was never given.
        if "consumer_registers = 0" not in launch.kernel.source and launch.maps:
            assert used.registers == 65536 // launch.kernel.threads // 8 * 8


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRAITS)
def test_a_trait_matches_float64(gpu, name):
    if gpu != "sm_90":
        pytest.skip("needs a Hopper GPU")
    problem, candidate = candidate_for(name, SM_90)
    verdict = make_case(problem, gpu, form="packed").check(Instance(problem, SM_90, candidate))
    assert verdict, verdict.complaint


def test_only_what_tma_cannot_address_is_copied():
    def kernels(fields):
        return [name.partition("<")[0] for name in ConvolutionBuilder(parse_problem(fields), "sm_90").kernel_names()]

    assert kernels(THREE) == kernels(ONE | {"layout": "NCHW"}) == ["GroupedConvFwd_Wgmma"]
    assert kernels(THREE | {"layout": "NCHW"}) == ["DevicePackOperand"] * 2 + ["GroupedConvFwd_Wgmma"]


@pytest.mark.parametrize(
    ("changes", "target", "reason"),
    [
        ({}, "sm_80", "need sm_90"),
        ({"dtype": "int8"}, "sm_90", "multiplies fp16 and bf16"),
        ({"groups": 16}, "sm_90", "channels in eights"),
        ({"stride": 9}, "sm_90", "strides up to 8"),
    ],
)
def test_a_refusal_gives_its_reason(changes, target, reason):
    problem = parse_problem(THREE | changes | {"implementation": {"family": "GroupedConvFwd_Wgmma"}})
    with pytest.raises(UnsupportedProblem, match=reason):
        ConvolutionBuilder(problem, target).build()


@pytest.mark.parametrize(
    ("layout", "channels", "size"), [("NCHW", 70, [6, 4]), ("NCHW", 3, [7, 7]), ("NHWC", 5, [5, 3])]
)
def test_a_copy_is_channels_last_and_padded_with_zeros(layout, channels, size):
    problem = parse_problem(
        THREE | {"layout": layout, "dtype": "fp16", "batch": 3, "in_channels": channels, "input_size": size}
    )
    packings = Access.of(bind(problem, HOST.fp8).work).packings
    operands = make_case(problem).operands
    workspace = np.full(packings[-1].end // 2, np.nan, np.float16)
    addresses = struct.pack("4Q", *(each.ctypes.data for each in operands), 0, workspace.ctypes.data)
    for packing, operand in zip(packings, operands, strict=True):
        launch = packing.launch(HOST)
        CPU.load(launch.kernel, HOST).launch(launch.blocks, addresses + launch.constants, 0)
        rows = (np.moveaxis(operand, 1, -1) if layout == "NCHW" else operand).reshape(-1, channels)
        expected = np.pad(rows, ((0, 0), (0, -channels % 8))).ravel()
        assert np.array_equal(workspace[packing.start // 2 :][: expected.size], expected)
