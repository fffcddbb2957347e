"""Bundles."""

import json
import pickle
import platform
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from backends import standin, tiny

import ckbuilder
from ckbuilder import ArgumentError, CompilerError, ConvolutionBuilder, ProblemFileError, families
from ckbuilder.backends import compilation, current_device
from ckbuilder.binding import bind
from ckbuilder.reference import make_case
from ckbuilder.selection import choose
from ckbuilder.targets import parse_target
from ckbuilder.tuning.bundle import Bundle
from ckbuilder.tuning.declared import dense_arguments
from tuning.problems import CONV, EXPERTS, UNFOLD

pytestmark = pytest.mark.filterwarnings("error:the bundle")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    assert not any(each.failure for each in ckbuilder.compile([CONV, EXPERTS], "host", folder))
    return folder


@pytest.fixture
def bundle(made, tmp_path):
    return shutil.copytree(made, tmp_path / "moved")


def lose_compilers(monkeypatch):
    def missing(target):
        raise CompilerError("no compiler")

    monkeypatch.setattr(compilation, "_COMPILERS", dict.fromkeys(compilation._COMPILERS, missing))


@pytest.mark.parametrize(("problem", "form"), [(CONV, "list"), (EXPERTS, "list"), (EXPERTS, "packed")])
@pytest.mark.parametrize("age", ["new", "version 1"])
def test_it_runs_with_no_compiler_and_no_family(bundle, monkeypatch, problem, form, age):
    """The old one holds x86-64 code, from `ckbuilder.compile([CONV, EXPERTS], "host", ...)`. Never make it anew."""
    if age != "new":
        if platform.machine() != "x86_64":
            pytest.skip("needs x86-64")
        bundle = Path(__file__).parents[1] / "released/bundle-host"
    lose_compilers(monkeypatch)
    monkeypatch.setattr(families, "FAMILIES", ())
    instance = pickle.loads(pickle.dumps(ConvolutionBuilder(problem, "host").build(bundle=bundle)))
    case = make_case(problem, form=form)
    assert case.check(instance)
    assert case.compare(case.run(instance))
    assert "<" in instance.kernel_names()[0] and instance.resources


def test_packed_rows_may_differ(bundle, monkeypatch):
    lose_compilers(monkeypatch)
    other = EXPERTS.model_copy(update={"sizes": [[50, 32, 16], [3, 32, 16], [8, 32, 16]]})
    assert make_case(other, form="packed").check(ConvolutionBuilder(EXPERTS, "host").build(bundle=bundle))


def test_what_it_lacks_is_compiled_or_explained(bundle, monkeypatch):
    case = make_case(CONV)
    case = replace(case, arguments=case.arguments | {"bias": case.arguments["bias"].astype(np.float32)})
    with pytest.warns(UserWarning, match="a compiler was needed"):
        assert case.check(ConvolutionBuilder(CONV, "host").build(bundle=bundle))
    lose_compilers(monkeypatch)
    instance = ConvolutionBuilder(CONV, "host").build(bundle=bundle)
    instance.check(*case.operands, **case.arguments)
    with pytest.raises(CompilerError, match=r"bias=float16\(32\)\), but not for .*bias=float32.*no compiler"):
        case.run(instance)
    x, w = case.operands
    with pytest.raises(CompilerError, match=r"but not for .* strides"):
        instance.run(x[::-1], w, **make_case(CONV).arguments)
    with pytest.raises(CompilerError, match=r"but not for .*out=.* strides"):
        make_case(CONV).run(instance, out=case.blank()[::-1])
    with pytest.raises(CompilerError, match="lacks this problem for host:gfx942"):
        ConvolutionBuilder(CONV, "host:gfx942").build(bundle=bundle)


@pytest.mark.parametrize(
    ("pattern", "old", "new", "message"),
    [
        ("*.bin", b"ELF", b"ELG", "altered"),
        ("*.json", b'"blocks": ', b'"blocks": 1', "altered"),
        ("*.json", b'"version": 1', b'"version": 2', "has version 2"),
        ("*.json", b"}\n", b"", "cannot use"),
    ],
)
def test_damage_is_refused_and_compiling_again_mends_it(bundle, pattern, old, new, message):
    for path in bundle.glob(pattern):
        path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ProblemFileError, match=message):
        ConvolutionBuilder(CONV, "host").build(bundle=bundle)
    ckbuilder.compile([CONV], "host", bundle)
    assert make_case(CONV).check(ConvolutionBuilder(CONV, "host").build(bundle=bundle))


def test_compiling_resumes(bundle, monkeypatch):
    lose_compilers(monkeypatch)
    assert [each.failure for each in ckbuilder.compile([CONV, UNFOLD], "host", bundle)] == ["", "no compiler"]


@pytest.mark.parametrize(
    ("name", "device", "compiler"), [("gfx942", "gfx942:sramecc+:xnack-", "hiprtc"), ("sm_90", "sm_90", "nvrtc")]
)
def test_a_real_device_gets_the_pinned_plan(name, device, compiler, tmp_path, monkeypatch, needs):
    needs(compiler)
    problem = CONV.model_copy(update={"batch": 8, "in_channels": 256, "out_channels": 256, "input_size": 28})
    assert not ckbuilder.compile([problem], name, tmp_path)[0].failure
    typical, real = parse_target(name), replace(parse_target(device), multiprocessors=20)
    arguments = dense_arguments(problem, real, "list")
    bound = bind(problem, real.fp8, arguments)
    expected = choose(bound, typical)
    codes = compilation.compile_kernels(expected.kernels, typical)
    assert choose(bound, real).plan != expected.plan
    lose_compilers(monkeypatch)
    got = Bundle(tmp_path).choose(bound, arguments, real, compiles=True)
    assert compilation.compile_kernels(got.kernels, real) == codes
    for ours, theirs in zip(got.plan.launches, expected.plan.launches, strict=True):
        assert replace(ours, kernel=None) == replace(theirs, kernel=None, constants=bytes(theirs.constants))
        assert vars(theirs.kernel).items() - vars(ours.kernel).items() == {("source", theirs.kernel.source)}


def test_mistakes(tmp_path):
    with pytest.raises(ArgumentError, match="bundle: expected a folder"):
        ConvolutionBuilder(CONV).build(bundle=tmp_path / "none")
    with pytest.raises(ArgumentError, match="units: expected"):
        ckbuilder.compile([CONV], "gfx942", tmp_path / "out", units=0)
    assert not list(tmp_path.iterdir())


def test_a_manifest_names_its_problem(bundle):
    problems = {ckbuilder.parse_problem(json.loads(path.read_text())["problem"]) for path in bundle.glob("*.json")}
    assert problems == {CONV, EXPERTS}


@pytest.mark.full
def test_an_amd_bundle_launches_over_the_stand_in_runtime(tmp_path, needs):
    needs("hiprtc")
    python = needs("cupy-rocm")
    standin.build(Path(python).parent.parent, tmp_path)
    assert not ckbuilder.compile([CONV], "gfx942", tmp_path / "bundle")[0].failure
    tiny.python(Path(__file__).with_name("hip_bundle.py"), tmp_path / "bundle", python=python, LD_LIBRARY_PATH=tmp_path)


@pytest.mark.gpu
def test_a_bundle_runs_on_a_gpu(tmp_path, monkeypatch):
    target = current_device().target.arch
    problem = CONV.model_copy(update={"in_channels": 128, "out_channels": 128, "input_size": 28})
    ckbuilder.compile([problem], target, tmp_path)
    lose_compilers(monkeypatch)
    assert make_case(problem, target).check(ConvolutionBuilder(problem).build(bundle=tmp_path))
