"""Tuning, on the host."""

import json
import pickle
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

import ckbuilder
from ckbuilder import ArgumentError, CkBuilderError, ConvolutionBuilder, DeviceError
from ckbuilder.backends import CPU
from ckbuilder.bench.sweep import sweep
from ckbuilder.binding import Reader, bind
from ckbuilder.families import rank
from ckbuilder.reference import TorchArrays, make_case
from ckbuilder.runtime.call import Call
from ckbuilder.targets import HOST, parse_target
from ckbuilder.torch import convert, problems
from ckbuilder.tuning import trials
from ckbuilder.tuning.declared import bind_usual, declare
from tuning.problems import CONV, EXPERTS, OPEN, UNFOLD


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def last_wins(monkeypatch):
    """A clock by which each trial is faster than the one before."""
    ticks = count(1)
    monkeypatch.setattr(trials, "time_calls", lambda *_: 120 / next(ticks))


def test_later_builds_use_the_winner(tuning_file, last_wins):
    builder = ConvolutionBuilder(CONV, "host")
    default = builder.kernel_names()
    tuned = builder.build(tune=True).kernel_names()
    (line,) = lines(tuning_file)
    assert (line["default_microseconds"], line["microseconds"]) == (120, 60)
    assert builder.kernel_names() == tuned != default
    assert builder.candidates()[0].name == line["kernel"]
    for instance in (builder.build(), pickle.loads(pickle.dumps(builder.build(tune=True)))):
        assert make_case(CONV).check(instance)
        assert instance.kernel_names() == tuned
    assert len(lines(tuning_file)) == 1


def test_open_sizes_are_tuned_once_for_each_class(tuning_file, last_wins, monkeypatch):
    instance = ConvolutionBuilder(OPEN, "host").build(tune=True)
    three, four, five = (make_case(CONV.model_copy(update={"batch": batch})) for batch in (3, 4, 5))
    instance.check(*three.operands, **three.arguments)
    with monkeypatch.context() as patch:
        patch.setattr(CPU, "is_capturing", lambda stream: True)
        assert three.check(instance)
    assert not lines(tuning_file)
    for case, expected in ((three, 1), (four, 1), (five, 2)):
        assert case.check(instance)
        assert len(lines(tuning_file)) == expected
        assert instance.kernel_names()[0] == lines(tuning_file)[-1]["kernel"]


def test_trials_leave_out_alone(tuning_file):
    problem = UNFOLD.model_dump() | {"op": "col2im", "batch": None}
    case = make_case(ckbuilder.parse_problem(problem | {"batch": 1}))
    case = replace(case, initial=np.ones((1, 5, 5, 4), np.float32))
    assert case.check(ConvolutionBuilder(problem, "host").build(tune=True))  # It adds into `out`, once.
    assert lines(tuning_file)[0]["microseconds"] > 0


def test_trials_follow_the_memory_of_the_call():
    """As `ckbuilder.torch` calls: channels-last tensors under a channels-first descriptor."""
    case = make_case(CONV, arrays=TorchArrays())
    problem = OPEN.model_copy(update={"layout": "NCHW"})
    *operands, out = (each.movedim(-1, 1) for each in (*case.operands, case.blank()))
    arguments = Reader(problem).describe(operands, out, case.arguments)[0]
    bound = bind(problem, HOST.fp8, arguments)
    assert declare(bound, arguments) == (CONV.model_copy(update={"layout": "NCHW", "groups": 1}), "list")
    made, _ = trials._Trials(bound, arguments, HOST, TorchArrays()).inputs[0]
    assert [each.stride() for each in made] == [each.stride() for each in operands]


@pytest.mark.parametrize("memory", ["channels_last", "contiguous_format"])
def test_a_models_problems_tune_the_converted_model(memory, last_wins, monkeypatch):
    form = getattr(torch, memory)
    model, x = torch.nn.Conv2d(8, 16, 3).to(memory_format=form), torch.ones(3, 8, 7, 7).to(memory_format=form)
    (outcome,) = ckbuilder.tune(problems(model, x), "host", open_sizes=True)
    assert outcome.microseconds < outcome.default_microseconds
    launch, launched = Call.launch, []
    monkeypatch.setattr(Call, "launch", lambda call, *rest: launched.append(call.choice) or launch(call, *rest))
    expected = model(x)
    torch.testing.assert_close(convert(model)(x), expected)
    assert [choice.candidate.name for choice in launched] == [outcome.kernel]


def test_a_wrong_candidate_never_wins(tuning_file, last_wins, monkeypatch):
    run, broken = Call.run, {trials.leading(bind_usual(CONV, HOST), HOST)[1].name}

    def faulty(call, addresses, numbers, out, *rest):
        run(call, addresses, numbers, out, *rest)
        out[0, 0, 0, 0] += call.choice.candidate.name in broken

    monkeypatch.setattr(Call, "run", faulty)
    builder = ConvolutionBuilder(CONV, "host")
    default = builder.kernel_names()
    with pytest.warns(UserWarning, match="rejected .* 1 of 2304 elements are wrong"):
        assert builder.build(tune=True).kernel_names() == default
    tuning_file.unlink()
    broken.add(builder.candidates()[0].name)
    with pytest.raises(CkBuilderError, match="no candidate that works"):
        builder.build(tune=True)
    assert not lines(tuning_file)


def test_a_call_runs_though_its_trials_find_no_memory(monkeypatch):
    def fail(*_, **__):
        raise MemoryError("full")

    monkeypatch.setattr(trials, "make_case", fail)
    with pytest.warns(UserWarning, match="could not tune"):
        assert make_case(CONV.model_copy(update={"batch": 3})).check(ConvolutionBuilder(OPEN, "host").build(tune=True))


def test_experts_are_tuned_packed(tuning_file, last_wins):
    (outcome,) = ckbuilder.tune([EXPERTS], "host")
    assert "ragged_m" in lines(tuning_file)[0]["call"]
    instance = ConvolutionBuilder(EXPERTS, "host").build()
    assert make_case(EXPERTS, form="packed").check(instance)
    assert instance.kernel_names() == [outcome.kernel]
    assert ckbuilder.tune([EXPERTS], "host") == [outcome]


@pytest.mark.parametrize("form", ["list", "packed", "ragged"])
@pytest.mark.parametrize("layout", ["RCR", "CRC"])
def test_groups_are_declared_from_their_arrays(layout, form):
    problem = EXPERTS.model_copy(update={"layout": layout, "sizes": [[3, 4, 5]] * 2})
    case, without = make_case(problem, form=form), problem.model_copy(update={"sizes": None})
    arguments = Reader(without).describe(case.operands, None, case.arguments)[0]
    assert declare(bind(without, HOST.fp8, arguments), arguments) == (problem, form)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_settings_identify_candidates_and_survive_json(target):
    target = parse_target(target)
    for problem in [EXPERTS, UNFOLD, *(entry.problem for entry in sweep(18))]:
        usable = [each for each in rank(bind_usual(problem, target).work, target) if not each.refusal]
        texts = [json.dumps([each.family, dict(each.settings)]) for each in usable]
        assert [json.loads(text)[1] for text in texts] == [each.settings for each in usable]
        assert len(set(texts)) == len(texts)


def test_mistakes(tmp_path):
    with pytest.raises(DeviceError, match="tuning for gfx1030 needs that GPU"):
        ConvolutionBuilder(CONV, "gfx1030").build(tune=True)
    with pytest.raises(ArgumentError, match="at most one"):
        ConvolutionBuilder(CONV).build(tune=True, bundle=tmp_path)
    with pytest.raises(ArgumentError, match="problems: expected a list"):
        ckbuilder.tune(CONV)
    assert "missing batch" in ckbuilder.tune([OPEN], "host")[0].failure


@pytest.mark.gpu
def test_tuning_on_a_gpu_waits_for_the_end_of_a_capture(tuning_file, needs):
    needs("torch")
    arrays, instance = TorchArrays("cuda"), ConvolutionBuilder(OPEN).build(tune=True)
    case = make_case(CONV, instance.target, arrays=arrays)
    graph, out = arrays.xp.cuda.CUDAGraph(), case.blank()
    with arrays.xp.cuda.graph(graph):
        case.run(instance, out=out)
    assert not lines(tuning_file)
    assert case.check(instance)
    (line,) = lines(tuning_file)
    assert "rejected" not in line and line["microseconds"] <= line["default_microseconds"]
    graph.replay()
    assert case.compare(out)
