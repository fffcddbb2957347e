// Stores a warpgroup's sums, a box of 64 x `box_cols` at a time, in one of three ways:
//
//   rounded   The formula runs where wgmma left the sums. The 16-bit results pass through shared memory, and leave by
//             TMA or as wide vectors. One large array of the formula, such as a residual, may come in by the same way.
//   shuffled  The sums themselves pass through shared memory, so that a formula's large arrays are read, and 8-bit results
//             written, as wide vectors.
//   direct    32-bit results go straight from the registers.
#pragma once

#include "arch/sm90.hpp"
#include "common/epilogue.hpp"
#include "common/swizzle.hpp"

template <class Config> struct HopperEpilogue {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using E = typename Config::E;          // in wgmma's orientation, by ones or twos
  using Drain = typename Config::Drain;  // with its columns along memory, by whole vectors
  static constexpr bool turned = Config::stores_along_m;
  static constexpr int box_cols = Config::box_cols, slots = Config::staged_boxes, staged_size = Config::shuffles ? 4 : 2;
  static constexpr int line_length = turned ? 64 : box_cols, line_bytes = line_length * staged_size;
  static constexpr int per_line = line_length / Drain::vector, items = 64 * box_cols / Drain::vector / warpgroup;
  static constexpr int boxes_across = Config::part_cols / box_cols, boxes = Config::blocks_m * boxes_across;
  using Sum = typename Config::Sum;
  using Sums = Sum[Config::blocks_m][Config::part_cols / 2];

  int consumer, slot = 0;
  u32 parity = 0;

  static DEVICE Signal input_signal(int consumer) { return {shared_address(Config::input_signals + 8 * consumer)}; }

  static DEVICE u32 thread() { return u32(thread_index()) % warpgroup; }

  // Of sum i of a thread, within a box.
  static DEVICE int accumulator_row(u32 thread, int i) { return thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8; }
  static DEVICE int accumulator_col(u32 thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

  DEVICE int slot_start(int number) const { return Config::staging_start + (consumer * slots + number) * 64 * box_cols * staged_size; }

  // Consecutive boxes take different slots, so one barrier for each says both that it is written and that the last is free.
  DEVICE int next_slot() {
    const int base = slot_start(slot);
    slot = slot + 1 == slots ? 0 : slot + 1;
    return base;
  }

  template <class View> struct Spot {
    typename View::Coord place;
    bool valid;
    DEVICE Spot() {}
    DEVICE Spot(const Parameters& p, const Tile& t, index_t row, index_t col)
        : place(View::origin(p, t) + View::row(p, t, row) + View::col(p, t, col)),
          valid((row < View::rows(p, t)) & (col < View::cols(p, t)) & View::inside(p, t, place)) {}
  };
  static DEVICE Spot<Drain> in_lines(const Parameters& p, const Tile& t, index_t row, index_t col, int line, int element) {
    return {p, t, (turned ? col : row) + line, (turned ? row : col) + element};
  }
  static DEVICE int item_line(u32 thread, int item) { return item * (warpgroup / per_line) + thread / per_line; }
  static DEVICE int item_element(u32 thread) { return thread % per_line * Drain::vector; }

  // Before the products, fetches into L2 what the formula will read. So too the result, if stores will fill only parts
  // of sectors, which L2 must then read first.
  static DEVICE void prefetch(const Parameters& p, const Tile& t, index_t row, index_t col) {
    if constexpr (Config::prefetch_step > 0) {
      constexpr int height = 64 * Config::blocks_m, lines = turned ? Config::part_cols : height;
      constexpr int in_line = ceil_div(turned ? height : Config::part_cols, Config::prefetch_step);
      NO_UNROLL for (u32 item = thread(); item < lines * in_line && !t.zero_fill; item += warpgroup) {
        const auto spot = in_lines(p, t, row, col, item / in_line, item % in_line * Config::prefetch_step);
        if (spot.valid) Config::prefetch(p, t, spot.place);
      }
    }
  }

  // Before the products, requests the large array into the slots from which the results will leave.
  DEVICE void request_input(const Parameters& p, const Tile& t, index_t row, index_t col) {
    if (!Config::stages_input || thread() != 0) return;
    wait_stores_read<0>();
    const Signal signal = input_signal(consumer);
    signal.arrive_expecting(boxes * 64 * box_cols * staged_size);
    NO_UNROLL for (int box = 0; box < boxes; ++box)
      Config::load_box(p, t, row + box / boxes_across * 64, col + box % boxes_across * box_cols, shared_address(slot_start(box)), signal.address);
  }

  // What TMA cannot store: boxes that end inside the array, phases of a stride, and unaligned lines.
  static DEVICE void drain(const Parameters& p, const Tile& t, index_t row, index_t col, int base) {
    constexpr int together = Config::stores_by_tma ? 1 : math::min(items, 4);
    const u32 own = opaque(thread());
    NO_UNROLL for (int first = 0; first < items; first += together)
      UNROLL for (int i = first; i < first + together; ++i) {
        const auto spot = in_lines(p, t, row, col, item_line(own, i), item_element(own));
        const auto vector = load_shared<2 * Drain::vector>(base + swizzle<line_bytes>(item_line(own, i), 2 * item_element(own)));
        if (spot.valid) store_global<2 * Drain::vector>(Drain::data(p, t) + spot.place.offset[0], vector);
      }
  }

  DEVICE void store_in_place(const Parameters& p, const Tile& t, index_t row, index_t col, const Sum* sums) {
    const u32 own = opaque(thread()), lane = lane_index(), warp = thread() / 32;
    Spot<E> spots[box_cols / 2 / E::vector];
    typename E::Inputs inputs[box_cols / 2 / E::vector] = {};
    UNROLL for (int i = 0; i < box_cols / 2; i += E::vector) {
      const index_t r = row + accumulator_row(own, i), c = col + accumulator_col(own, i);
      const auto& spot = spots[i / E::vector] = {p, t, r, c};
      // Reads that need no test let the compiler load a channel's bias once for all its pixels.
      if constexpr (Config::reads_freely)
        inputs[i / E::vector] = E::read(p, t, Spot<E>(p, t, math::min(r, E::rows(p, t) - 1), math::min(c, E::cols(p, t) - E::vector)).place);
      else if (spot.valid && !t.zero_fill) inputs[i / E::vector] = E::read(p, t, spot.place);
    }
    if constexpr (slots == 0) {
      UNROLL for (int i = 0; i < box_cols / 2 / E::vector; ++i)
        if (spots[i].valid) Epilogue<>{}.template store<E>(p, t, spots[i].place, inputs[i], sums + i * E::vector);
    } else {
      const int base = next_slot();
      const auto value = [&](int i) { return E::apply(p, inputs[i / E::vector], i % E::vector, sums[i]); };
      UNROLL for (int j = 0; j < box_cols / 16; ++j) {
        const int line = turned ? 16 * j + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
        const int element = turned ? 16 * warp + lane / 8 % 2 * 8 : 16 * j + lane / 16 * 8;
        const int at = base + swizzle<line_bytes>(line, 2 * element);
        if constexpr (Config::stages_input) {
          const Words<16> staged = ldmatrix<turned>(at);
          UNROLL for (int i = 0; i < 8; i += E::vector)
            Config::put_staged(inputs[(8 * j + i) / E::vector], E::vector == 2 ? staged.word[i / 2] : staged.word[i / 2] >> i % 2 * 16 & 0xffff);
        }
        u32 pairs[4];
        UNROLL for (int m = 0; m < 4; ++m) {
          pairs[m] = narrow_pair<typename E::Element>(value(8 * j + 2 * m), value(8 * j + 2 * m + 1));
          if (E::has_op && t.zero_fill) pairs[m] = 0;
        }
        stmatrix<turned>(at, pairs);
      }
      if constexpr (Config::stores_by_tma) {
        publish_shared();
        if (!Config::stages_input && thread() == 0) wait_stores_read<math::max(slots - 2, 0)>();
      }
      warpgroup_barrier(consumer);
      const bool by_tma = Config::stores_by_tma && (!Config::ragged || (turned ? col + box_cols : row + 64) <= t.count);
      if (!by_tma) drain(p, t, row, col, base);
      if (Config::stores_by_tma && thread() == 0) {
        if (by_tma) Config::store_box(p, t, row, col, shared_address(base));
        commit_stores();
      }
    }
  }

  // A box's inputs are requested `ahead` boxes early, which hides the time that they take from L2.
  DEVICE void store_shuffled(const Parameters& p, const Tile& t, index_t row, index_t col, const Sums& sums) {
    static_assert(Drain::vector % 4 == 0);
    constexpr int ahead = items > 2 ? 1 : 2;
    Spot<Drain> spots[boxes][items];
    typename Drain::Inputs inputs[boxes][items] = {};
    const u32 own = opaque(thread());
    UNROLL for (int box = -ahead; box < boxes; ++box) {
      if (const int next = box + ahead; next < boxes) {
        UNROLL for (int i = 0; i < items; ++i) {
          const index_t top = row + next / boxes_across * 64, left = col + next % boxes_across * box_cols;
          spots[next][i] = in_lines(p, t, top, left, item_line(own, i), item_element(own));
          if (spots[next][i].valid && !t.zero_fill) inputs[next][i] = Drain::read(p, t, spots[next][i].place);
        }
      }
      if (box < 0) continue;
      constexpr int run = turned ? 1 : 2;
      const int base = next_slot();
      const Sum* own_sums = sums[box / boxes_across] + box % boxes_across * box_cols / 2;
      UNROLL for (int i = 0; i < box_cols / 2; i += run) {
        const int r = accumulator_row(own, i), c = accumulator_col(own, i);
        const auto pack = Pack<Sum, run>::of([&](int e) { return own_sums[i + e]; });
        store_shared<4 * run>(base + swizzle<line_bytes>(turned ? c : r, 4 * (turned ? r : c)), pack);
      }
      warpgroup_barrier(consumer);
      UNROLL for (int i = 0; i < items; ++i) {
        Pack<Sum, Drain::vector> values;
        UNROLL for (int e = 0; e < Drain::vector; e += 4)
          values.put(e, Pack<Sum, 4>{load_shared<16>(base + swizzle<line_bytes>(item_line(own, i), 4 * (item_element(own) + e)))});
        const auto& [place, valid] = spots[box][i];
        if (valid) Epilogue<>{}.template store<Drain>(p, t, place, Config::early_and_late(inputs[box][i], Drain::read(p, t, place)), values);
      }
    }
  }

  DEVICE void store(const Parameters& p, const Tile& t, index_t row, index_t col, const Sums& sums) {
    if constexpr (Config::shuffles) {
      store_shuffled(p, t, row, col, sums);
    } else {
      if constexpr (Config::stages_input) input_signal(consumer).wait(parity), parity ^= 1;
      UNROLL for (int box = 0; box < boxes; ++box) {
        const int block = box / boxes_across, first = box % boxes_across * box_cols;
        store_in_place(p, t, row + 64 * block, col + first, sums[block] + first / 2);
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const {
    if (Config::stores_by_tma && thread() == 0) wait_stores_read<0>();
  }
};
