"""The two launches that take means and variances, for a norm or after any family's convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckbuilder.elements import Element
from ckbuilder.families.base import Candidate, Plan
from ckbuilder.families.normalization.partials import MOMENTS, Partials, merge_launch
from ckbuilder.families.normalization.rows import RowKernels, RowTiling
from ckbuilder.index.dynamic import maximum
from ckbuilder.index.products import Product
from ckbuilder.index.tensors import Operand, Tensor
from ckbuilder.index.values import ceil_div, round_up, upper_bound, variable
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Direction
from ckbuilder.targets import Target

KERNELS = "DevicePartialMoments", "DeviceMergeMoments"
_UNROLL = 8


def plan_moments(
    kernels: RowKernels, values: View, outputs: list[View], adjacent: int, reads_moments: bool = False
) -> Plan:
    """The outputs are the mean and the variance, each over `adjacent` rows of the values."""
    tiling = RowTiling.of([values], _UNROLL).reducing(kernels.target)
    partials = Partials(kernels, tiling.rows, tiling.chunks, MOMENTS)
    views, constants = {"X": values, "Partials": partials.view}, {"reads_moments": reads_moments}
    first = kernels.launch(
        KERNELS[0], "PartialMoments", "moments.hpp", tiling, views, reduced_fields=MOMENTS, constants=constants
    )
    return Plan((first, partials.merge(KERNELS[1], outputs, adjacent=adjacent, of_moments=True)), partials.bytes)


def _outputs(work: Convolution, channels: int) -> tuple[list[View], int]:
    """The views of the mean and the variance, and how many adjacent channels share each."""
    assert work.statistics is not None
    groups = work.problem.statistics
    rows = along("n", work.window.batch) + along("s", groups) if isinstance(groups, int) else along("s", channels)
    return [View(Operand(each), rows) for each in work.statistics], channels // groups if isinstance(groups, int) else 1


def _plan_statistics(
    kernels: RowKernels, work: Convolution, tensor: Tensor, sides: tuple[Side, Side, Side], reads_moments: bool = False
) -> Plan:
    """The tensor's `sides` are its images, its channels, and what each channel of an image has."""
    (images, channels, pixels), is_by_image = sides, isinstance(work.problem.statistics, int)
    rows, cols = (images + channels, pixels) if is_by_image else (channels, images + pixels)
    values, (outputs, adjacent) = View(Operand(tensor), rows, cols), _outputs(work, upper_bound(channels.extent))
    return plan_moments(kernels, values, outputs, adjacent, reads_moments)


def _real(result: Tensor) -> Element:
    return Element.FP64 if result.element in (Element.FP64, Element.INT32) else Element.FP32


@dataclass(frozen=True)
class TileMoments:
    """What a GEMM's epilogue leaves in the workspace from `start` on: each channel's moments in each chunk of rows."""

    work: Convolution
    product: Product
    chunk_rows: int
    start: int
    spanning_chunks: int | None = None
    """How many chunks there are, if each is all the tiles of a persistent block's consumer."""

    @staticmethod
    def of(work: Work, product: Product, chunk_rows: int, start: int, pads_images: bool) -> "TileMoments | None":
        """None unless they would serve. If the product `pads_images`, each image has a whole number of chunks."""
        if not isinstance(work, Convolution) or work.statistics is None:
            return None
        if len(product.e.cols.dims) > 1 or product.is_transposed or _real(product.e.tensor) is not Element.FP32:
            return None
        if isinstance(work.problem.statistics, int) and not pads_images and work.window.batch != 1:
            # A chunk must not span two images. Asking that of an open size would give it two kernels.
            image_rows = upper_bound(product.e.rows.extent) // maximum(work.window.batch, 1)
            if type(image_rows) is not int or type(chunk_rows) is not int or image_rows % chunk_rows:
                return None
        return TileMoments(work, product, chunk_rows, start)

    @property
    def can_span_tiles(self) -> bool:
        """Whether all of a column's rows go to the same statistics."""
        is_by_image = isinstance(self.work.problem.statistics, int)
        return bool(self.product.batches == 1 and (not is_by_image or self.work.window.batch == 1))

    @cached_property
    def _extents(self) -> dict[str, int]:
        rows, cols = (upper_bound(side.extent) for side in (self.product.e.rows, self.product.e.cols))
        chunks = ceil_div(rows, self.chunk_rows) if self.spanning_chunks is None else self.spanning_chunks
        return {"batch": self.product.batches, "chunk": chunks, "channel": cols, "field": MOMENTS}

    @cached_property
    def _tensor(self) -> Tensor:
        return self.work.signature.scratch(Element.FP32, self._extents, self.start)

    @property
    def view(self) -> View:
        """As the epilogue writes them."""
        rows, cols = (along(axis, self._extents[axis]) for axis in ("chunk", "channel"))
        return View(Operand(self._tensor), rows, cols, {"batch": variable("t.batch", self.product.batches)})

    def after(self, gemm: Plan, target: Target) -> Plan:
        """The GEMM, and the launches that merge its moments."""
        window, signature, extents = self.work.window, self.work.signature, self._extents
        end = self.start + round_up(self._tensor.span * Element.FP32.bytes, 256)
        kernels = RowKernels(replace(signature, workspace_start=signature.workspace_start + end), target, Element.FP32)
        if self.spanning_chunks is not None:  # These are so few that one launch merges them.
            outputs, adjacent = _outputs(self.work, extents["channel"])
            rows = Side((Dim(extents["channel"] // adjacent, {"channel": adjacent}),))
            source = View(Operand(self._tensor), rows, along("chunk", extents["chunk"]) + along("channel", adjacent))
            last = merge_launch(kernels, KERNELS[1], source, outputs, of_moments=True)
            return Plan((*gemm.launches, last), end, has_statistics=True)
        # The product has a batch for each group and, in backward data, each phase of the stride.
        phases = extents["batch"] // window.groups
        images = window.batch if isinstance(self.work.problem.statistics, int) else 1
        chunks = extents["chunk"] // maximum(images, 1)
        sides = (
            Side((Dim(images, {"chunk": chunks}),)),
            Side((Dim(window.groups, {"batch": phases}),)) + along("channel", extents["channel"]),
            along("batch", phases) + along("chunk", chunks),
        )
        merge = _plan_statistics(kernels, self.work, self._tensor, sides, reads_moments=True)
        return Plan(gemm.launches + merge.launches, end + merge.workspace_bytes, has_statistics=True)


def with_statistics(candidate: Candidate, work: Work, target: Target) -> Candidate:
    """The candidate with the kernels for `statistics`, which read its result unless its epilogue takes moments."""
    convolve = candidate._plan
    if not isinstance(work, Convolution) or work.statistics is None or convolve is None:
        return candidate

    def plan() -> Plan:
        if (first := convolve()).has_statistics:
            return first
        # The convolution has finished with the workspace by then, so the partials take its place.
        second = _plan_for_result(work, target)
        return Plan(first.launches + second.launches, max(first.workspace_bytes, second.workspace_bytes))

    return replace(candidate, _kernels=candidate._kernels + KERNELS, _plan=plan)


def launched_names(names: Sequence[str], plan: Plan) -> tuple[str, ...]:
    """A candidate's kernels, less the first of `KERNELS` if its plan has turned out not to need that."""
    is_needless = plan.launches and all(launch.kernel.entry != KERNELS[0] for launch in plan.launches)
    return tuple(name for name in names if not (is_needless and name == KERNELS[0]))


def _plan_for_result(work: Convolution, target: Target) -> Plan:
    window, is_forward = work.window, work.problem.direction is Direction.FORWARD
    channels = along("g", window.groups) + (along("k", window.k) if is_forward else along("c", window.c))
    axes = (axis.output if is_forward else axis.image for axis in window.axes)
    images, pixels = along("n", window.batch), Side(tuple(Dim(window.extents[axis], {axis: 1}) for axis in axes))
    result = (work.output if is_forward else work.image).tensor
    return _plan_statistics(RowKernels(work.signature, target, _real(result)), work, result, (images, channels, pixels))
