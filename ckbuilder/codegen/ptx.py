"""Hopper's instructions whose operand lists depend on the configuration, as C++ statements.

For the host they are calls of the models in `kernel_src/arch/host/tma.hpp` and `kernel_src/host_wgmma.hpp`.
"""

from collections.abc import Sequence

from ckbuilder.elements import Element
from ckbuilder.targets import Target

_TYPES = {Element.FP16: "f16", Element.BF16: "bf16", Element.FP8_OCP: "e4m3", Element.INT8: "s8", Element.FP32: "tf32"}
_EVICT_FIRST = 0x12F0000000000000
"""What `createpolicy.fractional.L2::evict_first` gives."""


def _slots(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _list(kind: str, codes: Sequence[str]) -> str:
    return "{" + ", ".join(f"{kind}({code})" for code in codes) + "}"


def wgmma(target: Target, element: Element, cols: int, a_is_k_major: bool, b_is_k_major: bool) -> str:
    """The function that multiplies 64 rows by `cols` columns, 32 bytes deep, into `sums`, adding to them if `add`."""
    count, kind = cols // 2, _TYPES[element]
    head = f"static DEVICE void multiply(Sum (&sums)[{count}], u64 a, u64 b, bool add)"
    if target.on_host:
        shape = f"{element.cpp}, {cols}, {int(a_is_k_major)}, {int(b_is_k_major)}"
        return f"{head} {{ wgmma_async<{shape}>(sums, a, b, add); }}"
    constraint, total, signs = ("r", "s32", "") if element.is_integer else ("f", "f32", ", 1, 1")
    transposes = f", {int(not a_is_k_major)}, {int(not b_is_k_major)}" if element.bytes == 2 else ""
    sums = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    return (
        f"{head} {{\n"
        f'  asm volatile("{{ .reg .pred add; setp.ne.u32 add, %{count + 2}, 0; '
        f"wgmma.mma_async.sync.aligned.m64n{cols}k{32 // element.bytes}.{total}.{kind}.{kind} {_slots(0, count)}, "
        f'%{count}, %{count + 1}, add{signs}{transposes}; }}"\n'
        f'    : {sums}\n    : "l"(a), "l"(b), "r"(u32(add)));\n}}'
    )


def tma_load(
    target: Target,
    map_number: int,
    to: str,
    coordinates: Sequence[str],
    taps: Sequence[str],
    receivers: int,
    is_read_once: bool,
) -> str:
    """Loads a box, in im2col mode if there are `taps`, into each of the cluster's receivers. It signals `signal`."""
    if target.on_host:
        place = f"{_list('int', coordinates)}, {_list('u16', taps)}"
        return f"tma_load(p.map[{map_number}], {to}, signal, {place}, {2**receivers - 1 if receivers > 1 else 0});"
    rank = len(coordinates)
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{'.im2col' * bool(taps)}.mbarrier::complete_tx::bytes"
    text = f"[%0], [%1, {_slots(3, rank)}], [%2]" + f", {_slots(3 + rank, len(taps))}" * bool(taps)
    operands = [f'"r"(u32({to}))', f'"l"(&p.map[{map_number}])', '"r"(signal)']
    operands += [*(f'"r"(int({code}))' for code in coordinates), *(f'"h"(u16({code}))' for code in taps)]
    if receivers > 1:
        name, text = f"{name}.multicast::cluster", f"{text}, %{len(operands)}"
        operands.append(f'"h"(u16({2**receivers - 1}))')
    if is_read_once:
        name, text = f"{name}.L2::cache_hint", f"{text}, {_EVICT_FIRST:#x}"
    return f'asm volatile("{name} {text};" :: {", ".join(operands)} : "memory");'


def tma_store(target: Target, map_number: int, source: str, coordinates: Sequence[str]) -> str:
    if target.on_host:
        return f"tma_store(p.map[{map_number}], {source}, {_list('int', coordinates)});"
    rank = len(coordinates)
    operands = [f'"l"(&p.map[{map_number}])', f'"r"({source})', *(f'"r"(int({code}))' for code in coordinates)]
    text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%0, {_slots(2, rank)}], [%1];"
    return f'asm volatile("{text}" :: {", ".join(operands)} : "memory");'
