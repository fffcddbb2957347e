"""One kernel in the making: it turns values into C++, and collects those that must be passed at launch."""

import struct
from collections.abc import Mapping
from typing import Any

import jinja2

from ckbuilder.errors import UnsupportedProblem
from ckbuilder.folders import KERNEL_SOURCES
from ckbuilder.index.dynamic import Packed, maximum
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import Dynamic, Expr, Value, value_range
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

# Kernels run a tile's length past the end before they test an index.
_NARROW_INDEX = 2**31 - 2**20
_WIDE_INDEX = 2**62
_MAX_BLOCKS = 2**31 - 1

_TEMPLATE = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined).from_string(
    (KERNEL_SOURCES / "kernel.cpp.jinja").read_text(encoding="utf-8")
)


def literal(value: bool | int | str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{int(value)}ll" if isinstance(value, int) and not -(2**31) < value < 2**31 else str(value)


class Program:
    def __init__(self, signature: Signature, target: Target) -> None:
        self.signature, self.target = signature, target
        self.structs: list[str] = []
        self.macros: dict[str, str] = {}
        self._numbers: list[Dynamic] = []
        self._divisors: list[Dynamic] = []
        self._derived: dict[str, str] = {}
        self._wide_indices: list[int] = []
        self._has_wide_offsets = False

    def need_index(self, *values: Value) -> None:
        """`index_t` has to hold these."""
        ends = (end for value in values for end in value_range(value))
        self._wide_indices += (abs(end) for end in ends if not -_NARROW_INDEX < end < _NARROW_INDEX)

    def need_offset(self, span: int) -> None:
        self._has_wide_offsets |= span > 2**32

    def number(self, value: Value) -> str:
        """C++ for a value, which may use the parameters `p` and the tile `t`."""
        if isinstance(value, Dynamic):
            return f"p.n{_position(self._numbers, value)}"
        if not isinstance(value, Expr):
            return literal(value)
        if value.name in self._derived:
            return f"t.{value.name}"
        self.need_index(value, *value.operands)
        text = value.code
        if value.operands:
            left, right = self.number(value.operands[0]), value.operands[1]
            if value.code == "/":
                text = self.quotient(left, right)
            elif value.code == "%":
                text = f"({left} - {self.quotient(left, right)} * {self.number(right)})"
            else:
                text = f"({left} {value.code} {self.number(right)})"
        if value.name is None:
            return text
        self._derived[value.name] = text
        return f"t.{value.name}"

    def index(self, value: Value) -> str:
        """The same, for a value that is a row, a column or a coordinate."""
        self.need_index(value)
        return self.number(value)

    def quotient(self, dividend: str, divisor: Value) -> str:
        """A division that compiles to a multiplication."""
        self.need_index(divisor)
        if isinstance(divisor, Dynamic):
            return f"divide({dividend}, p.d{_position(self._divisors, divisor)})"
        if isinstance(divisor, Expr):
            *others, text = [self.quotient(dividend, choice) for choice in divisor.choices]
            for choice, other in zip(divisor.choices, others, strict=False):
                text = f"select({self.number(divisor)} == {literal(choice)}, {other}, {text})"
            return text
        return f"divide({dividend}, {literal(max(divisor, 1))})"

    def struct(
        self,
        name: str,
        *,
        types: Mapping[str, str] | None = None,
        constants: Mapping[str, bool | int] | None = None,
        sizes: Mapping[str, Value] | None = None,
        members: str = "",
    ) -> str:
        """Add a struct of aliases, constants, and functions that give launch-wide sizes."""
        lines = [f"using {alias} = {kind};" for alias, kind in (types or {}).items()]
        for key, value in (constants or {}).items():
            lines.append(f"static constexpr {'bool' if isinstance(value, bool) else 'int'} {key} = {literal(value)};")
        for key, size in (sizes or {}).items():
            lines.append(f"static DEVICE index_t {key}(const Parameters& p) {{ return {self.index(size)}; }}")
        body = "".join(f"  {line}\n" for line in lines + members.splitlines())
        self.structs.append(f"struct {name} {{\n{body}}};")
        return name

    def finish(
        self,
        entry: str,
        body: str,
        headers: list[str],
        blocks: int,
        *,
        min_occupancy: int = 1,
        maps: int = 0,
        **launch: Any,
    ) -> tuple[Kernel, Packed]:
        """The kernel that runs `body`, and the parameters that follow the signature's. Any tensor maps come last."""
        if any(index >= _WIDE_INDEX for index in self._wide_indices) or blocks > _MAX_BLOCKS:
            raise UnsupportedProblem(
                f"a launch takes fewer than 2**31 tiles and coordinates below 2**62; this one needs {blocks} tiles and "
                f"reaches {max(self._wide_indices, default='less than 2**31')}. Reduce the stride, dilation or padding"
            )
        bits = 64 if self._wide_indices else 32
        fields, parameters = self._parameters(bits, alignment=64 if maps else 8)
        source = _TEMPLATE.render(
            entry=entry,
            body=body,
            headers=headers,
            min_occupancy=min_occupancy,
            maps=maps,
            macros={
                "CK_THREADS": launch["threads"],
                "CK_WAVE": self.target.wave_size,
                "CK_SHARED_BYTES": launch["shared_bytes"],
                **({"CK_BUFFER_FLAGS": hex(self.target.buffer_flags)} if self.target.buffer_flags else {}),
                **({"CK_SHARED_BANKS": self.target.shared_banks} if self.target.shared_banks != 32 else {}),
                **({"CK_FLUSHES_SUBNORMALS": 1} if self.target.flushes_subnormals else {}),
                **({"CK_CLUSTER": launch["cluster"]} if self.target.on_host and "cluster" in launch else {}),
                **self.macros,
            },
            index_type="int" if bits == 32 else "long long",
            offset_type="unsigned long long" if self._has_wide_offsets else "unsigned",
            signature=self.signature,
            fields=fields,
            derived=self._derived,
            structs=self.structs,
        )
        return Kernel(entry, source, overlaps=self.target.has_dependent_launch, **launch), parameters

    def _parameters(self, index_bits: int, alignment: int) -> tuple[list[tuple[str, str, str]], Packed]:
        """The C++ type, name and meaning of each launch argument, and their values."""
        fields, layout = [], "<"
        numbers: list[int] = []
        for i, divisor in enumerate(self._divisors):  # `Divisor` in kernel_src/core/view.hpp explains these.
            value = maximum(divisor, 1)
            shift = (value - 1).bit_length()
            fields.append(("Divisor", f"d{i}", divisor.name))
            layout += "2I" if index_bits == 32 else "2Q"
            numbers += (((1 << shift) - value) << index_bits) // value + 1, shift
        # Those of 8 bytes go first, so that nothing needs padding.
        for i, number in sorted(enumerate(self._numbers), key=lambda item: _fits_int32(item[1])):
            is_narrow = _fits_int32(number)
            fields.append(("int" if is_narrow else "i64", f"n{i}", number.name))
            layout += "i" if is_narrow else "Q"
            numbers.append(number if is_narrow else number % 2**64)
        padding = -(struct.calcsize(self.signature.format) + struct.calcsize(layout)) % alignment
        return fields, Packed(f"{layout}{padding}x", tuple(numbers))


def _position(arguments: list[Dynamic], argument: Dynamic) -> int:
    """Its place in the list, to which it is added unless the same one is there."""
    for position, known in enumerate(arguments):
        if known.name == argument.name and known == argument:
            return position
    arguments.append(argument)
    return len(arguments) - 1


def _fits_int32(number: int) -> bool:
    return -(2**31) < number < 2**31
