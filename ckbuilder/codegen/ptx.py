"""Hopper's instructions whose operand lists depend on the configuration, as C++ with inline PTX.

For the host they are calls of the models in `kernel_src/arch/host/`. `kernel_src/arch/sm90.hpp` has all the others.
"""

from collections.abc import Sequence

from ckbuilder.elements import Element
from ckbuilder.targets import Target

WGMMA_TYPES = {
    Element.FP16: "f16",
    Element.BF16: "bf16",
    Element.FP8_OCP: "e4m3",
    Element.INT8: "s8",
    Element.FP32: "tf32",
}
_EVICT_FIRST = 0x12F0000000000000
"""The cache policy that `createpolicy.fractional.L2::evict_first` gives."""


def _ptx_vector(first: int, count: int) -> str:
    """A run of the asm statement's operands: `{%3, %4, %5}`."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _cpp_list(kind: str, codes: Sequence[str]) -> str:
    return "{" + ", ".join(f"{kind}({code})" for code in codes) + "}"


def wgmma(
    target: Target, element: Element, n: int, a_is_k_major: bool, b_is_k_major: bool, a_in_registers: bool
) -> str:
    """An overload of `wgmma`, which multiplies 64 rows of A by `n` of B over 32 bytes of K, given their descriptors.

    With `a_in_registers`, A is a fragment of four registers instead.
    """
    count = n // 2
    a_type = "const int*" if a_in_registers else "u64"
    head = f"static DEVICE void wgmma(Constant<{n}>, Accumulator* acc, {a_type} a, u64 b, bool accumulates)"
    if target.on_host:
        shape = f"{element.cpp}, {n}, {int(a_is_k_major)}, {int(b_is_k_major)}"
        return f"{head} {{ wgmma_async<{shape}>(acc, a, b, accumulates); }}"

    constraint, accumulator_type = ("r", "s32") if element.is_integer else ("f", "f32")
    types = f"{accumulator_type}.{WGMMA_TYPES[element]}.{WGMMA_TYPES[element]}"
    a_inputs = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']
    b_index = count + len(a_inputs)
    a_operand = _ptx_vector(count, len(a_inputs)) if a_in_registers else f"%{count}"
    operands = [_ptx_vector(0, count), a_operand, f"%{b_index}", "scale_d"]
    if not element.is_integer:  # The scales of A and B, which could negate them.
        operands += ["1", "1"]
    if element.bytes == 2:  # Whether A and B are transposed.
        in_shared_memory = [b_is_k_major] if a_in_registers else [a_is_k_major, b_is_k_major]
        operands += [str(int(not is_k_major)) for is_k_major in in_shared_memory]
    outputs = ", ".join(f'"+{constraint}"(acc[{i}])' for i in range(count))
    return (
        f"{head} {{\n"
        f'  asm volatile("{{ .reg .pred scale_d; setp.ne.u32 scale_d, %{b_index + 1}, 0; "\n'
        f'    "wgmma.mma_async.sync.aligned.m64n{n}k{32 // element.bytes}.{types} {", ".join(operands)}; }}"\n'
        f"    : {outputs}\n"
        f'    : {", ".join(a_inputs)}, "l"(b), "r"(u32(accumulates)));\n'
        "}"
    )


def tma_load(
    target: Target,
    map_index: int,
    to: str,
    coordinates: Sequence[str],
    im2col_offsets: Sequence[str] = (),
    multicast_blocks: int = 1,
    evict_first: bool = False,
) -> str:
    """The statement that loads a box into shared memory. The C++ variable `mbarrier` says who counts its bytes."""
    multicast_mask = 2**multicast_blocks - 1 if multicast_blocks > 1 else 0
    if target.on_host:
        start = f"{_cpp_list('int', coordinates)}, {_cpp_list('u16', im2col_offsets)}"
        return f"tma_load(p.map[{map_index}], {to}, mbarrier, {start}, {multicast_mask});"

    rank, mode = len(coordinates), ".im2col" if im2col_offsets else ""
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
    operands = ["[%0]", f"[%1, {_ptx_vector(3, rank)}]", "[%2]"]
    inputs = [f'"r"(u32({to}))', f'"l"(&p.map[{map_index}])', '"r"(mbarrier)']
    inputs += [f'"r"(int({code}))' for code in coordinates]
    if im2col_offsets:
        operands.append(_ptx_vector(len(inputs), len(im2col_offsets)))
        inputs += [f'"h"(u16({code}))' for code in im2col_offsets]
    if multicast_mask:
        name += ".multicast::cluster"
        operands.append(f"%{len(inputs)}")
        inputs.append(f'"h"(u16({multicast_mask}))')
    if evict_first:
        name += ".L2::cache_hint"
        operands.append(f"{_EVICT_FIRST:#x}")
    return f'asm volatile("{name} {", ".join(operands)};" :: {", ".join(inputs)} : "memory");'


def tma_store(target: Target, map_index: int, source: str, coordinates: Sequence[str]) -> str:
    """The statement that stores a box from shared memory, as a part of this thread's next bulk group."""
    if target.on_host:
        return f"tma_store(p.map[{map_index}], {source}, {_cpp_list('int', coordinates)});"
    rank = len(coordinates)
    inputs = [f'"l"(&p.map[{map_index}])', f'"r"({source})', *(f'"r"(int({code}))' for code in coordinates)]
    text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%0, {_ptx_vector(2, rank)}], [%1];"
    return f'asm volatile("{text}" :: {", ".join(inputs)} : "memory");'
