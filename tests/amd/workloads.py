"""The bundled workloads in every direction, and the kernels that are chosen for them."""

from functools import cache
from inspect import getclosurevars, isfunction
from typing import NamedTuple

from ckbuilder import Direction, load_problems, parse_problem
from ckbuilder.binding import bind
from ckbuilder.families.common.cost import GemmSizes
from ckbuilder.families.direct.sliced_plan import PACKING_KERNEL
from ckbuilder.families.tiled.config import TiledConfig
from ckbuilder.folders import PROBLEM_SPECS
from ckbuilder.selection import select
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import dense_arguments

ARCHS = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
DL_ONLY = ("gfx906", "gfx1030")
LAUNCH_CYCLES = 2500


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


class Choice(NamedTuple):
    name: str
    settings: dict
    kernels: list
    tiling: TiledConfig | None

    @property
    def is_compute_bound(self):
        """Whether the matrix cores need longer than both memory and the launch, with channels in whole vectors."""
        tiling = self.tiling
        if tiling is None or tiling.instruction is None:
            return False
        product, target = tiling.product, tiling.target
        sizes, element_bytes = GemmSizes.of(product, target), tiling.element_bytes
        mma_cycles = sizes.m * sizes.n * sizes.k * sizes.batches * element_bytes / target.matrix_flops_per_cycle
        dram_cycles = sizes.least_bytes / target.dram_bytes_per_cycle
        in_vectors = min(product.a.width, product.b.width) * element_bytes == 16
        return in_vectors and mma_cycles > max(dram_cycles, LAUNCH_CYCLES * target.multiprocessors)


def choose(fields, arch, packed=False):
    problem, target = parse_problem(fields), parse_target(arch)
    arguments = dense_arguments(problem, target, "packed") if packed else None
    best = select(bind(problem, target.fp8, arguments).work, target)
    # A plan with sums around it wraps that of its GEMM.
    plan = getclosurevars(best._plan).nonlocals.get("convolve") if isfunction(best._plan) else best._plan
    tiling = next((each for each in getattr(plan, "args", ()) if isinstance(each, TiledConfig)), None)
    kernels = list(dict.fromkeys(launch.kernel for launch in best._plan().launches))
    kernels.sort(key=lambda each: each.entry == PACKING_KERNEL)  # Tests look for the main loop in the first.
    return Choice(best.name, dict(best.settings), kernels, tiling)


def choose_for(name, arch, **changes):
    fields = workloads()[name]
    if "gemm" not in fields:  # A rearrangement has no choice of arithmetic.
        changes = {}
    return choose(fields | changes, arch, packed=fields["op"] == "grouped_gemm")
