"""What a rewritten graph calls in place of its chains, and around them to keep its images channels-last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckbuilder.backends.torch_private import any_requires_grad
from ckbuilder.torch import convolution as unfused
from ckbuilder.torch import geometry
from ckbuilder.torch.blocks import Block, CkBlock, PreparedBlock, Routing
from ckbuilder.torch.calls import Tensors
from ckbuilder.torch.convolution import PreparedLayer, Staging, without_checks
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
        self._run = operator.bind(is_plain, *leading, epilogue, *self.form[1:-1], *self.resampling)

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


def _prepare_block(tensors: Tensors, is_plain: bool, *constants: Any) -> PreparedBlock:
    """For (x, weight, bias, the running statistics, the epilogue's arrays)."""
    settings, channels_last, running, of_norm, room, is_given, routing = constants
    layer = settings and PreparedLayer(tensors[:3], is_plain, *_staging(settings, channels_last))
    return PreparedBlock(Block.of(bool(running), *of_norm), layer, is_plain, room, is_given, Routing(*routing))


_BLOCKS = Kinds(lambda tensors, *constants: _prepare_block(tensors, True, *constants), casts=True)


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
    x = x if channels_first else x.movedim(-1, 1)
    tensors, kind = (x, *given, *running, *arrays), (None, False, len(running), constants, room, bool(given), ())
    prepared = _BLOCKS.find(tensors, kind, arrays[0] if arrays else None) or _prepare_block(tensors, False, *kind)
    y: Tensor
    if torch.is_grad_enabled() and any_requires_grad(x, *arrays):
        y = _apply_block((prepared, running, updates, None), x, None, None, *arrays)
    else:
        y = prepared.normalize(x, given, arrays, running, updates)[0]
    return y if channels_first else y.movedim(1, -1)


def block(
    operands: Tensors,
    settings: tuple[Any, ...],
    running: Tensors,
    arrays: Tensors,
    constants: tuple[Any, ...],
    channels_last: bool = False,
    routing: tuple[bool, ...] = (),
    cast_weight: Tensor | None = None,
    updates: Updates | None = None,
) -> Any:
    """A convolution, a norm and its steps, in training. If its `Routing` passes the input, it returns that too."""
    x, weight, bias = operands
    tensors, kind = (
        (*operands, *running, *arrays),
        (settings, channels_last, len(running), constants, (), False, routing),
    )
    prepared = _BLOCKS.find(tensors, kind, weight) or _prepare_block(tensors, False, *kind)
    layer: Any = prepared.layer
    x = x if layer.input_is_ready else layer.input(x)
    if layer.awaits_training:  # A block's forward kernel takes statistics, and its backward data may have an epilogue.
        layer.start_training((x.detach() if prepared.routing.passes_input else x, weight, bias), with_forward=False)
    return _apply_block((prepared, running, updates, cast_weight), x, weight, bias, *arrays)


@torch.no_grad()
def cast_weights(weights: Tensors, dtype: torch.dtype) -> list[Tensor]:
    """In a few launches, however many they are."""
    copies = [torch.empty_like(each, dtype=dtype) for each in weights]
    torch._foreach_copy_(copies, list(weights))
    return copies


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
