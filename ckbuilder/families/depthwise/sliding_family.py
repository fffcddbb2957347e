"""Depthwise convolution in every direction without matrix cores, by `kernel_src/depthwise/sliding.hpp`."""

import math
from collections.abc import Iterator
from functools import partial

from ckbuilder.families.base import Candidate, Decline, Plan, printed
from ckbuilder.families.common.cost import CYCLES_PER_US
from ckbuilder.families.depthwise.cost import Estimate
from ckbuilder.families.depthwise.launch import DepthwiseFamily, Grid
from ckbuilder.families.depthwise.sliding import THREADS, Sliding
from ckbuilder.families.depthwise.strips import INPUT, OUTPUT, Frame, Slide, Strips
from ckbuilder.index.values import Dynamic, is_constant, upper_bound
from ckbuilder.index.work import Work
from ckbuilder.targets import Target

_REFINED = 7
_LONGEST = 64
"""Taps or stride along an axis that slides."""
_MAX_PIECES = 64
"""Accesses in a row of the window: the kernel keeps a bit for each."""


class Depthwise(DepthwiseFamily):
    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        work = self.accepted(work)
        frames = [Frame(work, flat) for flat in (False, True) if flat or len(work.window.axes) > 1]
        kernels = [kernel for frame in frames if _can_slide(frame) for kernel in _kernels(frame, target)]
        if not kernels:
            raise Decline(
                "the last axis has too many taps or too long a stride for registers, or in backward data both stride "
                "and dilation"
            )
        for cycles, kernel in _weighed(kernels):
            settings = {
                "channels": kernel.channels,
                "columns": kernel.strips.cols.outputs,
                "ahead": kernel.ahead,
                "staged": kernel.staged,
                "flat": kernel.strips.frame.flat,
            }
            name = printed(self.name, THREADS, *map(int, settings.values()))
            cost, plan = cycles / CYCLES_PER_US, partial(_plan, kernel, self.name)
            yield Candidate(self.name, name, None, cost, settings, self.kernels(work, name), plan)


def _can_slide(frame: Frame) -> bool:
    for slide in (frame.rows, frame.slides[-1]):
        if max(slide.axis.taps, slide.stride, slide.up) > _LONGEST or (slide.up > 1 and slide.axis.dilation > 1):
            return False
    return frame.flat or frame.batches == 1


def _can_stage(frame: Frame) -> bool:
    """Whether each image is one dense run of planes, which is read as it is."""
    window, read = frame.work.window, frame.operands if frame.is_wgrad else frame.operands[:OUTPUT]
    if frame.flat or frame.channels_last or window.k > 1 or not window.batch or any(each.op for each in read):
        return False
    walks = (frame.planes(side).col_modes for side in (INPUT, OUTPUT))
    return all(len(each) == 1 and is_constant(each[0].steps[0], 1) for each in walks)


def _kernels(frame: Frame, target: Target) -> Iterator[Sliding]:
    """All that fit, each with one step's loads in flight."""
    typical, length, can_stage = frame.sizes(target), frame.slides[-1].length, _can_stage(frame)
    # A width that divides the image wastes nothing, and one that spans it knows where the padding is.
    exact = [n for n in range(3, 17) if length % n == 0] if type(length) is int else []
    for width in sorted({1, 2, 4, 8, 16, *exact}):
        strips = Strips(frame, width)
        if max(strips.cols.span // strips.cols.piece, strips.cols.outputs) > _MAX_PIECES:
            continue
        for channels in (1, 2, 4, 8):
            if frame.channel_vector % channels or not (kernel := Sliding(strips, typical, target, channels)).fits:
                break
            yield kernel
        if can_stage:
            staged = (Sliding(strips, typical, target, 1, staged=workers) for workers in _plane_sharers(strips))
            yield from (kernel for kernel in staged if kernel.fits)


def _plane_sharers(strips: Strips) -> list[int]:
    """The counts of threads that may share a staged plane. Each of its strips needs at least one."""
    sizes = strips.frame.sizes()
    least = sizes.strips(strips.cols) // sizes.batch
    if type(strips.frame.plane_size(INPUT)) is int:
        counts = [least * cut for cut in (1, 2, 4, 7, 8) if cut <= sizes.length]
    else:
        counts = [2**i for i in range(8)]
    return [count for count in counts if least <= count <= THREADS]


def _weighed(kernels: list[Sliding]) -> list[tuple[float, Sliding]]:
    """Each with its cycles, and again with more loads in flight. Only the most promising have their schedule sought."""
    ranked = sorted(((Estimate(each, each.typical).rough(), each) for each in kernels), key=lambda pair: pair[0])
    best = [(Estimate(each, each.typical).best().cycles, each) for _, k in ranked[:_REFINED] for each in k.depths()]
    behind = max(cycles for cycles, _ in best)
    return best + [(max(rough, behind), each) for rough, kernel in ranked[_REFINED:] for each in kernel.depths()]


def _plan(kernel: Sliding, entry: str) -> Plan:
    frame, target = kernel.strips.frame, kernel.target
    schedule = Estimate(kernel, frame.sizes()).best()
    strips = kernel.strips if frame.looped else Strips(frame, kernel.strips.width, Dynamic(schedule.steps, "steps"))
    tasks_in_turn = upper_bound(strips.tasks.extent) // frame.work.window.batch if kernel.staged else kernel.workers
    grid = Grid(strips, target, kernel.group * kernel.channels, tasks_in_turn, schedule.turns)
    if target.compiler == "ptxas":  # NVIDIA's loads can add a constant only to an offset that does not wrap at 32 bits.
        grid.program.need_offset(2**33)
    types = {
        "Rows": grid.program.struct("AxisRows", constants=_axis_constants(strips.rows)),
        "Cols": grid.program.struct("AxisCols", constants=_axis_constants(strips.cols)),
    }
    constants = {
        "channels": kernel.channels,
        "layers": kernel.layers,
        "ahead": kernel.ahead,
        "unrolled": kernel.unrolled,
        "filter_taps": frame.taps,
        "filter_pitch": kernel.filter_pitch,
        "group": kernel.group,
        "workers": kernel.workers,
        "looped": frame.looped,
        "staged": kernel.staged > 0,
        "async": target.has_cp_async,
        "channels_last": frame.channels_last,
    }
    for side, name, view in ((INPUT, "In", strips.input), (OUTPUT, "Out", strips.output)):
        types[name] = types[f"{name}Planes"] = grid.view(name, view, kernel.channels > 1, kernel.vectors[side])
        if kernel.staged:
            run = math.gcd(frame.planes(side).vector(False), kernel.group * frame.plane_size(side))
            types[f"{name}Planes"] = grid.view(f"{name}Planes", frame.planes(side), False, run)
        last_axis, prefix = strips.cols.names[side], name.lower()
        constants[f"{prefix}_capacity"] = kernel.capacities[side]
        constants[f"{prefix}_base"] = kernel.bases[side]
        constants[f"{prefix}_guard"] = view.guards.index(last_axis) if last_axis in view.guards else -1
    return grid.plan(
        entry,
        "Depthwise",
        "depthwise/sliding.hpp",
        types,
        constants,
        min_occupancy=1 if target.compiler == "amdgpu" else kernel.resident,
        threads=THREADS,
        shared_bytes=kernel.shared_bytes,
    )


def _axis_constants(slide: Slide) -> dict[str, int]:
    own = {name: getattr(slide, name) for name in ("stride", "up", "outputs", "advance", "span")}
    return own | {"taps": slide.axis.taps, "shift": slide.shift, "first": slide.real.start, "end": slide.real.stop}
