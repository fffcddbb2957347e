"""The host's model of the matrix instructions, against the tables of AMD's Matrix Instruction Calculator."""

import csv
import struct

import numpy as np
import pytest

from amd.problems import distinct_instructions
from ckbuilder.backends import CPU
from ckbuilder.kernel import Kernel
from ckbuilder.targets import parse_target

# By lanes, rows, k and bytes of an element. Instructions that agree in these have one layout.
TABLES = {
    ("Cdna", 16, 16, 2): "cdna3_v_mfma_f32_16x16x16_f16",
    ("Cdna", 32, 8, 2): "cdna3_v_mfma_f32_32x32x8_f16",
    ("Cdna", 16, 4, 4): "cdna3_v_mfma_f32_16x16x4_f32",
    ("Cdna", 32, 2, 4): "cdna3_v_mfma_f32_32x32x2_f32",
    ("Cdna", 32, 16, 1): "cdna3_v_mfma_{}",
    ("Rdna3", 16, 16, 2): "rdna3_v_wmma_f32_16x16x16_f16",
    ("Rdna4", 16, 16, 2): "rdna4_v_wmma_f32_16x16x16_f16",
}
CASES = [
    pytest.param(arch, each, id=f"{arch}-{each.name}")
    for arch, each in distinct_instructions()
    if (each.lanes, each.size, each.k, each.element.bytes) in TABLES and arch != "gfx950"
]

# One instruction on the given registers. It also reports where the model takes each element to lie.
PROBE = """
#define CK_THREADS {wave}
#define CK_WAVE {wave}
#define CK_SHARED_BYTES 0
using index_t = int;
using offset_t = unsigned;
#include "common/mma.hpp"
using Op = MmaOp<{lanes}<{size}>, {element}, {k}, false>;
struct Lanes {{ int of[CK_WAVE][16]; }};
struct Parameters {{ Lanes *a, *b, *d, *row, *k; }};
KERNEL(probe, 1) {{
  const int lane = lane_index();
  const auto fragment = [&](Lanes* from) {{
    return Op::Fragment::of([&](int e) {{ return e < Op::per_lane ? from->of[lane][e] : 0; }});
  }};
  const Op::Fragment a[] = {{fragment(p.a)}}, b[] = {{fragment(p.b)}};
  Op::Accumulators sums[1][1] = {{}};
  Op::multiply(sums, a, b);
  for (int r = 0; r < Op::accumulators; ++r) p.d->of[lane][r] = int(sums[0][0][r]);
  for (int e = 0; e < Op::per_lane; ++e) {{
    p.row->of[lane][e] = Op::row(lane, e, Op::per_lane);
    p.k->of[lane][e] = Op::k_index(lane, e);
  }}
}}
"""


def read_table(shared, instruction):
    """For A, B and D: the (rows, columns) of the elements, and their (lanes, positions in the lane)."""
    size = instruction.element.bytes
    name = TABLES[instruction.lanes, instruction.size, instruction.k, size]
    with (shared / "lane_layouts" / f"{name.format(instruction.name.removeprefix('mfma_'))}.csv").open() as file:
        rows = list(csv.DictReader(file))
    table = {}
    for matrix, bits in (("A", 8 * size), ("B", 8 * size), ("D", 32)):
        keys = ("row", "col", "lane", "register", "bit_offset")
        row, col, lane, register, bit = np.array([[int(r[k]) for k in keys] for r in rows if r["matrix"] == matrix]).T
        table[matrix] = (row, col), (lane, (32 * register + bit) // bits)
    return table


def probe(arch, instruction, registers):
    target = parse_target(f"host:{arch}")
    source = PROBE.format(**vars(instruction) | {"element": instruction.element.cpp, "wave": target.wave_size})
    function = CPU.load(Kernel("probe", source, target.wave_size, 0), target)
    function.launch(1, struct.pack("5P", *(each.ctypes.data for each in registers)), 0)


@pytest.mark.parametrize("instruction", [each for each in parse_target("gfx1201").matrix if each.element.bytes == 1])
def test_rdna4_gives_each_half_of_a_wave_eight_adjacent_bytes(instruction):
    *_, ks = registers = np.zeros((5, 32, 16), np.int32)
    probe("gfx1201", instruction, registers)
    np.testing.assert_array_equal(ks[:, :8], 8 * (np.arange(32)[:, None] // 16) + np.arange(8))


@pytest.mark.parametrize(("arch", "instruction"), CASES)
def test_model_agrees_with_the_table(shared, arch, instruction):
    target, table = parse_target(f"host:{arch}"), read_table(shared, instruction)
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape) for shape in ((instruction.size, instruction.k), (instruction.k, 32)))
    registers = in_a, in_b, in_d, rows, ks = np.zeros((5, target.wave_size, 16), np.int32)
    in_a[table["A"][1]], in_b[table["B"][1]] = a[table["A"][0]], b[table["B"][0]]

    probe(arch, instruction, registers)

    np.testing.assert_array_equal(in_d[table["D"][1]], (a @ b)[table["D"][0]])
    np.testing.assert_array_equal([rows[table["A"][1]], ks[table["A"][1]]], table["A"][0])
    np.testing.assert_array_equal([ks[table["B"][1]], rows[table["B"][1]]], table["B"][0])
