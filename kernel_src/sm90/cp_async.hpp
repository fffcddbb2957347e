// Loads an operand of Hopper's GEMM that TMA cannot: its lines are gathered by an index, or are not aligned to 16 bytes.
// The producers' whole warpgroup copies them with cp.async, to where TMA's 128-byte swizzle would have put them.
//
// The rows of `Operand::Lines` are the lines: the operand's own rows if it is K-major, and else its K.
#pragma once

#include "arch/sm90.hpp"
#include "common/swizzle.hpp"
#include "core/view.hpp"

template <class Config, class Operand> struct CpAsyncLoader {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using View = typename Operand::Lines;
  static constexpr int line_bytes = 128, vector_bytes = View::vector * sizeof(typename View::Element);
  static constexpr int vectors = line_bytes / vector_bytes, line_length = vectors * View::vector;
  // Adjacent threads copy a line, and a thread takes the same vector of every `thread_lines`-th line.
  static constexpr int thread_lines = warpgroup_threads / vectors, own_lines = Operand::lines / thread_lines;
  static constexpr int tile_k = Config::tile_k_bytes / sizeof(typename View::Element);
  static constexpr bool gathers = View::gathers_rows, gathers_k = gathers && Operand::lines_are_k;
  static_assert(Operand::swizzle_bytes == line_bytes && Operand::lines % thread_lines == 0);

  // Where this thread's gathered lines are stored. Lines past the group's end get -1, and so zeros.
  index_t sources[gathers ? own_lines : 1];

  static DEVICE int thread_line() { return u32(thread_index()) / vectors; }
  static DEVICE int thread_vector() { return u32(thread_index()) % vectors; }

  DEVICE void look_up(const Parameters& p, const Tile& t, index_t first_line) {
    const index_t first = first_line + opaque(thread_line());
    UNROLL for (int i = 0; i < own_lines; ++i) sources[i] = View::look_up(p, t, first + i * thread_lines);
    UNROLL for (int i = 0; i < own_lines; ++i)
      if (i * thread_lines >= View::rows(p, t) - first) sources[i] = -1;
  }

  DEVICE CpAsyncLoader(const Parameters& p, const Tile& t) {
    if constexpr (gathers && !gathers_k) look_up(p, t, Operand::first_row(p, t));
  }

  // A gathered K has new lines in each k-tile. Each of a line's threads looks it up for another k-tile, so only one
  // k-tile in eight waits for indices, and the stages in flight cover that wait.
  DEVICE void prepare(const Parameters& p, const Tile& t, index_t k_tile) {
    if constexpr (gathers_k)
      if (uindex_t(k_tile) % vectors == 0) look_up(p, t, (k_tile + thread_vector()) * tile_k);
  }

  DEVICE index_t source(int i, index_t k_tile) const {
    if constexpr (gathers_k) return __shfl_sync(0xffffffff, sources[i], lane_index() - thread_vector() + uindex_t(k_tile) % vectors);
    // Hoisted out of the loop over k-tiles, each line's address and test would take registers that producers lack.
    else return opaque(sources[i]);
  }

  DEVICE void load(const Parameters& p, const Tile& t, index_t k_tile, int stage_offset) const {
    const index_t first_k = k_tile * tile_k, first_row = Operand::first_row(p, t);
    const index_t first_col = (Operand::lines_are_k ? first_row : first_k) + thread_vector() * View::vector;
    // The swizzle repeats every eight lines.
    const auto to = [&](int panel, int i) CK_INLINE {
      const int in_period = i * thread_lines % 8, lines_before = panel * Operand::lines + i * thread_lines - in_period;
      return stage_offset + swizzle<line_bytes>(thread_line() + in_period, vector_bytes * thread_vector()) + lines_before * line_bytes;
    };
    if constexpr (gathers) {
      UNROLL for (int i = 0; i < own_lines; ++i) {
        const auto line = View::origin(p, t) + View::row(p, t, source(i, k_tile));
        UNROLL for (int panel = 0; panel < Operand::panels; ++panel) {
          const index_t col = first_col + panel * line_length;
          const auto coord = line + View::col(p, t, col);
          const bool valid = (col < View::cols(p, t)) & View::inside(p, t, coord);
          cp_async<vector_bytes>(to(panel, i), View::data(p, t) + coord.offset[0], valid);
        }
      }
    } else {
      // These lines are channels, which are evenly spaced and have no padding.
      const index_t first_line = (Operand::lines_are_k ? first_k : first_row) + opaque(thread_line());
      const i64 line_stride = View::row(p, t, 1).offset[0];
      UNROLL for (int panel = 0; panel < Operand::panels; ++panel) {
        const index_t col = first_col + panel * line_length;
        const auto* from = View::data(p, t) + (View::origin(p, t) + View::row(p, t, first_line) + View::col(p, t, col)).offset[0];
        const index_t lines_left = col < View::cols(p, t) ? View::rows(p, t) - first_line : 0;
        UNROLL for (int i = 0; i < own_lines; ++i)
          cp_async<vector_bytes>(to(panel, i), from + i * thread_lines * line_stride, i * thread_lines < lines_left);
      }
    }
  }
};
