"""Binds a norm."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from ckbuilder.binding.arguments import Argument, Arguments, Bound, Given, keyword_names, operand_names
from ckbuilder.binding.stand_ins import USUALLY_NUMBERS
from ckbuilder.binding.storage import Storage, check_element, first_out, image_storage, one_array, operand
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.dynamic import open_size
from ckbuilder.index.tensors import ElementwiseOp, Operand, Scalar, Tensor
from ckbuilder.index.work import Normalization
from ckbuilder.problem import NormalizationDescriptor
from ckbuilder.problem.derivative import derivative
from ckbuilder.problem.expression import Name

_USUALLY_VECTORS = ("weight", "bias", "gamma", "beta")
_REALS = (Element.FP64, Element.FP32, Element.FP16, Element.BF16)


def _pixel_axes(problem: NormalizationDescriptor) -> str:
    return "dhw"[-problem.layout.rank :]


def _statistics_storage(problem: NormalizationDescriptor) -> Storage:
    by_pixel = ("n", *_pixel_axes(problem)), "N, and then the image"
    axes, label = {
        "batch": (("gc",), "channels"),
        "instance": (("n", "gc"), "N, channels"),
        "group": (("n", "g"), "N, groups"),
    }.get(problem.kind, by_pixel)
    return Storage(axes, label, "gc")


def _declared(problem: NormalizationDescriptor, groups: int) -> dict[str, int]:
    if problem.channels and problem.channels % groups:
        raise ArgumentError(f"x has {groups} groups, which do not divide {problem.channels} declared channels")
    extents = {"n": problem.batch, "g": groups, "c": problem.channels and problem.channels // groups}
    extents |= zip(_pixel_axes(problem), problem.input_size or (), strict=False)
    return {axis: extent for axis, extent in extents.items() if extent is not None}


def _measure(problem: NormalizationDescriptor, storage: Storage, x: Given) -> dict[str, int]:
    """Every extent, from the slowest axis of a channels-last image."""
    storage.check_rank(x)
    pixels = _pixel_axes(problem)
    groups = problem.groups or (int(x.shape[storage.axes.index("g")]) if "g" in storage.axes else 1)
    if not all(size for size, axis in zip(x.shape, storage.axes, strict=True) if axis != "n"):
        raise ArgumentError(f"x: only the batch can be empty; got shape {x.shape} ({storage.label})")
    extents = _declared(problem, groups)
    storage.infer(x, extents, f"nc{pixels}", f"n{pixels}")
    storage.check(x, extents)
    return {axis: extents[axis] for axis in f"n{pixels}gc"}


def stand_ins(problem: NormalizationDescriptor, fp8: Element) -> tuple[Arguments, bool]:
    """Dense arrays of the declared sizes, and whether those are all of them. What the epilogue names is a guess."""
    element, result = problem.dtype.element(fp8), problem.result_dtype.element(fp8)
    declared = _declared(problem, problem.groups or 1)
    side = (4096, 32, 16)[problem.layout.rank - 1]
    extents = {"n": open_size(32, "n"), "c": 64} | dict.fromkeys(_pixel_axes(problem), side) | declared
    image, slots, scalars = image_storage(problem.layout.value, "c"), count(), count()

    def made(name: str, storage: Storage, element: Element) -> Given:
        return Given.dense(name, tuple(map(int, storage.shape(extents))), element, next(slots))

    forms = {"x": (image, element), "dy": (image, result)}
    statistics = _statistics_storage(problem), element.real
    operands = tuple(made(name, *forms.get(name, statistics)) for name in operand_names(problem))
    named: dict[str, Argument] = {}
    for name in keyword_names(problem):
        if name in _USUALLY_VECTORS:
            named[name] = made(name, Storage(("gc",), "channels", "gc"), element)
        elif name in USUALLY_NUMBERS and name not in problem.gradients:
            named[name] = Scalar(next(scalars), is_integer=False, is_fp64=element is Element.FP64)
        else:
            named[name] = made(name, image, element)
    return Arguments(operands, named, next(slots)), extents.keys() == declared.keys()


def _statistic(given: Given, storage: Storage, extents: Mapping[str, int]) -> Tensor:
    if given.element not in _REALS:
        raise ArgumentError(
            f"{given.name}: expected float32 or another float of 16 bits or more; got {given.element.value}"
        )
    storage.check(given, extents)
    return storage.tensor(given, extents)


def _gradient_storage(argument: Argument, name: str, image: Storage, extents: Mapping[str, int]) -> Storage:
    """A gradient has its argument's shape. The empty string stands for an axis of one element."""
    if isinstance(argument, Given) and argument.element in _REALS:
        channels = Storage(tuple(axis if set(axis) <= set("gc") else "" for axis in image.axes), image.label, "gc")
        for storage in (Storage(("gc",), "channels", "gc"), channels, image):
            if argument.shape == storage.shape(extents):
                return storage
    got = f"{argument.element.value} of shape {argument.shape}" if isinstance(argument, Given) else "a number"
    raise ArgumentError(
        f"{name}: a gradient needs floats, one for each channel or one for each element of x; got {got}"
    )


def bind_normalization(problem: NormalizationDescriptor, fp8: Element, arguments: Arguments | None) -> Bound:
    is_declared = True
    if arguments is None:
        arguments, is_declared = stand_ins(problem, fp8)
    element, y_element = problem.dtype.element(fp8), problem.result_dtype.element(fp8)
    given = {name: one_array(each, name) for name, each in zip(operand_names(problem), arguments.operands, strict=True)}
    image, statistics = image_storage(problem.layout.value, "c"), _statistics_storage(problem)
    check_element(given["x"], element, "the problem's dtype")
    extents, named = _measure(problem, image, given["x"]), arguments.named

    results = {"y": (image, y_element)} if problem.direction == "forward" else {"dx": (image, element)}
    if "mean" not in given:
        results |= dict.fromkeys(("mean", "variance"), (statistics, element.real))
    for name in problem.gradients:
        storage = _gradient_storage(named[name], name, image, extents)
        results[f"the gradient of {name}"] = storage, one_array(named[name], name).element
    first_out(arguments, list(results))
    outs = [storage.result(arguments, i, extents, own) for i, (storage, own) in enumerate(results.values())]
    if not extents["n"] and any(math.prod(out.shape) for out in outs):
        raise ArgumentError("x: a channel's mean or gradient needs at least one image; got an empty batch")
    given |= zip(results, outs, strict=True)

    y = given.get("y") or given["dy"]
    check_element(y, y_element, "the problem's out_dtype")
    image.check(y, extents)
    with_epilogue = operand(
        problem,
        "acc",
        image.tensor(y, extents),
        named,
        lambda name: image.broadcast(one_array(named[name], name), extents),
    )
    mean, variance = (_statistic(given[name], statistics, extents) for name in ("mean", "variance"))
    signature, x = arguments.signature_with(len(outs)), image.tensor(given["x"], extents)
    work = Normalization(problem, signature, extents, "".join(statistics.axes), x, with_epilogue, mean, variance)
    if problem.direction == "backward":
        storages = [storage for storage, _ in results.values()]
        dx, *gradients = (storage.tensor(out, extents) for storage, out in zip(storages, outs, strict=True))
        work = _with_gradients(work, dx, dict(zip(problem.gradients, gradients, strict=True)))
    further = tuple(out.element for out in outs[1:])
    return Bound(work, [out.shape for out in outs], outs[0].element, is_declared=is_declared, further=further)


def _with_gradients(work: Normalization, dx: Tensor, gradients: Mapping[str, Tensor]) -> Normalization:
    vectors = {name: tensor for name, tensor in gradients.items() if "n" not in tensor.strides}
    arrays = {name: tensor for name, tensor in gradients.items() if name not in vectors}
    op = work.y.op or ElementwiseOp(Name("acc"), {})
    op = replace(op, derivatives=tuple(derivative(op.tree, name) for name in ("acc", *vectors, *arrays)))
    dy = Operand(work.y.tensor, op)
    return replace(work, y=dy, dx=dx, vector_gradients=(*vectors.values(),), array_gradients=(*arrays.values(),))
