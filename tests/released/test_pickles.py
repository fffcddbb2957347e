"""The release's pickled instances and models load, choose the same kernels, and compute the same results."""

import json
import pickle
import platform
from dataclasses import replace
from pathlib import Path

import pytest

import ckbuilder
from ckbuilder import ConvolutionBuilder, parse_problem
from ckbuilder.reference import make_case
from ckbuilder.targets import Target, parse_target

HERE = Path(__file__).parent
INSTANCES = {each["name"]: each for each in json.loads((HERE / "instances.json").read_text())}
ON_HOST = [name for name, each in INSTANCES.items() if (each["target"] or "host").startswith("host")]
SIZES = {"batch": 2, "in_channels": 16, "out_channels": 32, "input_size": 6, "filter_size": 3}

pytestmark = pytest.mark.filterwarnings("error:the bundle")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.chdir(HERE)  # The pickled bundle's path is relative.

    def load_instance(name):
        if name == "bundle" and platform.machine() != "x86_64":
            pytest.skip("needs x86-64")
        return pickle.loads((HERE / f"instances/{name}.pickle").read_bytes())

    return load_instance


@pytest.mark.parametrize("name", INSTANCES)
def test_an_instance_selects_the_same_kernels(load, name):
    """An instance with no candidate or bundle follows today's cost model, as a new one does."""
    stored, released = INSTANCES[name], load(name)
    builder = ConvolutionBuilder(stored["problem"], stored["target"])
    for instance in (released, pickle.loads(pickle.dumps(released))):
        assert instance.problem == builder.problem and hash(instance.problem) == hash(builder.problem)
        assert instance.problem.model_dump() == builder.problem.model_dump()
        assert instance.target == builder.target
        assert instance.kernel_names() == (stored.get("kernels") or builder.kernel_names())
        assert stored.get("configuration", {}).items() <= instance.configuration.items()


@pytest.mark.parametrize("name", [name for name in ON_HOST if name != "tune"])
def test_an_instance_runs(load, name):
    problem = parse_problem(INSTANCES[name]["problem"] | (SIZES if name == "open-sizes" else {}))
    instance = load(name)
    verdict = make_case(problem, INSTANCES[name]["target"] or "host").check(instance)
    assert verdict, verdict.complaint
    assert instance.source.startswith("// Compiled in") == (name == "bundle")


def test_an_instance_still_tunes(load, tuning_file):
    instance = load("tune")
    assert make_case(instance.problem).check(instance)
    assert [json.loads(tuning_file.read_text())["kernel"]] == instance.kernel_names()


@pytest.mark.parametrize("name", ["host", "host:gfx942", "sm_90", "gfx942:sramecc+:xnack-"])
def test_a_target_is_pickled_by_name(name):
    target = parse_target(name)
    assert b"shared_bytes" not in pickle.dumps(target)
    for each in (target, replace(target, multiprocessors=7)):  # A worker process needs its device's count of SMs.
        assert pickle.loads(pickle.dumps(each)) == each


def test_a_target_that_was_pickled_by_value_gets_todays_fields():
    target = Target.__new__(Target)
    target.__setstate__({"arch": "gfx942", "features": "", "on_host": True, "wave": 1, "since_renamed": 2})
    assert vars(target) == vars(parse_target("host:gfx942"))


@pytest.mark.parametrize(("name", "statuses"), [("converted", ["converted"] * 4), ("fused", ["fused"])])
def test_a_model(needs, name, statuses):
    needs("torch")
    import torch

    stored = torch.load(HERE / f"{name}.pt", weights_only=False)
    assert [row.status for row in ckbuilder.torch.report(stored["model"])] == statuses
    with torch.no_grad():
        torch.testing.assert_close(stored["model"](stored["input"]), stored["output"].float())
