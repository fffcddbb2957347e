// Stores a warpgroup's sums. The formula runs on the sums where wgmma left them. 16-bit results are then staged in
// shared memory, a box of 64 x `box_cols` at a time, and leave by TMA or as wide vectors; others are stored directly.
#pragma once

#include "hopper.hpp"
#include "indexing.hpp"
#include "swizzle.hpp"

template <class Config> struct HopperEpilogue {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using E = typename Config::E;          // in wgmma's orientation, by ones or twos
  using Drain = typename Config::Drain;  // with its columns along memory, by whole vectors
  using Element = typename E::Element;
  static constexpr int box_cols = Config::box_cols, box_bytes = 64 * box_cols * 2, boxes = Config::staged_boxes;
  static constexpr bool turned = Config::stores_along_m;
  static constexpr int line_bytes = turned ? 128 : box_cols * 2;

  int consumer, slot = 0;

  static DEVICE int thread() { return u32(thread_index()) % warpgroup; }

  // Calls use(i, place, valid) for each run of sums i, i + 1 ... that this thread has in the box at (row, col).
  template <class Use> static DEVICE void for_each_run(const Parameters& p, const Tile& t, index_t row, index_t col, Use use) {
    const u32 own = opaque(thread());
    UNROLL for (int i = 0; i < box_cols / 2; i += E::vector) {
      const index_t r = row + own / 32 * 16 + own % 32 / 4 + i / 2 % 2 * 8;
      const index_t c = col + i / 4 * 8 + own % 4 * 2 + i % 2;
      const auto place = E::origin(p, t) + E::row(p, t, r) + E::col(p, t, c);
      use(i, place, (r < E::rows(p, t)) & (c < E::cols(p, t)) & E::inside(p, t, place));
    }
  }

  // What TMA cannot store: boxes that end inside the array, phases of a stride, and unaligned lines.
  static DEVICE void drain(const Parameters& p, const Tile& t, index_t row, index_t col, int base) {
    constexpr int bytes = Drain::vector * 2, per_line = line_bytes / bytes, items = box_bytes / bytes / warpgroup;
    constexpr int together = Config::stores_by_tma ? 1 : smaller(items, 4);
    const u32 own = opaque(thread());
    NO_UNROLL for (int first = 0; first < items; first += together)
      UNROLL for (int i = first; i < first + together; ++i) {
        const int line = i * (warpgroup / per_line) + own / per_line, byte = own % per_line * bytes;
        const index_t r = (turned ? col : row) + line, c = (turned ? row : col) + byte / 2;
        const auto place = Drain::origin(p, t) + Drain::row(p, t, r) + Drain::col(p, t, c);
        const Words<bytes> vector = load_shared<bytes>(base + swizzle<line_bytes, 0>(line, byte));
        if ((r < Drain::rows(p, t)) & (c < Drain::cols(p, t)) & Drain::inside(p, t, place))
          store_global<bytes>(Drain::data(p, t) + place.offset[0], vector);
      }
  }

  // Before the products, fetches into L2 what the formula will read. So too the result, if stores will fill only parts
  // of sectors: L2 would otherwise fetch each as it is hit, several times more slowly.
  static DEVICE void prefetch(const Parameters& p, const Tile& t, index_t row, index_t col) {
    if constexpr (Config::prefetch_step > 0) {
      constexpr int height = 64 * Config::blocks_m, lines = turned ? Config::part_cols : height;
      constexpr int per_line = ceil_div(turned ? height : Config::part_cols, Config::prefetch_step);
      NO_UNROLL for (u32 item = thread(); item < lines * per_line && !t.blank; item += warpgroup) {
        const index_t r = (turned ? col : row) + item / per_line, c = (turned ? row : col) + item % per_line * Config::prefetch_step;
        const auto place = Drain::origin(p, t) + Drain::row(p, t, r) + Drain::col(p, t, c);
        if ((r < Drain::rows(p, t)) & (c < Drain::cols(p, t)) & Drain::inside(p, t, place)) Config::prefetch(p, t, place);
      }
    }
  }

  DEVICE void store_box(const Parameters& p, const Tile& t, index_t row, index_t col, const float* sums) {
    typename E::Inputs inputs[box_cols / 2 / E::vector] = {};
    for_each_run(p, t, row, col, [&](int i, const auto& place, bool valid) {
      if (valid && !t.blank) inputs[i / E::vector] = E::read(p, t, place);
    });
    if constexpr (boxes == 0) {
      for_each_run(p, t, row, col, [&](int i, const auto& place, bool valid) {
        if (valid) store_result<E>(p, t, place, inputs[i / E::vector], sums + i);
      });
    } else {
      const int base = Config::staging_start + (consumer * boxes + slot) * box_bytes;
      const int lane = lane_index(), warp = thread() / 32;
      const auto value = [&](int i) { return E::apply(p, inputs[i / E::vector], i % E::vector, sums[i]); };
      UNROLL for (int j = 0; j < box_cols / 16; ++j) {
        u32 pairs[4];
        UNROLL for (int m = 0; m < 4; ++m) {
          pairs[m] = narrow_pair<Element>(value(8 * j + 2 * m), value(8 * j + 2 * m + 1));
          if (E::has_formula && t.blank) pairs[m] = 0;
        }
        const int line = turned ? 16 * j + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
        const int element = turned ? 16 * warp + lane / 8 % 2 * 8 : 16 * j + lane / 16 * 8;
        store_matrices<turned>(base + swizzle<line_bytes, 0>(line, 2 * element), pairs);
      }
      // One barrier says both that this box is written and that the next one's slot is free.
      if constexpr (Config::stores_by_tma) {
        publish_shared();
        if (thread() == 0) wait_stores_read<boxes - 2>();
      }
      warpgroup_barrier(consumer);
      const bool by_tma = Config::stores_by_tma && (!Config::ragged || (turned ? col + box_cols : row + 64) <= t.count);
      if (!by_tma) drain(p, t, row, col, base);
      if (Config::stores_by_tma && thread() == 0) {
        if (by_tma) Config::store_box(p, t, row, col, shared_address(base));
        commit_stores();
      }
      slot = slot + 1 == boxes ? 0 : slot + 1;
    }
  }

  template <int blocks, int count> DEVICE void store(const Parameters& p, const Tile& t, index_t row, index_t col, const float (&sums)[blocks][count]) {
    UNROLL for (int block = 0; block < blocks; ++block)
      UNROLL for (int i = 0; i < count; i += box_cols / 2) store_box(p, t, row + 64 * block, col + 2 * i, sums[block] + i);
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const {
    if (Config::stores_by_tma && thread() == 0) wait_stores_read<0>();
  }
};
