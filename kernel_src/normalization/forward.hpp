// y = epilogue((x - mean) / sqrt(variance + eps)), with one mean and one variance for each row.
//
// A block that has whole rows computes their statistics itself, and where a row takes one step, x stays in registers.
// Otherwise the statistics are in memory already.
#pragma once

#include "normalization/moments.hpp"

template <class Config> struct NormalizationForward {
  using Thread = RowThread<Config>;
  using Step = typename Thread::Step;
  using Real = typename Config::Real;
  using X = typename Config::X;
  using Y = typename Config::Y;
  using Mean = typename Config::Mean;
  using Variance = typename Config::Variance;
  static constexpr int rows = Thread::own_rows, unroll = Thread::unroll;
  using Vectors = Pack<typename X::Element, Thread::width>[unroll];

  static DEVICE void load_x(const Thread& thread, const Step& step, Vectors& x) {
    UNROLL for (int j = 0; j < unroll; ++j) x[j] = thread.template load<X>(step.col[j]);
  }

  static DEVICE void compute_statistics(const Thread& thread, Vectors& x, Real (&mean)[rows], Real (&variance)[rows]) {
    Moments<Real> moments[rows] = {};
    thread.for_each_step([&](const Step& step) CK_INLINE {
      load_x(thread, step, x);
      add_step<Thread>(moments, step, x);
    });
    thread.all_reduce(moments);
    UNROLL for (int r = 0; r < rows; ++r) {
      const Real average = moments[r].field[Moments<Real>::mean];
      mean[r] = Config::is_centered ? average : 0;
      variance[r] = moments[r].variance() + (Config::is_centered ? 0 : average * average);
      if (thread.lane > 0 || !thread.has_row) continue;
      Thread::store_one(thread.template address<Mean>(0, r), mean[r]);
      Thread::store_one(thread.template address<Variance>(0, r), variance[r]);
    }
  }

  static DEVICE void load_statistics(const Thread& thread, Real (&mean)[rows], Real (&variance)[rows]) {
    const auto means = thread.template load<Mean>(0);
    const auto variances = thread.template load<Variance>(0);
    UNROLL for (int r = 0; r < rows; ++r) {
      mean[r] = Config::is_centered ? means[r] : 0;
      variance[r] = variances[r];
    }
  }

  static DEVICE void run(const typename Config::Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    const Thread thread(p, block_index_from_end<Config>(p));
    Vectors x;
    Real mean[rows], variance[rows];
    if constexpr (Config::whole_rows) compute_statistics(thread, x, mean, variance);
    else load_statistics(thread, mean, variance);

    thread.for_each_step([&](const Step& step) CK_INLINE {
      // All loads come before the first store, which lets the compiler load once what the vectors have in common.
      if constexpr (!(Config::whole_rows && Config::single_step)) load_x(thread, step, x);
      typename Y::Inputs inputs[unroll];
      UNROLL for (int j = 0; j < unroll; ++j) inputs[j] = Y::read(p, thread.t, thread.template coord<Y>(step.col[j]));
      Real scale[rows];
      UNROLL for (int r = 0; r < rows; ++r) scale[r] = fn::rsqrt(variance[r] + Config::eps());
      UNROLL for (int j = 0; j < unroll; ++j)
        thread.template store_if<Y>(step.valid[j], step.col[j], [&](int e) CK_INLINE {
          return Y::apply(p, inputs[j], e, (x[j][e] - mean[e % rows]) * scale[e % rows]);
        });
    });
  }
};
