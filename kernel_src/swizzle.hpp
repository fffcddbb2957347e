// Where a byte of a tile lies in shared memory.
#pragma once

#include "platform.hpp"

// Lines of `line_bytes` without padding, as TMA lays them out. The 16-byte chunks within each 128 bytes are permuted,
// so that eight adjacent lines put any one chunk in different banks. With `apart`, lines that many apart do so too.
template <int line_bytes, int apart> DEVICE int swizzle(int line, int byte) {
  constexpr u32 lines_per_128 = larger(128 / line_bytes, 1), chunks = smaller(line_bytes / 16, 8);
  u32 flip = u32(line) / lines_per_128 % chunks;
  if constexpr (apart > 0) flip ^= u32(line) / apart % 8;
  return u32(line) / lines_per_128 * (lines_per_128 * line_bytes) + ((u32(line) % lines_per_128 * line_bytes + byte) ^ flip << 4);
}
