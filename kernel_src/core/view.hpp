// The types that generated index code is made of.
//
// A view is a generated struct that shows a tensor as a matrix (ckbuilder/codegen/views.py writes it):
//
//   Element, vector, along_rows   the type, and how many elements along which side one access may take
//   rows(p, t), cols(p, t)        the matrix's extents, for the kernel's parameters p and the block's tile t
//   origin + row(i) + col(j)      the `Coord` of element (i, j)
//   inside(coord)                 false where the element is padding
//   mapped(coord)                 the coordinate with its offsets complete, where an image is upsampled or padded
//                                 with its own pixels. Only the tiled and gather kernels get such views
//   look_up(i)                    if it `gathers_rows` or `gathers_cols`: the index to give `row` or `col` in place of i
//   data(p, t) + coord.offset[0]  the element's address
//   read(coord), apply(...)       its elementwise op: `read` loads the op's other tensors, and `apply` evaluates it
//   derivative(Constant<i>, ...)  in a backward pass, the op's derivative by the i-th of the values that need one
#pragma once

#include "core/functions.hpp"

using uindex_t = conditional_t<sizeof(index_t) == 4, u32, u64>;

// Fast division by a launch argument d (Granlund and Montgomery): with shift = ceil(log2 d) and N bits in an index,
// multiplier = 2^N (2^shift - d) / d + 1, and x / d = (mulhi(x, multiplier) + x) >> shift for x >= 0.
struct Divisor {
  uindex_t multiplier, shift;
};
DEVICE index_t divide(index_t x, const Divisor& by) {
  return index_t((multiply_high(uindex_t(x), by.multiplier) + uindex_t(x)) >> by.shift);
}
DEVICE index_t divide(index_t x, uindex_t constant) { return index_t(uindex_t(x) / constant); }

// Unlike the conditional operator, it evaluates both sides, which keeps branches out of main loops.
DEVICE index_t select(bool condition, index_t yes, index_t no) { return condition ? yes : no; }

// Upsampling, and padding with other values than zero, map an image's axis. A `pixel` counts in the stored image, which
// has `size` of them. A `position` counts in the upsampled one, and lies below 0 or past its end in the padding.
enum class Padding { zeros, replicate, reflect, circular };

// The pixel that is seen at a position. Rows past a GEMM's end may ask for any position, so the result is always a pixel.
template <Padding padding, index_t upsample> DEVICE index_t pixel_at(index_t position, index_t size) {
  const index_t last = size * upsample - 1;
  if constexpr (padding == Padding::reflect) position = math::min(math::max(position, -position), 2 * last - position);
  if constexpr (padding == Padding::circular) position += position < 0 ? last + 1 : position > last ? -last - 1 : 0;
  return divide(math::min(math::max(position, index_t(0)), last), upsample);
}

// The positions at which a pixel might be seen, by their `number`: its own repeats, and then all of the padding.
template <index_t upsample> DEVICE index_t position_for(index_t pixel, index_t number, index_t size, index_t before) {
  const index_t in_padding = number - upsample;
  return in_padding < 0 ? pixel * upsample + number : in_padding - before + (in_padding < before ? 0 : size * upsample);
}

#if defined(__CUDACC_RTC__)
// For the origin of a view that steps backwards. Where NVRTC can prove that a 32-bit offset is not negative, it moves
// the offset's constant into the address, and then zero-extends the rest even if that is negative.
DEVICE offset_t of_unknown_range(offset_t offset) {
  u32 low = offset;
  asm("" : "+r"(low));
  return sizeof(offset_t) == 4 ? low : offset;
}
#endif

// An element offset into each of a view's tensors, and a coordinate on each axis that needs a bounds check.
// Both are unsigned and wrap around: a part may be negative, and only the sum of the parts has to fit.
template <int tensors, int guards> struct Coord {
  offset_t offset[tensors];
  uindex_t at[guards ? guards : 1];

  DEVICE Coord operator+(const Coord& other) const {
    Coord sum{};
    UNROLL for (int i = 0; i < tensors; ++i) sum.offset[i] = offset[i] + other.offset[i];
    UNROLL for (int i = 0; i < guards; ++i) sum.at[i] = at[i] + other.at[i];
    return sum;
  }
  DEVICE Coord operator-(const Coord& other) const {
    Coord difference{};
    UNROLL for (int i = 0; i < tensors; ++i) difference.offset[i] = offset[i] - other.offset[i];
    UNROLL for (int i = 0; i < guards; ++i) difference.at[i] = at[i] - other.at[i];
    return difference;
  }
};

// The output tile that a block works on. The generated `Tile` extends it with the values that views derive from it.
struct TileCoord {
  index_t batch, split;  // the GEMM within the launch, and the part of K under split-K
  index_t row, col;      // the tile's first element
  index_t first, count;  // in a grouped GEMM, the group's range of the ragged axis
  const i64* entry;      // in a list of GEMMs, the group's row of the table
  bool zero_fill;        // whether the rows belong to no group, so that their results are zeros

  DEVICE void transpose() {
    const index_t old_row = row;
    row = col;
    col = old_row;
  }
};

// The coordinate of a view's row i, gathered or not.
template <class View, class Parameters, class Tile> DEVICE auto row_start(const Parameters& p, const Tile& t, index_t i) {
  if constexpr (View::gathers_rows) i = View::look_up(p, t, i);
  return View::origin(p, t) + View::row(p, t, i);
}

// Loads one vector of an operand and applies its prologue op. A vector that is not `valid` is zeros, whatever the op.
template <class View, class Parameters, class Tile, class Reader>
DEVICE auto load_operand(const Parameters& p, const Tile& t, const Reader& reader, const typename View::Coord& coord, bool valid) {
  using Vector = Pack<typename View::Element, View::vector>;
  const Vector vector{reader.template load<Vector::bytes>(coord.offset[0], valid)};
  if (!View::has_op || !valid) return vector;
  const auto inputs = View::read(p, t, coord);
  return Vector::of([&](int e) { return View::apply(p, inputs, e, vector[e]); });
}
