"""What a rewritten graph calls in place of its chains, and around them to keep its images channels-last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckbuilder.backends.torch_private import any_requires_grad
from ckbuilder.torch import convolution as unfused
from ckbuilder.torch import geometry
from ckbuilder.torch.blocks import Block, CkBlock
from ckbuilder.torch.calls import Tensors
from ckbuilder.torch.convolution import Staging, without_checks
from ckbuilder.torch.copies import copy_into
from ckbuilder.torch.kinds import Kinds
from ckbuilder.torch.operators import arranged, convolve_fused, convolve_with_statistics, empty_image
from ckbuilder.torch.running import Updates

_POINTWISE = False, 2, 1, 1, 0, 1
_apply_block = without_checks(CkBlock)


def _measure(*arguments: Any) -> geometry.Geometry:
    """Takes the shapes and the groups, whether the result is to be channels-last and transposed, and the window."""
    channels_last, is_transposed, *window = arguments[4:]
    measure: Any = geometry.transposed if is_transposed else geometry.forward
    measured: geometry.Geometry = measure(*arguments[:4], *window)
    return measured._replace(channels_last=channels_last)


def _staging(settings: tuple[Any, ...], channels_last: bool) -> tuple[Any, ...]:
    is_transposed, rank, groups, *window = settings
    return _measure, rank, groups, channels_last, is_transposed, *window


class _Kernel(Staging):
    """For (x, weight, bias, the steps' arrays). Unless those are plain, its calls go through the dispatcher."""

    def __init__(self, tensors: Tensors, is_plain: bool, statistics: int | None, epilogue: str, *settings: Any) -> None:
        super().__init__(tensors[:3], *settings)
        operator, leading = (convolve_fused, ()) if statistics is None else (convolve_with_statistics, (statistics,))
        bind = operator.launcher if is_plain else operator.caller
        self._run = bind(*leading, epilogue, *self.form[1:-1], *self.resampling)

    def run(self, tensors: Tensors) -> Any:
        x, weight, *arrays = [each for each in tensors if each is not None]
        x = x if self.input_is_ready else self.input(x)
        return self._run((x, weight if self.weight_is_ready else self.weight(weight), *arrays))


_KERNELS = Kinds(lambda tensors, *constants: _Kernel(tensors, True, *constants), casts=True)


def convolution(
    tensors: Tensors,
    epilogue: str,
    settings: tuple[Any, ...],
    site: object = None,
    channels_last: bool = False,
    statistics: int | None = None,
) -> Any:
    """`settings` are whether it is transposed, the rank, and the arguments of `geometry`'s function from `groups` on.

    With `statistics` it gives what `convolve_with_statistics` does. With none of those, no epilogue and no resampling,
    autograd records it.
    """
    staging = _staging(settings, channels_last)
    if not epilogue:
        if statistics is None and (settings[0] or not geometry.is_resampled(*settings[7:])):
            return unfused.convolution(tensors, *staging)
        epilogue = "acc" if tensors[2] is None else "acc + bias"
    kernel = _KERNELS.find(tensors, (statistics, epilogue, *staging), tensors[1] if site is None else site)
    return (kernel or _Kernel(tensors, False, statistics, epilogue, *staging)).run(tensors)


def linear(tensors: Tensors, epilogue: str, ends_channels_first: bool) -> Tensor:
    """A `Linear` on pixels, as a 1x1 convolution."""
    x, weight, *rest = tensors
    y: Tensor = convolution(
        (x.contiguous().permute(0, 3, 1, 2), weight[:, :, None, None], *rest), epilogue, _POINTWISE, weight
    )
    return y if ends_channels_first else y.permute(0, 2, 3, 1).contiguous()


def norm(
    x: Tensor,
    channels_first: bool,
    running: Tensors,
    arrays: Tensors,
    constants: tuple[Any, ...],
    room: Sequence[int] = (),
    given: Tensors = (),
    updates: Updates | None = None,
) -> Tensor:
    """`constants` are those of `Block.of`. With `room`, the result is a slice of what `cat` will return."""
    x, block = x if channels_first else x.movedim(-1, 1), Block.of(bool(running), *constants)
    y: Tensor
    if torch.is_grad_enabled() and any_requires_grad(x, *arrays):
        y = _apply_block(block, None, (running, updates), x, None, None, *arrays)
    else:
        y = block.normalize(x, (running, updates), arrays, room, given)[0]
    return y if channels_first else y.movedim(1, -1)


def block(
    operands: Tensors,
    settings: tuple[Any, ...],
    running: Tensors,
    arrays: Tensors,
    constants: tuple[Any, ...],
    channels_last: bool = False,
    updates: Updates | None = None,
) -> Tensor:
    """A convolution, a norm and its steps, in training."""
    layer, (x, weight, bias) = unfused.prepared(operands, _staging(settings, channels_last)), operands
    x = x if layer.input_is_ready else layer.input(x)
    layer.start_training((x, weight, bias), with_forward=False)  # A block's forward kernel takes statistics.
    return _apply_block(Block.of(bool(running), *constants), layer, (running, updates), x, weight, bias, *arrays)


def cat(parts: Tensors, axis: int, in_place: int | None) -> Tensor:
    """The result is channels-last. The part at `in_place` lies in it already."""
    first = parts[in_place or 0]
    is_recorded = torch.is_grad_enabled() and any_requires_grad(*parts)
    if in_place is None and (is_recorded or any(part.dtype is not first.dtype for part in parts)):
        return torch.cat([arranged(part, True) for part in parts], axis)
    sizes = [part.shape[axis] for part in parts]
    shape = [sum(sizes) if i == axis else size for i, size in enumerate(first.shape)]
    whole: Tensor = (
        empty_image(first, shape, first.dtype, True) if in_place is None else first.as_strided(shape, first.stride(), 0)
    )
    for position, (part, place) in enumerate(zip(parts, whole.split_with_sizes(sizes, axis), strict=True)):
        if position != in_place:
            copy_into(place, part)
    return whole


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


def copied(tensor: Tensor, order: list[int]) -> Tensor:
    """A dense copy, whose axes lie in memory in this order."""
    return copy_into(torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device), tensor)


def restored(tensor: Tensor, order: list[int]) -> Tensor:
    """The same, but the tensor itself if it has those strides."""
    stride = 1
    for axis in reversed(order):
        if tensor.stride(axis) != stride:
            return copied(tensor, order)
        stride *= tensor.shape[axis]
    return tensor
