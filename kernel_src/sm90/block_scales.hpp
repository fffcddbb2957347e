// Block scales in Hopper's GEMM. A k-tile is one block of K, and its promotion multiplies it by its scales.
//
// A thread's accumulators lie in two rows of each atom, and its columns in one block of B, or in one for each half of a
// gate. So it needs few scales, and reads them straight from global memory while the k-tile's MMAs run. A row's scales
// are adjacent, so all but the first come from L1.
#pragma once

#include "arch/sm90.hpp"
#include "core/view.hpp"

struct Unscaled {
  struct Factors {
    DEVICE float of(int, int) const { return 1; }
  };
  template <class... Any> DEVICE Unscaled(const Any&...) {}
  DEVICE Factors load(index_t) const { return {}; }
};

template <class Config> struct Sm90BlockScales {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using A = typename Config::ScalesA;
  using B = typename Config::ScalesB;
  static constexpr int run = Config::scale_run, runs = Config::wgmma_n / run;  // Each run of columns has one scale.
  static_assert(Config::tile_k_bytes == scale_block && scale_block % run == 0 && !Config::swap_ab);

  struct Factors {
    float of_a[Config::m_atoms][2], of_b[runs];
    DEVICE float of(int atom, int i) const { return of_a[atom][i / 2 % 2] * of_b[2 * i / run]; }
  };

  const Parameters& p;
  const Tile& t;
  typename A::Coord rows[Config::m_atoms][2];
  typename B::Coord cols[runs];

  // `row` is that of the thread's first accumulator, and `col` the first column of its consumer.
  DEVICE Sm90BlockScales(const Parameters& p, const Tile& t, index_t row, index_t col) : p(p), t(t) {
    UNROLL for (int i = 0; i < 2 * Config::m_atoms; ++i)
      rows[i / 2][i % 2] = row_start<A>(p, t, math::min(row + i / 2 * 64 + i % 2 * 8, A::rows(p, t) - 1));
    UNROLL for (int j = 0; j < runs; ++j) cols[j] = B::mapped(p, t, row_start<B>(p, t, col + j * run));
  }

  template <class View> DEVICE float scale(typename View::Coord coord, index_t k_tile) const {
    coord = coord + View::col(p, t, k_tile);
    return load_operand<View>(p, t, GlobalReader<float, View::under_2gb>(View::data(p, t)), coord, View::inside(p, t, coord))[0];
  }

  DEVICE Factors load(index_t k_tile) const {
    Factors factors;
    UNROLL for (int i = 0; i < 2 * Config::m_atoms; ++i) factors.of_a[i / 2][i % 2] = scale<A>(rows[i / 2][i % 2], k_tile);
    UNROLL for (int j = 0; j < runs; ++j) factors.of_b[j] = scale<B>(cols[j], k_tile);
    return factors;
  }
};
