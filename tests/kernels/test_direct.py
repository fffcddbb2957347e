"""The direct kernels for small groups, stems and heads. CKBUILDER_TEST_DRAWS sets the count of random draws."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import product
from random import Random

import numpy as np
import pytest
from amd.problems import HALO, implemented, sampled

from ckbuilder import ConvolutionBuilder, Direction, Instance, UnsupportedProblem, parse_problem
from ckbuilder.backends import CPU, current_device
from ckbuilder.elements import Element
from ckbuilder.families import rank, stored_candidate
from ckbuilder.families.direct.config import DirectConfig, DirectSchedule
from ckbuilder.families.direct.cost import DirectCoefficients
from ckbuilder.families.direct.search import cheapest
from ckbuilder.families.direct.views import PatchViews
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import bind_usual
from kernels.guarded import VIEWS
from kernels.space import HOST_TARGETS
from kernels.trial import Arrangement, Trial, _usable

GROUPS, STEM, PATCHES = "GroupedConvDirect_SmallGroups", "ConvDirect_FewChannels", "ConvBwdDataPatches_Xdl_CShuffle"
WITH_MATRIX_CORES = [name for name in HOST_TARGETS if parse_target(name).matrix]


def layer(groups, c, k, size, taps, stride=1, **more):
    fields = {"layout": ("NWC", "NHWC", "NDHWC")[len(size) - 1], "dtype": "bf16", "batch": 2, "groups": groups}
    fields |= {"in_channels": groups * c, "out_channels": groups * k, "input_size": size, "filter_size": taps}
    return fields | {"stride": stride, "padding": "same"} | more


def only(fields, family=None):
    return implemented(fields, family=family or (GROUPS if fields["groups"] > 1 else STEM))


def check_one(trial, monkeypatch):
    """Checks one of the family's candidates, drawn at random, against the reference."""
    monkeypatch.setenv("CKBUILDER_HOST_ORDER", trial.order)
    target, arrangement = parse_target(trial.target), Arrangement(trial)
    problem = parse_problem({name: value for name, value in trial.problem.items() if name not in trial.open})
    candidate = Random(trial.seed).choice(_usable(problem, target, arrangement))
    print(candidate.name, trial)
    arrangement.check(Instance(problem, target, candidate))


def random_layer(random):
    pick, rank = random.choice, random.choice([1, 2, 2, 2, 3])
    few, many = pick([1, 2, 3, 3, 3, 4, 5, 8]), pick([7, 16, 20, 32, 48, 64, 96, 136])
    width = pick([2, 3, 4, 4, 8, 8, 16, 24, 32])
    grouped = (pick([2, 3, 7, 8, 19]), width, pick([width, width, 2, 8, 12]))
    groups, c, k = pick([grouped, grouped, (1, few, many), (1, many // 2, few)])
    taps = [pick([1, 2, 3, 3, 3, *[4, 5, 7, 10][: 6 - 2 * rank]]) for _ in range(rank)]
    stride = [pick([1, 1, 2, 2, *[3, 4][: 3 - rank]]) for _ in range(rank)]
    direction = pick(list(Direction))
    dilation = [pick([1, 1, 1, 2, 3]) if s == 1 or direction != Direction.BACKWARD_DATA else 1 for s in stride]
    size = [(t - 1) * d + random.randint(1, (700, 30, 9)[rank - 1]) for t, d in zip(taps, dilation, strict=True)]
    padding = pick(["same", 0, [[random.randint(0, 4), random.randint(0, 4)] for _ in range(rank)]])
    fields = layer(groups, c, k, size, taps, stride, dilation=dilation, padding=padding, direction=direction.value)
    fields |= {"batch": pick([1, 2, 5]), "dtype": pick(["bf16", "fp16"])}
    fields |= pick([{}, {}, {"layout": "NC" + fields["layout"][1:-1]}])
    elementwise_ops = [{"epilogue": "relu(acc + bias) + d"}, {"out_dtype": "fp32"}, {"a_op": "a + 1", "b_op": "b * 2"}]
    return fields | pick([{}, {}, *elementwise_ops])


DRAWS = os.environ.get("CKBUILDER_TEST_DRAWS")


@pytest.mark.parametrize(
    ("on_gpu", "number"),
    [
        *((False, number) for number in range(int(DRAWS or 12))),
        *(pytest.param(True, number, marks=pytest.mark.gpu) for number in range(int(DRAWS or 200))),
    ],
)
def test_random_layers_match_float64(on_gpu, number, monkeypatch):
    random = Random(number)
    target = current_device().target.name if on_gpu else random.choice(["host", random.choice(WITH_MATRIX_CORES)])
    check_a_random_layer(random_layer, target, on_gpu, number, random, monkeypatch)


@pytest.mark.parametrize(
    ("on_gpu", "number"),
    [
        *(pytest.param(False, n, marks=pytest.mark.full if n else ()) for n in range(int(DRAWS or 40))),
        *(pytest.param(True, number, marks=pytest.mark.gpu) for number in range(int(DRAWS or 100))),
    ],
)
def test_random_fp32_layers_match_float64(on_gpu, number, monkeypatch):
    random = Random(f"fp32 {number}")
    target = current_device().target.name if on_gpu else ("host", "host:gfx942", "host", "host:gfx950")[number % 4]
    precisions = sorted({each.tf32 for each in parse_target(target).matrix if each.element is Element.FP32})
    if not precisions:
        pytest.skip(f"{target} has no matrix instruction for fp32")

    def draw(random):
        fields = random_layer(random) | {"dtype": "fp32"} | random.choice([{}, {}, {}, {"out_dtype": "bf16"}])
        return implemented(fields, tf32=random.choice(precisions))

    check_a_random_layer(draw, target, on_gpu, number, random, monkeypatch)


@pytest.mark.parametrize(
    ("on_gpu", "number"),
    [
        *(pytest.param(False, n, marks=pytest.mark.full if n > 1 else ()) for n in range(int(DRAWS or 24))),
        *(pytest.param(True, number, marks=pytest.mark.gpu) for number in range(int(DRAWS or 40))),
    ],
)
def test_random_float8_layers_match_float64(on_gpu, number, monkeypatch):
    random = Random(f"float8 {number}")
    target = current_device().target.name if on_gpu else random.choice(WITH_MATRIX_CORES)

    def draw(random):
        results = random.choice([{}, {}, {"out_dtype": "fp8"}, {"out_dtype": "fp16"}])
        return random_layer(random) | {"dtype": random.choice(["fp8", "bf8"])} | results

    check_a_random_layer(draw, target, on_gpu, number, random, monkeypatch)


def test_an_fp8_stem_is_widened_for_the_direct_kernel():
    fields = layer(1, 3, 64, [224, 224], 7, 2, batch=128, dtype="fp8")
    names = [name.partition("<")[0] for name in ConvolutionBuilder(fields, "sm_90").kernel_names()]
    assert names == ["DeviceWidenOperand", "DeviceWidenOperand", STEM]


@pytest.mark.parametrize(
    ("layout", "direction"), sampled(list(product(("NHWC", "NCHW"), ("backward_weight", "forward"))), 4)
)
def test_operands_are_rounded_to_the_nearest_tf32(layout, direction):
    """The host multiplies whatever bits it is given, so a product shows whether both of its operands were rounded."""
    fields = layer(1, 4, 4, [5, 6], 1, direction=direction, layout=layout, dtype="fp32")
    first, second = (np.full_like(each, 1 + 3 / 4096) for each in Arrangement(Trial(fields)).operands)
    second[1:] = second[:, 1:] = second[:, :, 1:] = second[:, :, :, 1:] = 0
    result = ConvolutionBuilder(only(implemented(fields, tf32=True)), "host").build().run(first, second)
    assert set(result.ravel()) == {0, np.float32((1 + 1 / 1024) ** 2)}


@pytest.mark.parametrize(("target", "direction"), [*(("sm_90", way) for way in Direction), ("sm_80", "backward_data")])
def test_pytorchs_defaults_get_the_direct_kernels(target, direction):
    for family, fields in ((STEM, layer(1, 3, 64, [224, 224], 7, 2)), (GROUPS, layer(32, 4, 4, [56, 56], 3))):
        fields |= {"batch": 128, "direction": direction, "dtype": "fp32", "layout": "NCHW"}
        # In backward data this stem's filters fill shared memory, and the halo kernel keeps them out of it.
        expected = HALO if (direction, family) == ("backward_data", STEM) else family
        assert ConvolutionBuilder(implemented(fields, tf32=True), target).candidates()[0].family == expected


def check_a_random_layer(draw, target, on_gpu, number, random, monkeypatch):
    while True:
        fields = draw(random)
        names = {"bias": [-1, "vector", "fp32"], "d": [-1, "array", fields["dtype"]]} if "epilogue" in fields else {}
        trial = Trial(only(fields), target, "torch:cuda" if on_gpu else "numpy", names=names, seed=number)
        trial.order = random.choice(["", "reverse", "shuffle"])
        trial.open = random.choice([[], [], ["batch", "input_size"]])
        try:
            return check_one(trial, monkeypatch)
        except UnsupportedProblem:  # Its filters do not fit on chip.
            continue


def test_no_tile_has_narrower_accesses_than_selection_counts_on():
    """Selection relies on these widths for cp.async, which cannot copy a single 16-bit element."""
    random, checked = Random(0), 0
    for _ in range(int(DRAWS or 30)):
        trial = Trial(
            only(random_layer(random) | {"dtype": "fp16"}), views={name: random.choice(VIEWS) for name in "ab"}
        )
        trial.problem.pop("epilogue", None)
        with suppress(UnsupportedProblem):
            for candidate in _usable(parse_problem(trial.problem), parse_target("host"), Arrangement(trial)):
                tiling = candidate._plan.args[1].tiling
                views = PatchViews(tiling.layout)
                for view, load in zip((views.patch(), views.results()), tiling.loads, strict=False):
                    assert view.vector(False) >= load.access.vector, (trial, candidate.name)
                    checked += load.is_async
    assert checked


@pytest.mark.parametrize("misalignment", [0, 16])
def test_summed_partials_are_discarded_and_nothing_else(misalignment):
    """The host fills a discarded line with NaN. Partials of 3,600 bytes start and end within lines."""
    fields = only(layer(1, 4, 25, [40, 36], 3, direction="backward_weight", dtype="fp16", out_dtype="fp32", batch=4))
    generator = np.random.default_rng(0)
    x, dy = (generator.integers(-2, 3, (4, 40, 36, count)).astype(np.float16) for count in (4, 25))
    instance = ConvolutionBuilder(fields, "host").build()
    memory = np.zeros(instance.workspace_size() + 512, np.uint8)
    start = 128 + -memory.ctypes.data % 128 + misalignment
    workspace = memory[start : start + instance.workspace_size()]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    expected = np.einsum("npqk,npqcyx->kyxc", dy.astype(np.float64), windows.astype(np.float64))
    np.testing.assert_array_equal(instance.run(x, dy, workspace=workspace), expected)
    assert np.isnan(workspace.view(np.float32)).any()
    workspace[:] = 0
    assert not memory.any()


@pytest.mark.parametrize(("target", "buffers"), [("host", 3), ("host:gfx942", 1)])
def test_waves_can_share_a_reduction_buffer(target, buffers, monkeypatch):
    def one_config(*arguments):
        best = cheapest(*arguments)[0]
        config = DirectConfig(best.config.tiling, DirectSchedule(waves=4, m=9, n=1, hoisted=target == "host"))
        assert config.waves_pixels == 4 and config.reduction_buffers >= buffers
        config.reduction_buffers = buffers
        return [best._replace(config=config)]

    monkeypatch.setattr("ckbuilder.families.direct.family.cheapest", one_config)
    fields = only(layer(2, 8, 8, [11, 13], 3, direction="backward_weight", batch=5))
    check_one(Trial(fields, target, order="reverse"), monkeypatch)


@pytest.mark.parametrize(
    "more", [{"padding": 0}, {"padding": [[1, 3], [5, 0]], "layout": "NCHW", "epilogue": "acc * 2"}]
)
def test_patch_embedding_backward_data(more, monkeypatch):
    fields = layer(1, 3, 40, [29, 44], 14, 14, direction="backward_data", **more)
    check_one(Trial(only(fields, PATCHES)), monkeypatch)


@pytest.mark.parametrize(
    ("fields", "direction", "target"),
    [
        (layer(8, 4, 4, [7, 9], 3), "forward", "host"),
        (layer(8, 4, 4, [7, 9], 3, 2), "backward_data", "host:gfx942"),
        (layer(1, 3, 16, [13, 11], 7, 2), "forward", "host:gfx1201"),
        (layer(1, 3, 16, [13, 11], 3, 2), "backward_data", "host"),
        (layer(4, 4, 4, [37, 41], 3, 2, padding=0), "backward_weight", "host"),
    ],
)
def test_infinity_reaches_only_its_own_results(fields, direction, target):
    """The zeros that pad the filter make no NaN: the result equals that of the implicit GEMM on dot products."""
    fields = fields | {"direction": direction, "dtype": "fp16"}
    first, second = (np.ones_like(each) for each in Arrangement(Trial(fields, target)).operands)
    first[0, -1, -1, 1] = first[1, 2, 3, 0] = np.inf
    expected = ConvolutionBuilder(parse_problem(fields | {"gemm": "dl"}), target).build().run(first, second)
    got = ConvolutionBuilder(parse_problem(only(fields)), target).build().run(first, second)
    assert 0 < np.isinf(expected).mean() < 0.5 and not np.isnan(expected).any()
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx90a", "gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("direction", list(Direction))
def test_they_are_selected(target, direction):
    def selected(fields):
        problem = parse_problem(fields | {"batch": 64, "direction": direction})
        return ConvolutionBuilder(problem, target).candidates()[0].family

    assert selected(layer(32, 4, 4, [56, 56], 3)) == GROUPS
    if direction is not Direction.BACKWARD_WEIGHT or target.startswith("sm"):  # AMD has no transposing load.
        assert selected(layer(13, 8, 8, [56, 56], 3, 2)) == GROUPS
        assert selected(layer(1, 3, 32, [224, 224], 3, 2)) == STEM
    if direction is Direction.BACKWARD_DATA:
        assert selected(layer(1, 3, 768, [224, 224], 16, 16)) == PATCHES


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"gemm": "dl"}, "no matrix cores"),
        ({"dtype": "int8"}, "fp32, fp16 and bf16"),
        ({"layout": "GNHWC"}, "follow those of the group before"),
        ({"implementation": {"family": GROUPS, "split_k": 2}}, "does not take implementation"),
        ({"direction": "backward_data", "stride": 2, "dilation": 2}, "not both"),
    ],
)
def test_declines_with_the_reason(more, reason):
    with pytest.raises(UnsupportedProblem, match=reason):
        ConvolutionBuilder(parse_problem(only(layer(8, 4, 4, [9, 9], 3)) | more), "host").build()


def test_a_visitor_sees_results_that_are_staged_rounded(monkeypatch):
    """Without an epilogue op the results take another path. This visitor adds each to the array after `out`."""
    fields = only(layer(4, 4, 4, [9, 11], 3, dtype="fp16"))
    x, w = np.ones((2, 9, 11, 16), np.float16), np.ones((16, 3, 3, 4), np.float16)
    out, visited = np.zeros((2, *x.shape), np.float16)
    visitor = f"""struct Visitor : NoVisitor {{
      template <class View>
      void visit(const Parameters& p, const Tile& t, const typename View::Coord& coord, int e, float, float value) {{
        u16& bits = View::data(p, t)[{out.size} + coord.offset[0] + e].bits;
        bits = narrow<fp16>(widen<fp16>(bits) + value);
      }}
    }};"""
    load_all = CPU.load_all

    def load_with_visitor(kernels, target):
        (kernel,) = kernels
        assert "using Staged = fp16;" in kernel.source
        visiting = replace(kernel, source=kernel.source.replace("using Visitor = NoVisitor;", visitor))
        return {kernel: load_all([visiting], target)[visiting]}

    monkeypatch.setattr(CPU, "load_all", load_with_visitor)
    ConvolutionBuilder(fields, "host").build().run(x, w, out=out)
    assert out.all()
    np.testing.assert_array_equal(visited, out)


def test_estimates_equal_costs_and_use_every_coefficient():
    random, used = Random(0), set()
    problems = [(target, random_layer(random) | {"batch": 64}) for target in ["sm_90", "gfx942"] * 25]
    problems.append(("sm_86", layer(2, 64, 64, [56, 56], 3)))  # Its filters leave room for only one stage.
    for target, fields in problems:
        model = DirectCoefficients.of(parse_target(target))
        for candidate in ConvolutionBuilder(only(fields), target).candidates():
            if candidate.refusal:
                continue
            assert candidate._estimate(model) == candidate.cost
            for name, value in asdict(model).items():
                if name not in used and candidate._estimate(replace(model, **{name: 2 * value})) != candidate.cost:
                    used.add(name)
    dense = layer(1, 64, 64, [56, 56], 3) | {"implementation": {"family": "ConvDirect_Halo"}}
    halo = ConvolutionBuilder(dense, "gfx942")
    model = DirectCoefficients.of(parse_target("gfx942"))
    for candidate, name in product((each for each in halo.candidates() if not each.refusal), set(asdict(model)) - used):
        if candidate._estimate(replace(model, **{name: 2 * getattr(model, name)})) != candidate.cost:
            used.add(name)
    assert used == set(asdict(model))


@pytest.mark.parametrize(
    "fields",
    [
        only(layer(8, 32, 32, [28, 28], 3)),
        only(layer(1, 3, 64, [64, 64], 7, 2, layout="NCHW")),
        only(layer(1, 64, 64, [28, 28], 3, direction="backward_weight"), HALO),
    ],
)
def test_a_stored_choice_is_found_whatever_estimates_led_to_it(fields, monkeypatch):
    problem, target, draws = parse_problem(fields), parse_target("sm_90"), Random(0)
    work = bind_usual(problem, target).work
    with monkeypatch.context() as patch:
        patch.setattr("ckbuilder.families.direct.search.microseconds", lambda *_: 1 + draws.random())
        stored = [each for each in rank(work, target) if not each.refusal]
    listed = rank(work, target)
    assert not {each.name for each in stored} <= {each.name for each in listed}
    for each in stored:
        assert stored_candidate(work, target, listed, each.family, each.settings).name == each.name
    assert stored_candidate(work, target, listed, stored[0].family, stored[0].settings | {"buffers": 9}) is None
