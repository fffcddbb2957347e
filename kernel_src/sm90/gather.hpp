// Loads an operand of Hopper's GEMM whose lines are gathered by an index. TMA cannot do that on sm_90, so the producers'
// whole warpgroup copies them with cp.async, to where TMA's 128-byte swizzle would have put them.
//
// The rows of `Operand::Gathered` are the lines: the operand's own rows if it is K-major, and else its K.
#pragma once

#include "arch/sm90.hpp"
#include "common/swizzle.hpp"
#include "core/view.hpp"

template <class Config, class Operand> struct GatheringLoader {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using View = typename Operand::Gathered;
  static constexpr int line_bytes = 128, chunks = line_bytes / 16, chunk = View::vector, line_length = chunks * chunk;
  // Eight adjacent threads copy a line, and a thread takes the same chunk of every 16th line.
  static constexpr int thread_lines = warpgroup_threads / chunks, own_lines = Operand::lines / thread_lines;
  static constexpr int tile_k = Config::tile_k_bytes / sizeof(typename View::Element);
  static_assert(chunk * sizeof(typename View::Element) == 16 && Operand::swizzle_bytes == line_bytes && Operand::lines % thread_lines == 0);

  // Where this thread's lines are stored. Lines past the group's end get -1, and so zeros.
  index_t sources[own_lines];

  static DEVICE int thread_line() { return u32(thread_index()) / chunks; }
  static DEVICE int thread_chunk() { return u32(thread_index()) % chunks; }

  DEVICE void look_up(const Parameters& p, const Tile& t, index_t first_line) {
    const index_t first = first_line + opaque(thread_line());
    UNROLL for (int i = 0; i < own_lines; ++i) sources[i] = View::look_up(p, t, first + i * thread_lines);
    UNROLL for (int i = 0; i < own_lines; ++i)
      if (i * thread_lines >= View::rows(p, t) - first) sources[i] = -1;
  }

  DEVICE GatheringLoader(const Parameters& p, const Tile& t) {
    if constexpr (!Operand::gathers_k) look_up(p, t, Operand::first_row(p, t));
  }

  // A gathered K has new lines in each k-tile. Each of a line's eight threads looks it up for another k-tile, so only
  // one k-tile in eight waits for indices, and the stages in flight cover that wait.
  DEVICE void prepare(const Parameters& p, const Tile& t, index_t k_tile) {
    if (Operand::gathers_k && uindex_t(k_tile) % chunks == 0) look_up(p, t, (k_tile + thread_chunk()) * tile_k);
  }

  DEVICE index_t source(int i, index_t k_tile) const {
    if constexpr (Operand::gathers_k) return __shfl_sync(0xffffffff, sources[i], lane_index() - thread_chunk() + uindex_t(k_tile) % chunks);
    // Hoisted out of the loop over k-tiles, each line's address and test would take registers that producers lack.
    else return opaque(sources[i]);
  }

  DEVICE void load(const Parameters& p, const Tile& t, index_t k_tile, int stage_offset) const {
    const int to = stage_offset + swizzle<line_bytes>(thread_line(), 16 * thread_chunk());
    const index_t first_col = (Operand::gathers_k ? Operand::first_row(p, t) : k_tile * tile_k) + thread_chunk() * chunk;
    UNROLL for (int i = 0; i < own_lines; ++i) {
      const auto line = View::origin(p, t) + View::row(p, t, source(i, k_tile));
      UNROLL for (int panel = 0; panel < Operand::panels; ++panel) {
        const index_t col = first_col + panel * line_length;
        const auto coord = line + View::col(p, t, col);
        const bool valid = (col < View::cols(p, t)) & View::inside(p, t, coord);
        cp_async<16>(to + (panel * Operand::lines + i * thread_lines) * line_bytes, View::data(p, t) + coord.offset[0], valid);
      }
    }
  }
};
