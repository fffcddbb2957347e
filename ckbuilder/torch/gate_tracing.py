"""Reads a model's gating function as a gate's expression, by watching it run on a few numbers.

Model families differ in their activations, clamps and layouts, and write those as code, so no list of them is kept.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ckbuilder.errors import ArgumentError
from ckbuilder.problem.gates import parse_gate

# The input holds its own column numbers, so a part of it shows which columns it has.
_COLUMNS = 4
_PARTS = {
    (0, 1): ("gate", "halves"),
    (2, 3): ("up", "halves"),
    (0, 2): ("gate", "interleaved"),
    (1, 3): ("up", "interleaved"),
}
_SPLITS = ("chunk", "split", "getitem", "narrow")
_COPIES = ("float", "to", "type_as", "contiguous")
_UNARY = ("silu", "sigmoid", "tanh", "relu")
_BINARY = {"add": "({} + {})", "sub": "({} - {})", "rsub": "({1} - {0})", "mul": "({} * {})", "div": "({} / {})"}


class _Tracer(TorchFunctionMode):
    def __init__(self, whole: Tensor) -> None:
        super().__init__()
        self.layouts: set[str] = set()
        # Each tensor is kept with its text, so that no other can take its id. The whole input has no text.
        self._known: dict[int, tuple[Tensor, str]] = {id(whole): (whole, "")}

    def text_of(self, value: Any) -> str:
        if isinstance(value, Real):
            return repr(float(value))
        if not self._known.get(id(value), (None, ""))[1]:
            raise ArgumentError("it computes with other tensors than its input's two halves")
        return self._known[id(value)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.strip("_")
        is_of_whole = bool(args) and self._known.get(id(args[0]), (None, None))[1] == ""
        for each in result if isinstance(result, tuple) else (result,):
            if not isinstance(each, Tensor):
                continue
            if is_of_whole and name in _COPIES:
                text = ""
            elif is_of_whole and name in _SPLITS and (part := _PARTS.get(tuple(each.flatten().tolist()))):
                text = part[0]
                self.layouts.add(part[1])
            else:
                text = self._call_text(name, *args, **kwargs or {})
            self._known[id(each)] = each, text
        return result

    def _call_text(self, name: str, *args: Any, **keywords: Any) -> str:
        keywords.pop("inplace", None)
        if name in _COPIES:
            return self.text_of(args[0])
        if name in _UNARY and not keywords:
            return f"{name}({self.text_of(args[0])})"
        if name == "gelu":
            return f"{'gelu_tanh' if keywords.get('approximate') == 'tanh' else 'gelu'}({self.text_of(args[0])})"
        if name in _BINARY and not keywords:
            return _BINARY[name].format(*map(self.text_of, args))
        if name == "square":
            return self._call_text("pow", args[0], 2)
        if name == "pow" and isinstance(args[1], int | float) and args[1] in (2, 3):
            return f"({' * '.join([self.text_of(args[0])] * int(args[1]))})"
        if name in ("clamp", "clip"):
            text, bounds = self.text_of(args[0]), dict(zip(("min", "max"), args[1:], strict=False)) | keywords
            for bound, function in (("min", "max"), ("max", "min")):
                if bounds.get(bound) is not None:
                    text = f"{function}({text}, {self.text_of(bounds[bound])})"
            return text
        raise ArgumentError(f"it calls {name}")


def trace_gate(apply_gate: Callable[[Tensor], Tensor]) -> tuple[str, str]:
    """The `gate` and the `gate_layout` that compute the same. Raises `ArgumentError` with the reason if none do."""
    whole = torch.arange(_COLUMNS, dtype=torch.float32, device="cpu")[None]
    with _Tracer(whole) as tracer:
        try:
            result = apply_gate(whole)
        except (RuntimeError, TypeError, IndexError, AttributeError) as error:
            raise ArgumentError(f"it fails on a small input: {error}") from None
    text = tracer.text_of(result)
    if len(tracer.layouts) != 1:
        raise ArgumentError("it mixes halves and interleaved columns")
    parse_gate(text)
    return text, tracer.layouts.pop()
