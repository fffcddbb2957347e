// To(i) = formula(sum over j of From(i, j)), with each result written once and its terms added in a fixed order.
// It is column to image (j runs over taps), image to column (no j) and the sum of a split reduction's slices.
#pragma once

#include "indexing.hpp"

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
    const auto at = [](int thread, int e) { return (e * CK_THREADS + thread) * 4; };
    UNROLL for (int e = 0; e < width; ++e) store_shared<4>(at(thread_index(), e), bit_cast<Words<4>>(sums[e]));
    barrier();
    if (thread_index() >= across) return;
    for (int way = 1; way < ways; ++way)
      UNROLL for (int e = 0; e < width; ++e)
        sums[e] = fn::add(sums[e], bit_cast<Sum>(load_shared<4>(at(way * across + thread_index(), e))));
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    await_inputs();
    Tile t{};
    t.batch = block_index() % u32(Config::batches(p));
    t.derive(p);
    const Source<Element, From::under_2gb> source(From::data(p, t));
    const index_t count = To::rows(p, t), terms = From::cols(p, t);
    const int way = u32(thread_index()) / across;
    const index_t first = (index_t(block_index() / u32(Config::batches(p))) * items * across + u32(thread_index()) % across) * width;

    Pack<Element, width> copies[items];
    Sum sums[items][width] = {};
    UNROLL for (int item = 0; item < items; ++item) {
      const index_t i = first + item * across * width;
      typename From::Place rows[pieces];
      UNROLL for (int e = 0; e < pieces; ++e) rows[e] = From::origin(p, t) + From::row(p, t, i + e * From::vector);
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
      if (way > 0) return;
    }

    UNROLL for (int item = 0; item < items; ++item)
      UNROLL for (int e = 0; e < width; e += To::vector) {
        const index_t i = first + item * across * width + e;
        const auto place = To::origin(p, t) + To::row(p, t, i);
        if (i >= count || !To::inside(p, t, place)) continue;
        if constexpr (plain_copy) {
          Pack<Element, To::vector> part;
          UNROLL for (int k = 0; k < To::vector; ++k) part.put(k, copies[item].bits(e + k));
          store_global<sizeof(Element) * To::vector>(To::data(p, t) + place.offset[0], part);
        } else {
          store_result<To>(p, t, place, To::read(p, t, place), sums[item] + e);
        }
      }
  }
};
