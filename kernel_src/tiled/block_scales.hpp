// Block scales in the tiled kernel. A k-tile lies within one block of K, so it has one scale for each row of A and of B.
// They go through shared memory behind the operands' tiles. The k-tile is summed apart, and then scaled and added.
#pragma once

#include "core/view.hpp"

struct NoScales {
  struct Registers {};
  static constexpr int bytes = 0;
  template <class... Any> DEVICE NoScales(const Any&...) {}
  template <class... Any> DEVICE void load(const Any&...) const {}
  template <class... Any> DEVICE void store(const Any&...) const {}
};

// Brings the scales of one operand's `rows`. In a small tile the spare threads repeat the others' work.
template <class View, int rows, bool is_ocp_as_fnuz> struct ScaleLoader {
  static constexpr int count = ceil_div(rows, CK_THREADS);
  struct Registers { Pack<float, 1> scale[count]; };

  GlobalReader<float, View::under_2gb> reader;
  typename View::Coord row_coords[count];

  static DEVICE int row_of(int i) { return u32(i * CK_THREADS + thread_index()) % rows; }

  template <class Parameters, class Tile> DEVICE ScaleLoader(const Parameters& p, const Tile& t, index_t first_row) : reader(View::data(p, t)) {
    UNROLL for (int i = 0; i < count; ++i)
      row_coords[i] = View::mapped(p, t, row_start<View>(p, t, math::min(first_row + row_of(i), View::rows(p, t) - 1)));
  }

  template <class Parameters, class Tile> DEVICE void load(const Parameters& p, const Tile& t, index_t block, bool valid, Registers& registers) const {
    UNROLL for (int i = 0; i < count; ++i) {
      const auto coord = row_coords[i] + View::col(p, t, block);
      registers.scale[i] = load_operand<View>(p, t, reader, coord, valid & View::inside(p, t, coord));
    }
  }

  DEVICE void store(const Registers& registers, int at) const {
    UNROLL for (int i = 0; i < count; ++i)
      store_shared<4>(at + 4 * row_of(i), Pack<float, 1>::of([&](int) { return registers.scale[i][0] * (is_ocp_as_fnuz ? 2 : 1); }));
  }
};

template <class Config> struct BlockScales {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using A = ScaleLoader<typename Config::ScalesA, Config::tile_m, Config::ocp_as_fnuz_a>;
  using B = ScaleLoader<typename Config::ScalesB, Config::tile_n, Config::ocp_as_fnuz_b>;
  // The next stage has to start where the swizzle's pattern does.
  static constexpr int b_offset = 4 * Config::tile_m, bytes = ceil_div(b_offset + 4 * Config::tile_n, 256) * 256;
  static_assert(scale_block % Config::tile_k == 0 && !Config::interleaved);

  struct Registers {
    typename A::Registers a;
    typename B::Registers b;
  };
  A a;
  B b;

  DEVICE BlockScales(const Parameters& p, const Tile& t) : a(p, t, t.row), b(p, t, t.col) {}

  DEVICE void load(const Parameters& p, const Tile& t, index_t first_k, index_t end_k, Registers& registers) const {
    a.load(p, t, uindex_t(first_k) / scale_block, first_k < end_k, registers.a);
    b.load(p, t, uindex_t(first_k) / scale_block, first_k < end_k, registers.b);
  }
  DEVICE void store(const Registers& registers, int at) const {
    a.store(registers.a, at);
    b.store(registers.b, at + b_offset);
  }

  // Adds a k-tile's sums to the accumulators of the wave whose tile starts at (row, col).
  template <class Atom, int m, int n> static DEVICE void add_scaled(Atom (&acc)[m][n], const Atom (&unscaled)[m][n], int at, int row, int col) {
    const int lane = lane_index();
    const auto scale = [](int from) CK_INLINE { return Pack<float, 1>{load_shared<4>(from)}[0]; };
    // A lane's place and an accumulator's add up, so all of these reads take two registers for their addresses.
    const int own_a = at + 4 * (row + Op::accumulator_row(lane, 0)), own_b = at + b_offset + 4 * (col + Op::accumulator_col(lane, 0));
    UNROLL for (int i = 0; i < m; ++i)
      UNROLL for (int r = 0; r < Op::accumulators; ++r) {
        const float of_a = scale(own_a + 4 * (i * Op::rows + Op::accumulator_row(0, r)));
        UNROLL for (int j = 0; j < n; ++j) {
          const float of_b = scale(own_b + 4 * (j * Op::cols + Op::accumulator_col(0, r)));
          acc[i][j][r] = native::fma(unscaled[i][j][r], of_a * of_b, acc[i][j][r]);
        }
      }
  }
};
