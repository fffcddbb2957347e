// Takes the moments of each channel over a consumer's pixels, from the staged boxes of its epilogue. Those hold the
// results as they are stored, with a line for each pixel, whichever of M and N the channels are.
//
// A warp takes 16 channels. A lane reads two of them, in every fourth pair of lines, which is free of bank conflicts.
#pragma once

#include "arch/sm90.hpp"
#include "common/swizzle.hpp"
#include "normalization/partials.hpp"

template <class Config, class Epilogue> struct Sm90Moments {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Pair = Pack<typename Config::E::Element, 2>;

  static constexpr bool along_m = Epilogue::along_m;
  static constexpr int boxes_n = Epilogue::boxes_n, lines = along_m ? Epilogue::box_n : 64;

  // The boxes that have the same channels share a slot.
  struct Slot {
    int pixels;
    u32 first_pair;
    ShiftedSums sums[2];
  };
  Slot slots[along_m ? Config::m_atoms : boxes_n] = {};

  static constexpr int slot_of(int box) { return along_m ? box / boxes_n : box % boxes_n; }
  static constexpr bool is_first(int box) { return along_m ? box % boxes_n == 0 : box < boxes_n; }
  static constexpr bool is_last(int box) { return along_m ? box % boxes_n == boxes_n - 1 : box >= Epilogue::boxes - boxes_n; }

  static DEVICE int first_channel() { return Epilogue::thread_in_warpgroup() / 32 * 16 + lane_index() % 8 * 2; }
  static DEVICE bool is_idle() { return first_channel() >= Epilogue::line_length; }

  // Adds the box whose first element is (row, col), from its buffer at `offset`.
  DEVICE void add_box(const Parameters& p, const Tile& t, index_t row, index_t col, int box, int offset) {
    if (is_idle()) return;
    Slot& slot = slots[slot_of(box)];
    const auto pair_in = [&](int line) { return load_shared<4>(offset + swizzle<Epilogue::line_bytes>(line, 2 * first_channel())).word[0]; };

    // The first pixel lies in the result if any does. All lanes shift by it, so that their sums can simply be added.
    if (is_first(box)) {
      slot.first_pair = pair_in(0);
      UNROLL for (int e = 0; e < 2; ++e) slot.sums[e].shift = Pair{{slot.first_pair}}[e];
    }
    UNROLL for (int top = 0; top < lines; top += 32) {
      const int own_line = top + lane_index();
      const u32 valid = __ballot_sync(0xffffffff, own_line < lines && Epilogue::line_position(p, t, row, col, own_line, 0).valid);
      const u32 first_line = lane_index() / 8 * 2, own_valid = valid >> first_line;
      slot.pixels += __popc(valid);
      UNROLL for (int i = 0; i < math::min(lines, 32) / 4; ++i) {
        const int step = i / 2 * 8 + i % 2;
        const u32 loaded = pair_in(top + first_line + step);
        const Pair pair{{own_valid >> step & 1 ? loaded : slot.first_pair}};
        UNROLL for (int e = 0; e < 2; ++e) slot.sums[e].add(pair[e]);
      }
    }
  }

  // After the last box with these channels, stores their moments. The consumer's first element is (row, col).
  DEVICE void finish_box(const Parameters& p, const Tile& t, index_t row, index_t col, int box) {
    if (!is_last(box) || is_idle()) return;
    Slot& slot = slots[slot_of(box)];
    const index_t chunk = along_m ? col / (Config::launch_tile_n(p) / Config::consumers_n) : row / (64 * Config::m_atoms);
    const index_t channel = (along_m ? row : col) + slot_of(box) * Epilogue::line_length + first_channel();
    UNROLL for (int e = 0; e < 2; ++e) {
      ShiftedSums& sums = slot.sums[e];
      UNROLL for (int distance = 8; distance < 32; distance *= 2) {
        sums.distances += __shfl_sync(0xffffffff, sums.distances, lane_index() ^ distance);
        sums.squares += __shfl_sync(0xffffffff, sums.squares, lane_index() ^ distance);
      }
      if (lane_index() < 8) store_moments<typename Config::TileMoments>(p, t, chunk, channel + e, sums.moments(slot.pixels));
    }
  }
};
