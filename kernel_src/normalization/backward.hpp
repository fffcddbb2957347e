// The gradients of y = epilogue(acc), where acc = (x - mean) * scale and scale = 1 / sqrt(variance + eps).
//
// With g = dy * d epilogue / d acc, and means over the values that share their statistics:
//
//   dx = scale * (g - mean(g) - acc * mean(g * acc))
//
// The gradient of an array in the epilogue is dy times the derivative by that array, and a vector's is the sum of that.
// So there is a pass that sums and a pass that writes. A block that has whole rows makes both. Otherwise each is a
// launch, with `MergePartials` between them.
#pragma once

#include "normalization/partials.hpp"

template <class Config> struct NormalizationBackward {
  using Thread = RowThread<Config>;
  using Step = typename Thread::Step;
  using Real = typename Config::Real;
  using Dy = typename Config::Dy;  // Its op is the epilogue, whose derivative 0 is by acc.
  static constexpr int rows = Thread::own_rows, width = Thread::width, unroll = Thread::unroll;
  template <class View> using Vector = Pack<typename View::Element, width>;

  // The sums of g and of g * acc, and then the vectors' gradients, whose derivatives are numbered from 1.
  using RowSums = Sums<Real, 2 + Config::vector_gradients>;

  struct Operands {
    Vector<Dy> dy;
    Vector<typename Config::X> x;
    Vector<typename Config::Mean> mean;
    Vector<typename Config::Variance> variance;
    typename Dy::Inputs inputs;

    DEVICE Real scale(int e) const { return fn::rsqrt(Real(variance[e]) + Config::eps()); }
    DEVICE Real acc(int e) const { return (x[e] - Real(Config::is_centered ? mean[e] : 0)) * scale(e); }
    template <int number> DEVICE Real gradient(const Thread& thread, int e) const {
      return dy[e] * Dy::derivative(Constant<number>{}, thread.p, inputs, e, acc(e));
    }
  };

  static DEVICE void load(const Thread& thread, const Step& step, Operands (&operands)[unroll]) {
    UNROLL for (int j = 0; j < unroll; ++j) {
      const index_t col = step.col[j];
      operands[j] = {thread.template load<Dy>(col), thread.template load<typename Config::X>(col),
                     thread.template load<typename Config::Mean>(col), thread.template load<typename Config::Variance>(col),
                     Dy::read(thread.p, thread.t, thread.template coord<Dy>(col))};
    }
  }

  static DEVICE void sum(const Thread& thread, Operands (&operands)[unroll], RowSums (&sums)[rows]) {
    thread.for_each_step([&](const Step& step) CK_INLINE {
      load(thread, step, operands);
      UNROLL for (int j = 0; j < unroll; ++j) {
        if (!step.valid[j]) operands[j].dy = {};
        UNROLL for (int e = 0; e < width; ++e) {
          Real* const to = sums[e % rows].field;
          const Real g = operands[j].template gradient<0>(thread, e);
          to[0] += g;
          to[1] += g * operands[j].acc(e);
          static_for<Config::vector_gradients>([&](auto i) CK_INLINE {
            to[2 + decltype(i)::value] += operands[j].template gradient<1 + decltype(i)::value>(thread, e);
          });
        }
      }
    });
  }

  static DEVICE void write(const Thread& thread, Operands (&operands)[unroll], const RowSums (&sums)[rows]) {
    const Real share = 1 / Real(Config::count(thread.p));
    thread.for_each_step([&](const Step& step) CK_INLINE {
      if constexpr (!(Config::whole_rows && Config::single_step)) load(thread, step, operands);
      UNROLL for (int j = 0; j < unroll; ++j) {
        const Operands& at = operands[j];
        thread.template store_if<typename Config::Dx>(step.valid[j], step.col[j], [&](int e) CK_INLINE {
          const Real* const totals = sums[e % rows].field;
          Real g = at.template gradient<0>(thread, e);
          if constexpr (!Config::is_frozen) g -= (Config::is_centered ? totals[0] * share : 0) + at.acc(e) * (totals[1] * share);
          return g * at.scale(e);
        });
        Config::for_each_output([&](auto view, auto number) CK_INLINE {
          thread.template store_if<decltype(view)>(step.valid[j], step.col[j], [&](int e) CK_INLINE {
            return at.template gradient<decltype(number)::value>(thread, e);
          });
        });
      }
    });
  }

  static DEVICE void run(const typename Config::Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    const Thread thread(p, Config::writes ? block_index_from_end<Config>(p) : block_index());
    Operands operands[unroll];
    RowSums sums[rows] = {};
    if constexpr (!Config::writes) {
      sum(thread, operands, sums);
      thread.store_partials(sums);
    } else {
      if constexpr (Config::whole_rows) {
        sum(thread, operands, sums);
        thread.all_reduce(sums);
      } else if constexpr (!Config::is_frozen) {
        const auto of_g = thread.template load<typename Config::SumOfG>(0);
        const auto of_products = thread.template load<typename Config::SumOfProducts>(0);
        UNROLL for (int r = 0; r < rows; ++r) sums[r] = {{of_g[r], of_products[r]}};
      }
      write(thread, operands, sums);
    }
  }
};
