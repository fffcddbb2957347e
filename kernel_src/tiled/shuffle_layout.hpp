// Where a wave's accumulators lie in shared memory during CShuffle, as byte offsets.
//
// They are stored as the lanes hold them, a few columns from each of several rows. They are read back in runs of
// `run_bytes` for each lane, 16 bytes at a time, so that adjacent lanes skip the banks of the rest of their runs.
#pragma once

#include "common/swizzle.hpp"

// Rows with `padding` more elements. That keeps the stores free of bank conflicts, but not the reads.
template <class Op, int cols, int padding> struct PaddedShuffle {
  static constexpr int size = sizeof(typename Op::Accumulator), pitch = (cols + padding) * size;

  // Accumulator r of the atom that starts at this row and column.
  static DEVICE int of_accumulator(int base, int lane, int row, int col, int r) {
    return base + (row + Op::accumulator_row(lane, r)) * pitch + (col + Op::accumulator_col(lane, r)) * size;
  }
  static DEVICE int of_run(int base, u32 row, u32 col) { return base + row * pitch + col * size; }
  static DEVICE int within_run(int start, int byte) { return start + byte; }
};

// Rows without padding, whose 16-byte chunks are permuted within each line of 128 bytes.
template <class Op, int cols, int run_bytes> struct SwizzledShuffle {
  static constexpr int size = sizeof(typename Op::Accumulator), pitch = cols * size, line_bytes = 128;

  static DEVICE u32 offset(u32 row, u32 col) {
    const u32 plain = row * pitch + col * size;
    // Runs that meet in the same banks start with different chunks.
    const u32 for_reads = plain / swizzle_span % math::max(run_bytes / 16, 1) * 16;
    // A cycle of a store takes an atom's width from each of several rows. They go to different parts of a line.
    constexpr u32 atom_bytes = Op::cols * size, parts = line_bytes / atom_bytes, rows_in_line = math::max(line_bytes / pitch, 1);
    const u32 row_step = Op::accumulator_row(Op::cols, 0);
    const u32 part = row_step >= rows_in_line ? row / row_step % parts : row / rows_in_line % math::max(parts / rows_in_line, 1u);
    return plain ^ for_reads ^ part * atom_bytes;
  }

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
