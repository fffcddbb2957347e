// What generated index code is made of.
//
// A view is a generated struct that shows arrays as a matrix: the first array is read or written, and the others
// feed its formula. The place of element (i, j) is origin + row(i) + col(j), and `inside` is false on padding.
#pragma once

#include "functions.hpp"

using uindex_t = Either<sizeof(index_t) == 4, u32, u64>;

// Division by a number that the host knew, as a multiplication. The dividend is not negative.
struct Divisor {
  uindex_t multiplier, shift;
};
DEVICE index_t divide(index_t x, const Divisor& by) {
  return index_t((multiply_high(uindex_t(x), by.multiplier) + uindex_t(x)) >> by.shift);
}
DEVICE index_t divide(index_t x, uindex_t constant) { return index_t(uindex_t(x) / constant); }

// Unlike the conditional operator, it evaluates both sides, which keeps branches out of main loops.
DEVICE index_t either(bool condition, index_t yes, index_t no) { return condition ? yes : no; }

// An offset into each array, and a coordinate on each axis that can leave its bounds.
// Both wrap: parts may be negative, and only their sum has to fit.
template <int arrays, int guards> struct Place {
  offset_t offset[arrays];
  uindex_t at[guards ? guards : 1];

  DEVICE Place operator+(const Place& other) const {
    Place sum{};
    UNROLL for (int i = 0; i < arrays; ++i) sum.offset[i] = offset[i] + other.offset[i];
    UNROLL for (int i = 0; i < guards; ++i) sum.at[i] = at[i] + other.at[i];
    return sum;
  }
  DEVICE Place operator-(const Place& other) const {
    Place difference{};
    UNROLL for (int i = 0; i < arrays; ++i) difference.offset[i] = offset[i] - other.offset[i];
    UNROLL for (int i = 0; i < guards; ++i) difference.at[i] = at[i] - other.at[i];
    return difference;
  }
};

// The work of one block. Generated code reads these fields and adds values derived from them.
struct Position {
  index_t batch, slice;  // which matrix product, and which part of its reduction
  index_t row, col;      // the tile's first element
  index_t first, count;  // the group's share of a ragged axis
  const i64* entry;      // the group's row of the table
  bool blank;            // rows that belong to no group

  DEVICE void transpose() {
    const index_t old_row = row;
    row = col;
    col = old_row;
  }
};

// Loads `vector` elements and applies the view's formula. Where not valid they are zeros, whatever the formula.
template <class View, class Parameters, class Tile, class Sources>
DEVICE auto load_operand(const Parameters& p, const Tile& t, const Sources& source, const typename View::Place& place, bool valid) {
  using Piece = Pack<typename View::Element, View::vector>;
  const Piece piece{source.template load<Piece::bytes>(place.offset[0], valid)};
  if (!View::has_formula || !valid) return piece;
  const auto inputs = View::read(p, t, place);
  return Piece::of([&](int e) { return View::apply(p, inputs, e, piece[e]); });
}

// Applies the view's formula to `vector` sums and stores them.
template <class View, class Parameters, class Tile, class Sums>
DEVICE void store_result(const Parameters& p, const Tile& t, const typename View::Place& place,
                         const typename View::Inputs& inputs, const Sums& sums) {
  using Result = Pack<typename View::Element, View::vector>;
  const Result result = t.blank ? Result{} : Result::of([&](int i) { return View::apply(p, inputs, i, sums[i]); });
  store_global<Result::bytes>(View::data(p, t) + place.offset[0], result);
}
