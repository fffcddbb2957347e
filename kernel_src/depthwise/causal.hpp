// The short causal convolution of state-space and linear-attention models, with `taps` weights for each channel:
//
//   forward    z(i) = bias + sum over k of weight(k) x(i - history + k), and out(i) = activation(z(i))
//   backward   dz(i) = dy(i) activation'(z(i)), with z recomputed. One pass over x and dy then gives
//              dx(i) = sum over k of weight(k) dz(i + history - k), and the sums that are dweight and dbias
//
// `history` is taps - 1. Before position 0 lie zeros, or the last positions of a state.
//
// The kernel is bound by memory. A thread's task is a few channels at a few positions of one sequence. It starts all
// of the task's loads at once, halo included, and carries nothing to the next task, so both memory orders share the
// code. The caches serve the halo, which a neighbouring thread loads at about the same time.
//
// Every view has channels as its rows, and positions or taps as its columns. `t.batch` selects the sequence, or a
// state's row. The view of an array that the problem lacks is `void`.
#pragma once

#include "depthwise/grid.hpp"

template <class View> constexpr bool is_present = !is_same_v<View, void>;

template <class View, class Parameters, class Tile>
DEVICE offset_t offset_of(const Parameters& p, const Tile& t, index_t row, index_t col) {
  return (View::origin(p, t) + View::row(p, t, row) + View::col(p, t, col)).offset[0];
}

template <class View, int count = 1, class Parameters, class Tile>
DEVICE auto load_at(const Parameters& p, const Tile& t, index_t row, index_t col) {
  using Vector = Pack<typename View::Element, count>;
  return Vector{load_global<Vector::bytes>(View::data(p, t) + offset_of<View>(p, t, row, col))};
}

template <class View, int count = 1, class Parameters, class Tile, class Function>
DEVICE void store_at(const Parameters& p, const Tile& t, index_t row, index_t col, Function value) {
  using Vector = Pack<typename View::Element, count>;
  store_global<Vector::bytes>(View::data(p, t) + offset_of<View>(p, t, row, col), Vector::of(value));
}

// A view's elements at `rows` rows and at least `cols` columns, as they were loaded. Outside the view they are zeros.
template <class View, int rows, int cols> struct LoadedElements {
  // A halo that is shorter than a vector is loaded in the narrowest one that holds it.
  static constexpr int narrowest(int width) { return width > 1 && width / 2 >= cols ? narrowest(width / 2) : width; }
  static constexpr int vector = View::along_rows ? View::vector : narrowest(View::vector);
  static constexpr int vector_rows = View::along_rows ? vector : 1, vector_cols = vector / vector_rows;
  static constexpr int loaded_cols = ceil_div(cols, vector_cols) * vector_cols;
  using Vector = Pack<typename View::Element, vector>;

  Vector vectors[math::max(loaded_cols / vector_cols, 1)][rows / vector_rows];

  template <class Parameters, class Tile> DEVICE void load(const Parameters& p, const Tile& t, index_t row, index_t col) {
    const GlobalReader<typename View::Element, View::under_2gb> reader(View::data(p, t));
    const offset_t corner = offset_of<View>(p, t, row, col);
    UNROLL for (int i = 0; i < loaded_cols; i += vector_cols)
      UNROLL for (int c = 0; c < rows; c += vector_rows) {
        const offset_t offset = corner + (View::row(p, t, c) + View::col(p, t, i)).offset[0];
        const bool is_inside = uindex_t(col + i) < uindex_t(View::cols(p, t));
        vectors[i / vector_cols][c / vector_rows] = {reader.template load<Vector::bytes>(offset, is_inside)};
      }
  }
  DEVICE auto operator()(int c, int i) const { return vectors[i / vector_cols][c / vector_rows][c % vector_rows + i % vector_cols]; }
};

// What a task reads of one array. Positions count from the task's first, and run from -before to positions + after.
template <class View, int channels, int positions, int before, int after> struct TaskWindow {
  LoadedElements<View, channels, before> earlier;
  LoadedElements<View, channels, positions> own;
  LoadedElements<View, channels, after> later;

  template <class Parameters, class Tile> DEVICE TaskWindow(const Parameters& p, const Tile& t, index_t channel, index_t first) {
    earlier.load(p, t, channel, first - earlier.loaded_cols);
    own.load(p, t, channel, first);
    later.load(p, t, channel, first + positions);
  }
  DEVICE auto operator()(int c, int i) const {
    return i < 0 ? earlier(c, i + earlier.loaded_cols) : i < positions ? own(c, i) : later(c, i - positions);
  }
};

// Without `seq_idx`, all positions belong to sequence 0.
template <int positions, int before, int after> struct TaskWindow<void, 1, positions, before, after> {
  template <class Parameters, class Tile> DEVICE TaskWindow(const Parameters&, const Tile&, index_t, index_t) {}
  DEVICE int operator()(int, int) const { return 0; }
};

// One sequence's states: the positions before its first, and those that the next call will see there.
//
// Only the sequence's first task touches them, and it reads each element before it writes it. So the initial and the
// final state can be one array.
template <class Config> struct CausalStates {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using X = typename Config::X;
  using Initial = typename Config::Initial;
  using Final = typename Config::Final;
  static constexpr int channels = Config::thread_channels, history = Config::taps - 1, size = Config::state_size;
  static constexpr bool is_ring = is_present<typename Config::CacheSeqlens>;

  const Parameters& p;
  const Tile& sequence;
  Tile row;
  bool exists = true;  // whether the sequence's slot is one of the state's rows
  int head = 0;        // where a ring buffer takes the sequence's first position

  DEVICE CausalStates(const Parameters& p, const Tile& sequence) : p(p), sequence(sequence), row(sequence) {
    if constexpr (is_present<typename Config::Slots>) {
      row.batch = load_at<typename Config::Slots>(p, sequence, 0, 0)[0];
      exists = uindex_t(row.batch) < uindex_t(Config::state_rows(p));
    }
    if constexpr (is_ring && size > 0) {
      head = load_at<typename Config::CacheSeqlens>(p, sequence, 0, 0)[0] % size;
      head += head < 0 ? size : 0;
    }
  }

  // Few tasks come here. Left alone, the compiler would hoist these addresses out of the loop over tasks, and spill.
  static DEVICE index_t unhoisted(index_t channel) { return channel + opaque(0); }

  // The value at a position from -history to -1.
  DEVICE float read(index_t channel, int position) const {
    const int index = head + position;
    return load_at<Initial>(p, row, channel, index < 0 ? index + size : index)[0];
  }

  DEVICE void write(index_t channel) const {
    if constexpr (is_ring) append_to_ring(channel);
    else keep_last_positions(channel);
  }

  DEVICE void append_to_ring(index_t channel) const {
    const index_t length = X::cols(p, sequence);
    NO_UNROLL for (index_t i = math::max(length - size, index_t(0)); i < length; ++i) {
      const index_t index = (uindex_t(i) + head) % math::max(size, 1);
      float values[channels];
      UNROLL for (int c = 0; c < channels; ++c) values[c] = load_at<X>(p, sequence, channel + c, i)[0];
      UNROLL for (int c = 0; c < channels; ++c) store_at<Final>(p, row, channel + c, index, [&](int) { return values[c]; });
    }
  }

  // A sequence that is shorter than the state shifts it. A run's loads are all in flight before its first store.
  DEVICE void keep_last_positions(index_t channel) const {
    constexpr int run = math::max(Final::vector, 4);
    const index_t length = X::cols(p, sequence);
    NO_UNROLL for (int first = 0; first < size; first += run) {
      float values[channels][run] = {};
      UNROLL for (int c = 0; c < channels; ++c)
        UNROLL for (int e = 0; e < run; ++e) {
          const index_t position = length - size + first + e;
          if (first + e >= size) continue;
          if (position >= 0) values[c][e] = load_at<X>(p, sequence, channel + c, position)[0];
          else if constexpr (is_present<Initial>) values[c][e] = load_at<Initial>(p, row, channel + c, position + size)[0];
        }
      UNROLL for (int c = 0; c < channels; ++c)
        UNROLL for (int e = 0; e < run; e += Final::vector)
          if (first + e < size) store_at<Final, Final::vector>(p, row, channel + c, first + e, [&](int k) { return values[c][e + k]; });
    }
  }
};

template <class Config> struct CausalConvolution {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Threads = ChannelThreads<Config>;
  using States = CausalStates<Config>;
  using Filter = typename Config::Filter;
  using Bias = typename Config::Bias;
  using Out = typename Config::Out;
  using DFinal = typename Config::DFinal;

  static constexpr int channels = Config::thread_channels, positions = Config::positions;
  static constexpr int taps = Config::taps, history = taps - 1;
  static constexpr int future = Config::is_backward ? history : 0;  // dx needs dz at so many positions past the task's
  static constexpr bool has_dweight = is_present<typename Config::DWeight>, has_dbias = is_present<typename Config::DBias>;

  using Taps = float[channels][taps + 1];  // The bias, or its gradient, comes last.
  using Results = float[positions][channels];

  static DEVICE void load_filter(const Parameters& p, const Tile& t, index_t channel, Taps& filter) {
    // In a dense weight, a vector runs on from one channel's taps to the next one's.
    UNROLL for (int first = 0; first < channels * taps; first += Filter::vector) {
      const auto loaded = load_at<Filter, Filter::vector>(p, t, channel + first / taps, first % taps);
      UNROLL for (int e = 0; e < Filter::vector; ++e) filter[(first + e) / taps][(first + e) % taps] = loaded[e];
    }
    if constexpr (is_present<Bias>) {
      UNROLL for (int first = 0; first < channels; first += Bias::vector) {
        const auto loaded = load_at<Bias, Bias::vector>(p, t, channel + first, 0);
        UNROLL for (int e = 0; e < Bias::vector; ++e) filter[first + e][taps] = loaded[e];
      }
    }
  }

  // A task's place, and the loads that both directions need.
  struct Task {
    const Parameters& p;
    const Tile& t;
    const index_t channel, first;
    const TaskWindow<typename Config::X, channels, positions, history, future> loaded_x{p, t, channel, first};
    const TaskWindow<typename Config::SeqIdx, 1, positions, history, future> seq_idx{p, t, 0, first};
    const States states{p, t};
    float earlier_x[channels][math::max(history, 1)];

    // This waits for loads, so it comes after all others have started.
    DEVICE void read_history() {
      UNROLL for (int c = 0; c < channels; ++c)
        UNROLL for (int i = 0; i < history; ++i) earlier_x[c][i] = loaded_x(c, i - history);
      if constexpr (is_present<typename Config::Initial>) {
        if (first > 0 || !states.exists) return;
        const index_t first_channel = States::unhoisted(channel);
        UNROLL for (int c = 0; c < channels; ++c)
          UNROLL for (int i = 0; i < history; ++i) earlier_x[c][i] = states.read(first_channel + c, i - history);
      }
    }

    DEVICE float x(int c, int i) const { return i < 0 ? earlier_x[c][i + history] : loaded_x(c, i); }
    DEVICE bool is_inside(int i) const { return first + i < Out::cols(p, t); }
    DEVICE bool is_padding(int i) const { return seq_idx(0, i) < 0 || !states.exists; }
    // Products across two sequences are skipped. A factor of zero would let an infinity or a NaN through.
    DEVICE bool are_one_sequence(int i, int j) const { return seq_idx(0, i) == seq_idx(0, j); }

    DEVICE float preactivation(const Taps& filter, int c, int i) const {
      float z = filter[c][taps];
      UNROLL for (int k = 0; k < taps; ++k)
        if (are_one_sequence(i, i - history + k)) z = native::fma(filter[c][k], x(c, i - history + k), z);
      return z;
    }

    // Stores the vectors that position i completes, so that results leave the registers as early as they can.
    DEVICE void store(const Results& results, int i) const {
      constexpr int vector_rows = Out::along_rows ? Out::vector : 1, vector_cols = Out::vector / vector_rows;
      using Vector = Pack<typename Out::Element, Out::vector>;
      if ((i + 1) % vector_cols) return;
      const int start = i + 1 - vector_cols;
      UNROLL for (int c = 0; c < channels; c += vector_rows) {
        const offset_t offset = offset_of<Out>(p, t, channel, first) + (Out::row(p, t, c) + Out::col(p, t, start)).offset[0];
        const Vector vector = Vector::of([&](int e) { return results[start + e % vector_cols][c + e % vector_rows]; });
        store_global_if<Vector::bytes>(is_inside(i), Out::data(p, t) + offset, vector);
      }
    }
  };

  static DEVICE void forward(Task& task, const Taps& filter) {
    task.read_history();
    Results out;
    static_for<positions>([&](auto position) CK_INLINE {
      constexpr int i = decltype(position)::value;
      UNROLL for (int c = 0; c < channels; ++c) {
        const float z = task.preactivation(filter, c, i), activated = Config::has_silu ? fn::silu(z) : z;
        out[i][c] = task.is_padding(i) ? 0 : activated;
      }
      task.store(out, i);
    });
    if constexpr (is_present<typename Config::Final>)
      if (task.first == 0 && task.states.exists) task.states.write(States::unhoisted(task.channel));
  }

  // The final state is a copy of the last positions, so its gradient adds to theirs.
  static DEVICE void add_dfinal_states(const Task& task, int i, float (&dx)[channels]) {
    if constexpr (is_present<DFinal>) {
      const index_t index = task.first + i + history - Out::cols(task.p, task.t);
      if (uindex_t(index) >= uindex_t(history)) return;
      UNROLL for (int c = 0; c < channels; ++c) dx[c] += load_at<DFinal>(task.p, task.t, task.channel + c, index)[0];
    }
  }

  static DEVICE void backward(Task& task, const Taps& filter, Taps& dfilter) {
    const TaskWindow<typename Config::Dy, channels, positions, 0, future> dy(task.p, task.t, task.channel, task.first);
    task.read_history();
    float dz[positions + future][channels];
    Results dx;

    const auto input_gradient = [&](int i, float (&sums)[channels]) CK_INLINE {
      UNROLL for (int c = 0; c < channels; ++c) {
        sums[c] = 0;
        UNROLL for (int k = 0; k < taps; ++k)
          if (const int j = i + history - k; j >= 0 && task.are_one_sequence(i, j)) sums[c] = native::fma(filter[c][k], dz[j][c], sums[c]);
      }
      add_dfinal_states(task, i, sums);
    };

    static_for<positions + future>([&](auto position) CK_INLINE {
      constexpr int i = decltype(position)::value;
      const bool is_live = task.is_inside(i) && !task.is_padding(i);
      UNROLL for (int c = 0; c < channels; ++c) {
        float gradient = dy(c, i);
        if constexpr (Config::has_silu) {
          const float z = task.preactivation(filter, c, i), sigmoid = fn::sigmoid(z);
          gradient *= sigmoid * (1 + z * (1 - sigmoid));
        }
        dz[i][c] = is_live ? gradient : 0;
        if constexpr (i < positions && has_dbias) dfilter[c][taps] += dz[i][c];
        if constexpr (i < positions && has_dweight) {
          UNROLL for (int k = 0; k < taps; ++k)
            if (is_live && task.are_one_sequence(i, i - history + k))
              dfilter[c][k] = native::fma(dz[i][c], task.x(c, i - history + k), dfilter[c][k]);
        }
      }
      // dz(i) is the last term of dx(i - history).
      if constexpr (i >= history) {
        input_gradient(i - history, dx[i - history]);
        task.store(dx, i - history);
      } else if constexpr (is_present<typename Config::DInitial>) {
        if (task.first > 0) return;
        float sums[channels];
        input_gradient(i - history, sums);
        UNROLL for (int c = 0; c < channels; ++c)
          store_at<typename Config::DInitial>(task.p, task.t, task.channel + c, i, [&](int) { return sums[c]; });
      }
    });
  }

  // The block's sums go to the workspace as split-K partials.
  static DEVICE void reduce_and_store(const Parameters& p, const Tile& t, const Taps& dfilter) {
    Threads::reduce(p, t, dfilter, [&](index_t channel, int tap, float sum) CK_INLINE {
      const auto value = [&](int) { return sum; };
      if constexpr (has_dweight)
        if (tap < taps) store_at<typename Config::DWeight>(p, t, channel, tap, value);
      if constexpr (has_dbias)
        if (tap == taps) store_at<typename Config::DBias>(p, t, channel, 0, value);
    });
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    const Tile t = locate_channel_tile<Config>(p);
    const index_t channel = t.row + Threads::channel_vector() * channels;
    Taps filter = {}, dfilter = {};
    if (channel < Filter::rows(p, t)) {
      load_filter(p, t, channel, filter);
      // Tasks are numbered by sequence and then by position.
      const index_t first = t.split * Config::block_tasks(p), end = math::min(first + Config::block_tasks(p), Config::tasks(p));
      NO_UNROLL for (index_t number = first + Threads::task_thread(); number < end; number += Config::task_threads) {
        Tile sequence = t;
        sequence.batch = Config::sequence_of(p, number);
        Task task{p, sequence, channel, (number - sequence.batch * Config::sequence_tasks(p)) * positions};
        if constexpr (Config::is_backward) backward(task, filter, dfilter);
        else forward(task, filter);
      }
    }
    if constexpr (has_dweight || has_dbias) reduce_and_store(p, t, dfilter);
  }
};
