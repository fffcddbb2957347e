// Takes an MN-major TF32 operand from its stage to registers. wgmma transposes only 16-bit operands in shared memory,
// but it also takes A as fragments, and the loads that fill those can do the transposing.
#pragma once

#include "arch/sm90.hpp"
#include "common/swizzle.hpp"

// A stage is a sequence of panels of 32 rows, with a line for each k. Of the 16 x 8 elements that its warp has in one
// wgmma, lane 4r + c holds (r, c), (r + 8, c), (r, c + 4) and (r + 8, c + 4).
template <class A, int m_atoms, int k_steps> struct TransposingReader {
  using Fragments = int[m_atoms][k_steps][4];
  static constexpr int line_bytes = 128, panel_rows = line_bytes / 4;

  // The swizzle puts a warp's 8 rows of lines c and c ^ 1 in the same banks, so the odd lanes start with line c + 4.
  bool is_odd;
  u32 first;  // The thread's other elements of a fragment differ from this offset in a few bits.

  DEVICE explicit TransposingReader(int consumer) {
    const u32 thread = u32(thread_index()) % warpgroup_threads, row = thread / 32 * 16 + thread % 32 / 4, c = thread % 4;
    const u32 panel_offset = consumer * A::consumer_bytes + row / panel_rows * A::leading_bytes;
    is_odd = c % 2;
    first = panel_offset + swizzle<line_bytes>(c + 4 * is_odd, row % panel_rows * 4);
  }

  DEVICE void read(Fragments& fragments, int stage_offset) const {
    static_assert(A::swizzle_bytes == line_bytes);
    UNROLL for (int m = 0; m < m_atoms; ++m)
      UNROLL for (int k = 0; k < k_steps; ++k)
        UNROLL for (int half = 0; half < 2; ++half) {
          const int offset = stage_offset + m * A::m_atom_bytes + k * 8 * line_bytes;
          const int x = load_shared<4>(offset + (first ^ swizzle<line_bytes>(0, half * 8 * 4))).word[0];
          const int y = load_shared<4>(offset + (first ^ swizzle<line_bytes>(4, half * 8 * 4))).word[0];
          fragments[m][k][half] = is_odd ? y : x;
          fragments[m][k][half + 2] = is_odd ? x : y;
        }

    // The registers have to be written before the wgmma.fence that follows.
    UNROLL for (auto& atom : fragments)
      UNROLL for (auto& k_step : atom)
        UNROLL for (int& value : k_step) warpgroup_fence_operand(value);
  }
};
