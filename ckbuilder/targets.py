"""Each architecture as data: its sizes, its rates, its instructions and its capabilities."""

import re
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, Literal

from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError

FP64, FP32, FP16, BF16 = Element.FP64, Element.FP32, Element.FP16, Element.BF16
INT8, UINT8 = Element.INT8, Element.UINT8
OCP, FNUZ = Element.FP8_OCP, Element.FP8_FNUZ
BF8_OCP, BF8_FNUZ = Element.BF8_OCP, Element.BF8_FNUZ


@dataclass(frozen=True)
class MatrixInstruction:
    """An instruction by which a wave adds a (size x k) by (k x size) product to its accumulators."""

    name: str
    """AMD's builtin without its prefix, or the shape and types of NVIDIA's `mma.sync`, two of which make a square."""
    lanes: Literal["Cdna", "Rdna3", "Rdna4", "MmaSync"]
    """The lane layout, as `kernel_src/common/mma_layouts.hpp` names it."""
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
    half_rate: bool = False
    """Whether the target has a deeper instruction for the type, which does twice the work in the same time."""

    @property
    def splits(self) -> bool:
        """Whether it stands in for TF32 by splitting each operand in two, which takes three instructions."""
        return self.tf32 and self.converts_to is not None

    @property
    def relative_time(self) -> float:
        """Its time for each FLOP, relative to that of the target's 16-bit instructions."""
        multiplied = self.converts_to or self.element
        if self.splits:
            return 3
        if self.half_rate:
            return multiplied.bytes
        return 8 if multiplied in (FP64, FP32) and not self.tf32 else multiplied.bytes / 2


@dataclass(frozen=True, kw_only=True)
class Target:
    """What kernels are compiled for. Families ask for a capability, and never for a vendor.

    A multiprocessor is NVIDIA's SM, AMD's CU, or on RDNA a workgroup processor of two CUs.
    """

    arch: str
    """The architecture without feature suffixes, such as `gfx942` or `sm_90`."""
    features: str = ""
    """Suffixes as the runtime reports them, such as `:sramecc+:xnack-`."""
    on_host: bool = False
    """Whether the CPU runs the kernels, with a model of `arch`."""
    compiler: Literal["amdgpu", "ptxas"]
    """What allocates registers and schedules instructions: LLVM's AMDGPU back end, or NVIDIA's assembler."""
    coefficients: str
    """The data file with its cost models' coefficients, in `families/coefficients`."""

    multiprocessors: int
    """The count on a typical chip. A real device gives its own."""
    xcds: int = 1
    """Dies with an L2 cache each, to which the hardware deals blocks round-robin."""
    wave_size: int
    registers: int
    """The 32-bit registers for each lane of a SIMD, which the waves on it share."""
    shared_bytes: int
    """The most shared memory that one block can use."""
    shared_reserve: int = 0
    """The shared memory that the system takes for each block."""
    shared_ports: int = 1
    """The shared memories in a multiprocessor, each of which moves 128 bytes a cycle."""
    shared_banks: int = 32
    """The 4-byte banks of one of those. Where there are more, wide reads move more than 128 bytes a cycle."""

    matrix_flops_per_cycle: int = 0
    """A multiprocessor's dense 16-bit rate with the instructions in `matrix`."""
    fmas_per_cycle: int
    """A multiprocessor's fp32 multiply-adds."""
    dram_bytes_per_cycle: float
    """A multiprocessor's share of the device memory's bandwidth."""

    matrix: tuple[MatrixInstruction, ...] = ()
    legacy_matrix: tuple[MatrixInstruction, ...] = ()
    """An earlier generation's, which it still has. They serve a kernel whose K is too short for those in `matrix`."""
    dots: tuple[tuple[Element, str], ...] = ()
    """Packed dot products, as `kernel_src/common/dot.hpp` names them."""
    fp8: Element = OCP
    flushes_subnormals: bool = False
    """Whether its 16-bit matrix instructions and dot products take subnormal operands for zero."""
    buffer_flags: int = 0
    """The last word of its buffer descriptors, or 0 if it has no buffer loads."""
    has_cp_async: bool = False
    """Whether it can copy from global to shared memory asynchronously, past the registers."""
    has_lds_dma: bool = False
    """Whether a wave can load 16 bytes a lane straight into one run of shared memory."""
    has_ldmatrix: bool = False
    has_transposed_reads: bool = False
    """Whether a read of shared memory can transpose 8-bit and 16-bit elements among lanes, as `ds_read_b64_tr` does."""
    has_faster_small_atoms: bool = False
    """Whether 16 x 16 MFMAs of 16-bit types sustain a higher rate than 32 x 32 ones, as AMD reports for MI300X."""
    has_wave_priority: bool = False
    """Whether a wave can raise its issue priority, with `s_setprio`."""
    has_l2_discard: bool = False
    """Whether a line can be dropped from L2 without being written back."""
    has_dependent_launch: bool = False
    """Whether a kernel can start while the stream's previous one drains (programmatic dependent launch)."""
    has_wgmma: bool = False
    """Whether it has Hopper's `wgmma`, and with it TMA, mbarriers and clusters."""

    @property
    def multiprocessor_shared_bytes(self) -> int:
        """The shared memory that the blocks on one multiprocessor divide among them."""
        return self.shared_bytes * self.shared_ports + self.shared_reserve

    @property
    def backend(self) -> Literal["hip", "cuda", "host"]:
        if self.on_host:
            return "host"
        return "hip" if self.compiler == "amdgpu" else "cuda"

    @property
    def name(self) -> str:
        """The text that `parse_target` turns into this target."""
        if self.on_host:
            return "host" if self.arch == HOST.arch else f"host:{self.arch}"
        return self.arch + self.features

    @property
    def compiler_arch(self) -> str:
        """What the GPU compiler is asked for. `wgmma` needs the suffix."""
        return f"{self.arch}a" if self.has_wgmma else self.arch + self.features

    @property
    def has_fast_sums(self) -> bool:
        """Whether it has fp8 instructions with short accumulators, which `implementation.fast_sums` permits."""
        return self.has_wgmma or any(each.fast_sums for each in self.matrix)

    def on_device(self, own: "Target") -> "Target | None":
        """This named target, completed by a device's `own` target. None if the device has another architecture."""
        if (self.backend, self.arch) != (own.backend, own.arch):
            return None
        # Code for a bare name, which `build` may have compiled already, runs whatever the device's features.
        return own if self.features else replace(own, features="")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the name, so that stored instances depend on none of the fields above.

        A real device's target differs from the named one, as in its count of SMs. It is pickled only for a worker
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
    accumulator = "i32" if element.is_integer else "f32"
    return tuple(
        MatrixInstruction(f"mfma_{accumulator}_{size}x{size}x{its_k}{suffix}", "Cdna", element, size, its_k, word, tf32)
        for size, its_k in ((16, k), (32, k // 2))
    )


def _wmma(lanes: Literal["Rdna3", "Rdna4"], suffix: str) -> tuple[MatrixInstruction, ...]:
    return (
        MatrixInstruction(f"wmma_f32_16x16x16_f16_w32{suffix}", lanes, FP16, 16, 16, "_Float16"),
        MatrixInstruction(f"wmma_f32_16x16x16_bf16_w32{suffix}", lanes, BF16, 16, 16, "short"),
        *(MatrixInstruction(f"wmma_i32_16x16x16_iu8_w32{suffix}", lanes, each, 16, 16) for each in (INT8, UINT8)),
    )


_MFMA_FP32 = _mfma(FP32, "f32", 4, "float")
_MFMA_FP16 = _mfma(FP16, "f16", 16, "_Float16")
_MFMA_BF16 = _mfma(BF16, "bf16_1k", 16, "short")
_MFMA_INT8 = _mfma(INT8, "i8", 16, "int")
_MFMA_FP64 = (MatrixInstruction("mfma_f64_16x16x4f64", "Cdna", FP64, 16, 4, "double"),)
_CDNA1 = _MFMA_FP32 + _MFMA_FP16 + _mfma(BF16, "bf16", 8, "short") + _MFMA_INT8
# CDNA2's fp16 MFMAs flush subnormal operands. fp32 holds those exactly, and bf16 as normal numbers with fewer bits.
_FP16_CONVERTED = tuple(replace(each, element=FP16, converts_to=each.element) for each in _MFMA_FP32 + _MFMA_BF16)
_CDNA2 = _MFMA_FP32 + _MFMA_FP16 + _MFMA_BF16 + _MFMA_INT8 + _FP16_CONVERTED + _MFMA_FP64
_CDNA3 = (
    _MFMA_FP32
    + _mfma(FP32, "_xf32", 8, "float", tf32=True)
    + _MFMA_FP16
    + _MFMA_BF16
    + _mfma(INT8, "_i8", 32, "long")
    + _mfma(FNUZ, "_fp8_fp8", 32, "long")
    + _mfma(BF8_FNUZ, "_bf8_bf8", 32, "long")
    + _MFMA_FP64
)
_CDNA4_BF16 = _mfma(BF16, "_bf16", 32, "__bf16")
_CDNA4 = (
    _MFMA_FP32
    + tuple(replace(each, element=FP32, tf32=True, converts_to=BF16) for each in _CDNA4_BF16)  # It lacks xf32.
    + _mfma(FP16, "_f16", 32, "_Float16")
    + _CDNA4_BF16
    + _mfma(INT8, "_i8", 64, "int")
    + tuple(replace(each, half_rate=True) for each in _mfma(OCP, "_fp8_fp8", 32, "long"))
    + tuple(replace(each, half_rate=True) for each in _mfma(BF8_OCP, "_bf8_bf8", 32, "long"))
    + tuple(
        MatrixInstruction(f"mfma_scale_f32_{size}x{size}x{k}_f8f6f4", "Cdna", element, size, k)
        for element in (OCP, BF8_OCP)
        for size, k in ((16, 128), (32, 64))
    )
    + _MFMA_FP64
)
_RDNA3 = _wmma("Rdna3", "")
_RDNA4 = (
    *_wmma("Rdna4", "_gfx12"),
    MatrixInstruction("wmma_f32_16x16x16_fp8_fp8_w32_gfx12", "Rdna4", OCP, 16, 16),
    MatrixInstruction("wmma_f32_16x16x16_bf8_bf8_w32_gfx12", "Rdna4", BF8_OCP, 16, 16),
)
_MMA_FP16 = MatrixInstruction("m16n8k16.row.col.f32.f16.f16.f32", "MmaSync", FP16, 16, 16)
_AMPERE = (
    _MMA_FP16,
    replace(_MMA_FP16, element=BF8_OCP, converts_to=FP16),  # e5m2 is the upper byte of an fp16.
    MatrixInstruction("m16n8k16.row.col.f32.bf16.bf16.f32", "MmaSync", BF16, 16, 16),
    MatrixInstruction("m16n8k32.row.col.s32.s8.s8.s32", "MmaSync", INT8, 16, 32),
    MatrixInstruction("m16n8k32.row.col.s32.u8.u8.s32", "MmaSync", UINT8, 16, 32),
    MatrixInstruction("m16n8k8.row.col.f32.tf32.tf32.f32", "MmaSync", FP32, 16, 8, tf32=True),
)
# fp16 holds every fp8 value, and its instruction accumulates in fp32. The fp8 instruction keeps only 13 bits.
_FP8_AS_FP16 = replace(_MMA_FP16, element=OCP, converts_to=FP16)
_FP8 = MatrixInstruction("m16n8k32.row.col.f32.e4m3.e4m3.f32", "MmaSync", OCP, 16, 32)
_HOPPER = (*_AMPERE, _FP8_AS_FP16)
_ADA = (*_HOPPER, replace(_FP8, fast_sums=True))

_GCN_DOTS = ((FP16, "Fdot2"), (INT8, "Sdot4"), (UINT8, "Udot4"))
_RDNA_DOTS = ((FP16, "Fdot2"), (BF16, "Fdot2Bf16"), (INT8, "Sudot4"), (UINT8, "Udot4"))
_KIB = 1024

_GFX906 = Target(
    arch="gfx906",
    compiler="amdgpu",
    coefficients="gfx942",
    multiprocessors=60,
    wave_size=64,
    registers=256,
    shared_bytes=64 * _KIB,
    fmas_per_cycle=64,
    dram_bytes_per_cycle=9.5,
    dots=_GCN_DOTS,
    buffer_flags=0x00020000,
    has_wave_priority=True,
)
_GFX908 = replace(_GFX906, multiprocessors=120, matrix_flops_per_cycle=1024, dram_bytes_per_cycle=7.0, matrix=_CDNA1)
_GFX90A = replace(
    _GFX908, multiprocessors=104, registers=512, dram_bytes_per_cycle=9.0, matrix=_CDNA2, flushes_subnormals=True
)
_GFX942 = replace(
    _GFX906,
    multiprocessors=304,
    xcds=8,
    registers=512,
    matrix_flops_per_cycle=2048,
    dram_bytes_per_cycle=8.0,
    matrix=_CDNA3,
    fp8=FNUZ,
    has_faster_small_atoms=True,
)
_GFX950 = replace(
    _GFX942,
    multiprocessors=256,
    shared_bytes=160 * _KIB,
    shared_banks=64,
    matrix_flops_per_cycle=4096,
    dram_bytes_per_cycle=13.0,
    matrix=_CDNA4,
    legacy_matrix=_MFMA_FP16 + _MFMA_BF16,
    dots=(*_GCN_DOTS, (BF16, "Fdot2Bf16")),
    fp8=OCP,
    has_lds_dma=True,
    has_transposed_reads=True,
    has_faster_small_atoms=False,
)
_GFX1030 = replace(
    _GFX906,
    multiprocessors=40,
    wave_size=32,
    registers=1024,
    shared_ports=2,
    fmas_per_cycle=128,
    dram_bytes_per_cycle=6.0,
    buffer_flags=0x31014000,
)
_GFX1100 = replace(
    _GFX1030,
    multiprocessors=48,
    registers=1536,
    matrix_flops_per_cycle=1024,
    dram_bytes_per_cycle=8.0,
    matrix=_RDNA3,
    dots=_RDNA_DOTS,
    buffer_flags=0x31004000,
)
_SM80 = Target(
    arch="sm_80",
    compiler="ptxas",
    coefficients="sm_80",
    multiprocessors=108,
    wave_size=32,
    registers=512,
    shared_bytes=163 * _KIB,
    shared_reserve=_KIB,
    matrix_flops_per_cycle=2048,
    fmas_per_cycle=64,
    dram_bytes_per_cycle=12.0,
    matrix=_AMPERE,
    dots=((INT8, "Dp4a"), (UINT8, "Dp4aUnsigned")),
    has_cp_async=True,
    has_ldmatrix=True,
    has_l2_discard=True,
)
_SM89 = replace(
    _SM80,
    multiprocessors=128,
    shared_bytes=99 * _KIB,
    matrix_flops_per_cycle=512,
    fmas_per_cycle=128,
    dram_bytes_per_cycle=3.0,
    matrix=_ADA,
)
_SM100 = replace(
    _SM80,
    multiprocessors=132,
    shared_bytes=227 * _KIB,
    matrix_flops_per_cycle=2600,
    fmas_per_cycle=128,
    dram_bytes_per_cycle=13.0,
    matrix=_HOPPER,
    has_dependent_launch=True,
)
_SM90 = replace(_SM100, arch="sm_90", coefficients="sm_90", has_wgmma=True)

# The first pattern that matches the whole name wins.
_ARCHITECTURES = {
    "gfx906": _GFX906,
    "gfx908": _GFX908,
    "gfx90a": _GFX90A,
    "gfx942": _GFX942,
    "gfx950": _GFX950,
    "gfx103[0-9a-f]": _GFX1030,
    "gfx110[01]|gfx1151": _GFX1100,
    "gfx11[05][0-9a-f]": replace(_GFX1100, multiprocessors=16, registers=1024),
    "gfx120[0-9a-f]": replace(_GFX1100, multiprocessors=32, matrix_flops_per_cycle=2048, matrix=_RDNA4),
    "sm_80": _SM80,
    "sm_87": replace(_SM80, fmas_per_cycle=128),
    "sm_8[68]": replace(_SM89, multiprocessors=82, matrix=_AMPERE),
    "sm_89": _SM89,
    "sm_90": _SM90,
    "sm_1[01][0-9]": _SM100,
    # `mma.sync` and `cp.async` carry forward to later generations, which are given the smallest shared memory so far.
    "sm_1[2-9][0-9]": replace(_SM89, has_dependent_launch=True),
}
# AMD's chips share an instruction set if their names differ only in the last digit. Other generations change the
# matrix instructions and buffer descriptors, so an unknown one is refused.
_KNOWN = (
    "gfx906, gfx908, gfx90a, gfx942, gfx950, gfx103x, gfx110x, gfx115x, gfx120x, sm_80, sm_86 to sm_90, "
    "sm_100 to sm_199, host, host:sm_90, and host:<an AMD architecture>"
)

# The plain host models NVIDIA's lanes and asynchronous copies, and adds the true fp32 product that they lack.
HOST = replace(
    _SM80, on_host=True, multiprocessors=8, matrix=(*_AMPERE, _FP8, MatrixInstruction("fp32", "MmaSync", FP32, 16, 8))
)
# With so few SMs, a problem that is small enough for a CPU still gives each persistent block several tiles.
_HOST_SM90 = replace(_SM90, on_host=True, multiprocessors=4)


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
    if row is None or (on_host and row.compiler != "amdgpu"):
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
