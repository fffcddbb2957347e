// Stream-K, in a fixed order. The tiles that would fill the chip only in part are laid end to end, and their k-tiles are
// cut into equal shares (tiled/work_queue.hpp). A block stores its sums of each such tile in a slot of the workspace.
// A second kernel adds each tile's slots in order and applies the epilogue, so no block waits for another.
#pragma once

#include "common/epilogue.hpp"
#include "common/tile_scheduler.hpp"

// A slot holds strips of 16 columns, so that the lanes of an MMA atom store to few cache lines.
template <class Config, class Parameters, class Tile> DEVICE auto* partial_at(const Parameters& p, const Tile& t, int slot, u32 row, u32 col) {
  constexpr u32 strip = 16;
  auto* const start = Config::Partials::data(p, t) + u32(slot) * (Config::tile_m * Config::tile_n);
  return start + (col / strip * Config::tile_m + row) * strip + col % strip;
}

// The second kernel. A thread makes one vector of the result.
template <class Config> struct StreamKFixup {
  using Parameters = typename Config::Parameters;
  using Grid = typename Config::Grid;
  using E = typename Config::E;
  using Accumulator = typename Config::Partials::Element;
  static constexpr int vectors_per_row = Config::tile_n / E::vector, vectors_per_tile = Config::tile_m * vectors_per_row;
  static constexpr int width = math::min(E::vector, int(16 / sizeof(Accumulator))), unroll = 4;
  using Run = Pack<Accumulator, width>;

  static DEVICE void run_vector(const Parameters& p, index_t tile, u32 row, u32 col) {
    typename Config::Tile t{};
    DenseScheduler::locate<typename Config::TileGrid>(p, Grid::whole_tiles(p) + tile, t);
    if constexpr (Config::swap_ab) t.transpose();
    t.derive(p);
    const auto coord = E::origin(p, t) + E::row(p, t, t.row + row) + E::col(p, t, t.col + col);
    if (t.row + row >= E::rows(p, t) || t.col + col >= E::cols(p, t) || !E::inside(p, t, coord)) return;

    const auto slot_of = [&](index_t k_tile) { return int(uindex_t(k_tile) / uindex_t(Grid::share_k_tiles(p)) + tile); };
    const int first = slot_of(tile * Grid::k_tiles(p)), last = slot_of((tile + 1) * Grid::k_tiles(p) - 1);
    Accumulator sums[E::vector] = {};
    // The loads of `unroll` slots are all in flight before the first is added.
    NO_UNROLL for (int slot = first; slot <= last; slot += unroll) {
      Run loaded[unroll][E::vector / width] = {};
      UNROLL for (int i = 0; i < unroll; ++i)
        UNROLL for (int e = 0; e < E::vector; e += width)
          if (slot + i <= last) loaded[i][e / width] = {load_global<Run::bytes>(partial_at<Config>(p, t, slot + i, row, col + e))};
      UNROLL for (int i = 0; i < unroll; ++i)
        UNROLL for (int e = 0; e < E::vector; ++e) sums[e] = fn::add(sums[e], loaded[i][e / width][e % width]);
    }
    Epilogue<> epilogue;
    epilogue.template store<E>(p, t, coord, epilogue.template load<E>(p, t, coord), sums);
  }

  static DEVICE void run(const Parameters& p) {
    grid_dependency_wait_and_launch();
    const u32 vector = block_index() * CK_THREADS + thread_index(), in_tile = vector % vectors_per_tile;
    if (vector / vectors_per_tile < Config::TileGrid::blocks(p) - Grid::whole_tiles(p))
      run_vector(p, vector / vectors_per_tile, in_tile / vectors_per_row, in_tile % vectors_per_row * E::vector);
  }
};
