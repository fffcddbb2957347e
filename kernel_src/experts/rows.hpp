// The steps of an expert layer that stream whole rows: summing each token's, quantising, and the gate's gradient.
// A token's slots are its `top_k` choices, and `Positions` gives each slot's row in the order of the experts.
#pragma once

#include "core/functions.hpp"
#include "core/view.hpp"

// A thread's access to a view, by runs of `width` columns.
template <class View, class Config> struct Matrix {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Element = typename View::Element;

  const Parameters& p;
  const Tile& t;

  DEVICE bool has_row(index_t row) const { return uindex_t(row) < uindex_t(View::rows(p, t)); }
  DEVICE offset_t offset(index_t row, index_t col) const { return (row_start<View>(p, t, row) + View::col(p, t, col)).offset[0]; }

  // What is not `valid`, or lies past the row's end, is zeros.
  template <int width> DEVICE Pack<Element, width> load(index_t row, index_t col, bool valid) const {
    constexpr int vector = math::min(View::vector, width);
    const GlobalReader<Element, View::under_2gb> reader(View::data(p, t));
    Pack<Element, width> pack;
    UNROLL for (int e = 0; e < width; e += vector)
      pack.put(e, Pack<Element, vector>{reader.template load<sizeof(Element) * vector>(offset(row, col + e), valid & (col + e < View::cols(p, t)))});
    return pack;
  }

  // Stores value(e) for each of the run's columns that the row has.
  template <int width, class Function> DEVICE void store(index_t row, index_t col, Function value) const {
    using Vector = Pack<Element, math::min(View::vector, width)>;
    UNROLL for (int first = 0; first < width; first += View::vector)
      if (col + first < View::cols(p, t))
        store_global<Vector::bytes>(View::data(p, t) + offset(row, col + first), Vector::of([&](int e) { return value(first + e); }));
  }
};

// Combines one number from each of `lanes` adjacent threads of a wave, in a fixed order, and gives all of them the result.
// Each call of a thread needs another `round`.
template <int lanes, class Combine> DEVICE float combine_lanes(float value, int round, Combine combine) {
  static_assert(lanes % 4 == 0 && CK_WAVE % lanes == 0);
  const int start = 4 * round * CK_THREADS, own = start + 4 * (u32(thread_index()) / lanes * lanes);
  store_shared<4>(start + 4 * thread_index(), Pack<float, 1>::of([&](int) { return value; }));
  wave_barrier();
  float result = 0;
  UNROLL for (int first = 0; first < lanes; first += 4) {
    const Pack<float, 4> four{load_shared<16>(own + 4 * first)};
    result = combine(result, combine(combine(four[0], four[1]), combine(four[2], four[3])));
  }
  return result;
}

// What the three kernels share. A thread takes runs of `width` columns, and `lanes` adjacent threads share a task.
template <class Config, class Step> struct RowKernel {
  static DEVICE void run(const typename Config::Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    typename Config::Tile t{};
    t.derive(p);
    const index_t task = index_t(block_index()) * (CK_THREADS / Config::lanes) + u32(thread_index()) / Config::lanes;
    Step::run_task(p, t, task, u32(thread_index()) % Config::lanes);
  }
};

// Total(token) = the sum over its slots of weight * Y(position), in the order of the slots. A task is one run of a token.
template <class Config> struct SumRows {
  template <class Parameters, class Tile> static DEVICE void run_task(const Parameters& p, const Tile& t, index_t task, int) {
    constexpr int width = Config::width, unroll = math::min(Config::top_k, 8);
    const Matrix<typename Config::Y, Config> y{p, t};
    const Matrix<typename Config::Positions, Config> positions{p, t};
    const Matrix<typename Config::Weights, Config> weights{p, t};
    const Matrix<typename Config::Total, Config> total{p, t};
    const index_t token = uindex_t(task) / Config::tasks_per_row, col = uindex_t(task) % Config::tasks_per_row * width;
    if (!total.has_row(token)) return;

    float sums[width] = {};
    NO_UNROLL for (int first = 0; first < Config::top_k; first += unroll) {
      // The loads of `unroll` rows are all in flight before the first is added.
      index_t rows[unroll];
      float factors[unroll];
      Pack<typename Config::Y::Element, width> loaded[unroll];
      UNROLL for (int k = 0; k < unroll; ++k) {
        rows[k] = first + k < Config::top_k ? positions.template load<1>(token, first + k, true)[0] : -1;
        factors[k] = weights.template load<1>(token, first + k, true)[0];
      }
      UNROLL for (int k = 0; k < unroll; ++k) loaded[k] = y.template load<width>(rows[k], col, y.has_row(rows[k]));
      UNROLL for (int k = 0; k < unroll; ++k) {
        const float factor = y.has_row(rows[k]) ? factors[k] : 0;  // A dropped slot's weight may be anything.
        UNROLL for (int e = 0; e < width; ++e) sums[e] = native::fma(factor, loaded[k][e], sums[e]);
      }
    }
    total.template store<width>(token, col, [&](int e) { return sums[e]; });
  }
};

// Scales each block of a row so that its largest magnitude becomes fp8's. A task is `blocks_per_task` blocks of a row.
template <class Config> struct QuantizeRows {
  template <class Parameters, class Tile> static DEVICE void run_task(const Parameters& p, const Tile& t, index_t task, int lane) {
    using Quantized = typename Config::Quantized::Element;
    constexpr int width = Config::width, blocks = Config::blocks_per_task;
    constexpr float least_magnitude = 0x1p-100f;  // It keeps the scale and its reciprocal normal numbers.
    static_assert(width * Config::lanes == scale_block);
    const Matrix<typename Config::X, Config> x{p, t};
    const Matrix<typename Config::Quantized, Config> quantized{p, t};
    const Matrix<typename Config::Scales, Config> scales{p, t};
    const index_t row = uindex_t(task) / Config::tasks_per_row, first_block = uindex_t(task) % Config::tasks_per_row * blocks;
    const auto col = [&](int b) CK_INLINE { return (first_block + b) * scale_block + lane * width; };
    const auto larger = [](float a, float b) CK_INLINE { return fn::max(a, b); };

    Pack<typename Config::X::Element, width> loaded[blocks];
    UNROLL for (int b = 0; b < blocks; ++b) loaded[b] = x.template load<width>(row, col(b), x.has_row(row));
    UNROLL for (int b = 0; b < blocks; ++b) {
      // The magnitudes' bits are in the order of their values, with NaN above all. Integers take fewer instructions.
      u32 largest = bit_cast<u32>(float(least_magnitude));
      UNROLL for (int e = 0; e < width; ++e) largest = math::max(largest, bit_cast<u32>(loaded[b][e]) & 0x7fffffff);
      const float scale = combine_lanes<Config::lanes>(bit_cast<float>(largest), b, larger) * (1 / widen<Quantized>(Quantized::largest));
      const float factor = native::reciprocal(scale);
      if (!x.has_row(row)) continue;
      quantized.template store<width>(row, col(b), [&](int e) { return loaded[b][e] * factor; });
      if (lane == 0) scales.template store<1>(row, first_block + b, [&](int) { return scale; });
    }
  }
};

// The backward pass of `weight * gate(Ungated)`, whose result has the given `Gradient`. A task is one slot.
//
// It computes the gated row anew, so the forward pass need not keep that. The weight's gradient is the row's dot product
// with `Gradient`, so the down projection's result need not be kept either.
template <class Config> struct GateGradient {
  template <class Parameters, class Tile> static DEVICE void run_task(const Parameters& p, const Tile& t, index_t slot, int lane) {
    constexpr int width = Config::width;
    const Matrix<typename Config::Ungated, Config> ungated{p, t};
    const Matrix<typename Config::Gradient, Config> gradient{p, t};
    const Matrix<typename Config::Positions, Config> positions{p, t};
    const Matrix<typename Config::Weights, Config> weights{p, t};
    const Matrix<typename Config::UngatedGradient, Config> ungated_gradient{p, t};
    const Matrix<typename Config::Weighted, Config> weighted{p, t};
    const Matrix<typename Config::WeightsGradient, Config> weights_gradient{p, t};
    const index_t token = uindex_t(slot) / Config::top_k, k = uindex_t(slot) % Config::top_k, cols = Config::Gradient::cols(p, t);
    const bool is_slot = positions.has_row(token);
    const index_t row = is_slot ? positions.template load<1>(token, k, true)[0] : -1;
    const float weight = weights.template load<1>(token, k, is_slot)[0];

    float dot = 0;
    NO_UNROLL for (index_t col = lane * width; col < cols && gradient.has_row(row); col += Config::lanes * width) {
      // The two runs of ungated columns that make this run, and where element e of the gate and of up lies in them.
      const index_t starts[2] = {Config::interleaved ? 2 * col : col, Config::interleaved ? 2 * col + width : cols + col};
      const auto place = [](int e, int half) CK_INLINE { return Config::interleaved ? 2 * e + half : half * width + e; };
      const Pack<typename Config::Ungated::Element, width> inputs[2] = {ungated.template load<width>(row, starts[0], true),
                                                                        ungated.template load<width>(row, starts[1], true)};
      const auto incoming = gradient.template load<width>(row, col, true);
      float gated[width], outgoing[2 * width];
      UNROLL for (int e = 0; e < width; ++e) {
        const auto input = [&](int half) CK_INLINE { return inputs[place(e, half) / width][place(e, half) % width]; };
        const float gate = input(0), up = input(1);
        gated[e] = Config::apply(gate, up);
        dot = native::fma(gated[e], incoming[e], dot);
        outgoing[place(e, 0)] = weight * incoming[e] * Config::by_gate(gate, up);
        outgoing[place(e, 1)] = weight * incoming[e] * Config::by_up(gate, up);
      }
      UNROLL for (int v = 0; v < 2; ++v) ungated_gradient.template store<width>(row, starts[v], [&](int e) { return outgoing[v * width + e]; });
      weighted.template store<width>(row, col, [&](int e) { return weight * gated[e]; });
    }
    dot = combine_lanes<Config::lanes>(dot, 0, [](float a, float b) CK_INLINE { return a + b; });
    if (is_slot && lane == 0) weights_gradient.template store<1>(token, k, [&](int) { return dot; });
  }
};
