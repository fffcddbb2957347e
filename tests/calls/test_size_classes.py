"""One plan serves a class of sizes. It is kept on disk, and is never another than planning afresh would make."""

import gc
import tracemalloc
from random import Random

import numpy as np
import pytest

from ckbuilder import ArgumentError, ConvolutionBuilder, Direction, parse_problem
from ckbuilder.backends import cache_info, clear_cache, current_device
from ckbuilder.bench.sweep import sweep
from ckbuilder.binding import bind
from ckbuilder.families.common.cost import size_class
from ckbuilder.index.dynamic import Dynamic, concrete
from ckbuilder.index.trace import Trace, compile_replay, load_replay
from ckbuilder.reference import make_case
from ckbuilder.selection import choose, plan_cache
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import dense_arguments, with_open_sizes


def conv(layout, channels, filters, taps, **more):
    fields = {"in_channels": channels, "out_channels": filters, "filter_size": taps, "padding": taps // 2}
    return {"layout": layout, "dtype": "fp16", **fields, **more}


LAYERS = {
    "dense": conv("NHWC", 64, 128, 3, epilogue="relu(acc + bias + residual)"),
    "strided": conv("NHWC", 64, 64, 3, stride=2),
    "same": conv("NHWC", 32, 32, 4, stride=2, padding="same"),
    "pointwise": conv("NCHW", 64, 256, 1),
    "signal": conv("NCW", 128, 64, 7, dilation=3, padding=9),
    "upsampling": conv("NCW", 64, 128, 16, stride=8, padding=4),
    "stem": conv("NCHW", 3, 32, 3, stride=2),
    "groups": conv("NHWC", 64, 64, 3, groups=16),
    "depthwise": conv("NHWC", 32, 32, 3, groups=32),
    "depthwise planes": conv("NCHW", 16, 16, 7, groups=16),
    "blur": conv("NHWC", 16, 16, 13, groups=16),
    "explicit": conv("NWC", 32, 32, 3, implementation={"algorithm": "explicit"}),
}
PROBLEMS = {f"{name}/{way}": fields | {"direction": way} for name, fields in LAYERS.items() for way in Direction}
PROBLEMS |= {
    op: {"op": op, "layout": "NCHW", "dtype": "fp16", "channels": 8, "filter_size": 3, "stride": 2, "padding": 1}
    for op in ("column_to_image", "image_to_column")
}
PROBLEMS["experts"] = {"op": "grouped_gemm", "layout": "RCR", "dtype": "bf16"}


def sampled(targets, every):
    cases = [(name, target) for name in PROBLEMS for target in targets]
    return [pytest.param(*case, marks=pytest.mark.full if i % every else ()) for i, case in enumerate(cases)]


@pytest.fixture
def traces(monkeypatch):
    """Counts the classes that are planned, and keeps their plans apart from those of other tests."""
    made, plan_class = [], plan_cache._plan_class
    monkeypatch.setattr(plan_cache, "_RELEASE", Random().randbytes(16))
    monkeypatch.setattr(plan_cache, "_plan_class", lambda *given: made.append(given) or plan_class(*given))
    return made


def sized(problem, batch, sides):
    if problem.op == "grouped_gemm":
        return problem.model_copy(update={"sizes": [(batch * sides[0], 256, 128)] * 3 + [(sides[-1], 256, 128)]})
    return problem.model_copy(update={"batch": batch, "input_size": sides[: problem.layout.rank]})


def arguments_for(problem, target, batch, sides):
    return dense_arguments(sized(problem, batch, sides), target, "packed" if problem.op == "grouped_gemm" else "list")


def assert_as_planned_afresh(problem, target, arguments):
    bound = bind(problem, target.fp8, arguments)
    (got, _), expected = plan_cache.choose_for_class(bound, arguments, target, None), choose(bound, target)
    assert (got.names, got.candidate.settings) == (expected.names, expected.candidate.settings)
    assert got.kernels == expected.kernels
    assert got.plan.sizes == concrete(expected.plan.sizes)
    assert str(got.plan.table) == str(expected.plan.table)
    return got


def walk(random, side, count):
    """Sizes near one another, so that most find a plan and some lie just across one of its guards."""
    batch, sides = random.choice([1, 2, 3]), [side, side]
    for _ in range(count):
        yield batch, list(sides)
        sides[random.choice([0, 0, 1])] += random.choice([1, -1, 2, 8, 8, -8, 16])
        sides = [max(each, 9) for each in sides]


@pytest.mark.parametrize(("name", "target"), sampled(["sm_90", "gfx942", "gfx1100"], 7))
@pytest.mark.sample(every=2)
def test_a_stream_of_sizes_gets_what_planning_afresh_gives(name, target, traces):
    problem, target, random = parse_problem(PROBLEMS[name]), parse_target(target), Random(name)
    stream = [each for side in (12, 60) for each in walk(random, side, 10)]
    for batch, sides in stream:
        assert_as_planned_afresh(problem, target, arguments_for(problem, target, batch, sides))
    traces.clear()
    for batch, sides in stream[-3:]:  # Sixteen more pixels keep every alignment, and mostly the size class.
        for step in (2048, 2064, 2080):
            assert_as_planned_afresh(
                problem, target, arguments_for(problem, target, batch, [sides[0] + step, sides[1]])
            )
    assert len(traces) <= 4


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("direction", Direction)
def test_a_class_ends_where_offsets_and_indices_outgrow_32_bits(target, direction, traces):
    problem, target = parse_problem(conv("NWC", 16, 16, 3, direction=direction)), parse_target(target)
    sources = set()
    for limit in (2**26, 2**28, 2**31 - 2**20, 2**31):  # 2 GB, 2**32 elements, and then the pixels themselves.
        for length in (limit - 300, limit - 1, limit, limit + 1):
            choice = assert_as_planned_afresh(problem, target, arguments_for(problem, target, 1, [length]))
            sources.add(choice.kernels[0].source)
    assert any("index_t = long long" in source for source in sources)
    assert any("index_t = int" in source for source in sources)


@pytest.mark.parametrize("count", [24, pytest.param(500, marks=pytest.mark.full)])
def test_random_problems_are_planned_with_open_sizes(count, traces):
    target, random = parse_target("sm_90"), Random(count)
    for entry in sweep(count, seed=count):
        problem = entry.problem.model_copy(update={"batch": random.choice([1, 2, entry.problem.batch])})
        assert_as_planned_afresh(with_open_sizes(problem), target, dense_arguments(problem, target, "list"))


CHANNELS_LAST = [name for name, fields in PROBLEMS.items() if fields["layout"] == "NHWC"]


@pytest.mark.parametrize(
    ("name", "target"), [each for each in sampled(["sm_90", "gfx942"], 3) if each.values[0] in CHANNELS_LAST]
)
def test_a_fivefold_range_of_areas_takes_three_kernels(name, target, traces):
    problem, target, random, kernels = parse_problem(PROBLEMS[name]), parse_target(target), Random(0), set()
    for _ in range(40):
        arguments = arguments_for(problem, target, 4, [random.randint(40, 89), random.randint(40, 89)])
        choice, _ = plan_cache.choose_for_class(bind(problem, target.fp8, arguments), arguments, target, None)
        kernels.update(kernel for kernel in choice.kernels if kernel.entry == choice.candidate.family)
    assert 1 <= len(kernels) <= 3


def open_choice(fields, batch, sides):
    problem, target = parse_problem(fields), parse_target("sm_90")
    return choose(bind(problem, target.fp8, arguments_for(problem, target, batch, sides)), target).candidate


@pytest.mark.parametrize(("side", "channels", "stride"), [(56, 64, 1), (28, 256, 2)])
def test_a_copy_is_costed_for_as_many_pixels_as_its_gemm(side, channels, stride):
    """A batch of 128 and its planes both round up, while their product rounds down."""
    fields = conv("NCHW", channels, channels, 3, stride=stride, direction="backward_weight", dtype="fp32")
    chosen = open_choice(fields | {"implementation": {"tf32": True}}, 128, [side, side])
    assert chosen.family == "GroupedConvBwdWeightTwoStage_Wgmma"


@pytest.mark.parametrize(
    ("fields", "batch", "side"),
    [
        (conv("NCHW", 58, 116, 3, groups=58, stride=2, dtype="bf16"), 8, 112),
        (conv("NHWC", 116, 232, 3, groups=116, direction="backward_weight", dtype="bf16"), 1, 128),
    ],
)
def test_a_depthwise_kernel_is_costed_for_as_many_pixels_as_a_gemm(fields, batch, side):
    assert open_choice(fields, batch, [side, side]).family == "DeviceDepthwiseConv_Direct"


@pytest.mark.parametrize("direction", Direction)
def test_a_single_pixel_gets_the_kernels_of_a_declared_one(direction):
    fields = conv("NCHW", 768, 48, 1, direction=direction)
    left_open, declared = (open_choice(each, 256, [1, 1])._plan() for each in (fields, fields | {"input_size": 1}))
    assert [each.kernel for each in left_open.launches] == [each.kernel for each in declared.launches]


@pytest.mark.parametrize("target", ["host:sm_90", "host:gfx942", pytest.param(None, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("direction", Direction)
@pytest.mark.sample(every=5)
def test_one_instance_takes_single_pixels_and_larger_images(direction, target):
    problem, target = (
        parse_problem(conv("NCHW", 32, 16, 1, direction=direction)),
        target or current_device().target.name,
    )
    instance = ConvolutionBuilder(problem, target).build()
    for batch, sides in (3, [1, 1]), (3, [1, 2]), (5, [1, 1]):
        case = make_case(sized(problem, batch, sides), target)
        assert not case.compare(case.run(instance, out=case.blank())).complaint


@pytest.mark.parametrize("side", [7, 14, 28])
def test_tiles_divide_what_halving_makes_of_224_pixels(side):
    tile = open_choice(conv("NHWC", 256, 256, 3, groups=32), 128, [side, side]).settings["tile"]
    assert side % int(tile.split("x")[-1]) == 0
    sliding = conv("NHWC", 256, 256, 7, groups=256, implementation={"family": "DeviceDepthwiseConv_Direct"})
    assert side % open_choice(sliding, 128, [side, side]).settings["columns"] == 0


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *sampled(["host:sm_90", "host:gfx942"], 19),
        *(pytest.param(name, None, marks=pytest.mark.gpu) for name in PROBLEMS),
    ],
)
@pytest.mark.sample(every=2)
def test_results_are_right_and_do_not_depend_on_earlier_sizes(name, target):
    problem = parse_problem(PROBLEMS[name])
    sizes = [(2, [16, 16]), (2, [24, 16]), (2, [17, 16]), (3, [23, 24]), (2, [8, 24]), (2, [15, 16])]
    if target is None:
        target = current_device().target.name
        sizes += [(batch, [9 * sides[0], 5 * sides[1]]) for batch, sides in sizes]
    cases = [make_case(sized(problem, *size), target, form="packed") for size in sizes]
    results = []
    for order in (cases, cases[::-1]):
        instance = ConvolutionBuilder(problem, target).build()
        results.append([case.run(instance, out=case.blank()) for case in order])
    for case, first, second in zip(cases, results[0], results[1][::-1], strict=True):
        assert not case.compare(first).complaint
        assert (first == second).all()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *sampled(["host:sm_90", "host:gfx942"], 19),
        *(pytest.param(name, None, marks=pytest.mark.gpu) for name in PROBLEMS),
    ],
)
def test_the_kernels_of_an_adjacent_class_give_right_results(name, target):
    problem, target = parse_problem(PROBLEMS[name]), target or current_device().target.name
    cases = [make_case(sized(problem, batch, [144, 3]), target, form="packed") for batch in (2, 6)]
    for first, second in (cases, cases[::-1]):
        instance, out = ConvolutionBuilder(problem, target).build(), second.blank()
        first.run(instance, out=first.blank())
        call = instance._borrowed_call(second.operands, out, second.arguments)
        if call is None and name == "blur/backward_weight":
            pytest.skip("a guard of its plan, which is no hint, lies between these sizes")
        _, addresses, numbers = instance._reader.read(second.operands, out, second.arguments)
        call.run(addresses, numbers, out, None, call.current_stream())
        assert not second.compare(out).complaint


def test_a_class_is_lent_only_to_the_adjacent_ones():
    """A whole plan has further guards, which depend on the kernel that was chosen."""
    trace = Trace()
    assert size_class(Dynamic(4000, "size", trace.size()), parse_target("sm_90")) == 4096
    replay, sizes = load_replay(compile_replay(trace.source(()))), (512, 513, 2047, 2048, 8192, 8193, 32767, 32768)
    assert [size for size in sizes if replay(size) is not None] == [2048, 8192]
    assert [size for size in sizes if replay(size, ignores_hints=True) is not None] == list(sizes[1:-1])


SIGNAL = conv("NWC", 8, 8, 3) | {"dtype": "fp32"}
WEIGHT = np.zeros((8, 3, 8), np.float32)


def test_a_new_size_of_a_known_class_is_not_planned(traces, monkeypatch):
    instance = ConvolutionBuilder(SIGNAL, "host").build()
    instance.run(np.zeros((1, 100, 8), np.float32), WEIGHT)
    monkeypatch.setattr("ckbuilder.instance.bind", None)
    assert instance.run(np.zeros((1, 131, 8), np.float32), WEIGHT).shape == (1, 131, 8)
    assert len(traces) == 1


def test_bad_arguments_are_refused_although_their_kind_is_known():
    instance, memory = ConvolutionBuilder(SIGNAL, "host").build(), np.zeros((1, 400, 8), np.float32)
    instance.run(memory[:, :100], WEIGHT, out=memory[:, 200:300])
    with pytest.raises(ArgumentError, match="overlaps x"):
        instance.run(memory[:, :120], WEIGHT, out=memory[:, 100:220])
    with pytest.raises(ArgumentError, match="out: expected shape"):
        instance.run(memory[:, :120], WEIGHT, out=memory[:, 200:321])
    with pytest.raises(ArgumentError, match="elements do not overlap"):
        instance.run(
            memory[:, :120], WEIGHT, out=np.lib.stride_tricks.as_strided(memory[:, 200:], (1, 120, 8), (0, 16, 4))
        )
    with pytest.raises(ArgumentError, match="multiples of the element"):
        odd = np.lib.stride_tricks.as_strided(memory, (1, 120, 8), (12800, 34, 4))
        instance.run(odd, WEIGHT, out=memory[:, 200:320])


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.full)])
def test_memory_stays_flat(count):
    instance, memory = ConvolutionBuilder(SIGNAL, "host").build(), np.empty((1, 110_000, 8), np.float32)

    def bytes_after(lengths):
        for length in lengths:
            instance.check(memory[:, :length].reshape(length, 8)[None], WEIGHT)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = bytes_after(range(1000, 3100)), bytes_after(range(3100, 3100 + count))
    finally:
        tracemalloc.stop()
    assert after - before < 50_000


DECLARED = conv("NHWC", 64, 64, 3, batch=8, input_size=28)
LISTS = {"op": "grouped_gemm", "layout": "RCR", "dtype": "bf16", "sizes": [(5, 64, 32), (70, 16, 8)]}


def assert_declared_as_planned_afresh(fields, target="sm_90"):
    problem, target = parse_problem(fields), parse_target(target)
    assert_as_planned_afresh(problem, target, dense_arguments(problem, target, "list"))


def test_each_problem_and_target_is_planned_for_once(traces, tmp_path, monkeypatch):
    monkeypatch.setenv("CKBUILDER_CACHE_DIR", str(tmp_path))
    for fields in 2 * [DECLARED, DECLARED | {"direction": "backward_weight"}, LISTS]:
        assert_declared_as_planned_afresh(fields)
        assert_declared_as_planned_afresh(fields, "gfx942")
    assert len(traces) == 6
    assert cache_info().entries == 0 < cache_info().bytes
    clear_cache()
    assert cache_info().bytes == 0


def test_a_damaged_plan_or_another_release_plans_again(traces, tmp_path, monkeypatch):
    monkeypatch.setenv("CKBUILDER_CACHE_DIR", str(tmp_path))
    assert_declared_as_planned_afresh(DECLARED)
    (entry,) = (tmp_path / "kernels").glob("*choice")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert_declared_as_planned_afresh(DECLARED)
    monkeypatch.setattr(plan_cache, "_RELEASE", b"the next")
    assert_declared_as_planned_afresh(DECLARED)
    assert len(traces) == 3


@pytest.mark.parametrize("layer", ["pointwise", pytest.param("strided", marks=pytest.mark.full)])
def test_a_changing_batch_in_batch_minor_copies(layer, traces):
    how = {"tf32": True, "family": "GroupedConvBwdWeightTwoStage_Wgmma"}
    problem = parse_problem(LAYERS[layer] | {"dtype": "fp32", "direction": "backward_weight", "implementation": how})
    target, random, tile_ks = parse_target("sm_90"), Random(layer), set()
    for batch in random.sample(range(1, 41), 16):
        sides = [random.randint(12, 15), 15]
        choice = assert_as_planned_afresh(problem, target, arguments_for(problem, target, batch, sides))
        tile_ks.add(choice.candidate.settings["tile_k"])
    assert tile_ks == {8, 16, 32}
