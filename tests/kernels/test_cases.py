"""Real shapes: the bundled workloads, Composable Kernel's tests, and problems on which other libraries failed."""

import math
from collections import Counter

import pytest

from ckbuilder import ConvolutionBuilder, Direction, load_problems
from ckbuilder.folders import PROBLEM_SPECS
from ckbuilder.reference import make_case
from ckbuilder.reference.causal import storage_of
from ckbuilder.reference.normalization import image_of
from ckbuilder.reference.shapes import Window, matrices

MODELS = ("host:gfx942", "host:gfx1100", "host:gfx1201")


def elements(problem):
    if problem.op == "grouped_gemm":
        return sum(math.prod(each.shape) for group in matrices(problem, "list") for each in group)
    if problem.op in ("normalization", "causal_conv"):  # The input, the output and a gradient have one shape.
        return 3 * math.prod((storage_of(problem, "x") if problem.op == "causal_conv" else image_of(problem)).shape)
    window = Window(problem)
    return sum(math.prod(each.shape) for each in (*window.operands, window.result))


def products(problem):
    if problem.op == "grouped_gemm":
        return sum(map(math.prod, problem.sizes))
    window = Window(problem)
    return math.prod(window.columns.shape) * max(window.k, 1)


def on_gpu(name, problem, form="list"):
    marks = [pytest.mark.gpu, *[pytest.mark.large] * (elements(problem) > 2**29)]
    return pytest.param(problem, form, marks=marks, id=name)


def on_host(name, problem, target, in_ci):
    return pytest.param(problem, target, marks=[] if in_ci else [pytest.mark.full], id=f"{name}-{target}")


def outside_on_gpu(folder):
    for file in ("composable_kernel", "large_tensors", "reported"):
        for entry in load_problems(folder / f"{file}.json"):
            yield on_gpu(f"{file}/{entry.name}", entry.problem)
            if entry.problem.op == "grouped_gemm":
                form = "packed" if len({k for _, _, k in entry.problem.sizes}) == 1 else "ragged"
                yield on_gpu(f"{file}/{entry.name}/{form}", entry.problem, form)


def outside_on_host(folder):
    seen = Counter()
    for entry in load_problems(folder / "composable_kernel.json"):
        problem = entry.problem
        problem = problem.model_copy(update={"batch": 2}) if hasattr(problem, "batch") else problem
        is_quick = products(problem) < 3e8 and elements(problem) < 2e6
        kind = entry.name.partition("/")[0]
        seen[kind] += is_quick
        for turn, target in enumerate(("host", *MODELS)):
            in_ci = is_quick and seen[kind] == turn + 1
            yield on_host(f"composable_kernel/{entry.name}", problem, target, in_ci)
    for entry in load_problems(folder / "reported.json"):
        if products(entry.problem) < 3e9 and elements(entry.problem) < 5e7:
            in_ci = products(entry.problem) < 3e8 and elements(entry.problem) < 2e6
            yield on_host(f"reported/{entry.name}", entry.problem, "host", in_ci)


def workloads():
    for file in sorted(PROBLEM_SPECS.glob("*.json")):
        for entry in load_problems(file):
            name, problem = f"{file.stem}/{entry.name}", entry.problem
            if problem.op == "conv":
                yield from (on_gpu(f"{name}/{way}", problem.model_copy(update={"direction": way})) for way in Direction)
            elif problem.op == "grouped_gemm":
                data = {"layout": "RRR", "sizes": [(m, k, n) for m, n, k in problem.sizes]}
                weight = {"layout": "CRR", "sizes": [(n, k, m) for m, n, k in problem.sizes]}
                yield on_gpu(f"{name}/list", problem)
                yield on_gpu(f"{name}/forward", problem, "packed")
                yield on_gpu(f"{name}/backward_data", problem.model_copy(update=data), "packed")
                yield on_gpu(f"{name}/backward_weight", problem.model_copy(update=weight), "ragged")
            else:
                yield on_gpu(name, problem)


def pytest_generate_tests(metafunc):
    cases = {
        test_outside_case_on_the_gpu: (("problem", "form"), outside_on_gpu),
        test_outside_case_on_the_host: (("problem", "target"), outside_on_host),
    }
    if metafunc.function in cases:
        (names, listed), folder = cases[metafunc.function], metafunc.config.getoption("--shared")
        # With no folder, the `shared` fixture skips the one test that is left.
        metafunc.parametrize(names, list(listed(folder / "cases")) if folder else [(None, None)])


def check(problem, target, form="list"):
    # The packed forms get their ragged sizes from the device, and have no use for a kernel built for lists.
    told = problem if form == "list" else problem.model_copy(update={"sizes": None})
    instance = ConvolutionBuilder(told, target).build()
    verdict = make_case(problem, target, form=form).check(instance)
    assert verdict, f"{verdict.complaint}\n{instance}\n{problem.model_dump_json(exclude_none=True)[:1000]}"


def test_outside_case_on_the_host(shared, problem, target):
    check(problem, target)


def test_outside_case_on_the_gpu(shared, gpu, problem, form):
    check(problem, gpu, form)


@pytest.mark.parametrize(("problem", "form"), list(workloads()))
def test_workload(gpu, problem, form):
    check(problem, gpu, form)
