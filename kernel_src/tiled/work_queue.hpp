// What a persistent block of the tiled kernel works on, one item after another.
//
// `Grid` is generated. Of its `blocks`, block b takes tiles b, b + blocks, and so on, up to `whole_tiles`. Under
// Stream-K (tiled/stream_k.hpp) it may then take a share of the k-tiles of all remaining tiles.
#pragma once

#include "common/tile_scheduler.hpp"

// A range of K in one tile. Unless the tile is whole, the sums go to a `slot` in the workspace.
template <class Tile> struct WorkItem {
  Tile t;
  index_t first_k, end_k;
  int slot = -1;
};

// The spare tiles of RaggedMScheduler would leave persistent blocks with uneven shares. This numbers the tiles exactly,
// by moving forward through the groups, so indices must not decrease.
template <class TileGrid> struct RaggedMCursor {
  int group = -1;
  u32 first_tile = 0, row_tiles = 0;
  index_t first_row = 0, end_row = 0;

  template <class Parameters> DEVICE bool locate(const Parameters& p, u32 index, TileCoord& t) {
    const int groups = TileGrid::batches(p);
    const u32 col_tiles = TileGrid::col_tiles(p);
    while (index - first_tile >= row_tiles * col_tiles) {
      if (group == groups) return false;
      first_tile += row_tiles * col_tiles;
      first_row = end_row;
      // The rows past the last group's end count as one more group, of zeros.
      end_row = ++group == groups ? TileGrid::ragged_extent(p) : math::max(group_start<TileGrid>(p, group + 1), first_row);
      row_tiles = u32(ceil_div(uindex_t(end_row - first_row), TileGrid::tile_rows));
    }
    // Each raster group reads all the group's weights, so they get even heights.
    u32 row, col;
    rasterize(ceil_div(row_tiles, ceil_div(row_tiles, TileGrid::raster_group)), index - first_tile, row_tiles, col_tiles, row, col);
    t.zero_fill = group == groups;
    t.batch = math::min(group, math::max(groups - 1, 0));
    t.first = first_row;
    t.count = end_row - first_row;
    t.row = index_t(row) * TileGrid::tile_rows;
    t.col = index_t(col) * TileGrid::tile_cols;
    return true;
  }
};

// Completes an item whose tile a scheduler has located. Under split-K each split takes the same whole number of
// k-tiles, so the last ones may get less or nothing.
template <class Config, class Parameters, class Item> DEVICE void complete_item(const Parameters& p, Item& item) {
  auto& t = item.t;
  if constexpr (Config::swap_ab) t.transpose();
  t.derive(p);
  const index_t k = t.zero_fill ? 0 : Config::A::cols(p, t);
  item.first_k = 0;
  item.end_k = k;
  if constexpr (Config::TileGrid::is_split) {
    const index_t k_per_split = ceil_div(ceil_div(k, Config::tile_k), Config::TileGrid::splits(p)) * Config::tile_k;
    item.first_k = index_t(math::min(i64(t.split) * k_per_split, i64(k)));
    item.end_k = item.first_k + math::min(k_per_split, k - item.first_k);
  }
}

template <class Config> struct WorkQueue {
  using Parameters = typename Config::Parameters;
  using Grid = typename Config::Grid;
  using TileGrid = typename Config::TileGrid;
  using Scheduler = typename Config::Scheduler;
  using Item = WorkItem<typename Config::Tile>;

  u32 index = block_index();  // Past the whole tiles it counts Stream-K's shares.
  index_t taken = 0;          // the k-tiles of the block's share that it has had
  RaggedMCursor<TileGrid> cursor;

  DEVICE explicit WorkQueue(const Parameters& p) {
    const u32 blocks_with_tiles = math::min(Grid::blocks(p), Grid::whole_tiles(p));
    if (index < blocks_with_tiles) index = remap_xcd<Config::xcds>(index, blocks_with_tiles);
  }

  // AMD divides in vector registers, where the quotients would otherwise stay throughout the main loop.
  static DEVICE void to_scalar_registers(TileCoord& t) {
    t.batch = wave_uniform(t.batch);
    t.row = wave_uniform(t.row);
    t.col = wave_uniform(t.col);
  }

  // If there is no further item, it returns false and leaves the last one's tile with an empty range of K.
  DEVICE bool next(const Parameters& p, Item& item) {
    item.end_k = item.first_k;
    if (index >= Grid::whole_tiles(p)) {
      if constexpr (Config::stream_k) return next_of_share(p, item);
      else return false;
    }
    if constexpr (is_same_v<Scheduler, RaggedMScheduler>) {
      if (!cursor.locate(p, index, item.t)) return false;
    } else {
      Scheduler::template locate<TileGrid>(p, index, item.t);
    }
    to_scalar_registers(item.t);
    complete_item<Config>(p, item);
    index += Grid::blocks(p);
    return true;
  }

  // A share may end one tile and begin the next. A share's number plus a tile's is different for each such part.
  DEVICE bool next_of_share(const Parameters& p, Item& item) {
    const index_t share = index - Grid::whole_tiles(p), first = share * Grid::share_k_tiles(p) + taken;
    const index_t end = math::min((share + 1) * Grid::share_k_tiles(p), Grid::shared_k_tiles(p));
    if (first >= end) return false;
    const index_t tile = wave_uniform(uindex_t(first) / uindex_t(Grid::k_tiles(p))), first_in_tile = first - tile * Grid::k_tiles(p);
    const index_t count = math::min(end - first, Grid::k_tiles(p) - first_in_tile);
    Scheduler::template locate<TileGrid>(p, Grid::whole_tiles(p) + tile, item.t);
    to_scalar_registers(item.t);
    complete_item<Config>(p, item);
    item.first_k = first_in_tile * Config::tile_k;
    item.end_k = math::min(item.first_k + count * Config::tile_k, item.end_k);
    item.slot = share + tile;
    taken += count;
    return true;
  }
};
