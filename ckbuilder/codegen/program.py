"""One kernel in the making: it turns values into C++, and collects those that must be passed at launch."""

import struct
from collections.abc import Mapping
from typing import Any

import jinja2

from ckbuilder.errors import UnsupportedProblem
from ckbuilder.folders import KERNEL_SOURCES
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
        self._numbers: dict[tuple[str, int], str] = {}
        self._divisors: dict[tuple[str, int], str] = {}
        self._derived: dict[str, str] = {}
        self._largest_index = self._largest_offset = 0

    def need_index(self, *values: Value) -> None:
        """`index_t` has to hold these."""
        self._largest_index = max(self._largest_index, *(abs(end) for value in values for end in value_range(value)))

    def need_offset(self, span: int) -> None:
        self._largest_offset = max(self._largest_offset, span)

    def number(self, value: Value) -> str:
        """C++ for a value, which may use the parameters `p` and the tile `t`."""
        if isinstance(value, Dynamic):
            return "p." + self._numbers.setdefault((value.name, int(value)), f"n{len(self._numbers)}")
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
            key = (divisor.name, max(int(divisor), 1))
            return f"divide({dividend}, p.{self._divisors.setdefault(key, f'd{len(self._divisors)}')})"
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
    ) -> tuple[Kernel, bytes]:
        """The kernel that runs `body`, and the parameters that follow the signature's. Any tensor maps come last."""
        if self._largest_index >= _WIDE_INDEX or blocks > _MAX_BLOCKS:
            raise UnsupportedProblem(
                f"a launch takes fewer than 2**31 tiles and coordinates below 2**62; this one needs {int(blocks)} "
                f"tiles and reaches {self._largest_index}. Reduce the stride, dilation or padding"
            )
        bits = 32 if self._largest_index < _NARROW_INDEX else 64
        fields: list[tuple[str, str, str]] = []
        data = b""
        for (meaning, value), name in self._divisors.items():
            shift = (value - 1).bit_length()
            fields.append(("Divisor", name, meaning))
            data += struct.pack("<2I" if bits == 32 else "<2Q", (((1 << shift) - value) << bits) // value + 1, shift)
        # Those of 8 bytes go first, so that nothing needs padding.
        for (meaning, value), name in sorted(self._numbers.items(), key=lambda item: abs(item[0][1]) < 2**31):
            is_narrow = abs(value) < 2**31
            fields.append(("int" if is_narrow else "i64", name, meaning))
            data += (value % 2**64).to_bytes(8, "little")[: 4 if is_narrow else 8]
        data += bytes(-(struct.calcsize(self.signature.format) + len(data)) % (64 if maps else 8))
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
                **({"CK_FLUSHES_SUBNORMALS": 1} if self.target.flushes_subnormals else {}),
                **({"CK_CLUSTER": launch["cluster"]} if self.target.on_host and "cluster" in launch else {}),
                **self.macros,
            },
            index_type="int" if bits == 32 else "long long",
            offset_type="unsigned" if self._largest_offset <= 2**32 else "unsigned long long",
            signature=self.signature,
            fields=fields,
            derived=self._derived,
            structs=self.structs,
        )
        return Kernel(entry, source, overlaps=self.target.has_dependent_launch, **launch), data
