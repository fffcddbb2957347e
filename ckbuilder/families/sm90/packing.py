"""Channels-last copies in the workspace, for the arrays that Hopper's kernel cannot use where they are.

An operand is packed into its copy before the GEMM, and a result is unpacked from its copy afterwards. A copy's
channels are padded with zeros to 16 bytes. In a batch-minor copy the images take the channels' place.
convolution.py decides which arrays get one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckbuilder.elements import Element
from ckbuilder.families.base import Launch
from ckbuilder.families.common.cost import size_class
from ckbuilder.families.gather.plan import gather_launch
from ckbuilder.families.gather.transpose import Transpose, transposes_launch
from ckbuilder.index.sums import GatherSum
from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import Value, ceil_div, round_up
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, View, along
from ckbuilder.targets import Target

PACK_KERNEL, UNPACK_KERNEL = "DevicePackOperand", "DeviceUnpackResult"

_DRAM_BURST_BYTES = 64
_CHANNEL_AXES = "gck"


@dataclass(frozen=True)
class Packing:
    """One array and its copy."""

    array: Operand
    is_result: bool
    """Whether the array is made from the copy, rather than the copy from the array."""
    rows: str
    cols: str
    """The copy's logical axes, from the slowest. The last of `cols` is its channels."""
    extents: Mapping[str, int]
    """The array's extents."""
    steps: Mapping[str, int]
    """On these axes the copy is subsampled by this step. Unpacking a result fills the pixels between with zeros."""
    element: Element
    signature: Signature
    start: int
    """The copy's offset in the workspace."""

    @cached_property
    def _copy_extents(self) -> dict[str, int]:
        extents = {axis: ceil_div(self.extents[axis], self.steps.get(axis, 1)) for axis in self.rows + self.cols}
        channel = self.cols[-1]
        return extents | {channel: round_up(extents[channel], VECTOR_BYTES // self.element.bytes)}

    @cached_property
    def tensor(self) -> Tensor:
        """The copy."""
        return self.signature.scratch(self.element, self._copy_extents, self.start)

    @property
    def end(self) -> int:
        return self.start + round_up(math.prod(self._copy_extents.values()) * self.element.bytes, 256)

    def dram_bytes(self, target: Target) -> int:
        """What the cost model counts for reading one side and writing the other."""
        # The pixels of all images take one size class, as they do in the GEMM whose time this is added to.
        extents = self._copy_extents
        pixels = math.prod(extent for axis, extent in extents.items() if axis not in _CHANNEL_AXES)
        channels = math.prod(extent for axis, extent in extents.items() if axis in _CHANNEL_AXES)
        array_bytes, array_pixels_per_pixel = self.array.tensor.element.bytes, math.prod(self.steps.values())
        if self.rows[-1] in self.steps and not self.is_result:
            # Skipped rows are not read, but DRAM delivers the whole of each other row, and a burst beyond it.
            x = self.rows[-1]
            row_bytes = size_class(self.extents[x], target, 4) * array_bytes
            delivered = round(self.steps[x] * (1 + _DRAM_BURST_BYTES / row_bytes))
            array_pixels_per_pixel = min(array_pixels_per_pixel, delivered)
        elif not self.is_result:
            array_pixels_per_pixel = 1
        return size_class(pixels, target) * channels * (self.element.bytes + array_pixels_per_pixel * array_bytes)

    @cached_property
    def _views(self) -> tuple[View, View]:
        """The array and the copy, as matrices of pixels by channels."""
        array_rows: list[Dim] = []
        copy_rows: list[Dim] = []
        bounds: dict[str, Value] = {self.cols[-1]: self.extents[self.cols[-1]]}
        for axis in self.rows:
            step = self.steps.get(axis, 1)
            array_rows.append(Dim(self._copy_extents[axis], {axis: step}))
            copy_rows.append(Dim(self._copy_extents[axis], {axis: 1}))
            if self.is_result and step > 1:  # The pixels between lie outside the copy's bounds, and so read as zeros.
                array_rows.append(Dim(step, {axis: 1}))
                copy_rows.append(Dim(step, {"skipped": 1}))
                bounds[axis] = self.extents[axis]
        cols = Side(tuple(Dim(self._copy_extents[axis], {axis: 1}) for axis in self.cols))
        return (
            View(self.array, Side(tuple(array_rows)), cols, bounds=bounds),
            View(Operand(self.tensor), Side(tuple(copy_rows)), cols, bounds={"skipped": 1}),
        )

    @cached_property
    def transposes(self) -> bool:
        """Whether the array's memory runs along its pixels. If not, the gather kernel copies it."""
        if self.is_result:
            return True
        channel, (array, _) = self.cols[-1], self._views
        return self.array.tensor.strides[channel] != 1 and replace(array, cols=along(channel, 2)).along_rows

    def gather(self, target: Target) -> Launch:
        array, copy = (replace(view, rows=view.rows + view.cols, cols=Side()) for view in self._views)
        return gather_launch(PACK_KERNEL, GatherSum(array, copy), self.signature, target)

    @property
    def transpose(self) -> Transpose:
        return Transpose(*self._views, to_channels_first=self.is_result)


@dataclass(frozen=True)
class PackingLaunch:
    """The packings that one launch makes: a single gather, or any number of transposes."""

    packings: Sequence[Packing]

    @staticmethod
    def group(packings: Sequence[Packing]) -> list["PackingLaunch"]:
        """The launches for these operands, or these results."""
        gathers = [PackingLaunch([each]) for each in packings if not each.transposes]
        # The weight is the last of the packings. It goes first, since its blocks are few and slow.
        transposes = [each for each in reversed(packings) if each.transposes]
        return [*gathers, PackingLaunch(transposes)] if transposes else gathers

    @property
    def name(self) -> str:
        return UNPACK_KERNEL if self.packings[0].is_result else PACK_KERNEL

    def dram_bytes(self, target: Target) -> int:
        return sum(each.dram_bytes(target) for each in self.packings)

    def launch(self, target: Target) -> Launch:
        if not self.packings[0].transposes:
            return self.packings[0].gather(target)
        return transposes_launch(
            self.name, [each.transpose for each in self.packings], self.packings[0].signature, target
        )
