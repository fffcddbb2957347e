// The epilogue of every kernel: what happens to each accumulator between the main loop and memory.
//
// A thread keeps one `Epilogue`, and for each output tile of its block does this:
//
//   epilogue.begin_tile(p, t);
//   inputs = epilogue.load<View>(p, t, coord);                        // bias, residual and so on, as early as it can
//   epilogue.store<View>(p, t, coord, inputs, accumulators);          // for each of its vectors, or else
//   value = epilogue.visit<View>(p, t, coord, valid, inputs, e, acc)  // for each element, if it stores them itself
//   epilogue.end_tile(p, t);
//
// `View` is the result's generated view (core/view.hpp), whose `apply` is the user's expression. All threads that hold
// accumulators begin and end a tile together, and each element of the result is visited exactly once.
#pragma once

#include "core/view.hpp"

// A visitor sees each element before and after the expression. It may store further outputs, and may keep a reduction
// in its members from `begin_tile` to `end_tile`. This one does neither, and compiles to nothing.
struct NoVisitor {
  template <class Parameters, class Tile> DEVICE void begin_tile(const Parameters&, const Tile&) {}
  template <class View, class Parameters, class Tile, class Accumulator, class Value>
  DEVICE void visit(const Parameters&, const Tile&, const typename View::Coord&, int e, Accumulator, Value) {}
  template <class Parameters, class Tile> DEVICE void end_tile(const Parameters&, const Tile&) {}
};

template <class Visitor = NoVisitor> struct Epilogue {
  Visitor visitor;

  template <class Parameters, class Tile> DEVICE void begin_tile(const Parameters& p, const Tile& t) { visitor.begin_tile(p, t); }
  template <class Parameters, class Tile> DEVICE void end_tile(const Parameters& p, const Tile& t) { visitor.end_tile(p, t); }

  // Loads what the expression reads for the vector at `coord`.
  template <class View, class Parameters, class Tile>
  static DEVICE typename View::Inputs load(const Parameters& p, const Tile& t, const typename View::Coord& coord) {
    return View::read(p, t, coord);
  }

  // Returns the unrounded result for element e of the vector at `coord`. Kernels that stage whole tiles in shared
  // memory also call this for elements outside the result, which are not `valid`.
  template <class View, class Parameters, class Tile, class Accumulator>
  DEVICE auto visit(const Parameters& p, const Tile& t, const typename View::Coord& coord, bool valid,
                    const typename View::Inputs& inputs, int e, Accumulator accumulator) {
    const auto value = View::apply(p, inputs, e, accumulator);
    if (valid) visitor.template visit<View>(p, t, coord, e, accumulator, value);
    return value;
  }

  // Visits a vector of accumulators, rounds the results and stores them to global memory. Rows of a grouped GEMM
  // that belong to no group become zeros.
  template <class View, class Parameters, class Tile, class Accumulators>
  DEVICE void store(const Parameters& p, const Tile& t, const typename View::Coord& coord,
                    const typename View::Inputs& inputs, const Accumulators& accumulators) {
    using Result = Pack<typename View::Element, View::vector>;
    const Result result =
        t.zero_fill ? Result{} : Result::of([&](int e) { return visit<View>(p, t, coord, true, inputs, e, accumulators[e]); });
    store_global<Result::bytes>(View::data(p, t) + coord.offset[0], result);
  }

  // The same without a branch, for a vector that may lie outside the result.
  template <class View, class Parameters, class Tile, class Accumulators>
  DEVICE void store_if(bool valid, const Parameters& p, const Tile& t, const typename View::Coord& coord,
                       const typename View::Inputs& inputs, const Accumulators& accumulators) {
    using Result = Pack<typename View::Element, View::vector>;
    const Result result = Result::of([&](int e) { return visit<View>(p, t, coord, valid, inputs, e, accumulators[e]); });
    store_global_if<Result::bytes>(valid, View::data(p, t) + coord.offset[0], result);
  }
};
