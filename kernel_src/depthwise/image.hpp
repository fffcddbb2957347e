// The input or the output of depthwise/sliding.hpp, as a thread reads and writes it.
#pragma once

#include "common/epilogue.hpp"

// It lies in global memory. If `staged`, the block's planes are adjacent there and have rows too short to fill an
// access, so they pass through shared memory as one run: from `base` on, with `capacity` elements for each.
// `column_guard` says which of a place's coordinates is the column, or is -1 if no column can be outside.
template <class Config, class View, class Planes, int base, int capacity, int column_guard> struct Image {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Element = typename View::Element;
  using Coord = typename View::Coord;
  using Piece = Pack<Element, View::vector>;
  static constexpr int size = sizeof(Element), run = Planes::vector * size;

  const Parameters& p;
  const Tile& t;
  GlobalReader<Element, View::under_2gb> source;
  offset_t start = 0;  // of the staged run, in the array

  DEVICE Image(const Parameters& p, const Tile& t) : p(p), t(t), source(View::data(p, t)) {}
  DEVICE int shared(offset_t offset) const { return base + int(offset - start) * size; }

  // A strip's columns are inside or outside for all its rows, so they are tested once and kept as bits.
  DEVICE bool row_inside(Coord place) const {
    if constexpr (column_guard >= 0) place.at[column_guard] = 0;
    return View::inside(p, t, place);
  }
  template <int pieces> DEVICE auto columns_inside(const Coord& corner) const {
    conditional_t<(pieces > 32), u64, u32> bits = 0;
    UNROLL for (int i = 0; i < pieces; ++i) {
      Coord place{};
      if constexpr (column_guard >= 0)
        place.at[column_guard] = (corner + View::col(p, t, i * View::vector / Config::channels)).at[column_guard];
      bits |= decltype(bits)(View::inside(p, t, place)) << i;
    }
    return bits;
  }

  DEVICE Piece load(const Coord& place, bool valid) const {
    if constexpr (Config::staged) return valid ? Piece{load_shared<Piece::bytes>(shared(place.offset[0]))} : Piece{};
    else return load_operand<View>(p, t, source, place, valid);
  }

  template <class Sum>
  DEVICE void store(const Coord& place, const typename View::Inputs& inputs, const Sum* sums) const {
    const auto finished = [&](int e) { return View::apply(p, inputs, e, sums[e]); };
    if constexpr (Config::staged) store_shared<Piece::bytes>(shared(place.offset[0]), Piece::of(finished));
    else Epilogue<>{}.template store<View>(p, t, place, inputs, sums);
  }

  // What follows is for staged planes. `select` names the image that they are of.
  DEVICE index_t plane() const { return Planes::cols(p, t) / Config::Filter::rows(p, t); }
  DEVICE void select(index_t image) {
    start = (Planes::origin(p, t) + Planes::row(p, t, image) + Planes::col(p, t, t.row * plane())).offset[0];
  }

  // Copies the run to shared memory, or back.
  template <bool inward> DEVICE void move() const {
    constexpr int moves = ceil_div(math::max(Config::group * capacity, 1), CK_THREADS * Planes::vector);
    constexpr bool async = inward && Config::async && run >= 4;
    constexpr int together = async ? moves : math::min(moves, 4);
    const int count = math::min(Planes::cols(p, t) - t.row * plane(), Config::group * plane());
    Element* const data = View::data(p, t) + start;
    NO_UNROLL for (int first = 0; first < moves; first += together) {
      const auto at = [&](int i) { return ((first + i) * CK_THREADS + thread_index()) * Planes::vector; };
      Words<run> words[together];
      UNROLL for (int i = 0; i < together; ++i) {
        if (at(i) >= count) continue;
        if constexpr (async) cp_async<run>(base + at(i) * size, data + at(i), true);
        else words[i] = inward ? load_global<run>(data + at(i)) : load_shared<run>(base + at(i) * size);
      }
      UNROLL for (int i = 0; i < together; ++i) {
        if (async || at(i) >= count) continue;
        if constexpr (inward) store_shared<run>(base + at(i) * size, words[i]);
        else store_global<run>(data + at(i), words[i]);
      }
    }
  }
};
