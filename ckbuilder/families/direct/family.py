"""The families that run the direct kernels: one for small groups, and one for few channels without groups."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import islice

from ckbuilder.families.base import ANY_VALUE, Candidate, Decline, Family, Honoured, Settings, printed
from ckbuilder.families.common.mma import matrix_instructions
from ckbuilder.families.common.split_k import REDUCTION_KERNEL
from ckbuilder.families.direct.cost import DirectCoefficients, microseconds
from ckbuilder.families.direct.geometry import ATOM, Stencil
from ckbuilder.families.direct.plan import plan_convolution, plan_wgrad
from ckbuilder.families.direct.search import LISTED_CONFIGS, CostedConfig, cheapest, schedule_settings
from ckbuilder.index.work import Convolution, Window, Work
from ckbuilder.targets import MatrixInstruction, Target

_MAX_WINDOW_CHUNKS = 576
"""The loop over a window is unrolled, so this bounds the size of the code."""


class DirectFamily(Family):
    coefficients = DirectCoefficients
    widens_float8 = True

    @property
    def honours(self) -> Honoured:
        return {"tf32": ANY_VALUE}

    @abstractmethod
    def suits(self, window: Window) -> bool:
        """Whether the family is meant for these groups and channels."""

    def serves(self, work: Work) -> bool:
        return isinstance(work, Convolution) and super().serves(work) and self.suits(work.window)

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution)
        return islice(self._ranking(work, target), LISTED_CONFIGS)

    def unlisted(self, work: Work, target: Target, settings: Settings) -> Candidate | None:
        assert isinstance(work, Convolution)
        return next((each for each in self._ranking(work, target, settings) if each.has_settings(settings)), None)

    def _ranking(self, work: Convolution, target: Target, stored: Settings | None = None) -> Iterator[Candidate]:
        """All that its search comes across, from the cheapest. Raises `Decline`."""
        instruction = direct_instruction(work, target)
        stencil = Stencil(work)
        if stencil.window_chunks > _MAX_WINDOW_CHUNKS:
            most = _MAX_WINDOW_CHUNKS * stencil.chunk
            raise Decline(f"a window takes at most {most} elements; this one has {stencil.window_elements}")
        found = cheapest([stencil], target, instruction, stored)
        if not found and stored is None:
            raise Decline(f"its filters and a patch of the input do not fit one block of {target.name}")
        return map(self._candidate, found)

    def _candidate(self, costed: CostedConfig) -> Candidate:
        cost, config, sizes = costed
        layout, schedule = config.layout, config.schedule
        slice_setting = {"slice": config.stencil.slice_channels} if config.stencil.is_sliced else {}
        settings: Settings = {
            "tile": "x".join(map(str, layout.tile)),
            "channels": layout.tile_channels,
            **slice_setting,
            **schedule_settings(schedule),
        }
        parameters = [value for key, value in settings.items() if key != "hoisted"]
        name = printed(self.name, *parameters, *(["hoisted"] if schedule.hoisted else []))
        kernels = (name, REDUCTION_KERNEL) if config.stencil.is_wgrad else (name,)
        plan = partial(plan_wgrad if config.stencil.is_wgrad else plan_convolution, self.name, config)
        return Candidate(self.name, name, None, cost, settings, kernels, plan, partial(microseconds, config, sizes))


class SmallGroups(DirectFamily):
    """Grouped convolution, as in ResNeXt and RegNet. Groups of one channel are left to the depthwise kernels."""

    def suits(self, window: Window) -> bool:
        return window.groups > 1 and 1 < window.c <= 64


class FewChannels(DirectFamily):
    """A network's stem or head, which has an image's few channels on one side."""

    def suits(self, window: Window) -> bool:
        return window.groups == 1 and min(window.c, window.k) <= 8


def direct_instruction(work: Convolution, target: Target) -> MatrixInstruction:
    """The instruction that the direct kernels multiply with. Raises `Decline` if they cannot take the work."""
    if work.problem.dtype.element(target.fp8).bytes not in (2, 4):
        raise Decline(f"it multiplies fp32, fp16 and bf16; got {work.problem.dtype}")
    found = next(each for each in matrix_instructions(work.problem, target) if each.size == ATOM)
    if not work.window.batch:
        raise Decline("the batch is empty")
    return found
