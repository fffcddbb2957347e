"""Small problems that reach each family."""

import pytest

from ckbuilder import DataType, Direction, Instance, parse_problem
from ckbuilder.families import rank, stored_candidate
from ckbuilder.targets import BF16, FNUZ, FP32, OCP, parse_target
from ckbuilder.tuning.declared import bind_usual

# Odd sizes leave partial tiles, and the reduction has enough steps to go round the deepest pipeline.
CONV = {
    "layout": "NHWC",
    "batch": 2,
    "in_channels": 48,
    "out_channels": 80,
    "input_size": [11, 9],
    "filter_size": 3,
    "padding": 1,
}
REARRANGE = {"layout": "NHWC", "batch": 2, "channels": 16, "input_size": 9, "filter_size": 3, "padding": 1, "stride": 2}
PRODUCTS = {
    "forward": CONV | {"direction": "forward", "epilogue": "relu(acc + bias)"},
    "backward_data": CONV | {"direction": "backward_data", "stride": 2},
    "backward_weight": CONV | {"direction": "backward_weight", "implementation": {"split_k": 2}},
    "grouped_gemm": {"op": "grouped_gemm", "layout": "RCR", "sizes": [[3, 48, 32], [0, 16, 16], [70, 80, 304]]},
}
FAMILIES = {
    **{f"{name}_{gemm}": fields | {"gemm": gemm} for name, fields in PRODUCTS.items() for gemm in ("xdl", "dl")},
    **{op: REARRANGE | {"op": op} for op in ("column_to_image", "image_to_column")},
}
_NORM = {"op": "normalization", "layout": "NHWC", "batch": 2, "channels": 24, "input_size": [5, 9]}
_NORM |= {"epilogue": "relu(acc * gamma + beta + residual)"}
NORMS = {
    f"{kind}_norm_{direction}": _NORM | more | {"kind": kind, "direction": direction, "gradients": gradients}
    for kind, more in {"group": {"groups": 6}, "batch": {"layout": "NCHW"}, "rms": {}}.items()
    for direction, gradients in {"forward": [], "backward": ["gamma", "beta", "residual"]}.items()
}
HALO, STRIPS = "ConvDirect_Halo", "DeviceDepthwiseConv_BandedStrips"
_DIRECT_SHAPES = {
    "DeviceDepthwiseConv_Direct": {"groups": 24, "in_channels": 24, "out_channels": 24, "stride": 2},
    "DeviceDepthwiseConv_Banded": {"groups": 8, "in_channels": 8, "out_channels": 8, "filter_size": 9, "padding": 4},
    STRIPS: {"groups": 8, "in_channels": 8, "out_channels": 8, "filter_size": [4, 7], "padding": 2},
    "DeviceDepthwiseConv_Blocked": {"groups": 2, "in_channels": 2, "out_channels": 2, "filter_size": [3, 5]},
    "GroupedConvDirect_SmallGroups": {"groups": 12, "out_channels": 48},
    "ConvDirect_FewChannels": {"in_channels": 3, "out_channels": 32, "stride": 2},
    HALO: {},
    "ConvBwdDataPatches_Xdl_CShuffle": {"in_channels": 3, "stride": 3},
    "ConvBwdDataOverlapAdd": {"in_channels": 2, "filter_size": [3, 6], "stride": [2, 4]},
}
# The families for particular shapes, which all take the 16-bit types.
DIRECT = {
    f"{name}/{direction}": CONV | shape | {"direction": direction, "implementation": {"family": name}}
    for name, shape in _DIRECT_SHAPES.items()
    for direction in (["backward_data"] if "BwdData" in name else map(str, Direction))
    if (name, direction) != ("DeviceDepthwiseConv_Blocked", "backward_weight")
}
CAUSAL = {
    name: {"op": "causal_conv", "activation": "silu", "batch": 3, "channels": 24, "filter_size": 4}
    | {"direction": direction, "layout": layout, "input_size": length, "arrays": ["bias", *arrays]}
    for name, direction, layout, length, arrays in [
        ("packed", "forward", "NWC", 21, ["seq_idx"]),
        ("states", "forward", "NCW", 24, ["initial_states", "final_states"]),
        ("step", "forward", "NCW", 1, ["conv_state", "slots"]),
        ("ring", "forward", "NWC", 2, ["conv_state", "slots", "cache_seqlens"]),
        ("packed gradients", "backward", "NCW", 24, ["seq_idx", "dweight", "dbias"]),
        ("states' gradients", "backward", "NWC", 21, ["dweight", "initial_states", "dinitial_states", "dfinal_states"]),
    ]
}
DTYPES = ("fp32", "fp16", "bf16", "fp8", "int8")
FURTHER_DTYPES = ("uint8", "bf8", "fp64")
SCHEDULES = [*((f"v{n}", "intrawave") for n in range(1, 6)), ("v1", "interwave"), ("v2", "interwave")]
REAL_TILES = [
    ("gfx942", "backward_weight_xdl", [256, 256, 32], "v3"),
    ("gfx942", "forward_xdl", [256, 128, 32], "v3"),
    ("gfx942", "backward_data_xdl", [128, 128, 64], "v3"),
    ("gfx90a", "forward_xdl", [256, 128, 32], "v3"),
    ("gfx1030", "forward_dl", [128, 128, 32], "v4"),
    ("gfx1100", "backward_weight_xdl", [128, 128, 32], "v3"),
    ("gfx1201", "grouped_gemm_xdl", [128, 128, 64], "v3"),
]
# The halo kernel's tiles on real layers, each with a small problem that has three slices and several tiles of pixels.
_WIDE = CONV | {"dtype": "bf16", "batch": 1, "in_channels": 96, "out_channels": 128, "input_size": [8, 28]}
_VOLUME = _WIDE | {"layout": "NDHWC", "out_channels": 96, "input_size": [4, 4, 16]}
HALO_TILES = [
    ("gfx942", _WIDE | {"batch": 2}, ("1x8x28", 128, 32, 4, 7, 4, 1)),
    ("gfx942", _VOLUME, ("1x4x4x8", 96, 32, 4, 4, 3, 1)),
    ("gfx950", _WIDE | {"in_channels": 192}, ("1x8x14", 128, 64, 4, 7, 2, 2)),
    ("gfx1100", _WIDE, ("1x8x14", 128, 32, 4, 7, 2, 2)),
    ("gfx1201", _WIDE | {"layout": "NCHW"}, ("1x8x14", 128, 32, 4, 7, 2, 1)),
    ("sm_80", _WIDE | {"in_channels": 192}, ("1x8x14", 128, 64, 4, 7, 2, 2)),
    ("sm_80", _WIDE | {"batch": 4}, ("2x8x28", 64, 32, 8, 7, 2, 2)),
]
# For each size of element, tiles that get gfx950's 16-row and 32-row instructions.
TRANSPOSED_READS = [
    ("bf16", [64, 128, 64]),
    ("fp16", [128, 128, 32]),
    ("int8", [128, 16, 128]),
    ("fp8", [128, 128, 128]),
]
# gfx950's own pipeline, with each count of waves, stages and steps, and each major axis of A and B.
ASYNC = [
    ("backward_data_xdl", "bf16", [128, 128, 64], "intrawave"),
    ("forward_xdl", "bf16", [256, 256, 64], "intrawave"),
    ("backward_data_xdl", "bf16", [256, 256, 64], "intrawave"),
    ("backward_weight_xdl", "bf16", [256, 256, 64], "intrawave"),
    ("forward_xdl", "fp16", [256, 128, 64], "intrawave"),
    ("backward_weight_xdl", "fp16", [128, 128, 64], "intrawave"),
    ("backward_weight_xdl", "bf16", [64, 256, 64], "intrawave"),
    ("forward_xdl", "bf16", [32, 32, 64], "intrawave"),
    ("grouped_gemm_xdl", "bf16", [16, 128, 64], "intrawave"),
    ("forward_xdl", "fp8", [256, 256, 128], "intrawave"),
    ("backward_weight_xdl", "bf8", [128, 128, 128], "intrawave"),
    ("backward_data_xdl", "int8", [128, 256, 128], "intrawave"),
    ("forward_xdl", "fp8", [16, 64, 128], "intrawave"),
    ("forward_xdl", "bf16", [256, 256, 64], "interwave"),
    ("backward_weight_xdl", "bf16", [256, 256, 64], "interwave"),
    ("backward_data_xdl", "fp16", [256, 128, 64], "interwave"),
    ("grouped_gemm_xdl", "int8", [128, 256, 128], "interwave"),
]
# Persistent blocks and Stream-K in each of AMD's main loops. On two CUs, every block gets several tiles or parts.
PERSISTENT = [
    ("gfx942", "packed", "persistent", [64, 64, 32], "v3"),
    ("gfx942", "forward", "stream_k", [128, 128, 64], "v3"),
    ("gfx942", "backward_weight", "stream_k", [64, 64, 32], "v5"),
    ("gfx942", "packed", "persistent", [32, 64, 32], "v2"),
    ("gfx90a", "backward_data", "stream_k", [64, 64, 32], "v4"),
    ("gfx950", "packed", "persistent", [128, 128, 64], "async"),
    ("gfx950", "forward", "stream_k", [128, 128, 64], "async"),
    ("gfx1100", "packed", "persistent", [64, 64, 32], "v3"),
    ("gfx1100", "backward_weight", "stream_k", [64, 64, 32], "v1"),
    ("gfx1201", "forward", "stream_k", [64, 64, 32], "v3"),
]
MANY_TILES = {
    "forward": PRODUCTS["forward"] | {"batch": 3, "out_channels": 272},
    "backward_data": CONV | {"direction": "backward_data", "batch": 5, "in_channels": 144, "out_channels": 48},
    "backward_weight": CONV | {"direction": "backward_weight", "batch": 5, "out_channels": 144},
    "packed": {"op": "grouped_gemm", "layout": "RCR", "sizes": [[m, 272, 136] for m in (3, 0, 270, 130)]},
}
# Edits of tiled/dma_loop.hpp, as a pattern and its replacement, each with a scheduler that it must break.
_ONE_MORE_IN_FLIGHT = r"wait_for_dma<A::loads", "wait_for_dma<1 + A::loads"
ASYNC_FAULTS = {
    ("a wait for one load too few", "intrawave"): _ONE_MORE_IN_FLIGHT,
    ("a wait for one load too few", "interwave"): _ONE_MORE_IN_FLIGHT,
    ("no barrier after the wait", "intrawave"): (r"    barrier\(\);", ""),
    ("no wait before the first k-tile", "interwave"): (r"await_k_tile\(\);(?=\s+if \(is_behind)", "barrier();"),
    ("a load into the stage being read", "intrawave"): (
        r"first_write \+ read_stage",
        "first_write + read_stage + step",
    ),
}


def dtype_of(element):
    return next(each.value for each in DataType for fp8 in (OCP, FNUZ) if each.element(fp8) is element)


def has_family(arch, family, dtype):
    return not family.endswith("xdl") or any(dtype_of(each.element) == dtype for each in parse_target(arch).matrix)


def direct_cases(archs):
    """Of these families, only two depthwise ones and the overlap-add do without matrix cores.

    Banded strips need MFMA, and more registers than gfx908 has.
    """
    without_cores = ("DeviceDepthwiseConv_Direct", "DeviceDepthwiseConv_Blocked", "ConvBwdDataOverlapAdd")
    return [
        (arch, family, dtype)
        for dtype in ("fp16", "bf16")
        for family in DIRECT
        for arch in archs
        if parse_target(arch).matrix or family.startswith(without_cores)
        if not (family.startswith(STRIPS) and arch.startswith(("gfx1", "gfx908")))
    ]


def fp32_direct_cases():
    """Each way to multiply fp32, as an architecture and whether it is TF32, with each direct kernel and layout."""
    ways = [("gfx942", True), ("gfx942", False), ("gfx950", True), ("gfx90a", False)]
    names = [name for name in DIRECT if "ConvDirect" in name]
    return [(arch, tf32, name, layout) for arch, tf32 in ways for name in names for layout in ("NCHW", "NHWC")]


def in_fp32(name, tf32, layout):
    return implemented(DIRECT[name], tf32=tf32) | {"dtype": "fp32", "layout": layout}


def implemented(fields, **how):
    return fields | {"implementation": fields.get("implementation", {}) | how}


def with_real_tile(family, tile, pipeline):
    """A convolution gets more channels than the widest tile has columns."""
    fields = implemented(FAMILIES[family], tile=tile, pipeline=pipeline) | {"dtype": "bf16"}
    return fields if "sizes" in fields else fields | {"out_channels": 272}


def halo_instance(fields, target, printed):
    """An instance with the settings that a kernel's name prints. A small problem's cheapest ones would be others."""
    problem = parse_problem(implemented(fields, family=HALO))
    settings = dict(zip(("tile", "channels", "slice", "waves", "m", "n", "buffers"), printed, strict=True))
    work = bind_usual(problem, target).work
    candidate = stored_candidate(work, target, rank(work, target), HALO, settings | {"filters": "packed"})
    assert candidate, f"the search does not come across {printed}"
    return Instance(problem, target, candidate)


def persistent_instance(problem, target, form, **settings):
    """An instance with these settings, whose blocks are `persistent` or use `stream_k` even if that gains nothing."""
    work = bind_usual(problem, target).work
    ranked = rank(work, target)
    wanted = (settings | {"split_k": 1}).items()
    plain = next(each for each in ranked if wanted <= each.settings.items() and each.settings["instruction"])
    stored = {key: value for key, value in plain.settings.items() if key not in ("persistent", "stream_k")}
    candidate = stored_candidate(work, target, ranked, plain.family, stored | {form: True})
    assert candidate, f"{plain.name} has no such form"
    return Instance(problem, target, candidate)


def with_many_tiles(name, tile, pipeline):
    return parse_problem(implemented(MANY_TILES[name], tile=tile, pipeline=pipeline) | {"dtype": "bf16"})


def host_for(arch):
    """The plain host has NVIDIA's lanes."""
    return parse_target("host" if arch.startswith("sm_") else f"host:{arch}")


def asynchronous(family, dtype, tile, scheduler):
    """K goes more than once round the stages, and the results fill every wave of the largest tile."""
    fields = implemented(FAMILIES[family], tile=tile, pipeline="async", scheduler=scheduler) | {"dtype": dtype}
    if "sizes" in fields:
        return fields | {"sizes": [[3, 48, 32], [0, 16, 16], [140, 208, 592]]}
    changes = {
        "forward_xdl": {"in_channels": 64},
        "backward_data_xdl": {"in_channels": min(tile[1], 208), "out_channels": 128, "stride": 1, "filter_size": 2},
        "backward_weight_xdl": {"batch": 7, "in_channels": 64 if dtype == "bf16" else 48, "filter_size": [3, 2]},
    }
    return fields | {"out_channels": min(max(tile[:2]), 208)} | changes[family]


def distinct_instructions(dtypes=DTYPES):
    """Each matrix instruction for these types once, with the first architecture that has it.

    Those that stand in for TF32 are bf16's over again.
    """
    found = {}
    for arch in ("gfx942", "gfx90a", "gfx908", "gfx950", "gfx1100", "gfx1201"):
        for each in parse_target(arch).matrix:
            found.setdefault(each, arch)
    return [(arch, each) for each, arch in found.items() if dtype_of(each.element) in dtypes and not each.splits]


def using(instruction):
    """A problem whose kernel has this instruction: 32 rows need a large wave tile, and a step of two fragments."""
    tile = [32 * 4 if instruction.size == 32 else 32] * 2 + [max(64 // instruction.element.bytes, 2 * instruction.k)]
    if (instruction.size, instruction.k, instruction.element.bytes) == (32, 8, 2):
        tile[2] = 16  # gfx942 takes 16 rows wherever a k-tile is long enough for them.
    how = {"tile": tile, "pipeline": "v3", "tf32": instruction.tf32}
    how |= {"subnormals": {FP32: "keep", BF16: "bf16"}[instruction.converts_to]} if instruction.converts_to else {}
    return implemented(FAMILIES["forward_xdl"], **how) | {"dtype": dtype_of(instruction.element)}


def sampled(cases, every):
    """All cases for `--full`, and otherwise each so-manyth."""
    return [pytest.param(*case, marks=pytest.mark.full if i % every else ()) for i, case in enumerate(cases)]
