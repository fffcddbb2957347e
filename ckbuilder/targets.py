"""Each architecture as data: wave size, shared memory, matrix and dot instructions."""

import re
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Literal

from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError

FP32, FP16, BF16, INT8 = Element.FP32, Element.FP16, Element.BF16, Element.INT8
OCP, FNUZ = Element.FP8_OCP, Element.FP8_FNUZ


@dataclass(frozen=True)
class MatrixInstruction:
    """An instruction by which a wave adds a (size x k) by (k x size) product to its accumulators."""

    name: str
    """AMD's builtin without its prefix, or the shape and types of NVIDIA's `mma.sync`, two of which make a square."""
    lanes: Literal["Cdna", "Rdna3", "Rdna4", "MmaSync"]
    """The lane layout, as `kernel_src/lanes.hpp` names it."""
    element: Element
    size: int
    k: int
    word: str = "int"
    """The C++ type of which AMD's builtin takes one, or a vector, for each operand."""
    tf32: bool = False
    converts_to: Element | None = None
    """Set if the instruction multiplies another type than `element`, to which operands are converted in registers."""
    fast_sums: bool = False
    """Whether its accumulator has fewer bits than fp32, so that only `implementation.fast_sums` may select it."""

    @property
    def relative_time(self) -> float:
        """How long its products take, if as many 16-bit ones take 1."""
        multiplied = self.converts_to or self.element
        return 8 if multiplied is FP32 and not self.tf32 else multiplied.bytes / 2


@dataclass(frozen=True)
class Target:
    """What kernels are compiled for."""

    arch: str
    """The architecture without feature suffixes, such as `gfx942` or `sm_90`."""
    wave: int
    shared_bytes: int
    """The most that one block can use."""
    registers: int
    """32-bit registers for each lane of a SIMD, shared by the waves that it holds."""
    units: int
    """Compute units, workgroup processors or SMs of a typical chip; a real device gives its own count."""
    matrix_flops: int
    """Dense 16-bit FLOP a clock for each unit with the instructions below, or 0 with no matrix cores."""
    memory_bytes: float
    """Bytes of device memory a clock for each unit."""
    matrix: tuple[MatrixInstruction, ...] = ()
    dots: tuple[tuple[Element, str], ...] = ()
    """Packed dot products, as `kernel_src/dot.hpp` names them."""
    fp8: Element = OCP
    flushes_subnormals: bool = False
    """Whether its 16-bit matrix instructions and dot products take subnormal operands for zero."""
    dies: int = 1
    """Dies with an L2 cache each, to which blocks are dealt in turn."""
    buffer_flags: int = 0
    """The last word of an AMD buffer descriptor."""
    features: str = ""
    """Suffixes as the runtime reports them, such as `:sramecc+:xnack-`."""
    on_host: bool = False
    """Whether the CPU runs the kernels, with a model of `arch`."""

    @property
    def is_amd(self) -> bool:
        """Whether the instruction set, real or modelled, is AMD's."""
        return self.arch.startswith("gfx")

    @property
    def lanes(self) -> int:
        """fp32 multiply-adds a clock for each unit."""
        return 64 if self.wave == 64 or self.arch == "sm_80" else 128

    @property
    def shared_reserve(self) -> int:
        """Shared memory that the system takes for each block."""
        return 0 if self.is_amd else 1024

    @property
    def shared_ports(self) -> int:
        """Shared memories in a unit, each of 128 bytes a clock. RDNA's workgroup processor is two compute units."""
        return 2 if self.is_amd and self.wave == 32 else 1

    @property
    def unit_shared_bytes(self) -> int:
        """What the blocks on one unit share."""
        return self.shared_bytes * self.shared_ports + self.shared_reserve

    @property
    def backend(self) -> Literal["hip", "cuda", "host"]:
        return "host" if self.on_host else "hip" if self.is_amd else "cuda"

    @property
    def name(self) -> str:
        """The text that `parse_target` turns into this target."""
        if self.on_host:
            return "host" if self.arch == HOST.arch else f"host:{self.arch}"
        return self.arch + self.features

    @property
    def compiler_arch(self) -> str:
        """What the GPU compiler is asked for. `wgmma` needs the suffix."""
        return "sm_90a" if self.arch == "sm_90" else self.arch + self.features

    def on_device(self, own: "Target") -> "Target | None":
        """This named target as a device whose own is `own` has it; None if that is another architecture."""
        if (self.backend, self.arch) != (own.backend, own.arch):
            return None
        # Code for a bare name, which `build` may have compiled already, runs whatever the device's features.
        return own if self.features else replace(own, features="")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, real or modelled; 0 on AMD."""
        return 0 if self.is_amd else int(self.arch[3:])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the name, so that stored instances depend on none of the fields above.

        A real device's target differs from the named one, as in its count of units. It is pickled only for a worker
        process of the same release, and takes those differences along.
        """
        named = parse_target(self.name)
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        differences = {name: value for name, value in values.items() if value != getattr(named, name)}
        return _unpickle_target, (self.name, differences)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled every field. Such a pickle loads as today's target of the same name."""
        name = state["arch"] + state["features"]
        if state["on_host"]:
            name = f"host:{name}" if name.startswith("gfx") else "host"
        vars(self).update(vars(parse_target(name)))


def _unpickle_target(name: str, differences: dict[str, Any]) -> Target:
    """Stored pickles name this function, `Target` and `MatrixInstruction`, so all three must stay in this module."""
    return replace(parse_target(name), **differences)


def _mfma(element: Element, suffix: str, k: int, word: str, tf32: bool = False) -> tuple[MatrixInstruction, ...]:
    """The 16-row instruction with this k, and the 32-row one with half of it."""
    sums = "i32" if element.is_integer else "f32"
    return tuple(
        MatrixInstruction(f"mfma_{sums}_{size}x{size}x{depth}{suffix}", "Cdna", element, size, depth, word, tf32)
        for size, depth in ((16, k), (32, k // 2))
    )


def _wmma(lanes: Literal["Rdna3", "Rdna4"], suffix: str) -> tuple[MatrixInstruction, ...]:
    return (
        MatrixInstruction(f"wmma_f32_16x16x16_f16_w32{suffix}", lanes, FP16, 16, 16, "_Float16"),
        MatrixInstruction(f"wmma_f32_16x16x16_bf16_w32{suffix}", lanes, BF16, 16, 16, "short"),
        MatrixInstruction(f"wmma_i32_16x16x16_iu8_w32{suffix}", lanes, INT8, 16, 16),
    )


_MFMA_FP32 = _mfma(FP32, "f32", 4, "float")
_MFMA_FP16 = _mfma(FP16, "f16", 16, "_Float16")
_MFMA_BF16 = _mfma(BF16, "bf16_1k", 16, "short")
_MFMA_INT8 = _mfma(INT8, "i8", 16, "int")
_CDNA1 = _MFMA_FP32 + _MFMA_FP16 + _mfma(BF16, "bf16", 8, "short") + _MFMA_INT8
# CDNA2's fp16 MFMAs flush subnormal operands. fp32 holds those exactly, and bf16 as normal numbers with fewer bits.
_FP16_CONVERTED = tuple(replace(each, element=FP16, converts_to=each.element) for each in _MFMA_FP32 + _MFMA_BF16)
_CDNA2 = _MFMA_FP32 + _MFMA_FP16 + _MFMA_BF16 + _MFMA_INT8 + _FP16_CONVERTED
_CDNA3 = (
    _MFMA_FP32
    + _mfma(FP32, "_xf32", 8, "float", tf32=True)
    + _MFMA_FP16
    + _MFMA_BF16
    + _mfma(INT8, "_i8", 32, "long")
    + _mfma(FNUZ, "_fp8_fp8", 32, "long")
)
_CDNA4 = (
    _MFMA_FP32
    + _mfma(FP16, "_f16", 32, "_Float16")
    + _mfma(BF16, "_bf16", 32, "__bf16")
    + _mfma(INT8, "_i8", 64, "int")
    + _mfma(OCP, "_fp8_fp8", 32, "long")
)
_RDNA3 = _wmma("Rdna3", "")
_RDNA4 = (*_wmma("Rdna4", "_gfx12"), MatrixInstruction("wmma_f32_16x16x16_fp8_fp8_w32_gfx12", "Rdna4", OCP, 16, 16))
_AMPERE = (
    MatrixInstruction("m16n8k16.row.col.f32.f16.f16.f32", "MmaSync", FP16, 16, 16),
    MatrixInstruction("m16n8k16.row.col.f32.bf16.bf16.f32", "MmaSync", BF16, 16, 16),
    MatrixInstruction("m16n8k32.row.col.s32.s8.s8.s32", "MmaSync", INT8, 16, 32),
    MatrixInstruction("m16n8k8.row.col.f32.tf32.tf32.f32", "MmaSync", FP32, 16, 8, tf32=True),
)
# fp16 holds every fp8 value, and its instruction accumulates in fp32. The fp8 instruction keeps only 13 bits.
_FP8_AS_FP16 = replace(_AMPERE[0], element=OCP, converts_to=FP16)
_FP8 = MatrixInstruction("m16n8k32.row.col.f32.e4m3.e4m3.f32", "MmaSync", OCP, 16, 32)
_HOPPER = (*_AMPERE, _FP8_AS_FP16)
_ADA = (*_HOPPER, replace(_FP8, fast_sums=True))

_GCN_DOTS = ((FP16, "Fdot2"), (INT8, "Sdot4"))
_RDNA_DOTS = ((FP16, "Fdot2"), (BF16, "Fdot2Bf16"), (INT8, "Sudot4"))
_KIB = 1024

_GFX9 = Target("gfx906", 64, 64 * _KIB, 256, 60, 0, 9.5, dots=_GCN_DOTS, buffer_flags=0x00020000)
_GFX90A = replace(_GFX9, registers=512, units=104, matrix_flops=1024, memory_bytes=9.0, matrix=_CDNA2)
_GFX942 = replace(_GFX90A, units=304, matrix_flops=2048, memory_bytes=8.0, matrix=_CDNA3, fp8=FNUZ, dies=8)
_GFX11 = Target("gfx1100", 32, 64 * _KIB, 1536, 48, 1024, 8.0, _RDNA3, _RDNA_DOTS, buffer_flags=0x31004000)
_SM80 = Target("sm_80", 32, 163 * _KIB, 512, 108, 2048, 12.0, _AMPERE, ((INT8, "Dp4a"),))
_SM89 = replace(_SM80, shared_bytes=99 * _KIB, units=128, matrix_flops=512, memory_bytes=3.0, matrix=_ADA)
_SM90 = replace(_SM80, shared_bytes=227 * _KIB, units=132, matrix_flops=2600, memory_bytes=13.0, matrix=_HOPPER)

# The first pattern that matches the whole name wins.
_ARCHITECTURES = {
    "gfx906": _GFX9,
    "gfx908": replace(_GFX9, units=120, matrix_flops=1024, memory_bytes=7.0, matrix=_CDNA1),
    "gfx90a": replace(_GFX90A, flushes_subnormals=True),
    "gfx942": _GFX942,
    "gfx950": replace(
        _GFX942,
        shared_bytes=160 * _KIB,
        units=256,
        matrix_flops=4096,
        memory_bytes=13.0,
        matrix=_CDNA4,
        dots=(*_GCN_DOTS, (BF16, "Fdot2Bf16")),
        fp8=OCP,
    ),
    "gfx103[0-9a-f]": Target("gfx1030", 32, 64 * _KIB, 1024, 40, 0, 6.0, dots=_GCN_DOTS, buffer_flags=0x31014000),
    "gfx110[01]|gfx1151": _GFX11,
    "gfx11[05][0-9a-f]": replace(_GFX11, registers=1024, units=16),
    "gfx120[0-9a-f]": replace(_GFX11, units=32, matrix_flops=2048, matrix=_RDNA4),
    "sm_8[07]": _SM80,
    "sm_8[68]": replace(_SM89, units=82, matrix=_AMPERE),
    "sm_89": _SM89,
    "sm_90|sm_1[01][0-9]": _SM90,
    # `mma.sync` and `cp.async` carry forward to later generations, which are given the smallest shared memory so far.
    "sm_1[2-9][0-9]": _SM89,
}
# AMD's chips share an instruction set if their names differ only in the last digit. Other generations change the
# matrix instructions and buffer descriptors, so an unknown one is refused.
_KNOWN = (
    "gfx906, gfx908, gfx90a, gfx942, gfx950, gfx103x, gfx110x, gfx115x, gfx120x, sm_80, sm_86 to sm_90, "
    "sm_100 to sm_199, host, host:sm_90, and host:<an AMD architecture>"
)

# The plain host models NVIDIA's lanes and asynchronous copies, and adds the true fp32 product that they lack.
HOST = replace(_SM80, on_host=True, units=8, matrix=(*_AMPERE, _FP8, MatrixInstruction("fp32", "MmaSync", FP32, 16, 8)))
# With so few SMs, a problem that is small enough for a CPU still gives each persistent block several tiles.
_HOST_SM90 = replace(_SM90, arch="sm_90", on_host=True, units=4)


@lru_cache(maxsize=256)
def _parse(text: str) -> Target:
    name = text.strip().lower()
    if name == "host":
        return HOST
    on_host = name.startswith("host:")
    arch, *features = name.removeprefix("host:").split(":")
    arch = "sm_90" if arch == "sm_90a" else arch
    if on_host and arch == "sm_90" and not features:
        return _HOST_SM90
    row = next((row for pattern, row in _ARCHITECTURES.items() if re.fullmatch(pattern, arch)), None)
    if row is None or (on_host and not row.is_amd):
        raise ArgumentError(f"target: expected one of {_KNOWN}; got {text[:80]!r}")
    # hiprtc crashes on a feature that the architecture lacks, so none may reach it.
    allowed = ("sramecc", "xnack") if arch.startswith("gfx9") else ()
    named = [feature[:-1] for feature in features]
    if len(set(named)) < len(named) or any(f[:-1] not in allowed or f[-1] not in "+-" for f in features):
        takes = "the features :sramecc and :xnack, once each and followed by + or -" if allowed else "no features"
        raise ArgumentError(f"target: {arch} takes {takes}; got {text[:80]!r}")
    suffix = "" if on_host else "".join(f":{feature}" for feature in sorted(features))
    return replace(row, arch=arch, features=suffix, on_host=on_host)


def parse_target(text: str) -> Target:
    """The target named `gfx942`, `gfx90a:xnack-`, `sm_90`, `host`, `host:gfx1100` and so on."""
    if not isinstance(text, str):
        raise ArgumentError(f"target: expected a name such as 'gfx942', 'sm_90' or 'host'; got {type(text).__name__}")
    return _parse(text)
