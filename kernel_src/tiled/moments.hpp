// The visitor that takes the moments of each column of a tile, as the epilogue stores it. Columns are channels, and a
// lane visits the same `E::vector` of them in every row that it takes.
#pragma once

#include "normalization/partials.hpp"

template <class Config> struct TiledMoments {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using E = typename Config::E;

  static constexpr int vector = E::vector, wave_cols = Config::tile_n / Config::waves_n, vectors_per_row = wave_cols / vector;
  static_assert(CK_WAVE % vectors_per_row == 0);

  int rows = 0;
  ShiftedSums sums[vector] = {};

  DEVICE void begin_tile(const Parameters&, const Tile&) {}

  template <class View, class Accumulator, class Value>
  DEVICE void visit(const Parameters&, const Tile&, const typename View::Coord&, int e, Accumulator, Value value) {
    const float stored = Pack<typename E::Element, 1>::of([&](int) { return value; })[0];
    if (rows == 0) sums[e].shift = stored;
    sums[e].add(stored);
    rows += e == vector - 1;
  }

  // So many elements of each lane's vector fit in shared memory at once. The padding spreads them over the banks.
  static constexpr int pass_elements = Config::moments_per_pass, fields = Moments<float>::fields;
  static DEVICE int shared_offset(int thread, int e, int field) {
    return ((field * pass_elements + e % pass_elements) * (CK_THREADS + 4) + thread) * 4;
  }

  // Merges what all lanes have left in shared memory for one column, in a fixed order.
  static DEVICE Moments<float> merge_column(int col) {
    Moments<float> total = {};
    NO_UNROLL for (int wave = col / wave_cols; wave < CK_THREADS / CK_WAVE; wave += Config::waves_n)
      UNROLL for (int row = 0; row < CK_WAVE / vectors_per_row; ++row) {
        const int thread = wave * CK_WAVE + row * vectors_per_row + col % wave_cols / vector;
        Moments<float> other;
        UNROLL for (int i = 0; i < fields; ++i) other.field[i] = Pack<float, 1>{load_shared<4>(shared_offset(thread, col, i))}[0];
        total.merge(other);
      }
    return total;
  }

  DEVICE void end_tile(const Parameters& p, const Tile& t) {
    UNROLL for (int first = 0; first < vector; first += pass_elements) {
      barrier();
      UNROLL for (int e = first; e < first + pass_elements; ++e) {
        const Moments<float> own = sums[e].moments(rows);
        UNROLL for (int i = 0; i < fields; ++i)
          store_shared<4>(shared_offset(thread_index(), e, i), Pack<float, 1>::of([&](int) { return own.field[i]; }));
      }
      barrier();
      NO_UNROLL for (u32 i = thread_index(); i < Config::tile_n / vector * pass_elements; i += CK_THREADS) {
        const int col = i / pass_elements * vector + first + i % pass_elements;
        store_moments<typename Config::TileMoments>(p, t, t.row / Config::tile_m, t.col + col, merge_column(col));
      }
    }
  }
};
