// A gated epilogue, such as SwiGLU: after the epilogue's expression, each two columns of E make one of the result.
//
// The generated `Gate` has:
//
//   apply(gate, up)   the gate's expression
//   run               E's columns are so many of the gate, the same ones of up, and so on. Where B holds two halves,
//                     the views of B and E put their columns in this order
//   Result            the view of the gated result. Hopper's kernel calls it `Lines`, and adds `store_box`
//   keeps_ungated     whether E is stored too, for the backward pass
#pragma once

#include "common/epilogue.hpp"

struct NoGate {};
template <class Gate> constexpr bool is_gated = !is_same_v<Gate, NoGate>;

// Where the gate of result j lies among E's columns. Its up lies `run` further on.
template <int run> constexpr int gate_column(int j) { return j / run * 2 * run + j % run; }

// Makes a vector of the result from the two adjacent vectors of E that start at (row, col).
template <class Gate, class E, class Callbacks, class Parameters, class Tile, class Accumulators>
DEVICE void store_gated(Callbacks& epilogue, const Parameters& p, const Tile& t, index_t row, index_t col,
                        const typename E::Coord* coords, const typename E::Inputs* inputs, const Accumulators& accumulators) {
  using Result = typename Gate::Result;
  using Vector = Pack<typename E::Element, E::vector>;
  static_assert(Result::vector == E::vector && E::vector % Gate::run == 0);
  Vector ungated[2] = {}, gated{};
  if (!t.zero_fill) {
    float values[2 * E::vector];
    UNROLL for (int e = 0; e < 2 * E::vector; ++e)
      values[e] = epilogue.template visit<E>(p, t, coords[e / E::vector], true, inputs[e / E::vector], e % E::vector, accumulators[e]);
    UNROLL for (int v = 0; v < 2; ++v) ungated[v] = Vector::of([&](int e) { return values[v * E::vector + e]; });
    gated = Vector::of([&](int j) { return Gate::apply(values[gate_column<Gate::run>(j)], values[gate_column<Gate::run>(j) + Gate::run]); });
  }
  if constexpr (Gate::keeps_ungated) {
    UNROLL for (int v = 0; v < 2; ++v) store_global<Vector::bytes>(E::data(p, t) + coords[v].offset[0], ungated[v]);
  }
  const auto coord = row_start<Result>(p, t, row) + Result::col(p, t, uindex_t(col) / 2);
  store_global<Vector::bytes>(Result::data(p, t) + coord.offset[0], gated);
}
