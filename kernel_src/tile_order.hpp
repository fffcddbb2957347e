// Which tile a block computes. `Shape` is generated: it gives the counts of tiles, and the tile's sides.
// Rows and columns here are the problem's own, even where the kernel computes the transposed product.
#pragma once

#include "indexing.hpp"

// Blocks are dealt in turn to dies that each have an L2 cache. This gives every die runs of adjacent tiles instead.
template <int dies> DEVICE u32 gather_by_die(u32 block, u32 blocks) {
  if constexpr (dies == 1) return block;
  constexpr u32 longest_run = 64;
  const u32 start = block / (dies * longest_run) * (dies * longest_run), within = block - start;
  const u32 run = smaller((blocks - start) / dies, longest_run);
  return within < run * dies ? start + within % dies * run + within / dies : block;
}

// Walks down bands of rows, so that the blocks in flight share both operands in L2.
DEVICE void walk_bands(u32 band, u32 index, u32 rows, u32 cols, u32& row, u32& col) {
  const u32 first = index / cols / band * band, within = index - first * cols;
  const u32 height = smaller(rows - first, band);
  col = height == band ? within / band : within / height;
  row = first + within - col * height;
}

// The last of 0 ... count - 1 that `begun` holds for. It is taken to hold for 0.
template <class Predicate> DEVICE int last_begun(int count, Predicate begun) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (begun(middle)) low = middle;
    else high = middle;
  }
  return low;
}

// Where a group starts on the ragged axis. Clamping keeps every access in bounds, whatever the offsets hold.
template <class Shape, class Parameters> DEVICE index_t group_start(const Parameters& p, int group) {
  if (group == 0) return 0;
  const index_t end = int(uniform(load_global<4>(Shape::ends(p, group - 1)).word[0]));
  return smaller(larger(end, index_t(0)), Shape::ragged_extent(p));
}

// Products of one size. A slice's tiles run together, and so do the products that share rows.
struct DenseOrder {
  template <class Shape, class Parameters> static DEVICE bool locate(const Parameters& p, u32 index, Position& t) {
    const u32 rows = Shape::row_tiles(p), cols = Shape::col_tiles(p), all_cols = cols * Shape::batches(p);
    if constexpr (Shape::sliced) {
      t.slice = index / (rows * all_cols);
      index -= t.slice * rows * all_cols;
    }
    u32 row, col;
    walk_bands(Shape::band, index, rows, all_cols, row, col);
    t.batch = col / cols;
    t.row = index_t(row) * Shape::tile_rows;
    t.col = index_t(col % cols) * Shape::tile_cols;
    return true;
  }
};

// Groups that split the reduction axis.
struct RaggedDepthOrder {
  template <class Shape, class Parameters> static DEVICE bool locate(const Parameters& p, u32 index, Position& t) {
    const u32 tiles = Shape::row_tiles(p) * Shape::col_tiles(p);
    u32 row, col;
    walk_bands(Shape::band, index % tiles, Shape::row_tiles(p), Shape::col_tiles(p), row, col);
    t.batch = index / tiles;
    t.row = index_t(row) * Shape::tile_rows;
    t.col = index_t(col) * Shape::tile_cols;
    t.first = group_start<Shape>(p, t.batch);
    t.count = larger(group_start<Shape>(p, t.batch + 1) - t.first, index_t(0));
    return true;
  }
};

// Groups that split the rows. Group g owns the row tiles from start / tile_rows + g on, which leaves it enough and
// needs no running total of tiles; a spare one is skipped. The rows past the last end are one more group.
struct RaggedRowsOrder {
  template <class Shape, class Parameters> static DEVICE bool locate(const Parameters& p, u32 index, Position& t) {
    u32 row, col;
    walk_bands(Shape::band, index, Shape::row_tiles(p), Shape::col_tiles(p), row, col);
    const int groups = Shape::batches(p);
    const auto first_tile = [&](int group) { return u32(group_start<Shape>(p, group)) / Shape::tile_rows + group; };
    const int group = last_begun(groups + 1, [&](int g) { return first_tile(g) <= row; });
    t.blank = group == groups;
    t.batch = smaller(group, larger(groups - 1, 0));
    t.first = group_start<Shape>(p, group);
    t.count = (t.blank ? Shape::ragged_extent(p) : group_start<Shape>(p, group + 1)) - t.first;
    const i64 first_row = i64(row - first_tile(group)) * Shape::tile_rows;
    t.row = index_t(first_row);
    t.col = index_t(col) * Shape::tile_cols;
    return first_row < t.count;
  }
};

// Groups of any sizes. A row of the table starts with the group's first block and its counts of tiles.
struct TableOrder {
  template <class Shape, class Parameters> static DEVICE bool locate(const Parameters& p, u32 index, Position& t) {
    const i64* table = Shape::table(p);
    t.batch = last_begun(Shape::batches(p), [&](int g) { return uniform(table[g * Shape::table_width]) <= index; });
    t.entry = table + t.batch * Shape::table_width;
    u32 row, col;
    walk_bands(Shape::band, index - uniform(u32(t.entry[0])), uniform(u32(t.entry[1])), uniform(u32(t.entry[2])), row, col);
    t.row = index_t(row) * Shape::tile_rows;
    t.col = index_t(col) * Shape::tile_cols;
    return true;
  }
};
