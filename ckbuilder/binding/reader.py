"""Reads the values that a caller passes: quickly at every call, and thoroughly for each new signature.

A call's signature is all that selects its kernels: the shapes, strides, types, devices and alignments of its arrays,
and the types of its numbers. Addresses and the numbers' values are not part of it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ckbuilder.backends import LIBRARIES, Device, Library, library_of
from ckbuilder.binding.arguments import (
    Argument,
    Arguments,
    Given,
    expression_names,
    keyword_names,
    operand_names,
    written_names,
)
from ckbuilder.errors import ArgumentError
from ckbuilder.index.tensors import Scalar
from ckbuilder.limits import MAX_GROUPS
from ckbuilder.problem import DataType, Problem
from ckbuilder.problem.spelling import quote, suggest

_OWN_KEYWORDS = {"grouped_gemm": ("offsets",), "column_to_image": ("accumulate",)}
_INDICES = {"top_k_index": "int32 or int64", "positions": "int32", "rows": "int32"}
_FP32_OVERFLOW = 2.0**128 - 2.0**103
"""The smallest magnitude that rounds to infinity in fp32."""
_FP64_OVERFLOW = 2**1024 - 2**970


class Reader:
    """Arrays and numbers get their slots in this order: the operands, the expressions' names, `offsets` and `out`."""

    def __init__(self, problem: Problem) -> None:
        self.operands, self.names = operand_names(problem), keyword_names(problem)
        self.written = written_names(problem)
        self._own = _OWN_KEYWORDS.get(problem.op, ())
        self._keeps_integers = problem.dtype in (DataType.INT8, DataType.UINT8)
        self._is_fp64 = problem.dtype is DataType.FP64
        self._overflow: float = _FP64_OVERFLOW if self._is_fp64 else _FP32_OVERFLOW
        self._dtypes = f"{problem.dtype} (the problem's dtype)", f"{problem.result_dtype} (the problem's out_dtype)"
        self._wanted = dict.fromkeys(self.operands, self._dtypes[0]) | _INDICES
        self._of_expressions = expression_names(problem)

    def read(
        self, operands: tuple[Any, ...], out: Any, named: dict[str, Any]
    ) -> tuple[tuple[Hashable, ...], list[int], list[float]]:
        """The call's signature, addresses and numbers. Equal signatures get the same answer from `describe`."""
        values = [*operands]
        signature: list[Hashable] = [len(values), out is None]
        if named or self.names:
            signature.append(self._append_keywords(values, named))
        if out is not None:
            values.append(out)
        addresses: list[int] = []
        numbers: list[float] = []
        for value in values:
            library = LIBRARIES.get(type(value))
            if library is not None:
                address, key = library.inspect(value)
                addresses.append(address)
                signature.append(key)
            elif type(value) is float and abs(value) < self._overflow:
                numbers.append(value)
                signature.append(float)
            else:
                signature += self._read_other(value, addresses, numbers)
        return tuple(signature), addresses, numbers

    def _append_keywords(self, values: list[Any], named: dict[str, Any]) -> bool:
        """Appends the keywords' values in slot order, and returns the value of `accumulate`."""
        try:
            for name in self.names:
                values.append(named[name])
        except KeyError:
            self._check_keywords(named)
        if len(named) == len(self.names):
            return False
        if len(named) > len(self.names) + 1 or not self._own or self._own[0] not in named:
            self._check_keywords(named)
        if (offsets := named.get("offsets")) is not None:
            values.append(offsets)
        accumulate = named.get("accumulate", False)
        if not isinstance(accumulate, (bool, np.bool_)):
            raise ArgumentError(f"accumulate: expected True or False; got {type(accumulate).__name__}")
        return bool(accumulate)

    def _check_keywords(self, named: dict[str, Any]) -> None:
        for name in named:
            if name in self.operands and name not in self.names:
                raise ArgumentError(f"{name}: operands are positional, as in run({', '.join(self.operands)})")
            if name not in self.names and name not in self._own:
                known = (*self.names, *self._own, "out", "stream", "workspace")
                raise ArgumentError(f"{quote(name)} is not a keyword of this problem; {suggest(name, known)}")
        for name in self.names:
            if name not in named:
                why = "expressions name it" if name in self._of_expressions else "fields call for it"
                raise ArgumentError(f"{name}: the problem's {why}, and it was not passed. Pass {name}=")

    def _read_other(self, value: Any, addresses: list[int], numbers: list[float]) -> list[Hashable]:
        """Reads any other number, a list, or an array of a new type. A value that `describe` will refuse gives None."""
        if _is_number(value):
            if self._is_integer(value):
                numbers.append(int(value))
                return [int if _fits_int32(value) else None]
            number = value if isinstance(value, int) else float(value)
            numbers.append(math.inf * (1 if number > 0 else -1) if abs(number) >= self._overflow else float(number))
            return [float]
        is_list = isinstance(value, (list, tuple))
        if is_list and len(value) > MAX_GROUPS:
            return [None]
        signature: list[Hashable] = [list, len(value)] if is_list else []
        for array in value if is_list else (value,):
            library = LIBRARIES.get(type(array))
            if library is None:
                try:
                    library = library_of(array, "")
                except ArgumentError:
                    return [None]
            address, key = library.inspect(array)
            addresses.append(address)
            signature.append(key)
        return signature

    def map_arrays(
        self, convert: Callable[[Any, str], Any], operands: tuple[Any, ...], out: Any, named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], Any, dict[str, Any]]:
        """The arguments, with `convert(value, name)` in place of each that may be an array. It checks nothing."""

        def convert_each(value: Any, name: str) -> Any:
            if not isinstance(value, list | tuple):
                return convert(value, name)
            if len(value) > MAX_GROUPS:
                return value
            converted = [convert(each, f"{name}[{group}]") for group, each in enumerate(value)]
            return converted if isinstance(value, list) else tuple(converted)

        operands = (*map(convert_each, operands, self.operands), *operands[len(self.operands) :])
        keywords = {name: convert_each(named[name], name) for name in (*self.names, "offsets") if name in named}
        return operands, convert_each(out, "out"), named | keywords

    def _is_integer(self, number: Any) -> bool:
        return self._keeps_integers and isinstance(number, (int, np.integer))

    def describe(self, operands: Sequence[Any], out: Any, named: dict[str, Any]) -> tuple[Arguments, Library, Device]:
        """Checks the arguments, whose keywords `read` has accepted. Also gives the results' library and device."""
        if len(operands) != len(self.operands):
            raise ArgumentError(f"expected the operands ({', '.join(self.operands)}); got {len(operands)} of them")
        accumulate = bool(named.get("accumulate"))
        if accumulate and out is None:
            raise ArgumentError("accumulate: expected out=, the array to add into; got none")
        arrays, scalars = _Arrays(), 0
        described = tuple(
            arrays.add(x, name, self._wanted[name]) for name, x in zip(self.operands, operands, strict=True)
        )
        keywords: dict[str, Argument] = {}
        for name in self.names:
            if not _is_number(value := named[name]):
                wanted = "" if name in self._of_expressions else _INDICES.get(name, "")
                keywords[name] = arrays.add(value, name, wanted, is_written=name in self.written)
                continue
            if self._is_integer(value) and not _fits_int32(value):
                raise ArgumentError(f"{name}: expected an integer that fits int32. Pass a float for fp32 arithmetic")
            keywords[name] = Scalar(scalars, self._is_integer(value), self._is_fp64)
            scalars += 1
        offsets = None if named.get("offsets") is None else arrays.add(named["offsets"], "offsets", "int32")
        result_slot = arrays.count
        result = None if out is None else arrays.add(out, "out", self._dtypes[1], is_written=True)
        assert arrays.first is not None
        return Arguments(described, keywords, result_slot, offsets, result, accumulate), *arrays.first[1:]


def split_signature(signature: tuple[Any, ...]) -> tuple[Hashable, list[int]] | None:
    """A signature without its sizes, and those as `Arguments.sizes` has them.

    None if a stride is no whole number of elements, which only `describe` can judge.
    """
    kind: list[Hashable] = []
    sizes: list[int] = []
    for part in signature:
        if type(part) is not tuple:
            kind.append(part)
            continue
        shape, strides, stride_unit, description = part
        if stride_unit != 1:
            if math.gcd(*strides) % stride_unit:
                return None
            strides = [stride // stride_unit for stride in strides]
        kind += len(shape), description
        sizes += shape
        sizes += strides
    return tuple(kind), sizes


class _Arrays:
    """Gives a call's arrays their slots, and checks that they are all on one device."""

    def __init__(self) -> None:
        self.count = 0
        self.first: tuple[str, Library, Device] | None = None

    def add(self, value: Any, name: str, wanted: str = "", is_written: bool = False) -> Given | list[Given]:
        """`wanted` names the required element type for error messages, if there is only one."""
        if not isinstance(value, list | tuple):
            return self._add_one(value, name, wanted, is_written)
        if value and _is_number(value[0]):
            raise ArgumentError(f"{name}: expected an array; got a {type(value).__name__} of numbers")
        if not 1 <= len(value) <= MAX_GROUPS:
            raise ArgumentError(
                f"{name}: expected an array, or one for each of 1 to {MAX_GROUPS} groups; got {len(value)}"
            )
        return [self._add_one(each, f"{name}[{group}]", wanted, is_written) for group, each in enumerate(value)]

    def _add_one(self, value: Any, name: str, wanted: str, is_written: bool) -> Given:
        library = library_of(value, name)
        array, address = library.describe(value, name, wanted), library.address(value) | 16
        self.first = first_name, _, device = self.first or (name, library.for_results(array.device), array.device)
        if array.device is not device:
            raise ArgumentError(f"{name}: expected an array on {device}, as {first_name} is; got one on {array.device}")
        if is_written and not array.writable:
            raise ArgumentError(f"{name}: expected a writable array; got a read-only one")
        alignment = address & -address if all(array.shape) else 16
        self.count += 1
        given = Given(name, array.shape, array.strides, array.element, self.count - 1, alignment)
        given.check_limit()
        return given


def _is_number(value: Any) -> bool:
    if isinstance(value, np.generic):  # ml_dtypes' scalars are of no kind that NumPy knows.
        return isinstance(value.item(), (int, float, np.floating)) and value.dtype.kind not in "mM"
    return isinstance(value, (int, float))


def _fits_int32(number: Any) -> bool:
    return -(2**31) <= int(number) < 2**31
