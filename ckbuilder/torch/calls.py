"""From an operator's tensors and constants to an instance and the arguments of its `run`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ckbuilder.backends import current_device, start_kernels
from ckbuilder.backends import torch_private as private
from ckbuilder.instance import Instance
from ckbuilder.problem import Direction, Implementation, Problem, parse_problem
from ckbuilder.problem.expression import parse_expression
from ckbuilder.selection import Choice
from ckbuilder.targets import HOST

Sizes: TypeAlias = Sequence[int]
Tensors: TypeAlias = Sequence[Any]
"""An operator's, in the order in which its instance counts them. An absent bias is None."""
Request: TypeAlias = tuple[Instance, tuple[Tensor, ...], dict[str, Tensor]]
"""An instance, its operands, and its keywords apart from `out`."""
Visitor: TypeAlias = Callable[[Request, Any], None]
"""In a rehearsal, it is shown each request with its result, or with None if the instance allocates that."""

VISITOR: ContextVar[Visitor | None] = ContextVar("visitor", default=None)

LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}
_FOLDED = Implementation(fold_upsample=True)
_MAX_INSTANCES = 4096
_MAX_FIXED_SIZES = 4
"""A layer that meets more sizes than this leaves the others open."""

_fixed: WeakKeyDictionary[Instance, dict[tuple[int, ...], Instance]] = WeakKeyDictionary()


class Form(NamedTuple):
    """A convolution's constants, in the order of its operator's arguments."""

    direction: str
    shape: Sizes
    """The result's."""
    stride: Sizes
    padding: Sizes
    """Before and after, axis by axis."""
    dilation: Sizes
    groups: int
    channels_last: bool
    out_dtype: torch.dtype | None = None


@lru_cache(maxsize=_MAX_INSTANCES)
def build(device: torch.device, tf32: bool, **fields: Any) -> Instance:
    if tf32:
        with torch.cuda.device(device):  # The setting permits TF32, but the GPU may have none.
            if any(instruction.tf32 for instruction in current_device().target.matrix):
                fields["implementation"] = fields.get("implementation", Implementation()).model_copy(
                    update={"tf32": True}
                )
    # The builder would first select for typical sizes, which takes as long again as selecting for the real ones.
    return Instance(parse_problem(fields), None if device.type == "cuda" else HOST, None)


def _window(filter_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> dict[str, Any]:
    """Batch and image stay open, so a new size needs no new kernel."""
    return {
        "layout": LAYOUTS[len(stride)],
        "filter_size": tuple(filter_size),
        "stride": tuple(stride),
        "padding": tuple(zip(padding[::2], padding[1::2], strict=True)),
        "dilation": tuple(dilation),
    }


def _convolution(a: Tensor, b: Tensor, form: Form, epilogue: str | None, **fields: Any) -> Instance:
    weight = form.shape if form.direction == "backward_weight" else b.shape
    return build(
        a.device,
        weight[1] > 1 and permits_tf32(a)[0],  # Asking for TF32 would rule out the depthwise kernels.
        **_window(weight[2:], form.stride, form.padding, form.dilation),
        direction=form.direction,
        dtype=a.dtype,
        out_dtype=None if form.out_dtype is a.dtype else form.out_dtype,
        groups=form.groups,
        in_channels=weight[1] * form.groups,
        out_channels=weight[0],
        epilogue=epilogue,
        **fields,
    )


def convolve(tensors: Tensors, *form: Any) -> Request:
    a, b, bias = tensors
    if bias is None:
        return _convolution(a, b, Form(*form), None), (a, b), {}
    return _convolution(a, b, Form(*form), "acc + bias"), (a, b), {"bias": bias}


def with_rank(array: Tensor, rank: int) -> Tensor:
    """An epilogue takes vectors, and arrays of the result's rank. A column of channels lacks the batch's axis."""
    return array if array.dim() in (1, rank) else array[None]


def named_arrays(epilogue: str, arrays: Tensors, rank: int) -> dict[str, Tensor]:
    """The arrays come in the order in which their names first appear."""
    names = parse_expression(epilogue, "acc").names
    return {name: with_rank(array, rank) for name, array in zip(names, arrays, strict=True)}


def convolve_fused(tensors: Tensors, epilogue: str, *constants: Any, **fields: Any) -> Request:
    """The form's constants may be followed by a padding mode and the factors of upsampling."""
    x, weight, *arrays = tensors
    form, (mode, upsample) = Form("forward", *constants[:6]), constants[6:] or (None, None)
    if upsample:
        fields |= {"padding_mode": mode, "upsample": tuple(upsample)}
        if max(upsample) > 1:
            fields["implementation"] = _FOLDED
    return _convolution(x, weight, form, epilogue, **fields), (x, weight), named_arrays(epilogue, arrays, x.dim())


def convolve_gradient(tensors: Tensors, epilogue: str, *form: Any) -> Request:
    dy, weight, *arrays = tensors
    instance = _convolution(dy, weight, Form("backward_data", *form), epilogue)
    return instance, (dy, weight), named_arrays(epilogue, arrays, dy.dim())


def rearrange(tensors: Tensors, op: str, shape: Sizes, *window: Sizes) -> Request:
    (source,) = tensors
    return build(source.device, False, **_window(*window), op=op, dtype=source.dtype), (source,), {}


def multiply_groups(tensors: Tensors, out_dtype: torch.dtype) -> Request:
    a, b, bias, ends = tensors
    fields = {"dtype": a.dtype, "out_dtype": out_dtype, "epilogue": None if bias is None else "acc + bias"}
    instance = build(a.device, permits_tf32(a)[1], op="grouped_gemm", layout="RRR", **fields)
    return instance, (a, b), {"offsets": ends} if bias is None else {"offsets": ends, "bias": bias}


def image_shape(problem: Problem, operands: Tensors, out: Tensor) -> torch.Size:
    """The shape of the array that the filter slides over in the forward direction."""
    makes_image = problem.op == "column_to_image" or getattr(problem, "direction", None) is Direction.BACKWARD_DATA
    shape: torch.Size = (out if makes_image else operands[0]).shape
    return shape


def with_fixed_sizes(request: Request, out: Tensor) -> Request:
    """The request with its batch and image compiled in, unless it has a winner that was tuned with open sizes."""
    instance, operands, named = request
    if instance.problem.op == "grouped_gemm":
        return request
    batch, _, *image = image_shape(instance.problem, operands, out)
    known, sizes = _fixed.setdefault(instance, {}), (batch, *image)
    has_room = len(known) < _MAX_FIXED_SIZES and all(sizes)
    if sizes not in known and has_room and not instance._has_winner(operands, out, named):
        problem = instance.problem.model_copy(update={"batch": batch, "input_size": image})
        known[sizes] = Instance(problem, instance._target, None)
    return known.get(sizes, instance), operands, named


@contextmanager
def rehearsing(visit: Visitor) -> Iterator[None]:
    """Meanwhile, this thread's calls that our kernels would take only show `visit` their requests, and give zeros."""
    token = VISITOR.set(visit)
    try:
        yield
    finally:
        VISITOR.reset(token)


def run(instance: Instance, *operands: Tensor, out: Tensor | None = None, **named: Tensor) -> Any:
    """`Instance.run`, for the operators that make several calls or write several tensors. It heeds a rehearsal."""
    visit = VISITOR.get()
    if visit is None:
        return instance.run(*operands, out=out, **named)
    visit((instance, operands, named), out)
    results = [out] if out is not None else [each() for each in instance._prepare(operands, out, named)[0].allocators]
    for written in (*results, *(named[name] for name in instance._reader.written)):
        written.zero_()
    return results[0] if len(results) == 1 else tuple(results)


def start_compiling(request: Request, out: Tensor | None) -> Choice:
    """Plans the call, which its instance then keeps for the real one, and starts its kernels in the background."""
    instance, operands, named = request
    choice = instance._prepare(operands, out, named)[0].choice
    start_kernels(choice.kernels, choice.target)
    return choice


def permits_tf32(tensor: Tensor) -> tuple[bool, bool]:
    """Whether PyTorch's settings allow TF32 in convolutions, and in matrix products.

    `allow_tf32` sets the same flags, but may raise when it is read.
    """
    if tensor.dtype is not torch.float32 or not tensor.is_cuda:
        return False, False
    precision = private.fp32_precision
    in_convolutions = precision("cuda", "conv") == "tf32"
    if torch.version.hip:
        # The convolutions' flag is on by default for cuDNN's sake, while stock PyTorch on ROCm computes in true fp32.
        # The flag for the whole back end is off by default, so it shows that the user asked.
        in_convolutions = in_convolutions and precision("cuda", "all") == "tf32"
    return in_convolutions, precision("cuda", "matmul") == "tf32"
