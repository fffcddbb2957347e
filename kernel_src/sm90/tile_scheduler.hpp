// The schedulers of common/tile_scheduler.hpp for a persistent block, which takes every gridDim.x-th tile.
// Each warp keeps its own, and `locate` returns false once the index is past the last tile.
#pragma once

#include "common/tile_scheduler.hpp"

template <class Scheduler, class TileGrid> struct PersistentScheduler {
  template <class Parameters> DEVICE bool locate(const Parameters& p, u32 index, TileCoord& t) {
    return index < TileGrid::blocks(p) && Scheduler::template locate<TileGrid>(p, index, t);
  }
};

// A grouped GEMM whose groups divide M among them. The spare tiles of RaggedMScheduler would leave persistent blocks
// with uneven shares, so this one numbers the tiles exactly: by a warp-wide prefix sum over 32 groups at a time, one
// in each lane. Indices must not decrease. The rows past the last group's end count as one more group, of zeros.
template <class TileGrid> struct PersistentScheduler<RaggedMScheduler, TileGrid> {
  int first_group = -32;            // the group that lane 0 has
  u32 tiles_end = 0;                // the count of tiles up to the end of this lane's group
  index_t first_row = 0, rows = 0;  // that group's range of M

  template <class Parameters> DEVICE bool locate(const Parameters& p, u32 index, TileCoord& t) {
    constexpr u32 all_lanes = 0xffffffff;
    const int groups = TileGrid::batches(p), lane = lane_index();

    // Moves on by 32 groups until they include the tile.
    for (u32 tiles_before; (tiles_before = __shfl_sync(all_lanes, tiles_end, 31)) <= index;) {
      first_group += 32;
      if (first_group > groups) return false;
      const int group = math::min(first_group + lane, groups);
      first_row = group_start<TileGrid>(p, group);
      rows = (group == groups ? TileGrid::ragged_extent(p) : group_start<TileGrid>(p, group + 1)) - first_row;
      if (rows < 0 || first_group + lane > groups) rows = 0;

      // An inclusive scan (Kogge-Stone) of the groups' counts of tiles.
      tiles_end = ceil_div(u32(rows), TileGrid::tile_rows) * TileGrid::col_tiles(p);
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(all_lanes, tiles_end, distance);
        if (lane >= distance) tiles_end += earlier;
      }
      tiles_end += tiles_before;
    }

    // The tile is in the first lane's group that ends after it.
    const int owner = __popc(__ballot_sync(all_lanes, tiles_end <= index));
    t.zero_fill = first_group + owner == groups;
    t.batch = math::min(first_group + owner, groups - 1);
    t.first = __shfl_sync(all_lanes, first_row, owner);
    t.count = __shfl_sync(all_lanes, rows, owner);

    // Each raster group reads all the group's weights, so they get even heights and none is left with a row or two.
    const u32 row_tiles = ceil_div(u32(t.count), TileGrid::tile_rows), col_tiles = TileGrid::col_tiles(p);
    const u32 raster_group = ceil_div(row_tiles, ceil_div(row_tiles, TileGrid::raster_group));
    const u32 index_in_group = index + row_tiles * col_tiles - __shfl_sync(all_lanes, tiles_end, owner);
    u32 row, col;
    rasterize(raster_group, index_in_group, row_tiles, col_tiles, row, col);
    t.row = index_t(row) * TileGrid::tile_rows;
    t.col = index_t(col) * TileGrid::tile_cols;
    return true;
  }
};
