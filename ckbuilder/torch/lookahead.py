"""Starts compiling a convolution's backward kernels when its forward pass is first seen."""

from collections.abc import Hashable
from contextlib import suppress
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ckbuilder.bounded import put_bounded
from ckbuilder.errors import CkBuilderError
from ckbuilder.torch.calls import Form, Tensors, start_compiling
from ckbuilder.torch.kinds import Run
from ckbuilder.torch.operators import adjoints_of, convolve, memory_format

_MAX_LAYERS = 4096
_started: dict[Hashable, None] = {}


def _starter(*form: Any) -> Run:
    """The operator, but it only starts its kernels compiling, and leaves its result uninitialised."""

    def start(tensors: Tensors) -> Tensor:
        request, out = convolve.rehearse(tensors, form)
        start_compiling(request, out)
        result: Tensor = out
        return result

    return start


def start_training_kernels(tensors: Tensors, form: Form, dtype: torch.dtype, with_forward: bool) -> None:
    """For (the staged input, the weight, the bias). A layer is looked at once, since new sizes share its kernels."""
    input, weight, bias = tensors
    needed = input.requires_grad, weight.requires_grad
    layer = needed, input.device, dtype, weight.dtype, weight.shape, form._replace(shape=())
    if layer in _started:
        return
    put_bounded(_started, layer, None, _MAX_LAYERS)
    # A failure is left to the pass that needs the kernel, which may never come.
    with suppress(CkBuilderError, torch.OutOfMemoryError):
        staged = torch.empty_like(weight, dtype=dtype, memory_format=memory_format(form))
        forward = input, staged, bias
        operands = input, staged, _starter(*form)(forward) if with_forward else convolve.empty(forward, *form)
        adjoints = adjoints_of(operands, _starter, form, weight.dtype)
        for start, first, second in compress(adjoints, needed):
            start((operands[first], operands[second], None))
