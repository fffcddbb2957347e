"""The bundled workloads in every direction, and the kernels that are chosen for them."""

from functools import cache
from typing import NamedTuple

from ckbuilder import Direction, load_problems, parse_problem
from ckbuilder.binding import Arguments, Given, bind
from ckbuilder.elements import Element
from ckbuilder.families.parts.estimates import LAUNCH_CLOCKS, Sizes
from ckbuilder.families.parts.tiling import Tiling
from ckbuilder.folders import PROBLEM_SPECS
from ckbuilder.selection import select
from ckbuilder.targets import parse_target

ARCHS = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
DL_ONLY = ("gfx906", "gfx1030")


@cache
def workloads():
    """Each problem's fields, by name."""
    found = {}
    for path in sorted(PROBLEM_SPECS.glob("*.json")):
        for entry in load_problems(path):
            fields = entry.problem.model_dump(mode="json", exclude_none=True)
            if entry.problem.op == "conv":
                found |= {f"{entry.name}/{way.value}": fields | {"direction": way.value} for way in Direction}
            else:
                found[entry.name] = fields
    return found


def _packed(problem, target):
    """The arguments of a mixture of experts' call, without their gigabytes."""
    assert problem.layout == "RCR"
    element, (_, n, k) = problem.dtype.element(target.fp8), problem.sizes[0]
    groups, rows = len(problem.sizes), sum(size[0] for size in problem.sizes)
    operands = Given.dense("a", (rows, k), element, 0), Given.dense("b", (groups, n, k), element, 1)
    return Arguments(operands, {}, 3, Given.dense("offsets", (groups,), Element.INT32, 2))


class Choice(NamedTuple):
    name: str
    settings: dict
    kernels: list
    tiling: Tiling | None

    @property
    def is_compute_bound(self):
        """Whether the matrix cores need longer than both memory and the launch, with channels in whole vectors."""
        tiling = self.tiling
        if tiling is None or tiling.instruction is None:
            return False
        product, target = tiling.product, tiling.target
        sizes = Sizes.of(product, target)
        clocks = sizes.m * sizes.n * sizes.k * sizes.batches * tiling.size / target.matrix_flops / target.units
        in_vectors = min(product.a.width, product.b.width) * tiling.size == 16
        return in_vectors and clocks > max(sizes.least_bytes / target.memory_bytes / target.units, LAUNCH_CLOCKS)


def choose(fields, arch, packed=False):
    problem, target = parse_problem(fields), parse_target(arch)
    best = select(bind(problem, target.fp8, _packed(problem, target) if packed else None).work, target)
    tiling = next((each for each in getattr(best._plan, "args", ()) if isinstance(each, Tiling)), None)
    kernels = list(dict.fromkeys(launch.kernel for launch in best._plan().launches))
    return Choice(best.name, dict(best.settings), kernels, tiling)


def choose_for(name, arch, **changes):
    fields = workloads()[name]
    if "gemm" not in fields:  # A rearrangement has no choice of arithmetic.
        changes = {}
    return choose(fields | changes, arch, packed=fields["op"] == "grouped_gemm")
