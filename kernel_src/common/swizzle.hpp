// The XOR swizzle of a tile in shared memory.
#pragma once

#include "arch/platform.hpp"

#if CK_SHARED_BANKS == 64
constexpr u32 swizzle_span = 256;  // The swizzle moves a chunk only within an aligned run of this many bytes.

// The offset of a byte in a tile whose lines have `line_bytes` and no padding, for gfx950. Bit b of the line XORs
// hexadecimal digit b of `basis` into the index of a 16-byte chunk. The digits keep these accesses free of conflicts:
//
//   16-byte reads of 16 or 32 lines     a cycle serves lanes 0-3, 12-15 and 20-27 from all 64 banks
//   transposed reads of 128-byte lines  a cycle serves 32 adjacent lanes
//   transposing stores                  a cycle takes 128 bytes into 32 banks, from lines that lie 1 to 16 apart
//
// Only the last need the bits above the fourth, and ask for them with `strided_lines`.
template <int line_bytes, bool strided_lines = false> DEVICE u32 swizzle(u32 line, u32 byte) {
  constexpr u32 basis = line_bytes == 32 ? 0x1427100 : line_bytes == 64 ? 0x4217210 : line_bytes == 128 ? 0x1243241 : 0x1243249;
  u32 chunk_xor = 0;
  UNROLL for (int b = 0; b < (strided_lines ? 7 : 4); ++b) chunk_xor ^= (line >> b & 1) * (basis >> 4 * b & 15);
  return (line * line_bytes + byte) ^ chunk_xor << 4;
}
#else
constexpr u32 swizzle_span = 128;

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
#endif
