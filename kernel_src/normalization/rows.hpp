// How the kernels of this folder share a matrix out among threads, and reduce along its rows.
//
// A row is what one mean or one sum is taken over: a channel in batch norm, a pixel in layer norm. `lanes` threads
// share each row's columns, and a block holds `across` such sets of threads. In one step a thread takes `unroll`
// vectors. The steps of a row are dealt in turn to `chunks` blocks, each of which leaves a partial result.
#pragma once

#include "core/view.hpp"

template <class Config> struct RowThread {
  using Parameters = typename Config::Parameters;
  using Real = typename Config::Real;

  static constexpr int lanes = Config::lanes, across = Config::across, width = Config::width, unroll = Config::unroll;
  // Vectors and adjacent threads both lie along the side on which memory runs.
  static constexpr int own_rows = Config::along_rows ? width : 1, own_cols = width / own_rows;
  static constexpr int lane_stride = Config::along_rows ? across : 1;

  // A vector that is not `valid` repeats one that is, so that no load needs a predicate.
  struct Step {
    index_t col[unroll];
    bool valid[unroll];
  };

  const Parameters& p;
  typename Config::Tile t{};
  index_t row, chunk;
  int lane;
  bool has_row;

  DEVICE RowThread(const Parameters& p, u32 block) : p(p) {
    t.derive(p);
    const u32 thread = thread_index(), row_blocks = Config::row_blocks(p);
    chunk = Config::whole_rows ? 0 : block / row_blocks;
    lane = Config::along_rows ? thread / across : thread % lanes;
    const int set = Config::along_rows ? thread % across : thread / lanes;
    const index_t wanted = (index_t(block - chunk * row_blocks) * across + set) * own_rows;
    has_row = lane < lanes && wanted < Config::rows(p);
    row = has_row ? wanted : 0;
  }

  template <class Body> DEVICE void for_each_step(Body body) const {
    constexpr int tile = unroll * lanes * own_cols;
    NO_UNROLL for (index_t first = chunk * tile; first < Config::cols(p); first += Config::chunks(p) * tile) {
      Step step;
      UNROLL for (int j = 0; j < unroll; ++j) {
        const index_t col = first + (j * lanes + lane) * own_cols;
        step.valid[j] = has_row && col < Config::cols(p);
        step.col[j] = step.valid[j] ? col : 0;
      }
      body(step);
      if (Config::single_step) break;
    }
  }

  // Element e of the vector at this column.
  template <class View> DEVICE typename View::Coord coord(index_t col, int e = 0) const {
    return View::origin(p, t) + View::row(p, t, row + e % own_rows) + View::col(p, t, col + e % own_cols);
  }
  template <class View> DEVICE typename View::Element* address(index_t col, int e = 0) const {
    return View::data(p, t) + coord<View>(col, e).offset[0];
  }

  // A view's own vectors may be narrower than the thread's, as when several channels share a mean.
  template <class View> DEVICE Pack<typename View::Element, width> load(index_t col) const {
    using Part = Pack<typename View::Element, View::vector>;
    Pack<typename View::Element, width> pack;
    UNROLL for (int e = 0; e < width; e += View::vector) pack.put(e, Part{load_global<Part::bytes>(address<View>(col, e))});
    return pack;
  }

  template <class View, class Value> DEVICE void store_if(bool valid, index_t col, Value value) const {
    using Vector = Pack<typename View::Element, width>;
    store_global_if<Vector::bytes>(valid, address<View>(col), Vector::of(value));
  }

  template <class T> static DEVICE void store_one(T* to, Real value) {
    store_global<sizeof(T)>(to, Pack<T, 1>::of([&](int) { return value; }));
  }

  // Merges the lanes' values in a fixed order, and leaves the result with lane 0. Each thread writes only its own part
  // of shared memory, and only once, so no barrier has to guard a rewrite.
  template <class Value> DEVICE void reduce(Value (&values)[own_rows]) const {
    UNROLL for (int half = CK_THREADS / 2; half > 0; half /= 2) {
      if (half >= lanes) continue;
      if (lane >= half && lane < math::min(2 * half, lanes)) share(values);
      barrier_for_lanes(2 * half);
      if (lane < half && lane + half < lanes)
        UNROLL for (int r = 0; r < own_rows; ++r) values[r].merge(shared<Value>(thread_index() + half * lane_stride, r));
    }
  }

  // The same, and all lanes get the result.
  template <class Value> DEVICE void all_reduce(Value (&values)[own_rows]) const {
    if constexpr (lanes > 1) {
      reduce(values);
      if (lane == 0) share(values);
      barrier_for_lanes(lanes);
      UNROLL for (int r = 0; r < own_rows; ++r) values[r] = shared<Value>(thread_index() - lane * lane_stride, r);
    }
  }

  // Reduces the values, and stores them as this block's chunk of the partials.
  template <class Value> DEVICE void store_partials(Value (&values)[own_rows]) const {
    reduce(values);
    if (lane > 0 || !has_row) return;
    constexpr int vector = math::min(Value::fields & -Value::fields, int(16 / sizeof(Real)));
    UNROLL for (int r = 0; r < own_rows; ++r)
      UNROLL for (int i = 0; i < Value::fields; i += vector)
        store_global<sizeof(Real) * vector>(address<typename Config::Partials>(chunk, r) + i,
                                            Pack<Real, vector>::of([&](int e) { return values[r].field[i + e]; }));
  }

  // Orders shared memory among a row's first `count` lanes. Those often lie in one wave.
  static DEVICE void barrier_for_lanes(int count) {
    if (!Config::along_rows && count <= CK_WAVE) wave_barrier();
    else barrier();
  }

 private:
  static DEVICE int shared_offset(int thread, int slot) { return (slot * CK_THREADS + thread) * sizeof(Real); }

  template <class Value> static DEVICE void share(const Value (&values)[own_rows]) {
    UNROLL for (int r = 0; r < own_rows; ++r)
      UNROLL for (int i = 0; i < Value::fields; ++i)
        store_shared<sizeof(Real)>(shared_offset(thread_index(), r * Value::fields + i), Pack<Real, 1>::of([&](int) { return values[r].field[i]; }));
  }

  template <class Value> static DEVICE Value shared(int thread, int r) {
    Value value;
    UNROLL for (int i = 0; i < Value::fields; ++i)
      value.field[i] = Pack<Real, 1>{load_shared<sizeof(Real)>(shared_offset(thread, r * Value::fields + i))}[0];
    return value;
  }
};

// The kernel before this one leaves the end of an array in L2, so the kernels that read it again begin there.
template <class Config> DEVICE u32 block_index_from_end(const typename Config::Parameters& p) {
  return Config::blocks(p) - 1 - block_index();
}
