// Takes A from its stage to registers, where wgmma could not use it as it lies in shared memory. The loads of the
// fragments then transpose it, or convert it.
//
// A warp has 16 rows and 32 bytes of K in one wgmma. Lane 4r + c holds word c of rows r and r + 8, and then word c + 4.
#pragma once

#include "arch/sm90.hpp"
#include "common/swizzle.hpp"
#include "core/numbers.hpp"

struct FragmentLane {
  u32 thread = u32(thread_index()) % warpgroup_threads, row = thread / 32 * 16 + thread % 32 / 4, word = thread % 4;
};

// For MN-major TF32, since wgmma transposes only 16-bit operands. A stage is panels of 32 rows, with a line for each k.
template <class A> struct TransposingReader {
  static constexpr int line_bytes = 128, panel_rows = line_bytes / 4;

  // The swizzle puts a warp's 8 rows of lines c and c ^ 1 in the same banks, so the odd lanes start with line c + 4.
  bool is_odd;
  u32 first;  // The thread's other elements of a fragment differ from this offset in a few bits.

  DEVICE explicit TransposingReader(FragmentLane lane = {})
      : is_odd(lane.word % 2),
        first(lane.row / panel_rows * A::leading_bytes + swizzle<line_bytes>(lane.word + 4 * is_odd, lane.row % panel_rows * 4)) {}

  DEVICE void read(int (&fragment)[4], int atom_offset, int k_step) const {
    static_assert(A::swizzle_bytes == line_bytes);
    const int offset = atom_offset + k_step * 8 * line_bytes;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int x = load_shared<4>(offset + (first ^ swizzle<line_bytes>(0, half * 8 * 4))).word[0];
      const int y = load_shared<4>(offset + (first ^ swizzle<line_bytes>(4, half * 8 * 4))).word[0];
      fragment[half] = is_odd ? y : x;
      fragment[half + 2] = is_odd ? x : y;
    }
  }
};

// For K-major fp8 that is to be summed in fp32, which only fp16's wgmma does. A k-tile is one line for each row.
template <class A> struct WideningReader {
  static constexpr int line_bytes = A::swizzle_bytes;
  u32 first;

  DEVICE explicit WideningReader(FragmentLane lane = {}) : first(swizzle<line_bytes>(lane.row, 2 * lane.word)) {}

  DEVICE void read(int (&fragment)[4], int atom_offset, int k_step) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int distance = i % 2 * 8 * line_bytes + i / 2 * 8;
      fragment[i] = fp8_pair_to_fp16(load_shared<2>(atom_offset + distance + (first ^ k_step * 16)).word[0]);
    }
  }
};
