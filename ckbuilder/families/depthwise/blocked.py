"""The register-blocked kernel, `kernel_src/depthwise/blocked.hpp`: its configurations, cost model and plan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

from ckbuilder.codegen.program import Program
from ckbuilder.families.base import Candidate, Decline, Plan
from ckbuilder.families.common.cost import SIMDS, occupancy, overlapped
from ckbuilder.families.depthwise.base import DepthwiseCoefficients, DepthwiseFamily, StripGrid, launch_bound
from ckbuilder.families.depthwise.geometry import INPUT, OUTPUT, DepthwiseGeometry, Strips, StripSizes
from ckbuilder.families.depthwise.sliding_config import MAX_TAPS_OR_STRIDE
from ckbuilder.index.products import image_view
from ckbuilder.index.values import ceil_div, even_share, round_up
from ckbuilder.index.views import View
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Direction
from ckbuilder.targets import Target

_MAX_CHANNELS = 4
"""An RGBA image's. With more, the sliding window has channels to coalesce its accesses along, or many planes."""
_MAX_TAPS = 2**24
_MAX_SHARED_BYTES = 56 << 10
_CHUNK_BYTES = 16
_RUN_BYTES = 128
"""Of the taps that a thread multiplies by one run of pixels."""
_MAX_LOADS_IN_FLIGHT = 16
_MAX_STORES_TOGETHER = 5
_INDEX_REGISTERS = 32


@dataclass(frozen=True)
class BlockedCoefficients(DepthwiseCoefficients):
    section = "depthwise_blocked"

    # A thread's instructions. Each FMA, each access to shared memory and each conversion counts as one.
    load_instructions: float
    """For one load of the input or the filter, with its address and bounds check."""
    store_instructions: float
    run_instructions: float
    """The main loop's own overhead for a run of pixels."""

    shared_cycles_per_byte: float
    broadcast_cycles: float
    """For a wave's read of one chunk of taps."""
    lone_block_slowdown: float
    """The time of a block that has its SM or CU to itself, over that of issuing its instructions."""
    interleaved_channel_penalty: float
    """The share by which DRAM falls short of its rate, for each other channel that lies between a plane's pixels."""


class BlockedConfig:
    """A block has `threads` threads, `across` of them side by side. Each has `rows` x `chunks` chunks of results."""

    def __init__(self, work: Convolution, target: Target, threads: int, across: int, rows: int, chunks: int) -> None:
        self.target, self.threads, self.across, self.thread_rows = target, threads, across, rows
        self.geometry = DepthwiseGeometry(work, len(work.window.axes) == 1, step_rows=threads // across * rows)
        self.size = self.geometry.element.accumulator.bytes
        self.chunk, self.run_taps = _CHUNK_BYTES // self.size, _RUN_BYTES // self.size
        self.thread_cols = chunks * self.chunk
        self.strips = Strips(self.geometry, across * self.thread_cols)
        self.rows, self.cols = self.strips.rows, self.strips.cols

        # These bound the vectors that the views will allow, which are too slow to build for every configuration.
        self.is_upsampled = any(axis.upsample > 1 for axis in work.window.axes)
        is_mapped = self.is_upsampled and self.geometry.last_axis.axis.is_resampled
        self.input_vector = 1 if is_mapped else math.gcd(self.geometry.row_vectors[INPUT], self.cols.alignment)
        self.output_vector = math.gcd(self.geometry.row_vectors[OUTPUT], self.cols.outputs)
        self.pass_taps = self._pass_taps()

    def patch(self, pass_taps: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns of the input in shared memory, for a pass with so many taps on each axis."""
        width = self.cols.shift + self.cols.outputs + pass_taps[1] - 1
        return self.rows.outputs + pass_taps[0] - 1, round_up(width, max(self.chunk, self.cols.alignment))

    def _staged_bytes(self, pass_taps: tuple[int, int]) -> int:
        return self.size * (math.prod(self.patch(pass_taps)) + pass_taps[0] * round_up(pass_taps[1], self.chunk))

    def _pass_taps(self) -> tuple[int, int]:
        """As many as leave room for two blocks on an SM or CU. The longer side is halved until they do."""
        limit = min(_MAX_SHARED_BYTES, self.target.multiprocessor_shared_bytes // 2 - self.target.shared_reserve)
        rows, cols = self.rows.taps, self.cols.taps
        while self._staged_bytes((rows, cols)) > limit and (rows > 1 or cols > self.run_taps):
            if cols > max(rows, self.run_taps):
                cols = round_up(ceil_div(cols, 2), self.run_taps)
            else:
                rows = ceil_div(rows, 2)
        return rows, cols

    @property
    def shared_bytes(self) -> int:
        """The results reuse the patch's."""
        return self._staged_bytes(self.pass_taps)

    @property
    def patch_loads(self) -> int:
        """A thread's, in one pass."""
        return ceil_div(math.prod(self.patch(self.pass_taps)) // self.input_vector, self.threads)

    @property
    def loads_in_flight(self) -> int:
        return even_share(self.patch_loads, _MAX_LOADS_IN_FLIGHT)

    @property
    def stores(self) -> int:
        return ceil_div(self.thread_rows * self.thread_cols, self.output_vector)

    @cached_property
    def occupancy(self) -> int:
        """The registers hold the results, and either the loads in flight or a run of pixels with some taps."""
        run = self.thread_cols + min(self.cols.taps, self.run_taps) + 3 * self.chunk
        loaded = self.loads_in_flight * (1 + ceil_div(self.input_vector * self.geometry.element.bytes, 4))
        words = self.size // 4
        registers = self.thread_rows * self.thread_cols * words + max(run * words, loaded) + _INDEX_REGISTERS
        return occupancy(self.target, self.threads, round_up(registers, 8), self.shared_bytes)

    @property
    def fits(self) -> bool:
        """A SIMD needs a second wave to multiply while the first waits for its patch."""
        waves = self.occupancy * self.threads // self.target.wave_size
        return self.shared_bytes <= _MAX_SHARED_BYTES and waves >= 2 * SIMDS


def _microseconds(config: BlockedConfig, sizes: StripSizes, model: BlockedCoefficients) -> float:
    """The launch is bound by instruction issue, by shared memory, by the latency of its blocks, or by DRAM."""
    geometry, target, rows, cols = config.geometry, config.target, config.rows, config.cols
    tiles = sizes.strips(cols) * sizes.strip_steps * geometry.channel_count
    blocks = ceil_div(tiles, target.multiprocessors)  # On the busiest SM or CU.
    row_passes = ceil_div(rows.taps, config.pass_taps[0])
    passes = row_passes * ceil_div(cols.taps, config.pass_taps[1])

    # One thread.
    results, row_runs = config.thread_rows * config.thread_cols, ceil_div(cols.taps, config.run_taps)
    patch_rows = rows.taps + row_passes * (config.thread_rows - 1)
    pixel_reads = patch_rows * (row_runs * (config.thread_cols + config.chunk) + cols.taps) / config.chunk
    tap_reads = config.thread_rows * rows.taps * ceil_div(cols.taps, config.chunk)
    loads = passes * (config.patch_loads + ceil_div(math.prod(config.pass_taps), config.threads))
    staged = passes * config.patch_loads * config.input_vector
    instructions = results * geometry.taps + pixel_reads + tap_reads + patch_rows * row_runs * model.run_instructions
    instructions += loads * model.load_instructions + config.stores * model.store_instructions + staged + results
    block_issue = instructions * config.threads / target.fmas_per_cycle

    shared_bytes = config.threads * (pixel_reads * _CHUNK_BYTES + (staged + 2 * results) * config.size)
    broadcasts = tap_reads * config.threads / target.wave_size
    shared = (shared_bytes * model.shared_cycles_per_byte + broadcasts * model.broadcast_cycles) / target.shared_ports

    waits = passes * ceil_div(config.patch_loads, config.loads_in_flight)
    block_latency = model.lone_block_slowdown * block_issue + waits * model.load_latency + model.block_latency
    latency = max(blocks / config.occupancy, 1) * block_latency

    dram = model.dram_passes * sum(geometry.activation_bytes(sizes))
    dram *= 1 + model.interleaved_channel_penalty * (geometry.channel_count - 1) * geometry.channels_last
    dram /= target.multiprocessors * target.dram_bytes_per_cycle

    cycles = overlapped(model.overlap_norm, blocks * block_issue, blocks * shared, latency, dram)
    return (cycles + model.launch_cycles) / model.cycles_per_microsecond


def _input_view(strips: Strips) -> View:
    """With the image's upsampling and padding modes."""
    view, axes = strips.input, strips.geometry.window.axes
    if not strips.geometry.window.is_resampled:
        return view
    resampled = image_view(view, axes)
    other_bounds = {name: bound for name, bound in view.bounds.items() if name not in {axis.image for axis in axes}}
    return replace(resampled, bounds={**other_bounds, **resampled.bounds})


def _plan(entry: str, config: BlockedConfig) -> Plan:
    grid, program = StripGrid(config.strips, 1, 1, 1), Program(config.geometry.signature, config.target)
    program.need_index(config.rows.span * config.cols.span * 4)  # The last pass counts past the patch's end.

    def written(name: str, view: View, widest: int) -> str:
        return grid.write_view(program, name, view, False, math.gcd(view.vector(False), widest))

    types = dict.fromkeys(("Input", "Interior"), written("Input", _input_view(config.strips), config.input_vector))
    if config.geometry.window.is_resampled and not config.is_upsampled:
        types["Interior"] = written("Interior", config.strips.input, config.input_vector)
    types["Output"] = written("Output", config.strips.output, config.output_vector)
    thread_outputs, patch = (config.thread_rows, config.thread_cols), config.patch(config.pass_taps)
    for i, (name, axis) in enumerate((("Rows", config.rows), ("Cols", config.cols))):
        constants = {"taps": axis.taps, "shift": axis.shift, "outputs": axis.outputs, "span": axis.span}
        constants |= {"thread_outputs": thread_outputs[i], "pass_taps": config.pass_taps[i], "patch": patch[i]}
        types[name] = program.struct(f"Axis{name}", constants=constants)
    constants = {
        "run_taps": config.run_taps,
        "filter_pitch": round_up(config.pass_taps[1], config.chunk),
        "loads_in_flight": config.loads_in_flight,
        "stores_together": even_share(config.stores, _MAX_STORES_TOGETHER),
    }
    return grid.plan(
        program,
        entry,
        "BlockedFilter",
        "depthwise/blocked.hpp",
        types,
        constants,
        threads=config.threads,
        shared_bytes=config.shared_bytes,
        # An op's tensors take registers that are not counted.
        min_occupancy=1 if config.geometry.op_tensors else launch_bound(config.occupancy, config.target),
    )


class BlockedFamily(DepthwiseFamily):
    coefficients = BlockedCoefficients
    maps_pixels = True

    def serves(self, work: Work) -> bool:
        """A few planes, or a filter that is too long for the sliding window."""
        if not (isinstance(work, Convolution) and super().serves(work) and work.problem.direction in self.operations):
            return False
        return work.window.groups <= _MAX_CHANNELS or work.window.axes[-1].taps > MAX_TAPS_OR_STRIDE

    def configurations(self, work: Convolution, target: Target) -> Iterator[Candidate]:
        window, is_backward = work.window, work.problem.direction is Direction.BACKWARD_DATA
        if len(window.axes) > 2 or any(axis.stride > 1 or axis.dilation > 1 for axis in window.axes):
            raise Decline("it takes 1-D and 2-D filters without stride or dilation")
        if is_backward and window.k > 1:
            raise Decline("in backward data it takes one filter for each channel")
        if math.prod(axis.taps for axis in window.axes) > _MAX_TAPS:
            raise Decline(f"it takes up to {_MAX_TAPS} taps")

        # A signal's rows are the batch, and share no pixels.
        is_signal, model = len(window.axes) == 1, BlockedCoefficients.of(target)
        for threads, rows, chunks in product((128, 256), (1,) if is_signal else (1, 2), (1, 3, 5)):
            for across in (8, 32, threads) if is_signal else (8, 32):
                config = BlockedConfig(work, target, threads, across, rows, chunks)
                if config.fits:
                    settings = {
                        "rows": rows,
                        "columns": config.thread_cols,
                        "across": across,
                        "down": threads // across,
                    }
                    estimate = partial(_microseconds, config, config.geometry.selection_sizes(target))
                    plan = partial(_plan, self.name, config)
                    yield self.candidate(config.geometry, threads, settings, estimate(model), plan, estimate)
