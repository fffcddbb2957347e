// Depthwise convolution in every direction, without matrix cores.
//
// A thread owns `channels` adjacent channels and a few columns, and slides down a strip of rows with the filter and a
// window of the input in registers. Forward, each step sums the window into outputs. Backward data is the same with
// flipped taps, of which a stride lets only some meet each output. Backward weight sums the window into the filter.
//
// The rows of `In` and `Out` are (task, channel), where a task is one strip. Their columns count from the strip's
// corner: (step, layer, row, column). Layers are the taps of any further axes. If they are too many for registers
// (`looped`), a step is one layer instead, and a task has one row of outputs. `Filter` is channels by taps.
#pragma once

#include "depthwise/grid.hpp"
#include "depthwise/image.hpp"

// Which of the window's pixels a tap brings to an output, on one axis; -1 for none, or one that is always padding.
template <class Axis> constexpr int link(int output, int tap) {
  const int spread = output * Axis::stride + tap + Axis::shift, pixel = spread / Axis::up;
  return spread % Axis::up == 0 && pixel >= Axis::first && pixel < Axis::end ? pixel : -1;
}

template <class Config> struct Depthwise {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Filter = typename Config::Filter;
  using Rows = typename Config::Rows;
  using Cols = typename Config::Cols;
  using Element = typename In::Element;
  using Sum = AccumulatorOf<Element>;
  using Input = Image<Config, In, typename Config::InPlanes, Config::in_base, Config::in_capacity, Config::in_guard>;
  using Output =
      Image<Config, Out, typename Config::OutPlanes, Config::out_base, Config::out_capacity, Config::out_guard>;

  static constexpr bool gradient = Config::gradient, looped = Config::looped;
  static constexpr int channels = Config::channels, layers = Config::layers, taps = layers * Rows::taps * Cols::taps;
  static constexpr int in_pieces = Cols::span * channels / In::vector;
  static constexpr int out_pieces = Cols::outputs * channels / Out::vector;
  static constexpr int kept = Rows::span - Rows::advance, ahead = Config::ahead;
  // NVIDIA's assembler counts all loads in flight as one. Left alone, it starts a step's loads so late, or waits for
  // the step before's so late, that no products hide them.
  static constexpr bool pinned = Config::async && Config::channels_last && ahead == 1 && Config::unrolled > 1;

  // A block is `group` sets of channels by `workers` tasks, with whichever is adjacent in memory in adjacent threads.
  static constexpr int group = Config::group, workers = Config::workers;
  static DEVICE int member() {
    return Config::channels_last ? u32(thread_index()) % group : u32(thread_index()) / workers;
  }
  static DEVICE int worker() {
    return Config::channels_last ? u32(thread_index()) / group : u32(thread_index()) % workers;
  }

  using Taps = Sum[channels][taps];
  using Window = Sum[layers][Rows::span][Cols::span * channels];
  using Results = Sum[Rows::outputs][Cols::outputs * channels];
  template <int rows> using Loaded = typename Input::Piece[layers][rows][in_pieces];

  static DEVICE void add_product(Sum& sum, Sum a, Sum b) {
    if constexpr (is_same_v<Sum, int>) sum = fn::add(sum, a * b);
    else sum = native::fma(a, b, sum);
  }

  // Hides a value's origin from AMD's compiler. It would keep all that follows from it in registers throughout a loop,
  // and a second copy of the window for packed products.
  template <class T> static DEVICE void obscure([[maybe_unused]] T& value) {
#if defined(__HIP__)
    value = opaque(value);
#endif
  }

  // Filters lie with their taps adjacent, so threads that each read their own would touch a cache line for each tap.
  static DEVICE void stage_filters(const Parameters& p, const Tile& t) {
    constexpr int each = Config::filter_taps, across = math::min(each, CK_THREADS), sets = CK_THREADS / across;
    constexpr int rounds = ceil_div(group, sets), together = ceil_div(rounds, ceil_div(rounds * channels, 24));
    const GlobalReader<Element, Filter::under_2gb> source(Filter::data(p, t));
    const int present = math::min((Filter::rows(p, t) - t.row) / channels, index_t(group));
    NO_UNROLL for (int tap = u32(thread_index()) % across; tap < Filter::cols(p, t) && thread_index() < sets * across;
        tap += across)
      NO_UNROLL for (int first = u32(thread_index()) / across; first < present; first += together * sets) {
        const auto column = Filter::origin(p, t) + Filter::col(p, t, tap);
        Pack<Element, 1> loaded[together][channels];
        UNROLL for (int j = 0; j < together; ++j)
          UNROLL for (int c = 0; c < channels; ++c) {
            const int set = first + j * sets;
            loaded[j][c] = load_operand<Filter>(p, t, source, column + Filter::row(p, t, t.row + set * channels + c),
                set < present);
          }
        UNROLL for (int j = 0; j < together; ++j)
          UNROLL for (int c = 0; c < channels; ++c)
            if (const int set = first + j * sets; set < present)
              store_shared<sizeof(Element)>(set * Config::filter_pitch + (c * each + tap) * sizeof(Element),
                  loaded[j][c]);
      }
    barrier();
  }

  // The thread's own channels, from tap `first` on.
  static DEVICE void read_filters(Taps& filter, int first) {
    UNROLL for (int c = 0; c < channels; ++c)
      UNROLL for (int tap = 0; tap < taps; ++tap) {
        const int at = member() * Config::filter_pitch + (c * Config::filter_taps + first + tap) * sizeof(Element);
        filter[c][tap] = widen<Element>(load_shared<sizeof(Element)>(at).word[0]);
      }
  }

  // Adds up the workers' sums in order.
  static DEVICE void store_filters(const Parameters& p, const Tile& t, const Taps& filter) {
    constexpr int each = channels * taps;
    const auto at = [](int e, int thread) { return (e * (CK_THREADS + 1) + thread) * 4; };
    UNROLL for (int e = 0; e < each; ++e)
      store_shared<4>(at(e, thread_index()), bit_cast<Words<4>>(filter[e / taps][e % taps]));
    barrier();
    NO_UNROLL for (u32 i = thread_index(); i < group * each && t.row + i / taps < Filter::rows(p, t); i += CK_THREADS) {
      Sum sum = 0;
      for (int w = 0; w < workers; ++w) {
        const int thread = Config::channels_last ? w * group + i / each : i / each * workers + w;
        sum = fn::add(sum, bit_cast<Sum>(load_shared<4>(at(i % each, thread))));
      }
      const auto place = Filter::origin(p, t) + Filter::row(p, t, t.row + i / taps) + Filter::col(p, t, i % taps);
      Epilogue<>{}.template store<Filter>(p, t, place, Filter::read(p, t, place), &sum);
    }
  }

  // So many of the window's rows, from row `first` on, in every layer.
  template <int rows, class Bits>
  static DEVICE void load_rows(const Input& in, const typename In::Coord& corner, int first, Bits columns,
      Loaded<rows>& loaded) {
    UNROLL for (int l = 0; l < layers; ++l)
      UNROLL for (int r = 0; r < rows; ++r) {
        const auto row = corner + In::col(in.p, in.t, (l * Rows::span + first + r) * Cols::span);
        const Bits valid = in.row_inside(row) ? columns : 0;
        UNROLL for (int i = 0; i < in_pieces; ++i)
          loaded[l][r][i] = in.load(row + In::col(in.p, in.t, i * In::vector / channels), valid >> i & 1);
      }
  }

  // Moves the window on by `rows`. The compiler renames registers for it, as the main loop is unrolled far enough.
  template <int rows> static DEVICE void push_rows(Window& window, const Loaded<rows>& loaded) {
    UNROLL for (int l = 0; l < layers; ++l)
      UNROLL for (int r = 0; r < Rows::span; ++r)
        UNROLL for (int e = 0; e < Cols::span * channels; ++e)
          window[l][r][e] = r + rows < Rows::span ? window[l][r + rows][e]
              : loaded[l][r + rows - Rows::span][e / In::vector][e % In::vector];
  }

  // Calls visit(tap, channel, pixel) for all that meets in one output.
  template <class Visit> static DEVICE void each_product(const Window& window, int row, int col, Visit visit) {
    UNROLL for (int l = 0; l < layers; ++l)
      UNROLL for (int y = 0; y < Rows::taps; ++y)
        UNROLL for (int x = 0; x < Cols::taps; ++x)
          UNROLL for (int c = 0; c < channels; ++c)
            if (const int r = link<Rows>(row, y), s = link<Cols>(col, x); r >= 0 && s >= 0)
              visit((l * Rows::taps + y) * Cols::taps + x, c, window[l][r][s * channels + c]);
  }

  static DEVICE typename Out::Coord piece_place(const Output& out, const typename Out::Coord& corner, int row,
      int piece) {
    return corner + Out::col(out.p, out.t, row * Cols::outputs + piece * Out::vector / channels);
  }

  // All of the epilogue's inputs are loaded before any store, which could alias them.
  static DEVICE void store_results(const Output& out, const typename Out::Coord& corner, const Results& results) {
    UNROLL for (int r = 0; r < Rows::outputs; ++r) {
      typename Out::Inputs inputs[out_pieces];
      UNROLL for (int i = 0; i < out_pieces; ++i)
        if (const auto place = piece_place(out, corner, r, i); Out::inside(out.p, out.t, place))
          inputs[i] = Out::read(out.p, out.t, place);
      UNROLL for (int i = 0; i < out_pieces; ++i)
        if (const auto place = piece_place(out, corner, r, i); Out::inside(out.p, out.t, place))
          out.store(place, inputs[i], results[r] + i * Out::vector);
    }
  }

  // One task. Each step moves the window on, starts the loads of a later step, and multiplies.
  static DEVICE void slide(const Parameters& p, const Tile& t, const Input& in, const Output& out, index_t row,
      Taps& filter) {
    constexpr int in_step = layers * Rows::span * Cols::span, out_step = Rows::outputs * Cols::outputs;
    const index_t steps = looped ? Filter::cols(p, t) / taps : Config::steps(p);
    // The corners of the next window to be loaded, of this step's outputs, and of the next gradients to be loaded.
    typename In::Coord from = In::origin(p, t) + In::row(p, t, row);
    typename Out::Coord to = Out::origin(p, t) + Out::row(p, t, row), given = to;
    auto in_columns = in.template columns_inside<in_pieces>(from);
    auto out_columns = out.template columns_inside<out_pieces>(to);
    Window window = {};
    Results results = {};
    Loaded<Rows::advance> coming[ahead];
    typename Output::Piece gradients[ahead][out_pieces];

    // Starts a step's loads into one of the `ahead` slots. From step `end` on they give zeros.
    const auto fetch = [&](index_t step, int slot, index_t end) CK_INLINE {
      load_rows<Rows::advance>(in, looped ? from + In::col(p, t, step * in_step) : from, kept,
          step < end ? in_columns : 0, coming[slot]);
      if constexpr (!looped) from = from + In::col(p, t, in_step);
      if constexpr (gradient) {
        const auto valid = step < end && out.row_inside(given) ? out_columns : 0;
        UNROLL for (int i = 0; i < out_pieces; ++i)
          gradients[slot][i] = out.load(piece_place(out, given, 0, i), valid >> i & 1);
        given = given + Out::col(p, t, out_step);
      }
    };
    // The first window needs the rows that later ones keep from the one before.
    Loaded<math::max(kept, 1)> top;
    if constexpr (kept > 0) load_rows<kept>(in, from, 0, in_columns, top);
    UNROLL for (int i = 0; i < ahead; ++i) fetch(i, i, steps);
    if constexpr (kept > 0) push_rows<kept>(window, top);

    const auto advance = [&](index_t step, int slot) CK_INLINE {
      obscure(from.offset[0]), obscure(to.offset[0]), obscure(in_columns), obscure(out_columns);
      push_rows<Rows::advance>(window, coming[slot]);
      if constexpr (looped) read_filters(filter, step * taps);
      else {
        UNROLL for (int e = 0; e < out_step * channels; ++e) {
          Sum& result = results[e / (Cols::outputs * channels)][e % (Cols::outputs * channels)];
          if constexpr (gradient) result = gradients[slot][e / Out::vector][e % Out::vector];
          else result = 0;
        }
      }
      // `steps` has no sign, so this adds nothing. It makes the next loads start after the wait for the last ones.
      constexpr int piece = math::min(Cols::first * channels / In::vector, in_pieces - 1);
      const u32 arrived = coming[slot][layers - 1][0][piece].word[0];
      fetch(step + ahead, slot, pinned ? steps | (steps >> (8 * sizeof(index_t) - 1) & arrived) : steps);
    };
    const auto multiply = [&]() CK_INLINE {
      UNROLL for (int r = 0; r < Rows::outputs; ++r)
        UNROLL for (int s = 0; s < Cols::outputs; ++s) {
          Sum* const result = results[r] + s * channels;
          // A gradient past the edge is not a zero: that would turn an infinite pixel into NaN.
          if (gradient && !(out_columns >> s * channels / Out::vector & 1)) continue;
          each_product(window, r, s, [&](int tap, int c, Sum pixel) CK_INLINE {
            if constexpr (gradient) add_product(filter[c][tap], result[c], pixel);
            else add_product(result[c], filter[c][tap], pixel);
          });
        }
      UNROLL for (int c = 0; c < channels; ++c) {
        UNROLL for (int tap = 0; tap < taps * gradient; ++tap) obscure(filter[c][tap]);
        UNROLL for (int e = 0; e < out_step * !gradient; ++e)
          obscure(results[e / Cols::outputs][e % Cols::outputs * channels + c]);
      }
      if constexpr (!looped) {
        if constexpr (!gradient) store_results(out, to, results);
        to = to + Out::col(p, t, out_step);
      }
    };
    const auto take_steps = [&]() CK_INLINE {
      NO_UNROLL for (index_t first = 0;; first += Config::unrolled)
        UNROLL for (int i = 0; i < Config::unrolled; ++i) {
          if (first + i >= steps) return;
          advance(first + i, i % ahead);
#if defined(__CUDACC_RTC__)
          if constexpr (pinned) __syncwarp(__activemask());  // Keeps the loads on this side of the next branch.
#endif
          if (!Out::inside(p, t, to)) return;
          multiply();
        }
    };
    take_steps();
    if constexpr (looped) store_results(out, to, results);
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    const Tile t = locate_strips<Config>(p);
    const index_t channel = t.row + member() * channels;
    const bool active = thread_index() < group * workers && worker() < Config::width(p) && channel < Filter::rows(p, t);
    const index_t first = t.split * Config::turns(p), end = math::min(first + Config::turns(p), Config::all_turns(p));

    Input in(p, t);
    Output out(p, t);
    const auto stage = [&](index_t image) CK_INLINE {
      in.select(image);
      in.template move<true>();
      if constexpr (gradient) out.select(image), out.template move<true>();
      cp_async_commit_group();
    };
    if constexpr (Config::staged) stage(first);
    Taps filter = {};
    if constexpr (!gradient) stage_filters(p, t);
    if (!gradient && !looped && active) read_filters(filter, 0);

    NO_UNROLL for (index_t turn = first; turn < end; ++turn) {
      if constexpr (Config::staged) {
        out.select(turn);
        cp_async_wait_group<0>();
        barrier();
      }
      const index_t task = turn * Config::width(p) + worker();
      if (active && task < Config::tasks(p)) slide(p, t, in, out, task * Filter::rows(p, t) + channel, filter);
      if constexpr (Config::staged) {
        barrier();
        if (turn + 1 < end) stage(turn + 1);
        if constexpr (!gradient) out.template move<false>();
      }
    }
    if constexpr (gradient) store_filters(p, t, filter);
  }
};
