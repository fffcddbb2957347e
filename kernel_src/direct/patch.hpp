// What the kernels for small groups and few channels share. A block keeps its share of the channels for life, and
// walks over tiles of pixels. It stages each tile's patch of the source once, halo included, as chunks of 8 elements.
// The matrix cores read chunk i of a pixel's window at `Config::corner(pixel) + Config::reach(i)`.
#pragma once

#include "common/epilogue.hpp"
#include "common/mma.hpp"

// AMD's compiler would read all of an unrolled loop's fragments first, and spill.
template <class Sums> DEVICE void hold_order(const Sums& sums) {
  fence_accumulators(sums);
#if defined(__HIP__)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

DEVICE int thread_index_afresh() {
  const int thread = opaque(thread_index());
#if !defined(CK_HOST)
  __builtin_assume(u32(thread) < CK_THREADS);
#endif
  return thread;
}

// Moves a box between global and shared memory. Row i of its view is an item of `width` elements, which lie side by
// side at element `Box::at(i)` of shared memory. Adjacent threads take adjacent items. If `Box::hoisted`, a thread
// keeps its items' places in registers from tile to tile.
template <class Box> struct Mover {
  using View = typename Box::View;
  using Element = typename View::Element;
  using Piece = Pack<Element, View::vector>;
  static constexpr int width = Box::width, pieces = width / View::vector, rounds = ceil_div(Box::items, CK_THREADS);

  template <int n> struct Staged { Piece piece[n][pieces]; };

  // Starts the loads of n rounds: to `base` if they are asynchronous, else into registers.
  template <int n, class Parameters, class Tile>
  static DEVICE void fetch(const Parameters& p, const Tile& t, int first, Staged<n>& staged, int base) {
    const GlobalReader<Element, View::under_2gb> source(View::data(p, t));
    const auto origin = View::origin(p, t);
    const int thread = Box::hoisted ? thread_index() : thread_index_afresh();
    UNROLL for (int i = 0; i < n; ++i) {
      const int item = (first + i) * CK_THREADS + thread;
      if (Box::async && item >= Box::items) continue;
      const auto row = origin + View::row(p, t, item);
      UNROLL for (int e = 0; e < pieces; ++e) {
        const auto place = row + View::col(p, t, e * View::vector);
        const bool valid = (item < Box::items) & View::inside(p, t, place);
        if constexpr (Box::async)
          cp_async<Piece::bytes>(base + 2 * Box::at(item) + e * Piece::bytes, source.data + place.offset[0], valid);
        else staged.piece[i][e] = load_operand<View>(p, t, source, place, valid);
      }
    }
  }

  // Stores what `fetch` left in registers.
  template <int n> static DEVICE void commit(int first, const Staged<n>& staged, int base) {
    if constexpr (!Box::async) {
      const int thread = Box::hoisted ? thread_index() : thread_index_afresh();
      UNROLL for (int i = 0; i < n; ++i) {
        const int item = (first + i) * CK_THREADS + thread;
        Pack<Element, width> whole;
        UNROLL for (int e = 0; e < pieces; ++e) whole.put(e * View::vector, staged.piece[i][e]);
        if (item < Box::items) store_shared<2 * width>(base + 2 * Box::at(item), whole);
      }
    }
  }

  // Loads the whole box, and calls `meanwhile` once its first loads are under way.
  template <class Parameters, class Tile, class Function>
  static DEVICE void load(const Parameters& p, const Tile& t, int base, Function meanwhile) {
    constexpr int together = ceil_div(rounds, ceil_div(rounds, math::max(40 / math::max(pieces, 4), 1)));
    NO_UNROLL for (int first = 0; first < rounds; first += together) {
      Staged<together> staged;
      fetch(p, t, first, staged, base);
      if (first == 0) meanwhile();
      commit(first, staged, base);
    }
  }

  // Stores the box, which shared memory holds as finished elements or as sums that still want the view's formula.
  template <class Held, class Parameters, class Tile>
  static DEVICE void drain(const Parameters& p, const Tile& t, int base) {
    constexpr int size = sizeof(Held), run = math::min(width, 16 / size);
    constexpr int together = ceil_div(rounds, ceil_div(rounds, math::max(4 / pieces, 1)));
    const auto origin = View::origin(p, t);
    const int thread = Box::hoisted ? thread_index() : thread_index_afresh();
    const auto batch = [&](int first) CK_INLINE {
      // All of a batch's inputs are loaded before any of its stores, which could alias them.
      typename View::Coord place[together][pieces];
      typename View::Inputs inputs[together][pieces];
      Pack<Held, width> held[together];
      bool valid[together][pieces];
      UNROLL for (int i = 0; i < together; ++i) {
        const int wanted = (first + i) * CK_THREADS + thread, item = math::min(wanted, Box::items - 1);
        UNROLL for (int e = 0; e < width; e += run)
          held[i].put(e, Pack<Held, run>{load_shared<size * run>(base + size * (Box::at(item) + e))});
        UNROLL for (int e = 0; e < pieces; ++e) {
          place[i][e] = origin + View::row(p, t, item) + View::col(p, t, e * View::vector);
          valid[i][e] = (wanted < Box::items) & View::inside(p, t, place[i][e]);
          if (valid[i][e]) inputs[i][e] = View::read(p, t, place[i][e]);
        }
      }
      UNROLL for (int i = 0; i < together; ++i)
        UNROLL for (int e = 0; e < pieces; ++e) {
          if (!valid[i][e]) continue;
          Pack<Held, View::vector> part;
          UNROLL for (int k = 0; k < View::vector; ++k) part.put(k, held[i].bits(e * View::vector + k));
          if constexpr (size == 2) store_global<Piece::bytes>(View::data(p, t) + place[i][e].offset[0], part);
          else Epilogue<>{}.template store<View>(p, t, place[i][e], inputs[i][e], part);
        }
    };
    if constexpr (Box::hoisted) {
      UNROLL for (int first = 0; first < rounds; first += together) batch(first);
    } else {
      NO_UNROLL for (int first = 0; first < rounds; first += together) batch(first);
    }
  }
};

// One operand's way into shared memory, tile after tile. Asynchronous copies fill a ring of buffers; other loads wait
// in registers while the tile before is multiplied.
template <class Config, class Box, int start> struct Feed {
  using Move = Mover<Box>;
  typename Move::template Staged<Move::rounds> staged;

  static DEVICE int buffer(int slot) { return start + (Box::async ? slot * Box::bytes : 0); }

  template <bool async>
  DEVICE void fetch(const typename Config::Parameters& p, const typename Config::Tile& t, int slot) {
    if constexpr (async == Box::async) Move::fetch(p, t, 0, staged, buffer(slot));
  }
  DEVICE void commit() const { Move::commit(0, staged, start); }
};

// A block's walk over its tiles. A team is the `crew` blocks that have the same channels, and take the tiles in turn.
// Adjacent blocks are of different teams and take the same pixels, and so read whole lines of memory between them.
template <class Config> struct TileWalk {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;

  static DEVICE index_t first() { return block_index() / Config::teams; }

  static DEVICE Tile tile(const Parameters& p, index_t number) {
    Tile t{};
    t.batch = block_index() % Config::teams;
    t.split = first();
    t.row = number;
    t.derive(p);
    return t;
  }

  template <bool async, class... Feeds>
  static DEVICE void fetch(const Parameters& p, index_t number, int slot, Feeds&... feeds) {
    if (number < Config::tiles(p)) {
      const Tile t = tile(p, number);
      (feeds.template fetch<async>(p, t, slot), ...);
    }
    if constexpr (async) cp_async_commit_group();
  }

  template <class... Feeds> static DEVICE void begin(const Parameters& p, Feeds&... feeds) {
    fetch<false>(p, first(), 0, feeds...);
    NO_UNROLL for (int slot = 0; slot < Config::buffers; ++slot)
      fetch<true>(p, first() + slot * Config::crew(p), slot, feeds...);
  }

  // `multiply(t, slot)` may read the tile's buffers, and `finish(t)` what any thread's `multiply` wrote.
  template <class Multiply, class Finish, class... Feeds>
  static DEVICE void run(const Parameters& p, Multiply multiply, Finish finish, Feeds&... feeds) {
    int slot = 0;
    NO_UNROLL for (index_t number = first(); number < Config::tiles(p); number += Config::crew(p)) {
      (feeds.commit(), ...);
      cp_async_wait_group<Config::buffers - 1>();
      barrier();
      fetch<false>(p, number + Config::crew(p), 0, feeds...);
      const Tile t = tile(p, number);
      multiply(t, slot);
      barrier();
      fetch<true>(p, number + Config::buffers * Config::crew(p), slot, feeds...);
      finish(t);
      slot = slot + 1 == Config::buffers ? 0 : slot + 1;
    }
  }
};

// A wave's share of its block's work: one bundle of groups, and a part of each of that product's sides.
template <class Config> struct Share {
  int bundle, column, depth_part, pixel_part;

  DEVICE Share() {
    u32 wave = wave_index();
    bundle = wave % Config::bundles, wave /= Config::bundles;
    column = wave % Config::column_parts * Config::n * 16, wave /= Config::column_parts;
    depth_part = wave % Config::depth_parts, pixel_part = wave / Config::depth_parts;
  }
};
