"""Gathered rows, gates, block scales and the steps around them, against float64."""

import operator
import os
import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from pydantic import ValidationError

from ckbuilder import ArgumentError, ConvolutionBuilder, ExpertStepDescriptor, Instance, parse_problem
from ckbuilder.backends import compile_kernels
from ckbuilder.reference import check as check_instance
from ckbuilder.reference import make_case
from ckbuilder.reference.experts import result_elements
from ckbuilder.selection import choose
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import bind_usual
from kernels.experts import (
    PROBLEMS,
    PRODUCTS,
    along_k,
    along_m,
    hopper_trial,
    product,
    random_trial,
    step,
    trial_of,
    with_ocp_weights,
)
from kernels.test_large import spread
from kernels.trial import check

MODELS = ("host", "host:gfx942", "host:gfx950", "host:gfx1100", "host:gfx1201", "host:sm_90")
DRAWS = int(os.environ.get("CKBUILDER_TEST_DRAWS", 240))
SHARDS = 8


def instance_of(fields, target="host"):
    return Instance(parse_problem(fields), parse_target(target), None)


@pytest.mark.full
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("target", MODELS)
def test_each_part(target, name):
    verdict = check_instance(instance_of(PROBLEMS[name], target), parse_problem(PROBLEMS[name]))
    assert verdict, verdict.complaint


@pytest.mark.full
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_trials(shard):
    for seed in range(shard, DRAWS, SHARDS):
        check(random_trial(seed, MODELS[seed // SHARDS % len(MODELS)]))


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_trials_on_the_gpu(gpu, shard):
    for seed in range(shard, DRAWS, SHARDS):
        check(random_trial(seed, gpu, "torch:cuda"))


def is_hoppers(candidate):
    return candidate.family.endswith("Wgmma")


@pytest.mark.full
@pytest.mark.parametrize("seed", range(DRAWS // 4))
def test_random_trials_on_the_model_of_hopper(seed):
    assert check(hopper_trial(seed, "host:sm_90"), is_hoppers)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(DRAWS // 4))
def test_random_trials_on_hopper(gpu, seed):
    if gpu != "sm_90":
        pytest.skip("needs a Hopper GPU")
    assert check(hopper_trial(seed, gpu, "torch:cuda"), is_hoppers)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBLEMS)
def test_each_part_on_the_gpu(gpu, name):
    check(trial_of(PROBLEMS[name], gpu, library="torch:cuda", wildcard=True))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "pipeline"),
    [(name, f"v{n}") for name in ("up", "up's weights") for n in range(1, 6)] + [("up", "async"), ("gpt-oss", "async")],
)
def test_every_pipeline_gathers_and_gates(name, pipeline):
    how = {"pipeline": pipeline, "tile": [64, 64, 64]}
    trial = trial_of(PRODUCTS[name] | {"implementation": how, "gemm": "xdl"}, "host:gfx950")
    assert check(trial, lambda candidate: candidate.settings["pipeline"] == how["pipeline"])


@pytest.mark.full
@pytest.mark.parametrize("source_rows", [0, 1, 20])
@pytest.mark.parametrize("name", ["up", "down's weights"])
def test_the_source_may_have_any_number_of_rows(name, source_rows):
    case = make_case(parse_problem(PRODUCTS[name]))
    case = replace(case, operands=(case.operands[0][:source_rows], case.operands[1]))
    verdict = case.check(instance_of(PRODUCTS[name]))
    assert verdict, verdict.complaint


@pytest.mark.full
@pytest.mark.parametrize("sizes", [along_m(128, 0), along_m(0, 128), along_m(128, 128, rows=(0, 0))], ids="KNM")
@pytest.mark.parametrize("target", ["host", "host:sm_90"])
def test_an_empty_axis(target, sizes):
    fields = PRODUCTS["fp8 up"] | {"sizes": sizes, "keep_ungated": True, "gate": "sigmoid(gate) + up"}
    assert check(trial_of(fields | {"implementation": {"fast_sums": True}}, target))


@pytest.mark.full
@pytest.mark.parametrize("target", ["host", "host:gfx942", "host:sm_90"])
def test_an_index_reaches_rows_past_2_to_the_32_elements(target):
    x, rows = spread(np.arange(3 * 128, dtype=np.float16).reshape(3, 128), 0, 2**33), np.int32([2, 0, 1])
    how = {"family": "DeviceGroupedGemm_Wgmma"} if target == "host:sm_90" else None
    gathering = instance_of(product("RCR", None, "fp16", gather="a", implementation=how), target)
    identity = np.eye(128, dtype=np.float16)[None]
    assert np.array_equal(gathering.run(x, identity, offsets=np.int32([3]), rows=rows), x[rows])
    summing = instance_of({"op": "expert_step", "step": "sum", "dtype": "fp16"}, target)
    assert np.array_equal(summing.run(x, rows[:, None], np.ones((3, 1), np.float32)), x[rows])


@pytest.mark.full
@pytest.mark.parametrize("name", ["up", "sort", "quantize"])
def test_out_may_be_a_tuple_of_all_results(name):
    case, instance = make_case(parse_problem(PROBLEMS[name])), instance_of(PROBLEMS[name])
    outs = tuple(np.zeros_like(each, order="F") for each in case.run(instance))
    assert all(map(operator.is_, case.run(instance, out=outs), outs))
    assert case.compare(outs)
    with pytest.raises(ArgumentError, match="out: expected one array, or all of"):
        case.run(instance, out=outs * 2)


@pytest.mark.parametrize("layout", ["RCR", pytest.param("RRC", marks=pytest.mark.full)])
def test_gfx942_takes_a_checkpoints_fp8_weights(layout):
    fields = product(layout, along_m(144, 144, rows=(5, 0, 3)), "fp8", block_scales=True)
    case = with_ocp_weights(make_case(parse_problem(fields), "host:gfx942"))
    verdict = case.check(instance_of(fields, "host:gfx942"))
    assert verdict, verdict.complaint


@pytest.mark.full
def test_a_sort_by_hand():
    index = np.array([[2, 0], [0, 3], [2**40, 2], [-1, 0]], np.int64)
    rows, offsets, positions = instance_of({"op": "expert_step", "step": "sort", "experts": 3}).run(index)
    assert rows.tolist() == [0, 1, 3, 0, 2, -1, -1, -1]
    assert offsets.tolist() == [3, 3, 5]
    assert positions.tolist() == [[3, 0], [1, -1], [-1, 4], [-1, 2]]


@pytest.mark.full
def test_one_instance_sorts_any_number_of_tokens_with_the_same_kernels():
    instance, sources = instance_of({"op": "expert_step", "step": "sort", "experts": 9}), set()
    for tokens in (5, 128, 129, 2000, 17000):  # The last has chunks of several tiles.
        assert check_instance(instance, parse_problem(step("sort", experts=9, top_k=2, tokens=tokens)))
        sources.add(instance.source)
    assert len(sources) == 1


@pytest.mark.full
def test_a_dropped_slot_adds_nothing_whatever_its_weight():
    y, positions = np.float32([[1, 2], [np.nan, np.inf]]), np.int32([[0, -1], [2, 7]])
    total = instance_of({"op": "expert_step", "step": "sum"}).run(y, positions, np.float32([[3, np.nan], [np.inf, 1]]))
    assert total.tolist() == [[3, 6], [0, 0]]


@pytest.mark.full
def test_quantising_zeros_and_nan():
    x = np.zeros((2, 256), np.float32)
    x[1, :128], x[1, 200] = 3, np.nan
    values, scales = instance_of({"op": "expert_step", "step": "quantize"}).run(x)
    restored = values.astype(np.float32) * scales.repeat(128, 1)
    assert not restored[0].any() and np.allclose(restored[1, :128], 3) and np.isnan(restored[1, 200])


@pytest.mark.sample(every=9)
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_reference_notices_a_wrong_element_of_each_result(name):
    case = make_case(parse_problem(PROBLEMS[name]))
    count = {"sort": 3, "quantize": 2, "gate_gradient": 3, "up": 2}.get(name, 1)
    for judged in (replace(case, judged=number) for number in range(count)):
        right = judged.expected()
        element = result_elements(case.problem, case.result_element)[judged.judged]
        assert judged.compare(case.arrays.store(right, element))
        right.flat[np.abs(right).argmax()] *= 0.7
        assert judged.compare(case.arrays.store(right, element)).wrong == 1


@pytest.mark.parametrize(
    ("cause", "fields"),
    [
        ("unknown gate 'swiglue'; did you mean", {"gate": "swiglue"}),
        ("with no other name", {"gate": "silu(gate) * up * alpha"}),
        ("go with a gate", {"keep_ungated": True}),
        ("expected an even N", {"gate": "swiglu", "sizes": [[4, 7, 8]]}),
        ("a gate is computed in fp32", {"gate": "swiglu", "dtype": "int8"}),
        ("block_scales go with dtype fp8", {"block_scales": True}),
        ("gather='b' is for groups that divide K", {"gather": "b", "gate": "swiglu"}),
        ("'rows' is a keyword of this problem", {"gather": "a", "epilogue": "acc + rows"}),
    ],
)
def test_a_bad_descriptor_is_refused(cause, fields):
    with pytest.raises(ValidationError, match=cause):
        parse_problem(product("RCR", None) | fields)


@pytest.mark.parametrize(
    ("cause", "fields"),
    [
        ("sort needs experts", {"step": "sort"}),
        ("less than or equal to 4096", {"step": "sort", "experts": 5000}),
        ("gate_gradient needs gate", {"step": "gate_gradient"}),
        ("sum takes no experts", {"step": "sum", "experts": 4}),
        ("expected one of fp32, fp16, bf16", {"step": "sum", "dtype": "fp8"}),
    ],
)
def test_a_bad_step_is_refused(cause, fields):
    with pytest.raises(ValidationError, match=cause):
        ExpertStepDescriptor(**fields)


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("rows: the problem's fields call for it", {"rows": None}),
        ("rows: expected int32; got int64", {"rows": np.zeros(73, np.int64)}),
        ("rows: expected a vector", {"rows": np.zeros((73, 1), np.int32)}),
        ("rows: expected one array; got a number", {"rows": 3}),
        ("offsets: gather takes packed groups", {"offsets": None}),
        (r"a_scale: expected shape \(73, 4\)", {"a_scale": np.ones((73, 3), np.float32)}),
        ("b_scale: expected float32", {"b_scale": np.ones((3, 3, 4), np.float16)}),
        (r"out: expected shape \(73, 144\)", {"out": np.zeros((73, 288), ml_dtypes.bfloat16)}),
    ],
)
def test_a_bad_call_is_refused(cause, changes):
    case = make_case(parse_problem(PRODUCTS["fp8 up"]))
    named = {name: value for name, value in (case.arguments | changes).items() if value is not None}
    with pytest.raises(ArgumentError, match=cause):
        instance_of(PRODUCTS["fp8 up"]).check(*case.operands, **named)


def test_a_steps_arrays_must_agree():
    y, positions = np.zeros((6, 8), np.float32), np.zeros((3, 2), np.int32)
    summing = instance_of({"op": "expert_step", "step": "sum"})
    with pytest.raises(ArgumentError, match=r"weights: expected shape \(3, 2\)"):
        summing.check(y, positions, np.zeros((3, 3), np.float32))
    with pytest.raises(ArgumentError, match="positions: expected int32"):
        summing.check(y, positions.astype(np.float32), y[:3, :2])


def test_an_expression_may_still_name_the_new_keywords():
    a, b = np.ones((4, 8), np.float32), np.ones((1, 8, 8), np.float32)
    plain = instance_of(product("RCR", None, "fp32", epilogue="acc * a_scale + rows"))
    plain.check(a, b, offsets=np.int32([4]), a_scale=2.0, rows=a)
    assert "gate" not in plain.problem.model_dump()


@pytest.mark.full
@pytest.mark.parametrize("name", ["fp8 up", "down's weights", "sort"])
def test_the_builder_lists_compiles_tunes_and_pickles(name, empty_cache):
    problem = parse_problem(PROBLEMS[name])
    builder = ConvolutionBuilder(problem, "host")
    assert builder.kernel_names()[-1].partition("<")[0] in builder.describe()
    assert check_instance(pickle.loads(pickle.dumps(builder.build(tune=True))), problem)


ROWS = [2048] * 16
LAYER = {
    "up": product("RCR", along_m(1536, 2048, ROWS), gather="a", gate="swiglu", keep_ungated=True),
    "decoding": product("RCR", along_m(1536, 2048, [1] * 128), gather="a", gate="swiglu"),
    "gpt-oss": PRODUCTS["gpt-oss"] | {"sizes": along_m(5760, 2880, ROWS)},
    "fp8 up": product("RCR", along_m(1536, 2048, ROWS), "fp8", gather="a", gate="swiglu", block_scales=True),
    "fp8 down": product("RCR", along_m(2048, 768, ROWS), "fp8", block_scales=True),
    "down's rows": product("RRR", along_m(768, 2048, ROWS), gather="a"),
    "up's weights": product("CRR", along_k(1536, 2048, ROWS), gather="b"),
    "down's weights": product("CRR", along_k(2048, 768, ROWS), gather="a"),
    "sort": step("sort", experts=128, tokens=4096, top_k=8),
    **{name: step(name, tokens=4096, top_k=8, width=2048) for name in ("sum", "quantize", "gate_gradient")},
}


@pytest.mark.full
@pytest.mark.parametrize("name", LAYER)
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx1100", "gfx1201", "sm_80", "sm_89", "sm_90"])
def test_a_real_layers_kernels_do_not_spill(needs, arch, name):
    needs("nvrtc" if arch.startswith("sm_") else "hiprtc")
    target, fields = parse_target(arch), LAYER[name]
    if "fp8" in name and arch in ("sm_89", "sm_90"):
        fields = fields | {"implementation": {"fast_sums": True}}
    choice = choose(bind_usual(parse_problem(fields), target), target)
    for code in compile_kernels(choice.kernels, target):
        assert (code.resources.spills, code.resources.scratch_bytes) == (0, 0), choice.names
