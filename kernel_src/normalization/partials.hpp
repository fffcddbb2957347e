// What a row is reduced to, and the kernel that merges the blocks' partial results in a fixed order, without atomics.
#pragma once

#include "normalization/rows.hpp"

template <class Real, int count> struct Sums {
  static constexpr int fields = count;
  Real field[fields];

  DEVICE void merge(const Sums& other) {
    UNROLL for (int i = 0; i < fields; ++i) field[i] += other.field[i];
  }
  DEVICE Real output(int i) const { return field[i]; }
};

// A count's reciprocal only scales a distance between two means, so the hardware's approximate one is exact enough.
DEVICE float inverse(float count) { return native::reciprocal(count); }
DEVICE double inverse(double count) { return 1 / count; }

// Nothing here sums the values' own squares, which would cancel where the mean is far larger than the deviation.
template <class Real> struct Moments {
  enum { count, mean, squares, fields };  // `squares` sums the squared deviations from the mean.
  Real field[fields];

  // Takes in further values, by the sums of their distances from the mean so far and of those distances' squares.
  DEVICE void add(int values, Real distances, Real squared_distances) {
    field[count] += values;
    const Real step = distances * inverse(fn::max(field[count], Real(1)));
    field[mean] += step;
    field[squares] += fn::max(squared_distances - distances * step, Real(0));
  }

  // The pairwise update of Chan, Golub and LeVeque.
  DEVICE void merge(const Moments& other) {
    if (other.field[count] == 0) return;
    const Real total = field[count] + other.field[count], distance = other.field[mean] - field[mean];
    const Real step = distance * (field[count] == 0 ? 1 : other.field[count] * inverse(total));
    field[squares] += other.field[squares] + field[count] * step * distance;
    field[mean] += step;
    field[count] = total;
  }

  DEVICE Real variance() const { return field[squares] / field[count]; }
  DEVICE Real output(int i) const { return i == 0 ? field[mean] : variance(); }
};

// A GEMM's epilogue sums a channel's values as distances from one of them, which takes no division for each.
struct ShiftedSums {
  float shift, distances, squares;

  DEVICE void add(float value) {
    distances += value - shift;
    squares += (value - shift) * (value - shift);
  }
  DEVICE Moments<float> moments(int count) const {
    Moments<float> result{{0, shift, 0}};
    result.add(count, distances, squares);
    return result;
  }
};

// Stores a channel's moments over one chunk of pixels, unless the result lacks either.
template <class View, class Parameters, class Tile>
DEVICE void store_moments(const Parameters& p, const Tile& t, index_t chunk, index_t channel, const Moments<float>& moments) {
  if (chunk >= View::rows(p, t) || channel >= View::cols(p, t)) return;
  float* const to = View::data(p, t) + (View::origin(p, t) + View::row(p, t, chunk) + View::col(p, t, channel)).offset[0];
  UNROLL for (int i = 0; i < moments.fields; ++i) store_global<4>(to + i, Pack<float, 1>::of([&](int) { return moments.field[i]; }));
}

// Merges a thread's share of a row of `View`, each of whose elements is the first field of a partial result.
// A load takes `vector` fields.
template <class View, class Value, int vector = 1, class Thread> DEVICE Value merge_columns(const Thread& thread) {
  using Real = typename Thread::Real;
  Value total = {};
  thread.for_each_step([&](const typename Thread::Step& step) CK_INLINE {
    Value partials[Thread::unroll];
    UNROLL for (int j = 0; j < Thread::unroll; ++j) {
      const Real* const from = thread.template address<View>(step.col[j]);
      UNROLL for (int i = 0; i < Value::fields; i += vector) {
        const Pack<Real, vector> fields{load_global<sizeof(Real) * vector>(from + i)};
        UNROLL for (int e = 0; e < vector; ++e) partials[j].field[i + e] = fields[e];
      }
    }
    UNROLL for (int j = 0; j < Thread::unroll; ++j)
      if (step.valid[j]) total.merge(partials[j]);
  });
  return total;
}

template <class Config> struct MergePartials {
  using Thread = RowThread<Config>;
  using Value = typename Config::Value;

  static DEVICE void run(const typename Config::Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    const Thread thread(p, block_index());
    Value total[1] = {merge_columns<typename Config::Partials, Value, Config::field_vector>(thread)};
    thread.reduce(total);
    if (thread.lane > 0 || !thread.has_row) return;
    Config::for_each_output([&](auto view, auto number) CK_INLINE {
      Thread::store_one(thread.template address<decltype(view)>(0), total[0].output(decltype(number)::value));
    });
  }
};
