"""The causal convolution's family: it generates `kernel_src/depthwise/causal.hpp` for a configuration."""

from collections.abc import Iterator
from functools import partial

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.families.base import Candidate, Family, Launch, Plan, printed
from ckbuilder.families.common.split_k import REDUCTION_KERNEL, SplitK
from ckbuilder.families.depthwise.base import launch_bound
from ckbuilder.families.depthwise.causal_config import (
    THREADS,
    Access,
    CausalArrays,
    CausalCoefficients,
    CausalConfig,
    fitting_configs,
)
from ckbuilder.index.causal import CausalConvolution
from ckbuilder.index.dynamic import maximum
from ckbuilder.index.products import Product
from ckbuilder.index.values import Dynamic, ceil_div
from ckbuilder.index.work import Work
from ckbuilder.targets import Target

_VIEW_NAMES = {
    "X": ("x",),
    "Filter": ("w",),
    "Dy": ("dy",),
    "Out": ("out",),
    "Bias": ("bias",),
    "SeqIdx": ("seq_idx",),
    "Initial": ("initial_states", "conv_state"),
    "Final": ("final_states", "conv_state"),
    "CacheSeqlens": ("cache_seqlens",),
    "Slots": ("slots",),
    "DFinal": ("dfinal_states",),
    "DInitial": ("dinitial_states",),
    "DWeight": ("dweight",),
    "DBias": ("dbias",),
}
"""The kernel's views, each with the arrays that can be it."""
_REDUCED = ("dweight", "dbias")


class CausalFamily(Family):
    coefficients = CausalCoefficients

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, CausalConvolution)
        model, reductions = CausalCoefficients.of(target), [REDUCTION_KERNEL for x in _REDUCED if x in work.tensors]
        for config in fitting_configs(CausalArrays(work, target)):
            settings = {"channels": config.channels, "positions": config.positions, "iterations": config.iterations}
            name, plan = printed(self.name, THREADS, *settings.values()), partial(_plan, self.name, config)
            cost, kernels = config.microseconds(model), (name, *reductions)
            yield Candidate(self.name, name, None, cost, settings, kernels, plan, config.microseconds)


def _plan(entry: str, config: CausalConfig) -> Plan:
    arrays, work, target = config.arrays, config.arrays.work, config.arrays.target
    sequence_tasks = ceil_div(work.extents["w"], config.positions)
    tasks, tile_channels = work.extents["n"] * sequence_tasks, config.channel_vectors * config.channels
    block_tasks = Dynamic(config.task_threads * config.iterations, "block_tasks")
    splits = maximum(ceil_div(tasks, block_tasks), 1)
    blocks = splits * ceil_div(arrays.channels, tile_channels)

    # The blocks store the filter's gradients as partials, one array's after the other's.
    views, reductions, workspace_bytes = dict(arrays.views), [], 0
    accesses = {name: config.access(name) for name in views}
    for name in (each for each in _REDUCED if each in views):
        split_k = SplitK(
            Product(views["x"], views["dy"], views[name], 1, tasks), splits, work.signature, workspace_bytes
        )
        views[name], accesses[name] = split_k.partials(), Access(False, 1)
        reductions.append(split_k.reduction(target))
        workspace_bytes += split_k.workspace_bytes

    program, element = Program(work.signature, target), work.tensors["x"].element
    if target.compiler == "ptxas":
        # It folds a constant into a load's address only if the offset cannot wrap, so offsets get 64 bits.
        program.need_offset(2**33)
    program.need_index(work.extents["s"] + work.extents["w"])
    written = {
        name: write_view(program, f"View_{name}", view, *accesses[name], element) for name, view in views.items()
    }
    types = {
        alias: next((written[name] for name in names if name in written), "void")
        for alias, names in _VIEW_NAMES.items()
    }
    program.struct(
        "Config",
        types={"Parameters": "::Parameters", "Tile": "::Tile", **types},
        constants={
            "is_backward": work.is_backward,
            "has_silu": work.problem.activation == "silu",
            "taps": arrays.taps,
            "state_size": work.extents["s"],
            "thread_channels": config.channels,
            "positions": config.positions,
            "channels_last": arrays.channels_last,
            "channel_vectors": config.channel_vectors,
            "task_threads": config.task_threads,
            "tile_channels": tile_channels,
        },
        sizes={
            "blocks": blocks,
            "batches": 1,
            "tasks": tasks,
            "block_tasks": block_tasks,
            "sequence_tasks": sequence_tasks,
            "state_rows": work.extents["m"],
        },
        members="static DEVICE index_t sequence_of(const Parameters& p, index_t task) "
        f"{{ return {program.quotient('task', sequence_tasks)}; }}",
    )
    kernel, parameters = program.finish(
        entry,
        "CausalConvolution<Config>",
        ["depthwise/causal.hpp"],
        blocks,
        min_occupancy=launch_bound(config.occupancy, target),
        threads=THREADS,
        shared_bytes=config.shared_bytes,
    )
    return Plan((Launch(kernel, parameters, blocks), *reductions), workspace_bytes)
