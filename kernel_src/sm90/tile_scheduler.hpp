// The tiles of a block that stays for many. Every warp follows its own cursor, so none has to tell the others.
#pragma once

#include "common/tile_scheduler.hpp"

// Any order that can find a tile from its number alone.
template <class Order, class TileGrid> struct Cursor {
  template <class Parameters> DEVICE bool seek(const Parameters& p, u32 index, TileCoord& t) {
    return index < TileGrid::blocks(p) && Order::template locate<TileGrid>(p, index, t);
  }
};

// Spare tiles would leave blocks with uneven shares, so this one counts each group's tiles, a lane for each of 32
// groups at a time. Indices must not decrease.
template <class TileGrid> struct Cursor<RaggedMScheduler, TileGrid> {
  int window = -32;
  u32 end = 0;  // of the tiles of this lane's group
  index_t first = 0, count = 0;

  template <class Parameters> DEVICE bool seek(const Parameters& p, u32 index, TileCoord& t) {
    constexpr u32 all = 0xffffffff;
    const int groups = TileGrid::batches(p), lane = lane_index();
    for (u32 before; (before = __shfl_sync(all, end, 31)) <= index;) {
      window += 32;
      if (window > groups) return false;
      const int group = math::min(window + lane, groups);
      first = group_start<TileGrid>(p, group);
      count = (group == groups ? TileGrid::ragged_extent(p) : group_start<TileGrid>(p, group + 1)) - first;
      if (count < 0 || window + lane > groups) count = 0;
      end = ceil_div(u32(count), TileGrid::tile_rows) * TileGrid::col_tiles(p);
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(all, end, distance);
        if (lane >= distance) end += earlier;
      }
      end += before;
    }
    const int owner = __popc(__ballot_sync(all, end <= index));
    t.zero_fill = window + owner == groups;
    t.batch = math::min(window + owner, groups - 1);
    t.first = __shfl_sync(all, first, owner);
    t.count = __shfl_sync(all, count, owner);
    const u32 rows = ceil_div(u32(t.count), TileGrid::tile_rows), cols = TileGrid::col_tiles(p);
    u32 row, col;
    // Each band reads all the group's weights, so bands are of even heights.
    rasterize(ceil_div(rows, ceil_div(rows, TileGrid::raster_group)), index + rows * cols - __shfl_sync(all, end, owner), rows, cols, row, col);
    t.row = index_t(row) * TileGrid::tile_rows;
    t.col = index_t(col) * TileGrid::tile_cols;
    return true;
  }
};
