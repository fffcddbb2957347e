"""Listing, selecting and building."""

import pickle
import re
import time

import numpy as np
import pytest
from backends.tiny import eventually

from calls.small import CONVOLUTION, FOLD, GROUPS, SIZES, build, builder, case_of, convolved, ends, whole
from ckbuilder import ArgumentError, CompilerError, ConvolutionBuilder, UnsupportedProblem
from ckbuilder.backends import Device, compilation, current_device

DECLARED = CONVOLUTION | SIZES
LAYER = CONVOLUTION | {"dtype": "fp16", "batch": 32, "in_channels": 256, "out_channels": 256}
LAYER |= {"input_size": 28, "filter_size": 3}
UNSPLIT = {"implementation": {"split_k": 1}}
FORWARD_XDL = "GroupedConvFwdMultipleABD_Xdl_CShuffle"
FORWARD_DL = "DeviceGroupedConvFwdDlMultipleD_NHWC_KYXC_NHWK"


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that have been asked of a compiler or its caches."""
    kernels, jobs = set(), compilation._jobs
    monkeypatch.setattr(compilation, "_jobs", lambda asked, target: kernels.update(asked) or jobs(asked, target))
    return kernels


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "host"])
@pytest.mark.parametrize(
    ("fields", "families"),
    [
        (LAYER | UNSPLIT, [FORWARD_XDL]),
        (LAYER | UNSPLIT | {"gemm": "dl"}, [FORWARD_DL]),
        (
            LAYER | {"direction": "backward_weight", "implementation": {"split_k": 4}},
            ["GroupedConvBwdWeightTwoStage_Xdl_CShuffle", "DeviceSumSlices"],
        ),
        (GROUPS | {"dtype": "fp16", "sizes": [[300, 256, 128]] * 3}, ["DeviceGroupedGemm_Xdl"]),
        (FOLD | {"batch": 2, "channels": 8}, ["DeviceColumnToImage"]),
    ],
)
def test_names_are_bare_while_sizes_are_open(fields, families, target, compiled):
    names = builder(fields, target).kernel_names()
    assert [name.partition("<")[0] for name in names] == families
    assert re.fullmatch(r"\w+<\d+, \d+, \d+, [\w, ]+>", names[0])
    assert builder(fields, target, **{"sizes" if "sizes" in fields else "batch": None}).kernel_names() == families
    assert not compiled


def test_candidates_are_ranked_and_refusals_say_why():
    listing = builder(LAYER, "gfx942", gemm="xdl")
    usable = [each for each in listing.candidates() if each.refusal is None]
    assert listing.candidates()[: len(usable)] == usable == sorted(usable, key=lambda each: each.cost)
    assert len({each.name for each in usable}) == len(usable) > 1
    assert usable[0].name == listing.kernel_names()[-1]
    assert "matrix cores" in next(each.refusal for each in listing.candidates() if each.family == FORWARD_DL)


@pytest.mark.parametrize(
    ("target", "changes", "reason"),
    [
        ("gfx906", {"gemm": "xdl"}, 'no matrix instruction for float16: use gemm="auto" or "dl"'),
        ("gfx942", {"gemm": "wmma"}, "needs RDNA3 or RDNA4"),
        ("sm_80", {"gemm": "xdl", "dtype": "fp32"}, "implementation.tf32"),
        ("host", {"implementation": {"family": "GroupedConvFwd_Wgmma"}}, "implementation.family asks for 'Grouped"),
        ("host", {"implementation": {"family": "GroupedConvFwdMultipleABD_Xdl"}}, "Xdl'; did you mean"),
        ("host", {"implementation": {"tile": [100, 100, 7]}}, "powers of two"),
    ],
)
@pytest.mark.parametrize("batch", [32, None])
def test_an_explicit_choice_is_never_swapped(target, changes, reason, batch):
    listing = builder(LAYER, target, batch=batch, **changes)
    for action in (listing.build, listing.kernel_names):
        with pytest.raises(UnsupportedProblem, match=re.escape(reason)) as caught:
            action()
        assert all(each.family in str(caught.value) for each in listing.candidates())


def test_each_value_of_implementation_gives_another_kernel():
    requests = [{"pipeline": f"v{number}"} for number in range(1, 6)]
    requests += [{"pipeline": "v1", "scheduler": "interwave"}, {"split_k": 2}, {"split_k": 3}, {"merged_groups": 2}]
    requests += [{"algorithm": "explicit"}, {"tile": [64, 32, 32]}, {"tf32": True}, {"family": FORWARD_DL}]
    x, w = np.zeros((8, 28, 28, 256), np.float32), np.zeros((256, 3, 3, 64), np.float32)
    sources = set()
    for request in requests:
        how = {"tile": [64, 64, 32], "pipeline": "v1", "split_k": 1} | request
        instance = build(CONVOLUTION, "host:gfx942", groups=4, implementation=how)
        instance.check(x, w)
        sources.add((instance.source, instance.workspace_size(x, w)))
    assert len(sources) == len(requests)


def test_merged_groups_with_the_groups_left_to_the_arrays():
    instance = build(CONVOLUTION, layout="NHWGC", implementation={"merged_groups": 4})
    instance.check(whole(1, 6, 6, 8, 2), whole(8, 2, 3, 3, 2))
    assert instance.configuration["merged_groups"] == 4


def test_a_named_candidate_is_built():
    listing = builder(DECLARED)
    candidate = next(each for each in listing.candidates() if each.family == FORWARD_DL)
    instance = pickle.loads(pickle.dumps(listing.build(candidate=candidate)))
    assert case_of(DECLARED).check(instance)
    assert instance.kernel_names() == [candidate.name] != listing.kernel_names()

    refused = builder(DECLARED, gemm="dl").candidates()[-1]
    with pytest.raises(UnsupportedProblem, match=re.escape(refused.refusal)):
        listing.build(candidate=refused)
    with pytest.raises(UnsupportedProblem, match="does not fit"):
        builder(DECLARED, gemm="xdl").build(candidate=candidate)
    with pytest.raises(ArgumentError, match=r"candidate: expected .* got str"):
        listing.build(candidate=candidate.name)


def test_what_is_no_problem_or_target():
    with pytest.raises(ArgumentError, match=r"problem: expected a descriptor .* got str"):
        ConvolutionBuilder("NHWC")
    with pytest.raises(ArgumentError, match=r"target: .*gfx9420"):
        builder(DECLARED, "gfx9420")


def test_with_no_target_cpu_arrays_run_on_the_host():
    listing = ConvolutionBuilder(CONVOLUTION)
    assert listing.target == current_device().target.name
    instance, x, w = listing.build(), whole(2, 6, 6, 8), whole(8, 3, 3, 8)
    assert np.array_equal(instance.run(x, w), convolved(x, w))
    assert instance.target == "host"


def test_open_sizes_and_checks_compile_nothing(compiled, monkeypatch):
    monkeypatch.delattr(Device, "load")
    instance, out = build(CONVOLUTION), np.full((2, 6, 6, 8), 7, np.float32)
    assert instance.check(whole(2, 6, 6, 8), whole(8, 3, 3, 8), out=out) is None
    assert not compiled and (out == 7).all()


@pytest.mark.parametrize(
    "fields",
    [
        DECLARED,
        DECLARED | {"epilogue": "relu(acc * scale + bias) + residual"},
        DECLARED | {"direction": "backward_data", "stride": 2, "layout": "NCHW", "batch": 1},
        DECLARED | {"direction": "backward_weight", "implementation": {"split_k": 2}},
        GROUPS | {"sizes": [[5, 8, 8], [0, 8, 8], [20, 16, 8]], "epilogue": "bias"},
        FOLD | {"batch": 2, "channels": 8},
    ],
)
def test_building_compiles_what_the_first_dense_call_uses(fields, compiled):
    instance, case = build(fields), case_of(fields)
    ahead = set(compiled)
    assert len(ahead) == len(instance.kernel_names())
    assert case.compare(case.run(instance)) and case.check(instance)
    assert compiled == ahead


def test_building_without_waiting_leaves_the_wait_and_the_error_to_the_first_run(empty_cache, tmp_path, monkeypatch):
    script, fields = tmp_path / "compiler", FOLD | {"batch": 2, "channels": 8}
    script.write_text(
        f"#!/bin/sh\ntouch {tmp_path}/begun\nuntil [ -e {tmp_path}/go ]; do sleep 0.01; done\n"
        f'[ -e {tmp_path}/mended ] && exec c++ "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    instance, case = builder(fields, "host").build(wait=False), case_of(fields)
    eventually((tmp_path / "begun").exists)
    (tmp_path / "go").touch()
    with pytest.raises(CompilerError, match="could not compile"):
        case.run(instance)
    (tmp_path / "mended").touch()
    assert case.compare(case.run(instance))
    with pytest.raises(ArgumentError, match="wait: expected True or False"):
        builder(fields, "host").build(wait="no")


@pytest.mark.parametrize("target", ["host", "gfx942", "sm_90"])
@pytest.mark.full
def test_a_cached_build_takes_under_20_ms(target, needs):
    if target != "host":
        needs("nvrtc" if target == "sm_90" else "hiprtc")
    seconds = []
    for _ in range(10):
        compilation.SERVICE.close()  # As in a new process, the code comes from the disk.
        start = time.process_time()
        build(LAYER, target)
        seconds.append(time.process_time() - start)
    assert min(seconds) < 0.020


def sources(instance, calls):
    """How many different sets of kernels these calls need."""
    return len({instance.check(*operands, **named) or instance.source for operands, named in calls})


def blank(*shape):
    return np.empty(shape, np.float16)


@pytest.mark.parametrize("target", ["host", "host:gfx942"])
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weight"])
def test_new_batches_and_image_sizes_fall_into_a_few_classes(target, direction):
    def call(batch, height, width):
        x, w, y = (
            blank(batch, height, width, 64),
            blank(64, 3, 3, 64),
            blank(batch, -(-height // 2), -(-width // 2), 64),
        )
        *operands, out = {"forward": (x, w, y), "backward_data": (y, w, x), "backward_weight": (x, y, w)}[direction]
        return operands, {"out": out}

    instance = build(CONVOLUTION, target, dtype="fp16", direction=direction, stride=2)
    assert sources(instance, [call(batch, 56, 56) for batch in range(33, 49)]) <= 2
    assert sources(instance, [call(32, 50 + step, 66 - step) for step in range(16)]) <= 4


@pytest.mark.parametrize("target", ["host", "host:gfx942"])
def test_new_token_counts_fall_into_a_few_classes(target):
    instance, b, random = build(GROUPS, target, dtype="fp16"), blank(4, 256, 128), np.random.default_rng(0)
    packed = [((blank(tokens, 128), b), {"offsets": ends(1, 2, 3, 4)}) for tokens in range(1100, 2000, 53)]
    lists = [(([blank(m, 128) for m in random.integers(260, 500, 4)], list(b)), {}) for _ in range(16)]
    assert sources(instance, packed) <= 2
    assert sources(instance, lists) <= 2


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(("channels", "groups"), [(64, 1), (256, 16)])
def test_every_family_counts_the_bytes_of_a_residual(target, channels, groups):
    """One that left them out would win fused layers on which it is slower."""

    def costs(epilogue):
        sizes = {"batch": 128, "input_size": 56, "in_channels": channels, "out_channels": 256, "groups": groups}
        fields = {"layout": "NHWC", "dtype": "bf16", "filter_size": 1, "epilogue": epilogue} | sizes
        usable = (each for each in ConvolutionBuilder(fields, target).candidates() if each.refusal is None)
        return {each.family: each.cost for each in reversed(list(usable)) if "Dl" not in each.family}

    with_bias, with_residual = costs("acc + bias"), costs("acc + residual")
    assert len(with_bias) > (target == "sm_90")
    assert all(with_residual[family] > 1.05 * cost for family, cost in with_bias.items())


def test_a_scalars_value_is_no_part_of_the_kernel(compiled):
    instance, x, w = build(CONVOLUTION, epilogue="scale"), whole(2, 6, 6, 8), whole(8, 3, 3, 8)
    for scale in (2.0, 0.0, 1, -0.5, True, np.float32(4), np.int64(3)):
        assert np.array_equal(instance.run(x, w, scale=scale), convolved(x, w) * float(scale))
    assert len(compiled) == 1


def test_an_instance_describes_itself():
    instance = build(DECLARED, direction="backward_weight", implementation={"split_k": 2})
    family, configuration = instance.kernel_names()[0].partition("<")[0], instance.configuration
    assert (configuration["family"], configuration["target"], configuration["split_k"]) == (family, "host", 2)
    assert family in instance.source and family in repr(instance)
    assert len(instance.resources) == 2
    assert instance.workspace_size() == 2 * 8 * 3 * 3 * 8 * 4


@pytest.mark.parametrize("target", ["host", "host:gfx942"])
@pytest.mark.full
def test_matrix_families_reach_a_gigaflop_on_the_host(target):
    fields = LAYER | {"batch": 1, "input_size": 16, "gemm": "xdl"}
    instance, case, seconds = build(fields, target), case_of(fields, target), []
    for _ in range(3):
        start = time.process_time()  # Of all threads, so that other load does not count.
        case.run(instance)
        seconds.append(time.process_time() - start)
    assert 2 * 16 * 16 * 256 * 256 * 9 / min(seconds) > 1e9
