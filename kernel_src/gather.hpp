// To(i) = formula(sum over j of From(i, j)), with each result written once and its terms added in a fixed order.
// It is column to image (j runs over taps), image to column (no j) and the sum of a split reduction's slices.
#pragma once

#include "indexing.hpp"

// Lets the cache drop a line of 128 bytes without writing it to memory. What the line holds is then undefined.
DEVICE void discard_line([[maybe_unused]] void* line) {
#if defined(__CUDACC_RTC__)
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#elif defined(CK_HOST)
  __builtin_memset(line, 0xff, 128);
#endif
}

template <class Config> struct Gather {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using From = typename Config::From;
  using To = typename Config::To;
  using Element = typename From::Element;
  using Sum = Wide<Element>;

  // A thread makes `items` runs of `width` results. `ways` threads share the terms of each.
  static constexpr int width = larger(From::vector, To::vector), pieces = width / From::vector;
  static constexpr int items = Config::items, ways = Config::ways, across = CK_THREADS / ways;
  static constexpr bool plain_copy = Config::single_term && !To::has_formula && same<Element, typename To::Element>;

  // Where the pieces from row `first` on lie. Rows come in evenly spaced runs of `Config::run`. Pieces that can meet
  // only two runs follow from the first and the last of them, which saves dividing each one's row into digits.
  static DEVICE void locate(const Parameters& p, const Tile& t, index_t first, typename From::Place (&rows)[pieces]) {
    const auto row = [&](index_t i) CK_INLINE { return From::row(p, t, i); };
    if constexpr (Config::single_term && pieces > 2 && Config::run >= width) {
      constexpr int last = width - From::vector;
      const auto start = From::origin(p, t) + row(first), other = From::origin(p, t) + row(first + last) - row(last);
      const int left = Config::run - uindex_t(first) % Config::run;
      UNROLL for (int i = 0; i < pieces; ++i) {
        auto base = start;
        if (i * From::vector >= left) base = other;
        rows[i] = base + row(i * From::vector);
      }
    } else {
      UNROLL for (int i = 0; i < pieces; ++i) rows[i] = From::origin(p, t) + row(first + i * From::vector);
    }
  }

  template <class Sources>
  static DEVICE Pack<Element, width> load(const Parameters& p, const Tile& t, const Sources& source,
                                          const typename From::Place (&rows)[pieces], index_t term, bool valid) {
    Pack<Element, width> pack;
    UNROLL for (int i = 0; i < pieces; ++i) {
      const auto place = rows[i] + From::col(p, t, term);
      pack.put(i * From::vector, load_operand<From>(p, t, source, place, valid & From::inside(p, t, place)));
    }
    return pack;
  }

  // Adds the other ways' sums to those of way 0, in order.
  static DEVICE void join_ways(Sum (&sums)[width]) {
    constexpr int run = smaller(width, 4);
    using Run = Pack<Sum, run>;
    const auto at = [](int thread, int e) { return (e * CK_THREADS + thread * run) * 4; };
    UNROLL for (int e = 0; e < width; e += run)
      store_shared<Run::bytes>(at(thread_index(), e), Run::of([&](int k) { return sums[e + k]; }));
    barrier();
    if (thread_index() >= across) return;
    UNROLL for (int way = 1; way < ways; ++way)
      UNROLL for (int e = 0; e < width; e += run) {
        const Run other{load_shared<Run::bytes>(at(way * across + thread_index(), e))};
        UNROLL for (int k = 0; k < run; ++k) sums[e + k] = fn::add(sums[e + k], other[k]);
      }
  }

  // Slices that have been summed would still be written to memory, at a later kernel's cost. Eight adjacent threads
  // have read each line between them, and they share out the terms.
  static DEVICE void discard_terms(const Parameters& p, const Tile& t, index_t own, int way) {
    static_assert(Config::items == 1 && sizeof(Element) * width == 16 && across % 8 == 0);
    wave_barrier();
    const int member = u32(thread_index()) % 8;
    const index_t first = own - member * width;
    if (first + 8 * width > To::rows(p, t)) return;
    NO_UNROLL for (index_t term = way + member * ways; term < From::cols(p, t); term += 8 * ways) {
      Element* const line = From::data(p, t) + (From::origin(p, t) + From::row(p, t, first) + From::col(p, t, term)).offset[0];
      if (reinterpret_cast<u64>(line) % 128 == 0) discard_line(line);
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    await_inputs();
    Tile t{};
    t.batch = block_index() % u32(Config::batches(p));
    t.derive(p);
    const Source<Element, From::under_2gb> source(From::data(p, t));
    const index_t count = To::rows(p, t), terms = From::cols(p, t);
    const int way = ways > 1 ? u32(thread_index()) / across : 0;  // As a constant, it folds the terms' digits.
    const index_t first = (index_t(block_index() / u32(Config::batches(p))) * items * across + u32(thread_index()) % across) * width;

    Pack<Element, width> copies[items];
    Sum sums[items][width] = {};
    UNROLL for (int item = 0; item < items; ++item) {
      const index_t i = first + item * across * width;
      typename From::Place rows[pieces];
      locate(p, t, i, rows);
      if constexpr (plain_copy) {
        copies[item] = load(p, t, source, rows, 0, i < count);
      } else {
        // A batch's loads are all in flight before the first is added.
        NO_UNROLL for (index_t term = way; term < terms; term += Config::together * ways) {
          Pack<Element, width> loaded[Config::together];
          UNROLL for (int j = 0; j < Config::together; ++j)
            loaded[j] = load(p, t, source, rows, term + j * ways, i < count && term + j * ways < terms);
          UNROLL for (int j = 0; j < Config::together; ++j)
            UNROLL for (int e = 0; e < width; ++e) sums[item][e] = fn::add(sums[item][e], loaded[j][e]);
        }
      }
    }
    if constexpr (ways > 1) {
      static_assert(items == 1);
      join_ways(sums[0]);
    }

    UNROLL for (int item = 0; item < items; ++item)
      UNROLL for (int e = 0; e < width; e += To::vector) {
        const index_t i = first + item * across * width + e;
        const auto place = To::origin(p, t) + To::row(p, t, i);
        if (way > 0 || i >= count || !To::inside(p, t, place)) continue;
        if constexpr (plain_copy) {
          Pack<Element, To::vector> part;
          UNROLL for (int k = 0; k < To::vector; ++k) part.put(k, copies[item].bits(e + k));
          store_global<sizeof(Element) * To::vector>(To::data(p, t) + place.offset[0], part);
        } else {
          store_result<To>(p, t, place, To::read(p, t, place), sums[item] + e);
        }
      }
    if constexpr (Config::discards) discard_terms(p, t, first, way);
  }
};
