"""The causal convolution: random calls between guard bands, its reference against PyTorch, and what it refuses."""

import os
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from pydantic import ValidationError

import ckbuilder
from ckbuilder import ArgumentError, CausalConvDescriptor, ConvolutionBuilder, Instance, load_problems
from ckbuilder.binding import Reader, bind
from ckbuilder.elements import Element
from ckbuilder.families import rank
from ckbuilder.problem.causal import INDEX_ARRAYS, WRITTEN_ARRAYS
from ckbuilder.reference import NumpyArrays, make_case
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import with_open_sizes
from kernels.guarded import VIEWS, Guarded, same_bits

SMALL = {"layout": "NWC", "dtype": "fp32", "batch": 2, "channels": 8, "input_size": 11, "filter_size": 4}
GRADIENTS = ["bias", "dweight", "dbias"]
FORMS = [
    ("forward", ["bias", "seq_idx"]),
    ("backward", [*GRADIENTS, "initial_states", "dinitial_states", "dfinal_states"]),
    ("forward", ["bias", "conv_state", "cache_seqlens", "slots"]),
    ("forward", ["initial_states", "final_states"]),
    ("backward", [*GRADIENTS, "seq_idx"]),
    ("forward", ["conv_state", "slots"]),
    ("backward", ["dweight"]),
    ("forward", ["bias", "conv_state"]),
    ("forward", ["final_states"]),
    ("backward", ["dfinal_states"]),
    ("forward", []),
    ("forward", ["conv_state", "cache_seqlens"]),
    ("backward", ["bias", "dbias", "initial_states"]),
]


def small(**fields):
    return CausalConvDescriptor(**SMALL | fields)


def drawn_problem(number, random):
    direction, arrays = FORMS[number % len(FORMS)]
    taps = random.choice([1, 2, 3, 4, 4, 4, 4, 5, 9, 32] if number >= len(FORMS) else [3, 4])
    lengths = [1, 1, 1, 2, 5, 24] if "conv_state" in arrays else [1, 2, 8, 13, 40, 64, 100, 1096]
    return CausalConvDescriptor(
        direction=direction,
        arrays=arrays,
        layout=random.choice(["NCW", "NWC"]),
        dtype=random.choice(["bf16", "fp16", "fp32"]),
        activation=random.choice([None, "silu", "silu"]),
        batch=random.choice([1, 2, 5]),
        channels=random.choice([1, 6, 16, 24, 37, 280]),
        input_size=random.choice(lengths),
        filter_size=taps,
        state_size=max(taps + random.choice([-1, 0, 4]), 1) if "conv_state" in arrays else None,
    )


def check_call(problem, random, target, library, plant=None):
    """One random candidate, on arrays in random views and types. `plant` may change the case's values first."""
    arrays, parsed = NumpyArrays(), parse_target(target)
    case = make_case(problem, arrays=arrays, seed=random.randrange(2**16))
    if plant:
        plant(case)
    values = dict(enumerate(case.operands)) | {"out": case.blank()} | case.arguments
    is_plain, placed = random.random() < 0.5, {}
    for name, array in values.items():
        if name not in (0, 2, "out", *INDEX_ARRAYS) and random.random() < 0.3:
            array = arrays.store(arrays.load(array), random.choice([Element.FP32, Element.BF16]))
        views = [each for each in VIEWS if each != "reversed" or library == "numpy"]
        views = [each for each in views if each != "broadcast" or name not in ("out", "slots", *WRITTEN_ARRAYS)]
        placed[name] = Guarded(array, random.choice(["dense", "padded"] if is_plain else views), library, random)
    operands = [placed[number] for number in range(len(case.operands))]
    given, named = [each.array for each in operands], {name: placed[name].array for name in problem.arrays}

    told = random.choice([problem, with_open_sizes(problem)])
    arguments = Reader(told).describe(given, placed["out"].array, named)[0]
    ranked = rank(bind(told, parsed.fp8, arguments).work, parsed)
    instance = Instance(told, parsed, random.choice([ranked[0], random.choice(ranked)]))
    size = instance.workspace_size(*given, out=placed["out"].array, **named)
    workspace = Guarded(np.full(size, -1, np.int8), "dense", library, random)
    instance.run(*given, out=placed["out"].array, workspace=workspace.array, **named)
    workspace.read("the workspace")

    after = {name: each.read(str(name)) for name, each in placed.items()}
    assert all(same_bits(after[name], x.values) for name, x in placed.items() if name not in ("out", *WRITTEN_ARRAYS))
    judge = replace(
        case,
        operands=tuple(each.values for each in operands),
        arguments={name: after[name] for name in problem.arrays},
        initial=placed["conv_state"].values if "conv_state" in placed else None,
    )
    verdict = judge.compare(after["out"])
    assert verdict, f"{verdict.complaint}\n{told!r}\n{instance}"


def draws():
    count = int(os.environ.get("CKBUILDER_TEST_DRAWS", 0))
    for number in range(count or 130):
        yield pytest.param("host", number, marks=pytest.mark.full if number not in (0, 2) else ())
    for number in range(count or 260):
        yield pytest.param("gpu", number, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("place", "number"), list(draws()))
def test_random_calls_match_float64(place, number, request, monkeypatch):
    random = Random(f"{os.environ.get('CKBUILDER_TEST_SEED', 0)} {number}")
    monkeypatch.setenv("CKBUILDER_HOST_ORDER", random.choice(["", "reverse"]))
    target = request.getfixturevalue("gpu") if place == "gpu" else random.choice(["host", "host:gfx942", "host:sm_90"])
    check_call(drawn_problem(number, random), random, target, "torch:cuda" if place == "gpu" else "numpy")


@pytest.mark.full
@pytest.mark.parametrize("layout", ["NCW", "NWC"])
@pytest.mark.parametrize("form", [FORMS[0], FORMS[4], FORMS[6]])
def test_an_infinity_reaches_only_what_depends_on_it(layout, form):
    """One lies at the end of a sequence, beside the positions that a task reads past it."""

    def plant(case):
        x = case.storages[0][0].view(case.arrays, case.operands[0])
        x[0, :, -1], x[1, :, ::5] = np.inf, np.nan

    problem = small(layout=layout, direction=form[0], arrays=form[1], input_size=43)
    check_call(problem, Random(1), "host", "numpy", plant)


@pytest.mark.full
@pytest.mark.parametrize("length", [2, 11])
def test_the_reference_agrees_with_pytorchs_convolution_and_autograd(length):
    torch = pytest.importorskip("torch")
    case = make_case(
        small(layout="NCW", direction="backward", arrays=FORMS[1][1], activation="silu", input_size=length)
    )
    x, w, dy, bias, initial, dfinal = (
        torch.tensor(each, dtype=torch.float64, requires_grad=True)
        for each in (*case.operands, *map(case.arguments.get, ("bias", "initial_states", "dfinal_states")))
    )
    padded = torch.cat([initial, x], -1)
    out = torch.nn.functional.silu(torch.conv1d(padded, w[:, None], bias, groups=8))
    gradients = torch.autograd.grad([out, padded[..., -3:]], [x, w, bias, initial], [dy, dfinal])
    for name, gradient in zip(("out", "dweight", "dbias", "dinitial_states"), gradients, strict=True):
        np.testing.assert_allclose(replace(case, judged_array=name).expected(), gradient.numpy(), atol=1e-12)
    forward = small(layout="NCW", arrays=["bias", "initial_states"], activation="silu", input_size=length)
    arguments = {name: case.arguments[name] for name in forward.arrays}
    expected = replace(case, problem=forward, operands=case.operands[:2], arguments=arguments).expected()
    np.testing.assert_allclose(expected, out.detach().numpy(), atol=1e-12)


def test_the_reference_judges_every_array_that_is_written():
    case = make_case(small(direction="backward", arrays=FORMS[1][1], activation="silu"))
    out = case.expected().astype(np.float32)
    names = [name for name in case.arguments if name in WRITTEN_ARRAYS]
    for name in names:
        case.arguments[name][...] = replace(case, judged_array=name).expected()
    assert case.compare(out)
    for name in reversed(names):
        case.arguments[name].flat[-1] += 1e-3
        assert case.compare(out).complaint.startswith(f"{name}: 1 of")


@pytest.mark.full
@pytest.mark.parametrize("layout", ["NCW", "NWC"])
def test_pieces_that_pass_one_state_on_equal_the_whole(layout):
    case, axis = make_case(small(layout=layout, input_size=40, activation="silu")), layout.index("W")
    x, w = case.operands
    problem = with_open_sizes(case.problem).model_copy(update={"arrays": ["initial_states", "final_states"]})
    instance, state = ConvolutionBuilder(problem, "host").build(), np.zeros_like(x.take(range(3), axis))
    pieces = [instance.run(each, w, initial_states=state, final_states=state) for each in np.split(x, [2, 3, 21], axis)]
    assert case.compare(np.concatenate(pieces, axis))


@pytest.mark.full
def test_an_empty_batch_has_gradients_of_zero():
    case = make_case(small(batch=0, direction="backward", arrays=GRADIENTS))
    assert case.check(ConvolutionBuilder(case.problem, "host").build())
    assert not case.arguments["dweight"].any() and not case.arguments["dbias"].any()


@pytest.mark.full
@pytest.mark.parametrize("form", [FORMS[1], FORMS[2]])
def test_it_is_tuned_and_bundled(form, tmp_path, monkeypatch):
    monkeypatch.setenv("CKBUILDER_TUNING_FILE", str(tmp_path / "tuning.jsonl"))
    problem = small(direction=form[0], arrays=form[1])
    (tuned,) = ckbuilder.tune([problem], "host")
    assert tuned.microseconds and not tuned.rejected and not tuned.failure
    assert not ckbuilder.compile([problem], "host", tmp_path / "bundle")[0].failure
    instance = ConvolutionBuilder(problem, "host").build(bundle=tmp_path / "bundle")
    assert make_case(problem).check(instance) and instance.kernel_names()[0] == tuned.kernel


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"layout": "NHWC"}, "NCW or NWC"),
        ({"dtype": "int8"}, "fp32, fp16 or bf16"),
        ({"activation": "relu"}, "silu"),
        ({"filter_size": 33}, "1 to 32 taps"),
        ({"arrays": ["dweight"]}, "the forward pass has no 'dweight'"),
        ({"arrays": ["bias", "bias"]}, "named twice"),
        ({"arrays": ["slots"]}, "slots needs conv_state"),
        ({"arrays": ["seq_idx", "final_states"]}, "does not go with final_states"),
        ({"arrays": ["conv_state"], "state_size": 2}, "at least 3 positions"),
        ({"state_size": 4}, "arrays does not name"),
    ],
)
def test_a_bad_descriptor_is_refused(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        small(**fields)


def test_a_bad_call_is_refused_and_writes_nothing():
    problem = CausalConvDescriptor(layout="NCW", dtype="fp32", arrays=["conv_state", "slots"])
    instance = ConvolutionBuilder(problem, "host").build()
    x, w, state = np.ones((2, 8, 4), np.float32), np.ones((8, 4), np.float32), np.zeros((5, 8, 4), np.float32)
    slots = np.array([3, 1], np.int32)
    for operands, changes, cause in [
        ((x, w[:7]), {}, r"w: expected shape \(8, 4\)"),
        ((x[..., :0], w), {}, "only the batch can be empty"),
        ((x, np.ones((8, 6), np.float32)), {}, "at least 5 positions"),
        ((x, w.astype(np.float64)), {}, "w: expected float32, float16 or bfloat16"),
        ((x, w), {"slots": slots.astype(np.float32)}, "slots: expected int32"),
        ((x, w), {"slots": 1}, "slots: expected an array"),
        ((x, w), {"conv_state": np.broadcast_to(state, state.shape)}, "conv_state: expected a writable"),
        ((state[:2], w), {}, "conv_state: expected memory of its own; it overlaps x"),
        ((x, w), {"out": x}, "out: expected memory of its own"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            instance.run(*operands, **{"conv_state": state, "slots": slots} | changes)
    assert not state.any()


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_workloads_activations_move_in_wide_vectors(target):
    for entry in load_problems("causal"):
        if entry.problem.input_size > 1:
            source = ConvolutionBuilder(with_open_sizes(entry.problem), target).build().source
            for name in ("x", "out"):
                vector = int(source.split(f"struct View_{name} ")[1].split("int vector = ")[1].split(";")[0])
                assert vector >= (4 if entry.problem.direction == "forward" else 2), entry.name
