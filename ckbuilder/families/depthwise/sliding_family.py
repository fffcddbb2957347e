"""The sliding-window family: it ranks the configurations, and generates `kernel_src/depthwise/sliding.hpp` for one."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ckbuilder.codegen.program import Program
from ckbuilder.families.base import Candidate, Decline, Plan
from ckbuilder.families.depthwise.base import DepthwiseFamily, StripGrid, launch_bound
from ckbuilder.families.depthwise.geometry import INPUT, OUTPUT, DepthwiseGeometry, StripAxis, Strips, StripSizes
from ckbuilder.families.depthwise.sliding_config import THREADS, SlidingWindowConfig, fitting_configs
from ckbuilder.families.depthwise.sliding_cost import SlidingWindowCoefficients, SlidingWindowCost, StripSchedule
from ckbuilder.index.values import Dynamic
from ckbuilder.index.views import common_width
from ckbuilder.index.work import Convolution
from ckbuilder.targets import Target

_SHORTLIST = 7
"""The configurations whose schedules are searched. Searching those of all would make selection slow."""


class _Scheduled(NamedTuple):
    """A configuration with a schedule, and its time under the target's own coefficients."""

    config: SlidingWindowConfig
    sizes: StripSizes
    schedule: StripSchedule
    cost: float

    def estimate(self, model: SlidingWindowCoefficients) -> float:
        """The schedule stays as it is under other coefficients, since it is the one that gets timed."""
        return SlidingWindowCost(self.config, self.sizes, model).microseconds(self.schedule)


class SlidingWindowFamily(DepthwiseFamily):
    coefficients = SlidingWindowCoefficients

    def configurations(self, work: Convolution, target: Target) -> Iterator[Candidate]:
        model = SlidingWindowCoefficients.of(target)

        guesses = []
        for rows_are_batch in (False, True) if len(work.window.axes) > 1 else (True,):
            geometry = DepthwiseGeometry(work, rows_are_batch)
            sizes = geometry.selection_sizes(target)
            guesses += [
                _schedule(each, sizes, model, search=False) for each in fitting_configs(geometry, sizes, target)
            ]
        if not guesses:
            raise Decline(
                "the last axis has too many taps or too long a stride for registers, or in backward data both stride "
                "and dilation"
            )
        guesses.sort(key=lambda guess: guess.cost)

        shortlist = [
            _schedule(config, guess.sizes, model, search=True)
            for guess in guesses[:_SHORTLIST]
            for config in guess.config.prefetch_variants()
        ]
        for each in shortlist:
            yield self._candidate(each.config, [each])
        # The others stay available for tuning, but never rank ahead of a configuration on the shortlist.
        slowest = max(shortlist, key=lambda each: each.cost)
        for guess in guesses[_SHORTLIST:]:
            for config in guess.config.prefetch_variants():
                yield self._candidate(config, [guess, slowest])

    def _candidate(self, config: SlidingWindowConfig, bounds: list[_Scheduled]) -> Candidate:
        """Its cost is the largest of the `bounds`."""
        settings = {
            "channels": config.thread_channels,
            "columns": config.cols.outputs,
            "ahead": config.prefetch,
            "staged": config.threads_per_plane,
            "flat": config.geometry.rows_are_batch,
        }

        def estimate(model: SlidingWindowCoefficients) -> float:
            return max(each.estimate(model) for each in bounds)

        cost = max(each.cost for each in bounds)
        return self.candidate(config.geometry, THREADS, settings, cost, partial(_plan, self.name, config), estimate)


def _schedule(
    config: SlidingWindowConfig, sizes: StripSizes, model: SlidingWindowCoefficients, search: bool
) -> _Scheduled:
    cost = SlidingWindowCost(config, sizes, model)
    schedule = cost.best_schedule() if search else cost.likely_schedule()
    return _Scheduled(config, sizes, schedule, cost.microseconds(schedule))


def _plan(entry: str, config: SlidingWindowConfig) -> Plan:
    """The kernel, with the best schedule for the size class, scaled to the call's own sizes."""
    geometry, target = config.geometry, config.target
    cost = SlidingWindowCost(config, geometry.selection_sizes(target), SlidingWindowCoefficients.of(target))
    schedule = cost.scaled(cost.best_schedule(), geometry.call_sizes())
    task_steps = 1 if geometry.loops_over_outer_taps else Dynamic(schedule.task_steps, "task_steps")
    strips = Strips(geometry, config.width, task_steps)
    tasks_per_iteration = strips.task_count // geometry.batch if config.is_staged else config.task_threads
    grid = StripGrid(strips, config.tile_channels, tasks_per_iteration, schedule.block_iterations)

    program = Program(geometry.signature, target)
    if target.compiler == "ptxas":
        # It folds a constant into a load's address only if the offset cannot wrap, so offsets get 64 bits.
        program.need_offset(2**33)
    types = {
        "Rows": _write_axis(program, "RowAxis", strips.rows),
        "Cols": _write_axis(program, "ColAxis", strips.cols),
        "Input": _write_activation(program, "Input", INPUT, config, grid),
        "Output": _write_activation(program, "Output", OUTPUT, config, grid),
    }
    prefetches_one_step = config.prefetch == 1 and (config.unroll > 1 or config.lead > 0)
    constants = {
        "thread_channels": config.thread_channels,
        "channel_vectors": config.channel_vectors,
        "task_threads": config.task_threads,
        "channels_last": geometry.channels_last,
        "outer_taps": config.window_outer_taps,
        "loops_over_outer_taps": geometry.loops_over_outer_taps,
        "filter_taps": geometry.taps,
        "filter_pitch": config.filter_pitch,
        "prefetch": config.prefetch,
        "l2_prefetch": config.l2_prefetch,
        "unroll": config.unroll,
        "held_rows": config.held_rows,
        "lead": config.lead,
        "pins_loads": target.compiler == "ptxas" and geometry.channels_last and prefetches_one_step,
        "is_staged": config.is_staged,
        "has_cp_async": target.has_cp_async,
    }
    return grid.plan(
        program,
        entry,
        "SlidingWindow",
        "depthwise/sliding.hpp",
        types,
        constants,
        threads=THREADS,
        shared_bytes=config.shared_bytes,
        min_occupancy=launch_bound(config.occupancy, target),
    )


def _write_axis(program: Program, name: str, axis: StripAxis) -> str:
    constants = {
        "taps": axis.taps,
        "stride": axis.stride,
        "upsampling": axis.upsampling,
        "shift": axis.shift,
        "outputs": axis.outputs,
        "advance": axis.advance,
        "span": axis.span,
        "first_unpadded": axis.unpadded.start,
        "end_unpadded": axis.unpadded.stop,
    }
    return program.struct(name, constants=constants)


def _write_activation(program: Program, name: str, side: int, config: SlidingWindowConfig, grid: StripGrid) -> str:
    """The `Layout` of the kernel's `Activation`."""
    geometry, strips = config.geometry, grid.strips
    view = strips.input if side == INPUT else strips.output
    view_type = planes_type = grid.write_view(program, name, view, config.thread_channels > 1, config.vectors[side])
    if config.is_staged:
        planes = geometry.planes(side)
        factors = planes.vector(False), config.channel_vectors * geometry.plane_pixels(side)
        vector = common_width(factors, view.tensor.element.bytes)
        planes_type = grid.write_view(program, f"{name}Planes", planes, False, vector)
    column_axis = config.cols.names[side]
    constants = {
        "column_guard": view.guards.index(column_axis) if column_axis in view.guards else -1,
        "shared_start": config.plane_starts[side],
        "plane_capacity": config.plane_capacities[side],
    }
    return program.struct(f"{name}Layout", types={"View": view_type, "Planes": planes_type}, constants=constants)
