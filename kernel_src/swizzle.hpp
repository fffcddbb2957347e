// Where a byte of a tile lies in shared memory.
#pragma once

#include "platform.hpp"

// Lines of `line_bytes` without padding, as TMA lays them out.
// The 16-byte chunks within each 128 bytes are permuted, so that eight
// adjacent lines put any one chunk in different banks. If `spread`, eight lines 4, 8 or 16 apart do so too, by terms
// that keep lines 0-3 clear of lines 20-23, which AMD's LDS reads in one cycle.
template <int line_bytes, bool spread = false> DEVICE u32 swizzle(u32 line, u32 byte) {
  constexpr u32 lines_per_128 = larger(128 / line_bytes, 1), chunks = smaller(line_bytes / 16, 8);
  u32 flip = line / lines_per_128 % chunks;
  constexpr u32 by_16 = line_bytes < 128 ? 1 : 3;
  if constexpr (spread) flip ^= (line >> 3 & 1) * 6 ^ (line >> 4 & 1) * by_16 ^ (line >> 3 & 4) ^ (line >> 5 & 2);
  return (line * line_bytes + byte) ^ flip << 4;
}
