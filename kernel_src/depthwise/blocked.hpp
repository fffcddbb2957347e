// A depthwise filter of any size on large planes, such as a one-channel image or a long signal, with register blocking.
//
// A block computes one tile of one plane. It copies the tile's patch of the input, and the filter, to shared memory,
// widened to the accumulators' type. Each thread then keeps a few rows of adjacent results in registers. It reads a
// run of one patch row, and multiplies it by up to `run_taps` taps of each filter row that meets it, so that a value
// from shared memory feeds dozens of FMAs. The results return through shared memory, which coalesces their stores.
//
// A filter that is too large for shared memory is taken in passes, each with a part of its rows and columns.
// Backward data is the same with flipped taps. ckbuilder/families/depthwise/geometry.py builds the views:
//
//   view    rows             columns
//   Input   (tile, channel)  (row, column) of the patch for the whole filter
//   Output  (tile, channel)  (row, column)
//   Filter  channel          (y, x)
//
// A padding mode maps each position to its pixel, which takes single loads. `Interior` is the input without that map,
// for the tiles that meet no padding. Where there is no such map, or the image is upsampled, it is `Input` itself.
#pragma once

#include "common/epilogue.hpp"
#include "depthwise/grid.hpp"

template <class Config> struct BlockedFilter {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Input = typename Config::Input;
  using Interior = typename Config::Interior;
  using Output = typename Config::Output;
  using Filter = typename Config::Filter;
  using Rows = typename Config::Rows;
  using Cols = typename Config::Cols;
  using Element = typename Input::Element;
  using Accumulator = AccumulatorOf<Element>;

  // Shared memory is read in chunks of 16 bytes. A thread's row is an odd count of them, so lanes meet different banks.
  static constexpr int size = sizeof(Accumulator), chunk = 16 / size, run_taps = Config::run_taps;
  static constexpr int thread_rows = Rows::thread_outputs, thread_cols = Cols::thread_outputs;
  static constexpr int threads_across = Cols::outputs / thread_cols;
  using Results = Accumulator[thread_rows][thread_cols];

  static DEVICE int first_row() { return u32(thread_index()) / threads_across * thread_rows; }
  static DEVICE int first_col() { return u32(thread_index()) % threads_across * thread_cols; }
  static DEVICE int patch_offset(int row, int col) { return (row * Cols::patch + col) * size; }
  static DEVICE int filter_offset(int y, int x) { return patch_offset(Rows::patch, 0) + (y * Config::filter_pitch + x) * size; }
  static DEVICE int result_offset(int row, int col) { return (row * Cols::outputs + col) * size; }

  template <int count, class Values> static DEVICE void write_shared(int at, const Values& values) {
    using Part = Pack<Accumulator, math::min(count, chunk)>;
    UNROLL for (int i = 0; i < count; i += chunk) store_shared<Part::bytes>(at + i * size, Part::of([&](int e) { return values[i + e]; }));
  }
  template <int count> static DEVICE void read_shared(int at, Accumulator (&values)[count]) {
    using Part = Pack<Accumulator, math::min(count, chunk)>;
    UNROLL for (int i = 0; i < count; i += chunk) {
      const Part part{load_shared<Part::bytes>(at + i * size)};
      UNROLL for (int e = 0; e < Part::bytes / size; ++e) values[i + e] = part[e];
    }
  }

  // Whether the tile's patch meets no padding. It is a rectangle, so two opposite corners tell.
  static DEVICE bool is_interior(const Parameters& p, const Tile& t, index_t view_row) {
    const auto first = Interior::origin(p, t) + Interior::row(p, t, view_row);
    return Interior::inside(p, t, first) && Interior::inside(p, t, first + Interior::col(p, t, Rows::span * Cols::span - 1));
  }

  template <class View>
  static DEVICE void stage_patch(const Parameters& p, const Tile& t, index_t view_row, index_t first_y, index_t first_x) {
    constexpr int row_vectors = Cols::patch / View::vector, vectors = Rows::patch * row_vectors;
    const GlobalReader<Element, View::under_2gb> input(View::data(p, t));
    const auto corner = View::origin(p, t) + View::row(p, t, view_row);
    NO_UNROLL for (u32 first = thread_index(); first < vectors; first += Config::loads_in_flight * CK_THREADS) {
      Pack<Element, View::vector> loaded[Config::loads_in_flight];
      UNROLL for (int j = 0; j < Config::loads_in_flight; ++j) {
        const u32 i = first + j * CK_THREADS;
        const index_t row = first_y + i / row_vectors, col = first_x + i % row_vectors * View::vector;
        const auto coord = View::mapped(p, t, corner + View::col(p, t, row * Cols::span + col));
        const bool is_needed = (i < vectors) & (row < Rows::span) & (col < Cols::span);
        loaded[j] = load_operand<View>(p, t, input, coord, is_needed & View::inside(p, t, coord));
      }
      UNROLL for (int j = 0; j < Config::loads_in_flight; ++j)
        if (const u32 i = first + j * CK_THREADS; i < vectors) write_shared<View::vector>(i * View::vector * size, loaded[j]);
    }
  }

  // Copies the taps from (first_y, first_x) on, and the part of the patch that they meet.
  static DEVICE void stage(const Parameters& p, const Tile& t, index_t view_row, index_t first_y, index_t first_x) {
    constexpr int pass_taps = Rows::pass_taps * Cols::pass_taps;
    const GlobalReader<Element, Filter::under_2gb> filter(Filter::data(p, t));
    const auto load_tap = [&](u32 i) CK_INLINE {
      const index_t y = first_y + i / Cols::pass_taps, x = first_x + i % Cols::pass_taps;
      const auto coord = Filter::origin(p, t) + Filter::row(p, t, t.row) + Filter::col(p, t, y * Cols::taps + x);
      return load_operand<Filter>(p, t, filter, coord, i < pass_taps && y < Rows::taps && x < Cols::taps);
    };
    auto tap = load_tap(thread_index());  // It arrives with the patch.

    if constexpr (is_same_v<Interior, Input>) stage_patch<Input>(p, t, view_row, first_y, first_x);
    else if (is_interior(p, t, view_row)) stage_patch<Interior>(p, t, view_row, first_y, first_x);
    else stage_patch<Input>(p, t, view_row, first_y, first_x);

    NO_UNROLL for (u32 i = thread_index(); i < pass_taps; i += CK_THREADS) {
      write_shared<1>(filter_offset(i / Cols::pass_taps, i % Cols::pass_taps), tap);
      if constexpr (pass_taps > CK_THREADS) tap = load_tap(i + CK_THREADS);
    }
  }

  // Adds the products of one of the thread's patch rows with `taps` taps from column x on. The pass has `pass_rows` rows.
  template <int taps> static DEVICE void multiply_run(Results& results, int row, int x, int pass_rows) {
    constexpr int skew = Cols::shift % chunk;
    Accumulator pixels[ceil_div(skew + thread_cols + taps - 1, chunk) * chunk];
    read_shared(patch_offset(first_row() + row, first_col() + x + Cols::shift - skew), pixels);
    UNROLL for (int r = 0; r < thread_rows; ++r) {
      if (thread_rows > 1 && u32(row - r) >= u32(pass_rows)) continue;
      Accumulator weights[ceil_div(taps, chunk) * chunk];
      read_shared(filter_offset(row - r, x), weights);
      UNROLL for (int k = 0; k < taps; ++k)
        UNROLL for (int s = 0; s < thread_cols; ++s) multiply_add(results[r][s], weights[k], pixels[skew + s + k]);
    }
  }

  // No tap past the filter's end is multiplied, since its zero would turn an infinite pixel into NaN.
  static DEVICE void multiply_pass(Results& results, int pass_rows, int pass_cols) {
    constexpr int last_taps = Cols::taps % run_taps;
    NO_UNROLL for (int row = 0; row < pass_rows + thread_rows - 1; ++row) {
      int x = 0;
      if constexpr (Cols::taps >= run_taps) {
        NO_UNROLL for (; x + run_taps <= pass_cols; x += run_taps) multiply_run<run_taps>(results, row, x, pass_rows);
      }
      if constexpr (last_taps > 0)
        if (x < pass_cols) multiply_run<last_taps>(results, row, x, pass_rows);
    }
  }

  // The epilogue's inputs for several vectors are loaded before any of their stores, which could alias them.
  static DEVICE void store_tile(const Parameters& p, const Tile& t, index_t view_row) {
    constexpr int vectors = Rows::outputs * Cols::outputs / Output::vector, together = Config::stores_together;
    const auto corner = Output::origin(p, t) + Output::row(p, t, view_row);
    Epilogue<typename Config::Visitor> epilogue;
    epilogue.begin_tile(p, t);
    NO_UNROLL for (u32 first = thread_index(); first < vectors; first += together * CK_THREADS) {
      const auto element = [&](int j) CK_INLINE { return index_t(first + j * CK_THREADS) * Output::vector; };
      const auto coord = [&](int j) CK_INLINE { return corner + Output::col(p, t, element(j)); };
      const auto is_stored = [&](int j) CK_INLINE { return first + j * CK_THREADS < vectors && Output::inside(p, t, coord(j)); };
      typename Output::Inputs inputs[together] = {};
      UNROLL for (int j = 0; j < together; ++j)
        if (is_stored(j)) inputs[j] = epilogue.template load<Output>(p, t, coord(j));
      UNROLL for (int j = 0; j < together; ++j) {
        if (!is_stored(j)) continue;
        Accumulator values[Output::vector];
        read_shared(element(j) * size, values);
        epilogue.template store<Output>(p, t, coord(j), inputs[j], values);
      }
    }
    epilogue.end_tile(p, t);
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    const Tile t = locate_channel_tile<Config>(p);
    const index_t view_row = t.split * Filter::rows(p, t) + t.row;
    Results results = {};
    NO_UNROLL for (int y = 0; y < Rows::taps; y += Rows::pass_taps)
      NO_UNROLL for (int x = 0; x < Cols::taps; x += Cols::pass_taps) {
        stage(p, t, view_row, y, x);
        barrier();
        multiply_pass(results, math::min(Rows::taps - y, Rows::pass_taps), math::min(Cols::taps - x, Cols::pass_taps));
        barrier();
      }
    UNROLL for (int r = 0; r < thread_rows; ++r) write_shared<thread_cols>(result_offset(first_row() + r, first_col()), results[r]);
    barrier();
    store_tile(p, t, view_row);
  }
};
