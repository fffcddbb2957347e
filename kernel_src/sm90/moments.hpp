// Takes the moments of each channel over a consumer's pixels, from the staged boxes of its epilogue. Those hold the
// results as they are stored, with a line for each pixel, whichever of M and N the channels are.
//
// A warp takes 16 channels. A lane reads two of them, in every fourth pair of lines, which is free of bank conflicts.
//
// Each tile leaves its moments as a chunk of its own. But where all of a block's tiles have the same channels, the sums
// stay in registers from tile to tile (`moments_span_tiles`), and each consumer leaves one chunk in the end.
#pragma once

#include "arch/sm90.hpp"
#include "common/swizzle.hpp"
#include "normalization/partials.hpp"

template <class Config, class Epilogue> struct Sm90Moments {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Pair = Pack<typename Config::E::Element, 2>;

  static constexpr bool along_m = Epilogue::along_m, spans_tiles = Config::moments_span_tiles;
  static constexpr int boxes_n = Epilogue::boxes_n, lines = along_m ? Epilogue::box_n : 64;

  // The boxes that have the same channels share a slot.
  struct Slot {
    int pixels;
    u32 first_pair;
    ShiftedSums sums[2];
  };
  static constexpr int slot_count = along_m ? Config::m_atoms : boxes_n;
  Slot slots[slot_count] = {};
  index_t tile_channel, tile_pixel;  // the first of this consumer's part

  static constexpr int slot_of(int box) { return along_m ? box / boxes_n : box % boxes_n; }
  static constexpr bool is_first(int box) { return along_m ? box % boxes_n == 0 : box < boxes_n; }
  static constexpr bool is_last(int box) { return along_m ? box % boxes_n == boxes_n - 1 : box >= Epilogue::boxes - boxes_n; }

  static DEVICE int first_channel() { return Epilogue::thread_in_warpgroup() / 32 * 16 + lane_index() % 8 * 2; }
  static DEVICE bool is_idle() { return first_channel() >= Epilogue::line_length; }

  DEVICE void begin_tile(index_t row, index_t col) {
    tile_channel = along_m ? row : col;
    tile_pixel = along_m ? col : row;
  }

  // Adds the box whose first element is (row, col), from its buffer at `offset`.
  DEVICE void add_box(const Parameters& p, const Tile& t, index_t row, index_t col, int box, int offset) {
    if (is_idle()) return;
    Slot& slot = slots[slot_of(box)];
    const auto pair_in = [&](int line) { return load_shared<4>(offset + swizzle<Epilogue::line_bytes>(line, 2 * first_channel())).word[0]; };

    // The first pixel lies in the result if any does. All lanes shift by it, so that their sums can simply be added.
    if (is_first(box) && (!spans_tiles || slot.pixels == 0)) {
      const Pair first{{pair_in(0)}};
      slot = {0, first.word[0], {{first[0]}, {first[1]}}};
    }
    // A box is summed by itself. In one long sum, 16-bit values less the same shift would all round the same way.
    ShiftedSums own[2] = {{slot.sums[0].shift}, {slot.sums[1].shift}};
    UNROLL for (int top = 0; top < lines; top += 32) {
      const int own_line = top + lane_index();
      const u32 valid = __ballot_sync(0xffffffff, own_line < lines && Epilogue::line_position(p, t, row, col, own_line, 0).valid);
      const u32 first_line = lane_index() / 8 * 2, own_valid = valid >> first_line;
      slot.pixels += __popc(valid);
      UNROLL for (int i = 0; i < math::min(lines, 32) / 4; ++i) {
        const int step = i / 2 * 8 + i % 2;
        const u32 loaded = pair_in(top + first_line + step);
        const Pair pair{{own_valid >> step & 1 ? loaded : slot.first_pair}};
        UNROLL for (int e = 0; e < 2; ++e) own[e].add(pair[e]);
      }
    }
    UNROLL for (int e = 0; e < 2; ++e) {
      slot.sums[e].distances += own[e].distances;
      slot.sums[e].squares += own[e].squares;
    }
  }

  DEVICE void finish_box(const Parameters& p, const Tile& t, int box) {
    if (spans_tiles || !is_last(box)) return;
    const index_t consumer_pixels = along_m ? Config::launch_tile_n(p) / Config::consumers_n : 64 * Config::m_atoms;
    store(p, t, slot_of(box), tile_pixel / consumer_pixels);
  }

  // Consumers that have the same pixels fill in one chunk together, and so do the blocks across a row of tiles.
  DEVICE void finish_block(const Parameters& p, int consumer) {
    if constexpr (spans_tiles) {
      constexpr int chunks = Config::moment_chunks_per_block;
      const index_t chunk = blockIdx.x / Config::blocks_across * chunks + consumer % chunks;
      UNROLL for (int slot = 0; slot < slot_count; ++slot) store(p, Tile{}, slot, chunk);
    }
  }

  DEVICE void store(const Parameters& p, const Tile& t, int number, index_t chunk) {
    if (is_idle()) return;
    Slot& slot = slots[number];
    const index_t channel = tile_channel + number * Epilogue::line_length + first_channel();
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
