"""What the families that stage a patch share: the limits that they decline by, and how their candidates are named."""

from collections.abc import Iterator
from functools import partial

from ckbuilder.families.base import Candidate, Decline, Family, Settings, printed
from ckbuilder.families.parts.estimates import CLOCKS_PER_US
from ckbuilder.families.parts.gather import SUM_SLICES
from ckbuilder.families.parts.mma import matrix_instructions
from ckbuilder.families.parts.patch_plan import plan
from ckbuilder.families.parts.patch_search import cheapest
from ckbuilder.families.parts.patch_stencil import CHUNK, SIDE, Stencil
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Implementation
from ckbuilder.targets import MatrixInstruction, Target

_MOST_DEPTH = 4608
"""The loop over it is unrolled."""


class PatchFamily(Family):
    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution)
        instruction, stencil = _instruction(work, target), Stencil(work)
        if stencil.chunks * CHUNK > _MOST_DEPTH:
            raise Decline(f"a window takes at most {_MOST_DEPTH} elements; this one has {stencil.chunks * CHUNK}")
        listed = cheapest(stencil, target, instruction)
        if not listed:
            raise Decline(f"its filters and a patch do not fit a block of {target.name}")
        for clocks, block in listed:
            layout, shape = block.tiling.layout, block.shape
            settings: Settings = {
                "tile": "x".join(map(str, layout.tile)),
                "channels": layout.bundles * layout.span,
                **{name: getattr(shape, name) for name in ("waves", "m", "n", "buffers")},
                "filters": "registers" if shape.in_registers else "shared",
            }
            name = printed(self.name, *settings.values(), *["hoisted"] * shape.hoisted)
            kernels = (name, SUM_SLICES) if stencil.is_gradient else (name,)
            settings, cost = {**settings, "hoisted": shape.hoisted}, clocks / CLOCKS_PER_US
            yield Candidate(self.name, name, None, cost, settings, kernels, partial(plan, block, self.name))


def _instruction(work: Convolution, target: Target) -> MatrixInstruction:
    how, element = work.problem.implementation or Implementation(), work.problem.dtype.element(target.fp8)
    if element.bytes != 2:
        raise Decline(f"it multiplies fp16 and bf16; got {work.problem.dtype}")
    instructions = matrix_instructions(work.problem, target)
    if how != Implementation(family=how.family, subnormals=how.subnormals):
        raise Decline("it is no tiled GEMM: of implementation's fields it takes only family")
    if not work.window.batch:
        raise Decline("the batch is empty")
    return next(each for each in instructions if each.size == SIDE)
