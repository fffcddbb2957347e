"""Adds the two launches of `kernel_src/statistics/moments.hpp` to any family's convolution."""

from dataclasses import replace

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_pointer, write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Candidate, Launch, Plan
from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import ceil_div, round_up, upper_bound
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Direction
from ckbuilder.targets import Target

KERNELS = "DevicePartialMoments", "DeviceMergeMoments"
THREADS = 256
_LOADS = 32
"""A thread's loads of values. More would make for fewer partials, but also for fewer blocks and longer plain sums."""
_LOADS_IN_FLIGHT = 8
_MAX_VECTOR = 8
_MAX_THREADS_ACROSS = 32
_LANES_ALONG_COLUMNS = 64
_MOMENTS_BYTES = 16


def with_statistics(candidate: Candidate, work: Work, target: Target) -> Candidate:
    """The candidate, followed by the kernels that read its result if the problem asks for `statistics`."""
    convolve = candidate._plan
    if not isinstance(work, Convolution) or work.statistics is None or convolve is None:
        return candidate

    def plan() -> Plan:
        # The convolution has finished with the workspace by then, so the partials take its place.
        first, second = convolve(), _plan(work, target)
        return Plan(first.launches + second.launches, max(first.workspace_bytes, second.workspace_bytes))

    return replace(candidate, _kernels=candidate._kernels + KERNELS, _plan=plan)


def _plan(work: Convolution, target: Target) -> Plan:
    assert work.statistics is not None
    window, signature, groups = work.window, work.signature, work.problem.statistics
    is_forward = work.problem.direction is Direction.FORWARD
    channels = along("g", window.groups) + (along("k", window.k) if is_forward else along("c", window.c))
    axes = (axis.output if is_forward else axis.image for axis in window.axes)
    images, pixels = along("n", window.batch), Side(tuple(Dim(window.extents[axis], {axis: 1}) for axis in axes))
    result = Operand((work.output if is_forward else work.image).tensor)
    if isinstance(groups, int):
        values, group_size = View(result, images + channels, pixels), upper_bound(channels.extent) // groups
    else:
        values, group_size = View(result, channels, images + pixels), 1

    vector, rows = min(values.width, _MAX_VECTOR), upper_bound(values.rows.extent)
    if values.along_rows:
        vectors = ceil_div(upper_bound(channels.extent), vector)
        lanes, own_cols = THREADS // min(1 << (vectors - 1).bit_length(), _MAX_THREADS_ACROSS), 1
    else:
        lanes, own_cols = _LANES_ALONG_COLUMNS, vector
    chunks = ceil_div(upper_bound(values.cols.extent), _LOADS * lanes * own_cols)
    partials = signature.scratch(Element.FP32, {"plane": 3, "chunk": chunks, "row": rows})
    merged = View(
        Operand(partials),
        Side((Dim(rows // group_size, {"row": group_size}),)),
        along("chunk", chunks) + along("row", group_size),
    )
    mean, variance = work.statistics
    first = _launch(
        values, values.along_rows, vector, lanes, chunks, {"partials": partials}, partials, signature, target
    )
    outputs = {"mean": mean, "variance": variance}
    second = _launch(merged, False, 1, _LANES_ALONG_COLUMNS, 1, outputs, partials, signature, target)
    return Plan((first, second), round_up(partials.span * Element.FP32.bytes, 256))


def _launch(
    source: View,
    along_rows: bool,
    vector: int,
    lanes: int,
    chunks: int,
    outputs: dict[str, Tensor],
    partials: Tensor,
    signature: Signature,
    target: Target,
) -> Launch:
    program, own_rows, of_partials = Program(signature, target), vector if along_rows else 1, source.tensor is partials
    row_blocks = ceil_div(upper_bound(source.rows.extent), THREADS // lanes * own_rows)
    blocks = row_blocks * chunks
    program.need_index(source.cols.extent + _LOADS * THREADS * _MAX_VECTOR)
    view = write_view(program, "ViewSource", source, along_rows, vector, source.tensor.element)
    pointers = (
        f"static DEVICE float* {name}(const Parameters& p) {{ return {write_pointer(program, tensor)}; }}"
        for name, tensor in outputs.items()
    )
    program.struct(
        "Config",
        types={"Parameters": "::Parameters", "Tile": "::Tile", "Source": view},
        constants={"of_partials": of_partials, "lanes": lanes, "loads": _LOADS, "unroll": _LOADS_IN_FLIGHT},
        sizes={"blocks": blocks, "row_blocks": row_blocks, "plane": partials.strides["plane"]},
        members="\n".join(pointers),
    )
    kernel, parameters = program.finish(
        KERNELS[of_partials],
        "RowMoments<Config>",
        ["statistics/moments.hpp"],
        blocks,
        threads=THREADS,
        shared_bytes=THREADS * own_rows * _MOMENTS_BYTES,
    )
    return Launch(kernel, parameters, blocks)
