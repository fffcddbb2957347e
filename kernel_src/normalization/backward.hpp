// The gradients of y = epilogue(acc), where acc = (x - mean) * scale and scale = 1 / sqrt(variance + eps).
//
// With g = dy * d epilogue / d acc, and means over the values that share their statistics:
//
//   dx = scale * (g - mean(g) - acc * mean(g * acc))
//
// The gradient of an array in the epilogue is dy times the derivative by that array, and a vector's is the sum of that.
// So there is a pass that sums and a pass that writes. A block that has whole rows makes both. Otherwise each is a
// launch, with `MergePartials` between them.
//
// Where rows are pixels, a vector's gradient is a sum down each column. If rows stay in registers, persistent blocks
// take those sums on the way (`column_gradients`). Otherwise they take a summing pass, with channels as its rows.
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

  // Adds up the sums of the threads that have the same columns, in a fixed order, as this block's chunk of the partials.
  static DEVICE void store_column_sums(const Thread& thread, int gradient, int j, const Real (&sums)[width]) {
    using Partials = typename Config::Partials;
    constexpr int step_cols = Thread::lanes * width;
    barrier();
    UNROLL for (int e = 0; e < width; ++e)
      store_shared<sizeof(Real)>((thread_index() * width + e) * sizeof(Real), Pack<Real, 1>::of([&](int) { return sums[e]; }));
    barrier();
    NO_UNROLL for (int own = thread_index(); own < step_cols && j * step_cols + own < Config::cols(thread.p); own += CK_THREADS) {
      Real total = 0;
      for (int set = 0; set < Thread::across; ++set) total += Pack<Real, 1>{load_shared<sizeof(Real)>((set * step_cols + own) * sizeof(Real))}[0];
      const auto coord = row_start<Partials>(thread.p, thread.t, j * step_cols + own) + Partials::col(thread.p, thread.t, block_index());
      Thread::store_one(Partials::data(thread.p, thread.t) + coord.offset[0] + gradient, total);
    }
  }

  static DEVICE void run_persistently(const typename Config::Parameters& p) {
    Real column_sums[Config::column_gradients][unroll][width] = {};
    NO_UNROLL for (u32 block = block_index(); block < Config::row_blocks(p); block += Config::blocks(p)) {
      const Thread thread(p, block);
      Operands operands[unroll];
      RowSums sums[rows] = {};
      sum(thread, operands, sums);  // It also zeroes the dy of vectors past the end.
      thread.all_reduce(sums);
      write(thread, operands, sums);
      static_for<Config::column_gradients>([&](auto i) CK_INLINE {
        UNROLL for (int j = 0; j < unroll; ++j)
          UNROLL for (int e = 0; e < width; ++e) column_sums[decltype(i)::value][j][e] += operands[j].template gradient<1 + decltype(i)::value>(thread, e);
      });
      Thread::barrier_for_lanes(Thread::lanes);  // The next reduction rewrites shared memory.
    }
    const Thread thread(p, 0);
    UNROLL for (int i = 0; i < Config::column_gradients; ++i)
      UNROLL for (int j = 0; j < unroll; ++j) store_column_sums(thread, i, j, column_sums[i][j]);
  }

  static DEVICE void run(const typename Config::Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    if constexpr (Config::column_gradients > 0) return run_persistently(p);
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
