// The mean and the variance of each row. `PartialMoments` reads the values, or the moments that a GEMM's epilogue has
// left for each of its tiles, and `MergePartials` finishes.
#pragma once

#include "normalization/partials.hpp"

// Adds one step's vectors to the moments of a thread's rows. Its first value stands in for the mean until there is one.
template <class Thread, class Vector, class Real>
DEVICE void add_step(Moments<Real> (&moments)[Thread::own_rows], const typename Thread::Step& step, const Vector (&x)[Thread::unroll]) {
  constexpr int rows = Thread::own_rows, mean = Moments<Real>::mean;
  UNROLL for (int r = 0; r < rows; ++r)
    if (moments[r].field[Moments<Real>::count] == 0) moments[r].field[mean] = x[0][r];
  Real distances[rows] = {}, squares[rows] = {};
  int count = 0;
  UNROLL for (int j = 0; j < Thread::unroll; ++j) {
    if (!step.valid[j]) continue;
    count += Thread::own_cols;
    UNROLL for (int e = 0; e < Thread::width; ++e) {
      const Real distance = Real(x[j][e]) - moments[e % rows].field[mean];
      distances[e % rows] += distance;
      squares[e % rows] += distance * distance;
    }
  }
  UNROLL for (int r = 0; r < rows; ++r) moments[r].add(count, distances[r], squares[r]);
}

template <class Config> struct PartialMoments {
  using Thread = RowThread<Config>;
  using X = typename Config::X;

  static DEVICE void run(const typename Config::Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    const Thread thread(p, block_index());
    Moments<typename Config::Real> moments[Thread::own_rows] = {};
    if constexpr (Config::reads_moments) {
      moments[0] = merge_columns<X, Moments<float>>(thread);
    } else {
      thread.for_each_step([&](const typename Thread::Step& step) CK_INLINE {
        Pack<typename X::Element, Thread::width> x[Thread::unroll];
        UNROLL for (int j = 0; j < Thread::unroll; ++j) x[j] = thread.template load<X>(step.col[j]);
        add_step<Thread>(moments, step, x);
      });
    }
    thread.store_partials(moments);
  }
};
