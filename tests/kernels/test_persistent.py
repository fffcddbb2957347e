"""The tiled kernel with NVIDIA's lanes: its multistage loop, persistent blocks and Stream-K."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from amd.problems import CONV, MANY_TILES, implemented, persistent_instance, sampled
from amd.workloads import choose, workloads

from ckbuilder import parse_problem
from ckbuilder.backends import compile_kernel
from ckbuilder.families.tiled.config import TiledConfig
from ckbuilder.families.tiled.stream_k import FIXUP_KERNEL, StreamK
from ckbuilder.index.products import convolve
from ckbuilder.reference import check, make_case
from ckbuilder.targets import HOST, parse_target
from ckbuilder.tuning.declared import bind_usual, usual_form, with_open_sizes

TWO_SMS = replace(HOST, multiprocessors=2)
POINTWISE = CONV | {"filter_size": 1, "padding": 0, "batch": 9, "out_channels": 136}
CASES = {
    "packed groups": (MANY_TILES["packed"], "persistent", (96, 128, 64), "async3"),
    "an epilogue": (MANY_TILES["forward"], "stream_k", (128, 128, 64), "async3"),
    "one k-tile": (POINTWISE | {"in_channels": 64}, "persistent", (64, 64, 64), "async2"),
    "fewer k-tiles than stages": (POINTWISE | {"in_channels": 136}, "persistent", (128, 128, 64), "async4"),
    "as many as are in flight": (POINTWISE | {"in_channels": 128}, "persistent", (64, 128, 64), "async3"),
    "short k-tiles": (MANY_TILES["forward"], "persistent", (128, 128, 32), "async4"),
    "192 rows": (MANY_TILES["backward_data"], "stream_k", (192, 128, 64), "async4"),
    "backward weight": (MANY_TILES["backward_weight"], "stream_k", (128, 256, 64), "async3"),
    "channels first": (MANY_TILES["forward"] | {"layout": "NCHW"}, "stream_k", (64, 64, 32), "async3"),
    "groups": (MANY_TILES["forward"] | {"groups": 2, "epilogue": None}, "stream_k", (64, 64, 32), "async3"),
    "an operand's op": (MANY_TILES["forward"] | {"a_op": "a + 1"}, "stream_k", (64, 64, 32), "async3"),
    "int8": (MANY_TILES["forward"] | {"dtype": "int8", "epilogue": None}, "stream_k", (64, 64, 64), "async3"),
}


def build(name, target=TWO_SMS, **changes):
    fields, form, tile, pipeline = CASES[name]
    problem = parse_problem({"dtype": "bf16"} | implemented(fields, scheduler="intrawave") | changes)
    settings = dict(zip(("tile_m", "tile_n", "tile_k"), tile, strict=True), pipeline=pipeline)
    return problem, persistent_instance(problem, target, form, **settings)


def verdicts_in_any_order(monkeypatch, name):
    problem, instance = build(name)
    for order in ("", "reverse", "shuffle"):
        monkeypatch.setenv("CKBUILDER_HOST_ORDER", order)
        yield bool(check(instance, problem, form=usual_form(problem)))


@pytest.mark.parametrize(
    "name", [name if i < 2 else pytest.param(name, marks=pytest.mark.full) for i, name in enumerate(CASES)]
)
def test_results_match_float64_in_any_order_of_threads(monkeypatch, name):
    assert all(verdicts_in_any_order(monkeypatch, name))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "pattern", "new"),
    [
        ("packed groups", r"wait_group<lead - 1>", "wait_group<lead>"),
        ("packed groups", r"    barrier\(\);\n", ""),
        ("as many as are in flight", r"barrier\(\);  //", "; //"),
    ],
)
def test_a_fault_in_the_multistage_loop_fails(monkeypatch, edit_header, name, pattern, new):
    edit_header("tiled/multistage_loop.hpp", pattern, new)
    assert not all(verdicts_in_any_order(monkeypatch, name))


@pytest.mark.full
def test_stream_k_takes_other_sizes_with_the_same_kernels():
    problem, declared = build("an epilogue")
    instance = type(declared)(with_open_sizes(problem), TWO_SMS, declared._wanted)
    sources = set()
    for batch in (3, 2, 4, 5):  # 9, 6, 12 and 12 tiles for four shares, so that twice none is shared.
        assert check(instance, problem.model_copy(update={"batch": batch}))
        assert instance.configuration["stream_k"]
        sources.add(instance.source)
    assert len(sources) == 1


@pytest.mark.full
@pytest.mark.parametrize("offsets", [[3, 3, 200, 250], [0, 0, 0, 0], [403] * 4, [90, 40, 9999, -5]])
def test_persistent_blocks_take_any_offsets(offsets):
    """Rows past the last group are zeros. An offset that goes back leaves its group empty."""
    problem, instance = build("packed groups")
    case = make_case(problem, "host", form="packed")
    a, b = (np.asarray(each, np.float64) for each in case.operands)
    result = instance.run(*case.operands, out=case.blank(), offsets=np.array(offsets, np.int32))
    expected, first = np.zeros(result.shape), 0
    for weights, end in zip(b, offsets, strict=True):
        expected[first : max(end, first)] = a[first : max(end, first)] @ weights.T
        first = max(end, first)
    np.testing.assert_allclose(np.asarray(result, np.float64), expected, rtol=2**-7, atol=1e-3)


def test_stream_ks_parts_have_slots_of_their_own():
    for tiles, k_tiles, shares in product((1, 5, 12, 29), (1, 4, 7, 72), (1, 4, 12)):
        plan = StreamK(tiles, k_tiles, shares)
        parts = {(each // plan.share_k_tiles, each // k_tiles) for each in range(plan.shared_k_tiles)}
        slots = {share + tile for share, tile in parts}
        assert len(slots) == len(parts) and slots <= set(range(plan.slots)) and plan.used_shares <= shares


def test_selection_evens_out_the_last_round():
    def chosen(name):
        return choose(implemented(workloads()[name], scheduler="intrawave"), "sm_90", packed="t8192" in name)

    # Neither 196 nor 144 tiles of 128 x 128 suit 132 SMs. Only backward weight's rows cannot be 96 or 192.
    assert chosen("resnet50_b128/22/forward").settings["tile_m"] % 96 == 0
    assert [each.entry for each in chosen("resnet50_b128/22/backward_weight").kernels][1:] == [FIXUP_KERNEL]
    assert chosen("mixtral_t8192/up").settings["persistent"]


@pytest.mark.parametrize(("name", "arch"), sampled(list(product(CASES, ("sm_80", "sm_90"))), 24))
def test_accumulators_stay_in_registers(needs, name, arch):
    needs("nvrtc")
    target = parse_target(arch)
    for launch in build(name, replace(target, multiprocessors=2))[1]._wanted._plan().launches:
        assert compile_kernel(launch.kernel, target).resources.scratch_bytes <= 32


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["packed groups", "an epilogue", "one k-tile", "backward weight"])
def test_on_a_gpu(gpu, name):
    if not parse_target(gpu).has_cp_async:
        pytest.skip("these settings are NVIDIA's")
    larger = {"sizes": [[m, 2056, 136] for m in (3, 0, 2700, 1300)]} if name == "packed groups" else {"batch": 300}
    problem, instance = build(name, parse_target(gpu), **larger)
    assert check(instance, problem, form=usual_form(problem))


@pytest.mark.parametrize(
    ("channels", "filters", "through_l1"),
    [(256, 256, set()), (64, 64, {"weight"}), (200, 256, {"weight"}), (24, 512, {"image", "weight"})],
)
def test_small_weights_and_split_sectors_are_loaded_through_l1(channels, filters, through_l1):
    fields = {"layout": "NHWC", "dtype": "bf16", "batch": 8, "input_size": 56, "filter_size": 3, "padding": 1}
    problem, target = parse_problem(fields | {"in_channels": channels, "out_channels": filters}), parse_target("sm_80")
    config = TiledConfig(convolve(bind_usual(problem, target).work), target, (), None, 128, 128, 32, "async3", False)
    operands = {"image": config.product.a, "weight": config.product.b}
    assert {name for name, view in operands.items() if not config.bypasses_l1(view)} == through_l1
