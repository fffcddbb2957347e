// Tile schedulers, which turn a block's index into its output tile. `locate` returns false if the block has none.
// `TileGrid` is generated: it gives the counts of tiles, and the tile's sides.
// Rows and columns here are the problem's own, even where the kernel computes the transposed product.
#pragma once

#include "core/view.hpp"

// MI300 deals blocks round-robin to its XCDs, each of which has an L2 cache of its own. This renumbers the blocks so
// that each XCD gets runs of adjacent tiles, which share operands.
template <int xcds> DEVICE u32 remap_xcd(u32 block, u32 blocks) {
  if constexpr (xcds == 1) return block;
  constexpr u32 max_run = 64;
  const u32 start = block / (xcds * max_run) * (xcds * max_run), within = block - start;
  const u32 run = math::min((blocks - start) / xcds, max_run);
  return within < run * xcds ? start + within % xcds * run + within / xcds : block;
}

// Threadblock rasterization: tiles are numbered column by column within groups of `raster_group` rows, so that the
// blocks in flight share both operands in L2.
DEVICE void rasterize(u32 raster_group, u32 index, u32 rows, u32 cols, u32& row, u32& col) {
  const u32 first = index / cols / raster_group * raster_group, within = index - first * cols;
  const u32 height = math::min(rows - first, raster_group);
  col = height == raster_group ? within / raster_group : within / height;
  row = first + within - col * height;
}

// Binary search for the last of 0 ... count - 1 for which a predicate holds. It is taken to hold for 0.
template <class Predicate> DEVICE int last_true(int count, Predicate holds) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (holds(middle)) low = middle;
    else high = middle;
  }
  return low;
}

// Where a group starts on the ragged axis. Clamping keeps every access in bounds, whatever the offsets hold.
template <class TileGrid, class Parameters> DEVICE index_t group_start(const Parameters& p, int group) {
  if (group == 0) return 0;
  const index_t end = int(wave_uniform(load_global<4>(TileGrid::ends(p, group - 1)).word[0]));
  return math::min(math::max(end, index_t(0)), TileGrid::ragged_extent(p));
}

// A batch of GEMMs of one size. Splits are outermost, and batches extend N, so that GEMMs that share rows run together.
struct DenseScheduler {
  template <class TileGrid, class Parameters> static DEVICE bool locate(const Parameters& p, u32 index, TileCoord& t) {
    const u32 rows = TileGrid::row_tiles(p), cols = TileGrid::col_tiles(p), all_cols = cols * TileGrid::batches(p);
    if constexpr (TileGrid::is_split) {
      t.split = index / (rows * all_cols);
      index -= t.split * rows * all_cols;
    }
    u32 row, col;
    rasterize(TileGrid::raster_group, index, rows, all_cols, row, col);
    t.batch = col / cols;
    t.row = index_t(row) * TileGrid::tile_rows;
    t.col = index_t(col % cols) * TileGrid::tile_cols;
    return true;
  }
};

// A grouped GEMM whose groups divide K among them.
struct RaggedKScheduler {
  template <class TileGrid, class Parameters> static DEVICE bool locate(const Parameters& p, u32 index, TileCoord& t) {
    const u32 tiles = TileGrid::row_tiles(p) * TileGrid::col_tiles(p);
    u32 row, col;
    rasterize(TileGrid::raster_group, index % tiles, TileGrid::row_tiles(p), TileGrid::col_tiles(p), row, col);
    t.batch = index / tiles;
    t.row = index_t(row) * TileGrid::tile_rows;
    t.col = index_t(col) * TileGrid::tile_cols;
    t.first = group_start<TileGrid>(p, t.batch);
    t.count = math::max(group_start<TileGrid>(p, t.batch + 1) - t.first, index_t(0));
    return true;
  }
};

// A grouped GEMM whose groups divide M among them. Group g owns the row tiles from start(g) / tile_rows + g on. That
// is always enough and needs no prefix sum; a block that gets a spare tile exits. The rows past the last group's end
// count as one more group, which is filled with zeros.
struct RaggedMScheduler {
  template <class TileGrid, class Parameters> static DEVICE bool locate(const Parameters& p, u32 index, TileCoord& t) {
    u32 row, col;
    rasterize(TileGrid::raster_group, index, TileGrid::row_tiles(p), TileGrid::col_tiles(p), row, col);
    const int groups = TileGrid::batches(p);
    const auto first_tile = [&](int group) { return u32(group_start<TileGrid>(p, group)) / TileGrid::tile_rows + group; };
    const int group = last_true(groups + 1, [&](int g) { return first_tile(g) <= row; });
    t.zero_fill = group == groups;
    t.batch = math::min(group, math::max(groups - 1, 0));
    t.first = group_start<TileGrid>(p, group);
    t.count = (t.zero_fill ? TileGrid::ragged_extent(p) : group_start<TileGrid>(p, group + 1)) - t.first;
    const i64 first_row = i64(row - first_tile(group)) * TileGrid::tile_rows;
    t.row = index_t(first_row);
    t.col = index_t(col) * TileGrid::tile_cols;
    return first_row < t.count;
  }
};

// A list of GEMMs of any sizes. A group's row of the table starts with its first block and its counts of tiles.
struct ListScheduler {
  template <class TileGrid, class Parameters> static DEVICE bool locate(const Parameters& p, u32 index, TileCoord& t) {
    const i64* table = TileGrid::table(p);
    t.batch = last_true(TileGrid::batches(p), [&](int g) { return wave_uniform(table[g * TileGrid::table_width]) <= index; });
    t.entry = table + t.batch * TileGrid::table_width;
    u32 row, col;
    const u32 index_in_group = index - wave_uniform(u32(t.entry[0]));
    const u32 row_tiles = wave_uniform(u32(t.entry[1])), col_tiles = wave_uniform(u32(t.entry[2]));
    rasterize(TileGrid::raster_group, index_in_group, row_tiles, col_tiles, row, col);
    t.row = index_t(row) * TileGrid::tile_rows;
    t.col = index_t(col) * TileGrid::tile_cols;
    return true;
  }
};
