"""What the families that stage a patch share: the limits that they decline by, and how their candidates are named."""

from collections.abc import Iterator
from functools import partial

from ckbuilder.families.base import Candidate, Decline, Family, Settings, printed
from ckbuilder.families.common.cost import CYCLES_PER_US
from ckbuilder.families.common.mma import matrix_instructions
from ckbuilder.families.common.split_k import REDUCTION_KERNEL
from ckbuilder.families.direct.plan import plan
from ckbuilder.families.direct.search import cheapest
from ckbuilder.families.direct.stencil import CHUNK, SIDE, Stencil
from ckbuilder.index.work import Convolution, Work
from ckbuilder.targets import MatrixInstruction, Target

_MAX_DEPTH = 4608
"""The loop over it is unrolled."""


class PatchFamily(Family):
    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution)
        instruction, stencil = _instruction(work, target), Stencil(work)
        if stencil.chunks * CHUNK > _MAX_DEPTH:
            raise Decline(f"a window takes at most {_MAX_DEPTH} elements; this one has {stencil.chunks * CHUNK}")
        listed = cheapest(stencil, target, instruction)
        if not listed:
            raise Decline(f"its filters and a patch do not fit a block of {target.name}")
        for cycles, block in listed:
            layout, shape = block.tiling.layout, block.shape
            settings: Settings = {
                "tile": "x".join(map(str, layout.tile)),
                "channels": layout.bundles * layout.span,
                **{name: getattr(shape, name) for name in ("waves", "m", "n", "buffers")},
                "filters": "registers" if shape.in_registers else "shared",
            }
            name = printed(self.name, *settings.values(), *["hoisted"] * shape.hoisted)
            kernels = (name, REDUCTION_KERNEL) if stencil.is_wgrad else (name,)
            settings, cost = {**settings, "hoisted": shape.hoisted}, cycles / CYCLES_PER_US
            yield Candidate(self.name, name, None, cost, settings, kernels, partial(plan, block, self.name))


class SmallGroups(PatchFamily):
    def serves(self, work: Work) -> bool:
        return (
            super().serves(work)
            and isinstance(work, Convolution)
            and work.window.groups > 1
            and 1 < work.window.c <= 64
        )


class FewChannels(PatchFamily):
    def serves(self, work: Work) -> bool:
        return (
            super().serves(work)
            and isinstance(work, Convolution)
            and work.window.groups == 1
            and min(work.window.c, work.window.k) <= 8
        )


def _instruction(work: Convolution, target: Target) -> MatrixInstruction:
    element = work.problem.dtype.element(target.fp8)
    if element.bytes != 2:
        raise Decline(f"it multiplies fp16 and bf16; got {work.problem.dtype}")
    instructions = matrix_instructions(work.problem, target)
    if not work.window.batch:
        raise Decline("the batch is empty")
    return next(each for each in instructions if each.size == SIDE)
