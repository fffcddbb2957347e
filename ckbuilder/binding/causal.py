"""Binds a causal convolution."""

from collections.abc import Mapping

from ckbuilder.binding.arguments import Arguments, Bound, Given, operand_names
from ckbuilder.binding.storage import Storage, check_element, one_array
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.causal import CausalConvolution
from ckbuilder.index.tensors import Scalar
from ckbuilder.problem import CausalConvDescriptor
from ckbuilder.problem.causal import INDEX_ARRAYS, STATE_ARRAYS, unfit_filter

_REAL = (Element.FP32, Element.FP16, Element.BF16)
_TYPICAL = {"n": 8, "g": 2048, "w": 4096, "x": 4}
_LABELS = {"n": "N", "m": "N", "g": "C", "w": "W", "x": "taps", "s": "state"}
_AXES = {
    **dict.fromkeys(("w", "dweight"), "gx"),
    **dict.fromkeys(("bias", "dbias"), "g"),
    **dict.fromkeys(("cache_seqlens", "slots"), "n"),
    "seq_idx": "nw",
}


def _storage(problem: CausalConvDescriptor, name: str) -> Storage:
    rows, positions = "ms" if name in STATE_ARRAYS else "nw"
    axes = _AXES.get(name) or rows + (f"g{positions}" if problem.layout.channels_first else f"{positions}g")
    labels = _LABELS | {"m": "slots"} if "slots" in problem.arrays else _LABELS
    return Storage(tuple(axes), ", ".join(labels[axis] for axis in axes), "g")


def _declared(problem: CausalConvDescriptor) -> dict[str, int]:
    sizes = problem.batch, problem.channels, problem.input_size, problem.filter_size, problem.state_size
    return {axis: size for axis, size in zip("ngwxs", sizes, strict=True) if size is not None}


def causal_stand_ins(problem: CausalConvDescriptor, element: Element) -> Arguments:
    """Dense arrays of the declared sizes, or else of typical ones. A state has a row for each sequence."""
    extents = _TYPICAL | ({"w": 1} if "conv_state" in problem.arrays else {}) | _declared(problem)
    extents = {"m": extents["n"], "s": extents["x"] - 1} | extents
    operands = operand_names(problem)
    made = {
        name: _storage(problem, name).dense(name, extents, Element.INT32 if name in INDEX_ARRAYS else element, slot)
        for slot, name in enumerate((*operands, *problem.arrays, "out"))
    }
    named = {name: made[name] for name in problem.arrays}
    return Arguments(tuple(made[name] for name in operands), named, made["out"].slot, out=made["out"])


def _checked_arrays(problem: CausalConvDescriptor, element: Element, arguments: Arguments) -> dict[str, Given]:
    """Weights, biases and states may have another type than the activations, as they do under autocast."""
    given = dict(zip(operand_names(problem), arguments.operands, strict=True)) | dict(arguments.named)
    arrays = {}
    for name, argument in (given if arguments.out is None else given | {"out": arguments.out}).items():
        if isinstance(argument, Scalar):
            raise ArgumentError(f"{name}: expected an array; got a number")
        array = arrays[name] = one_array(argument, name)
        if name in ("x", "dy", "out"):
            check_element(array, element, "the problem's dtype")
        elif name in INDEX_ARRAYS:
            check_element(array, Element.INT32, "indices")
        elif array.element not in _REAL:
            raise ArgumentError(f"{name}: expected float32, float16 or bfloat16; got {array.element.value}")
        _storage(problem, name).check_rank(array)
    return arrays


def _measure(problem: CausalConvDescriptor, arrays: Mapping[str, Given]) -> dict[str, int]:
    """Every extent: the declared ones, and the rest from the arrays."""
    extents = _declared(problem)
    for name in ("x", "w"):
        _storage(problem, name).infer(arrays[name], extents, "ngwx", "nw")
    if not (extents["g"] and extents["w"]):
        raise ArgumentError(f"x: only the batch can be empty; got shape {arrays['x'].shape}")
    if extents["w"] == 1:  # Decoding gets kernels of its own, in which no stride depends on the length.
        extents["w"] = 1
    if "slots" not in arrays:
        extents["m"] = extents["n"]
    if "conv_state" in arrays:
        _storage(problem, "conv_state").infer(arrays["conv_state"], extents, "ms", "m")
    if reason := unfit_filter(extents["x"], extents.setdefault("s", extents["x"] - 1)):
        raise ArgumentError(f"w: {reason}")
    for name, array in arrays.items():
        _storage(problem, name).check(array, extents)
    return extents


def bind_causal(problem: CausalConvDescriptor, element: Element, arguments: Arguments | None) -> Bound:
    is_declared = arguments is not None or _declared(problem).keys() >= set("ngwx")
    arguments = arguments or causal_stand_ins(problem, element)
    arrays = _checked_arrays(problem, element, arguments)
    extents = _measure(problem, arrays)
    if "out" not in arrays:
        arrays["out"] = _storage(problem, "out").dense("out", extents, element, arguments.result_slot)
    tensors = {name: _storage(problem, name).tensor(array, extents) for name, array in arrays.items()}
    # An empty batch still has to write these gradients, which are zeros.
    reduced = tuple(arrays[name].shape for name in ("dweight", "dbias") if name in arrays)
    work = CausalConvolution(problem, arguments.signature, extents, tensors)
    return Bound(work, [arrays["out"].shape], element, is_declared=is_declared, written_shapes=reduced)
