// The XOR swizzle of a tile in shared memory.
#pragma once

#include "arch/platform.hpp"

// The offset of a byte in a tile whose lines have `line_bytes` and no padding. The index of a 16-byte chunk is XORed
// with the number of its 128-byte row, as in TMA's 32, 64 and 128-byte swizzle modes. Eight adjacent lines then hold
// any one chunk in different banks.
//
// A transposing store writes lines that lie 4, 8 or 16 apart. With `strided_lines`, each higher bit of the line also
// XORs a basis vector into the chunk's index, which spreads such lines over the banks too. The vectors keep lines 0-3
// clear of lines 20-23, which AMD's LDS reads in one cycle.
template <int line_bytes, bool strided_lines = false> DEVICE u32 swizzle(u32 line, u32 byte) {
  constexpr u32 lines_per_row = math::max(128 / line_bytes, 1), chunks = math::min(line_bytes / 16, 8);
  u32 chunk_xor = line / lines_per_row % chunks;
  if constexpr (strided_lines) {
    chunk_xor ^= (line >> 3 & 1) * 0b110                                 // bit 3 adds 110
               ^ (line >> 4 & 1) * (line_bytes < 128 ? 0b001u : 0b011u)  // bit 4 adds 001 or 011
               ^ (line >> 3 & 0b100)                                     // bit 5 adds 100
               ^ (line >> 5 & 0b010);                                    // bit 6 adds 010
  }
  return (line * line_bytes + byte) ^ chunk_xor << 4;
}
