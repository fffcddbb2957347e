"""PyTorch's own operators in terms of ours. Each function prepares one kind of call, below autograd and autocast.

They take only what PyTorch would take too, and raise `Unsuited` or `ArgumentError` for the rest. PyTorch's kernel then
gets the call, so a mistake raises PyTorch's own error.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckbuilder.backends import torch_private as private
from ckbuilder.torch import geometry
from ckbuilder.torch.arguments import DTYPES, places
from ckbuilder.torch.calls import Form, Sizes, Tensors, permits_tf32
from ckbuilder.torch.functional import window_of
from ckbuilder.torch.kinds import Launcher
from ckbuilder.torch.operators import ADJOINTS, arranged, bias_gradient, convolve, multiply_groups, rearrange
from ckbuilder.torch.registration import Operator


class Unsuited(Exception):
    """Says why our kernels do not take a call."""


class Lowered(NamedTuple):
    """One kind of call, as launches of our operators."""

    launchers: Sequence[Launcher]
    operands: Callable[[Tensors], Sequence[Tensors]]
    """From the call's tensors to those of each launcher."""
    result: Callable[[Tensors, list[Tensor]], Any] = lambda _, outputs: outputs[0]
    """From the call's tensors and the launchers' outputs to what the call returns."""


def _launcher(operator: Operator, fixes_sizes: bool, *constants: Any) -> Launcher:
    return Launcher(operator.empty, operator.request, constants, fixes_sizes)


def _check_alike(*tensors: Tensor | None) -> None:
    first, *others = (each for each in tensors if each is not None)
    if first.dtype not in DTYPES:
        raise Unsuited(f"the kernels take float32, float16 and bfloat16; got {first.dtype}")
    if any(each.dtype is not first.dtype or each.device != first.device for each in others):
        raise Unsuited("its tensors differ in type or device")


def _convolution_form(input: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any]) -> Form:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    if not 3 <= input.dim() == weight.dim() <= 5 or (bias is not None and bias.dim() != 1):
        raise Unsuited("the kernels take batches of images with one to three axes, and a vector as the bias")
    shapes = input.shape, weight.shape, None if bias is None else bias.shape
    if is_transposed:
        measured = geometry.transposed(*shapes, groups, stride, padding, dilation, output_padding)
    elif any(output_padding):
        raise Unsuited("it has an output_padding, and is not transposed")
    else:
        measured = geometry.forward(*shapes, groups, stride, padding, dilation)
    if measured.zeros:
        raise Unsuited("its output_padding is as large as its stride")
    channels_last = private.convolves_channels_last(input, weight, bias, *settings)
    if channels_last is None:
        raise Unsuited("this release of PyTorch does not tell which memory format its result has")
    return Form(*measured[:5], groups, channels_last)


def _arranger(form: Form, tensors: Tensors, used: Collection[int]) -> Callable[[Tensors], Tensors] | None:
    """Copies the `used` tensors into the result's memory format, since the fast kernels need all arrays in one.

    It is None if this kind of call has them so already.
    """
    copied = {i for i in used if not (tensors[i].movedim(1, -1) if form.channels_last else tensors[i]).is_contiguous()}
    if not copied:
        return None
    return lambda given: [arranged(x, form.channels_last) if i in copied else x for i, x in enumerate(given)]


def _has_both_formats(tensor: Tensor) -> bool:
    """As it does with one channel, or one pixel."""
    return tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def convolution(tensors: Tensors, fixes_sizes: bool, *rest: Any) -> Lowered:
    *settings, _benchmark, _deterministic, _cudnn_enabled, allows_tf32 = rest
    _check_alike(*tensors)
    if not allows_tf32 and permits_tf32(tensors[0])[0]:
        raise Unsuited("it was traced while TF32 was off, and TF32 is on now")
    form = _convolution_form(tensors[0], tensors[1], tensors[2], settings)
    arrange = _arranger(form, tensors, (0, 1))
    return Lowered([_launcher(convolve, fixes_sizes, *form)], lambda given: [arrange(given) if arrange else given])


def convolution_backward(tensors: Tensors, fixes_sizes: bool, _bias_sizes: Sizes | None, *rest: Any) -> Lowered:
    (gradient, input, weight), (*settings, needed) = tensors, rest
    _check_alike(*tensors)
    form = _convolution_form(input, weight, None, settings)
    if gradient.shape != form.shape:
        raise Unsuited("the gradient's shape is not the result's")
    if needed[1] and form.channels_last and _has_both_formats(input) and not _has_both_formats(weight):
        raise Unsuited("its input has both memory formats, and PyTorch's back ends differ in the gradient's")
    wanted = [each for each in (0, 1) if needed[each]]
    if not wanted:
        raise Unsuited("only the bias's gradient is needed")
    adjoints = [ADJOINTS[form.direction][each] for each in wanted]
    launchers = [
        _launcher(convolve, fixes_sizes, *form._replace(direction=direction, shape=(input, weight)[each].shape))
        for each, (direction, _, _) in zip(wanted, adjoints, strict=True)
    ]
    # `ADJOINTS` counts (input, weight, gradient). One that no launch reads may be a mere shape, and is not copied.
    pairs = [((first + 1) % 3, (second + 1) % 3) for _, first, second in adjoints]
    arrange = _arranger(form, tensors, {index for pair in pairs for index in pair})

    def operands(tensors: Tensors) -> Sequence[Tensors]:
        ready = arrange(tensors) if arrange else tensors
        return [(ready[first], ready[second], None) for first, second in pairs]

    def result(tensors: Tensors, outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
        for_bias = bias_gradient(tensors[0], form, tensors[0].dtype) if needed[2] else None
        return outputs[0] if needed[0] else None, outputs[-1] if needed[1] else None, for_bias

    return Lowered(launchers, operands, result)


def _rearrangement(is_batched: bool, fixes_sizes: bool, *constants: Any) -> Lowered:
    launchers = [_launcher(rearrange, fixes_sizes, *constants)]
    if is_batched:
        return Lowered(launchers, lambda tensors: [tensors])
    return Lowered(launchers, lambda tensors: [(tensors[0][None],)], lambda _, outputs: outputs[0][0])


def _window(kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> list[Sizes]:
    if any(len(each) != 2 for each in (kernel_size, dilation, padding, stride)):
        raise Unsuited("its settings are not pairs")
    return window_of(2, kernel_size, stride, padding, dilation)


def im2col(tensors: Tensors, fixes_sizes: bool, *settings: Sizes) -> Lowered:
    (image,), window = tensors, _window(*settings)
    _check_alike(image)
    if image.dim() not in (3, 4):
        raise Unsuited("the image has neither three nor four axes")
    batch, channels, *sides = (1, *image.shape)[-4:]
    shape = batch, channels * math.prod(window[0]), math.prod(places(sides, *window))
    return _rearrangement(image.dim() == 4, fixes_sizes, "image_to_column", shape, *window)


def col2im(tensors: Tensors, fixes_sizes: bool, sides: Sizes, *settings: Sizes) -> Lowered:
    (columns,), window = tensors, _window(*settings)
    _check_alike(columns)
    if columns.dim() not in (2, 3) or len(sides) != 2 or min(sides) < 1:
        raise Unsuited("the columns or the image have other axes than a batch of 2-D images")
    (batch, rows, count), taps = (1, *columns.shape)[-3:], math.prod(window[0])
    if rows % taps or count != math.prod(places(sides, *window)):
        raise Unsuited("the columns' shape does not fit the image and the filter")
    return _rearrangement(columns.dim() == 3, fixes_sizes, "column_to_image", (batch, rows // taps, *sides), *window)


def _has_aligned_rows(matrix: Tensor) -> bool:
    """Whether it is row-major or column-major with a pitch of whole 16 bytes, as PyTorch demands."""
    (rows, cols), (row_stride, col_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    unit = 16 // matrix.element_size()
    if matrix.dim() == 3 and matrix.stride(0) % unit:
        return False
    if row_stride == 1 and col_stride >= max(rows, 1):
        return col_stride % unit == 0
    return col_stride == 1 and row_stride >= max(cols, 1) and row_stride % unit == 0


def grouped_mm(tensors: Tensors, _fixes_sizes: bool, out_dtype: torch.dtype | None) -> Lowered:
    """Its sizes always stay open, since they change with the routing."""
    a, b, ends, bias = tensors
    _check_alike(a, b)
    if a.dim() != 2 or b.dim() not in (2, 3) or ends is None:
        raise Unsuited("the kernels take groups that are ragged along the first operand's rows or columns")
    if bias is not None or out_dtype not in (None, a.dtype):
        raise Unsuited("it has a bias, or another type for its result")
    has_an_end_for_each_group = ends.dim() == 1 and (b.dim() == 2 or len(b) == len(ends))
    if ends.dtype is not torch.int32 or not has_an_end_for_each_group or a.shape[1] != b.shape[-2]:
        raise Unsuited("its shapes or offsets do not go together")
    if not (_has_aligned_rows(a) and _has_aligned_rows(b)) or b.shape[-1] * b.element_size() % 16:
        raise Unsuited("its rows are not whole multiples of 16 bytes")
    return Lowered([_launcher(multiply_groups, False, a.dtype)], lambda given: [(given[0], given[1], None, given[2])])


class AtenOperator(NamedTuple):
    name: str
    """As a report shows it."""
    tensors: int
    """How many of its first arguments are tensors or None."""
    lower: Callable[..., Lowered]


OPERATORS = {
    # `convolution` calls this one, and a graph that `torch.jit.trace` made calls it directly.
    "_convolution": AtenOperator("convolution", 3, convolution),
    "convolution_backward": AtenOperator("convolution_backward", 3, convolution_backward),
    "im2col": AtenOperator("unfold", 1, im2col),
    "col2im": AtenOperator("fold", 1, col2im),
    "_grouped_mm": AtenOperator("grouped_mm", 4, grouped_mm),
}
