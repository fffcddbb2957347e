"""The family that runs the direct kernels on dense layers, by taking their channels a slice at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckbuilder.families.base import Candidate, Decline, Honoured, Settings, printed, requests_of
from ckbuilder.families.direct.config import step_chunks
from ckbuilder.families.direct.cost import DirectCoefficients, DirectSizes
from ckbuilder.families.direct.family import DirectFamily, direct_instruction
from ckbuilder.families.direct.geometry import CHUNK_BYTES, Stencil
from ckbuilder.families.direct.search import cheapest
from ckbuilder.families.direct.sliced_config import MAX_COLUMNS, SlicedConfig, sliced_configs
from ckbuilder.families.direct.sliced_cost import sliced_microseconds
from ckbuilder.families.direct.sliced_plan import PACKING_KERNEL, plan_sliced
from ckbuilder.index.work import Convolution, Window, Work
from ckbuilder.problem import Direction
from ckbuilder.targets import MatrixInstruction, Target

_SLICE_BYTES = (64, 128)
_MIN_CHANNELS = 32
"""Of the source. With fewer, the other direct families' filters fit on chip."""
_MAX_TAPS = 64
_HANDICAP = 1.25
"""They have to win by this margin unless their model was fitted beside their rivals', as it was for NVIDIA's tiled
kernel in the forward pass and backward data."""


class Halo(DirectFamily):
    """Overlapping windows over many channels, as in a 3x3 layer. A block loads each pixel once for all its taps."""

    widens_float8 = False  # The tiled kernel takes such dense layers as they are, at up to twice the rate.

    @property
    def honours(self) -> Honoured:
        """Each wave issues its own loads between its MMAs, which is what `intrawave` means in the tiled kernel."""
        return {**super().honours, "scheduler": ("intrawave",)}

    def suits(self, window: Window) -> bool:
        taps, stride = math.prod(axis.taps for axis in window.axes), math.prod(axis.stride for axis in window.axes)
        return 2 * stride <= taps <= _MAX_TAPS

    def serves(self, work: Work) -> bool:
        if not (isinstance(work, Convolution) and super().serves(work)):
            return False
        is_dgrad = work.problem.direction is Direction.BACKWARD_DATA
        return (work.window.k if is_dgrad else work.window.c) >= _MIN_CHANNELS

    def _ranking(self, work: Convolution, target: Target, stored: Settings | None = None) -> Iterator[Candidate]:
        instruction = direct_instruction(work, target)
        stencils = _stencils(work, instruction)
        if stencils[0].is_wgrad:
            found = [self._candidate(each) for each in cheapest(stencils, target, instruction, stored)]
        else:
            found = [self._sliced_candidate(*each) for each in sliced_configs(stencils, target, instruction)]
        if not found and stored is None:
            raise Decline(f"a patch of the input and its accumulators do not fit one block of {target.name}")
        found.sort(key=lambda each: each.cost or 0)
        # A request for a scheduler leaves only the portable kernels, as on any other target.
        faces_wgmma = target.has_wgmma and requests_of(work).scheduler is None
        is_fitted = target.compiler == "ptxas" and not stencils[0].is_wgrad and not faces_wgmma
        handicap = 1 if is_fitted else _HANDICAP
        return (replace(each, cost=each.cost and each.cost * handicap) for each in found)

    def _sliced_candidate(self, config: SlicedConfig, sizes: DirectSizes) -> Candidate:
        settings: Settings = {
            "tile": "x".join(map(str, config.layout.tile)),
            "channels": config.layout.tile_channels,
            "slice": config.stencil.slice_channels,
            "waves": config.waves,
            "m": config.m,
            "n": config.n,
            "buffers": config.stages,
            "filters": "packed",
        }
        name = printed(self.name, *settings.values())
        plan, estimate = partial(plan_sliced, self.name, config), partial(sliced_microseconds, config, sizes)
        cost = estimate(DirectCoefficients.of(config.target))
        return Candidate(self.name, name, None, cost, settings, (PACKING_KERNEL, name), plan, estimate)


def _stencils(work: Convolution, instruction: MatrixInstruction) -> list[Stencil]:
    """One for each size of slice that can be used. Raises `Decline`."""
    # In backward weight, the instruction's K runs over pixels and not over a slice.
    is_wgrad = work.problem.direction is Direction.BACKWARD_WEIGHT
    stencils = [
        Stencil(work, size) for size in _SLICE_BYTES if is_wgrad or size >= CHUNK_BYTES * step_chunks(instruction)
    ]
    first = stencils[0]
    if first.groups > 1:
        stencils = [each for each in stencils if each.source_channels % each.slice_channels == 0]
        if not stencils:
            raise Decline(f"with groups, a group's summed channels must be a multiple of {first.slice_channels}")
    if (first.groups > 1 or first.phases > 1) and first.phases * first.result_channels > MAX_COLUMNS:
        raise Decline(f"a group's result channels, times any strides of backward data, must be at most {MAX_COLUMNS}")
    return stencils
