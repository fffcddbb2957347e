// Where a wave's results lie in shared memory during CShuffle, as byte offsets.
//
// They are stored as the lanes hold them, a few columns from each of several rows. They are read back in runs of
// `run_bytes` for each lane, 16 bytes at a time, so that adjacent lanes skip the banks of the rest of their runs.
#pragma once

#include "common/swizzle.hpp"

// Rows of `cols` elements of `size` bytes, whose 16-byte chunks are permuted within each line of 128 bytes.
template <class Op, int size, int cols, int run_bytes> struct ShuffleLayout {
  static constexpr int pitch = cols * size, line_bytes = 128;
  static constexpr int row_lanes = Op::by_ldmatrix ? 4 : Op::cols;  // So many adjacent lanes store to one row.

  static DEVICE u32 offset(u32 row, u32 col) {
    const u32 plain = row * pitch + col * size;
    // Runs that meet in the same banks start with different chunks.
    const u32 for_reads = plain / swizzle_span % math::max(run_bytes / 16, 1) * 16;
    // A cycle of a store takes a piece from each of several rows. They go to different parts of a line.
    constexpr u32 piece_bytes = row_lanes * Op::run * size, parts = line_bytes / piece_bytes, rows_in_line = math::max(line_bytes / pitch, 1);
    const u32 row_step = Op::accumulator_row(row_lanes, 0);
    const u32 part = row_step >= rows_in_line ? row / row_step % parts : row / rows_in_line % math::max(parts / rows_in_line, 1u);
    return plain ^ for_reads ^ part * piece_bytes;
  }

  // Accumulator r of the atom that starts at this row and column.
  //
  // The offset is linear in the bits of the row and the column, and the lane has bits of its own in both. All but a
  // few of a lane's addresses thus differ only by constants, which the instructions hold.
  static DEVICE int of_accumulator(int base, int lane, int row, int col, int r) {
    const u32 own = base + offset(Op::accumulator_row(lane, 0), Op::accumulator_col(lane, 0));
    const u32 constant = offset(row + Op::accumulator_row(0, r), col + Op::accumulator_col(0, r));
    return (own ^ constant % line_bytes) + constant / line_bytes * line_bytes;
  }
  static DEVICE int of_run(int base, u32 row, u32 col) { return base + offset(row, col); }
  static DEVICE int within_run(int start, int byte) { return start ^ byte; }
};
