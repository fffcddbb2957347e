// Depthwise convolution with channels last and a filter of up to 7 x 9 taps, on the matrix cores. A block slides down 16
// strips at once, each 8 outputs wide, and a wave takes 4 of the block's channels. In each step one row of every strip
// arrives in shared memory, and each channel takes one 16 x 8 x 16 MMA for each row y of the filter:
//
//   forward, backward data   Output(strip, r - y, j) += sum over k of Input(strip, r, k) T_y(j, k)
//   backward weight (wgrad)  G_y(k, j) += sum over strips of Input(strip, r, k) dy(strip, r - y, j)
//
// T_y(j, k) = Filter(y, k - j) is a banded Toeplitz matrix, and wgrad's Filter(y, x) is the sum of diagonal x of G_y.
// As in an FIR filter's transposed form, each row is read once: the unfinished outputs, or the rows of dy, stay in
// registers and move along the filter's rows. The channels are taken apart as fragments are gathered from shared memory.
//
// An iteration is one row of outputs in 16 strips, and a block's iterations may start and end anywhere in a strip.
// ckbuilder/families/depthwise/geometry.py builds the views:
//
//   view           rows              columns
//   Input, Output  (strip, channel)  (row, column), the input with its padding
//   Filter         channel           (y, x)
#pragma once

#include "common/epilogue.hpp"
#include "common/mma.hpp"
#include "common/swizzle.hpp"
#include "depthwise/grid.hpp"

template <class Config> struct BandedStrips {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Input = typename Config::Input;
  using Output = typename Config::Output;
  using Filter = typename Config::Filter;
  using Element = typename Input::Element;
  using Fragment = typename Op::Fragment;
  using ThreadEpilogue = Epilogue<typename Config::Visitor>;

  // The matrices in shared memory. An element is one line of the swizzle, with all of the block's channels.
  using InputRow = typename Config::InputRow;  // (strip, k), in each stage
  using DyRow = typename Config::DyRow;        // (strip, j), in each of wgrad's stages
  using Results = typename Config::Results;    // (strip, j) or wgrad's (k, j), on their way to the epilogue
  using Taps = typename Config::Taps;          // (y, x) and a column of zeros, until the first results overwrite it

  static constexpr bool is_wgrad = Config::is_wgrad;
  static constexpr int taps_y = Taps::rows, taps_x = Taps::cols - 1, taps = taps_y * taps_x;
  static constexpr int strips = Op::rows, width = Results::cols, span = width + taps_x - 1;
  static constexpr int wave_channels = 4, stages = Config::stages, vector = Input::vector;

  // A wave's registers, for each row of the filter. The B operands are the Toeplitz matrices, or the latest rows of dy.
  using Accumulators = typename Op::Accumulators[taps_y][wave_channels];
  using OperandsB = Fragment[taps_y][wave_channels];

  template <class Matrix> static DEVICE int shared_offset(u32 row, u32 col, u32 channel) {
    constexpr int line_bytes = Config::tile_channels * Matrix::element_bytes;
    const u32 line = row * Matrix::pitch + col;
    return Matrix::start + line / 8 * 8 * line_bytes + swizzle<line_bytes>(line % 8, channel * Matrix::element_bytes);
  }

  // To and from global memory, a thread moves one vector of channels of one strip, in every `column_threads`-th column.
  static constexpr int channel_vectors = Config::tile_channels / vector, column_threads = CK_THREADS / channel_vectors / strips;
  static DEVICE int own_channel() { return u32(thread_index()) % channel_vectors * vector; }
  static DEVICE int own_column(int i) { return u32(thread_index()) / channel_vectors % column_threads + i * column_threads; }
  static DEVICE int own_strip() { return u32(thread_index()) / channel_vectors / column_threads; }

  // Where the elements of a lane's fragment or accumulators lie, for the wave's channels. locate(lane, e) gives the row
  // and column. The offsets are opaque, since NVRTC would compute them again in every step.
  template <class Matrix, int count> struct LaneOffsets {
    // With mma.sync the other elements lie 8 rows or columns from the first two, where the swizzle repeats.
    static constexpr int distinct = Op::by_ldmatrix ? 2 : count;
    int of[count];

    template <class Locate> DEVICE explicit LaneOffsets(Locate locate) {
      const auto offset = [&](int lane, int e, int channel) CK_INLINE {
        const auto [row, col] = locate(lane, e);
        return shared_offset<Matrix>(row, col, channel);
      };
      UNROLL for (int e = 0; e < count; ++e)
        of[e] = e < distinct ? opaque(offset(lane_index(), e, wave_index() * wave_channels))
                             : of[e % distinct] + offset(0, e, 0) - offset(0, e % distinct, 0);
    }
  };
  struct Position { int row, col; };

  // The row and the k of element e of an operand's fragment.
  static DEVICE Position in_operand(bool is_b, int lane, int e) {
    const int part = e / Op::per_lane, element = is_b ? Op::b_element(e % Op::per_lane, Op::per_lane) : e % Op::per_lane;
    return {Op::row(lane, element, Op::per_lane), part * Op::per_lane * Op::groups + Op::k_index(lane, element)};
  }

  const Parameters& p;
  const Tile t;
  const LaneOffsets<InputRow, Op::elements> input_offsets{[](int lane, int e) CK_INLINE {
    const auto [m, k] = in_operand(false, lane, e);
    return is_wgrad ? Position{k, m} : Position{m, k};
  }};
  const LaneOffsets<DyRow, Op::elements> dy_offsets{[](int lane, int e) CK_INLINE {
    const auto [j, strip] = in_operand(true, lane, e);
    return Position{strip, j % width};
  }};
  const LaneOffsets<Results, Op::accumulators> result_offsets{[](int lane, int r) CK_INLINE {
    return Position{Op::accumulator_row(lane, r), Op::accumulator_col(lane, r)};
  }};
  ThreadEpilogue epilogue;

  DEVICE explicit BandedStrips(const Parameters& p) : p(p), t(locate_channel_tile<Config>(p)) {}

  template <class View> DEVICE auto strip_corner(index_t strip) const {
    return View::origin(p, t) + View::row(p, t, strip * Filter::rows(p, t) + t.row + own_channel());
  }
  DEVICE bool exists(index_t strip) const { return (strip < Config::tasks(p)) & (t.row + own_channel() < Filter::rows(p, t)); }

  template <class View> DEVICE auto load(const typename View::Coord& coord, bool is_wanted) const {
    const GlobalReader<typename View::Element, View::under_2gb> reader(View::data(p, t));
    return load_operand<View>(p, t, reader, coord, is_wanted & View::inside(p, t, coord));
  }
  DEVICE auto load_tap(index_t channel, int tap) const {
    const auto coord = Filter::origin(p, t) + Filter::row(p, t, t.row + channel) + Filter::col(p, t, tap);
    return load<Filter>(coord, (tap < taps) & (t.row + channel < Filter::rows(p, t)));
  }

  // Copies the strips' rows to stages, one after another: by cp.async if it can, and otherwise through registers.
  // The matrix's columns from `cols` on get zeros.
  template <class View, class Matrix, int cols> struct RowLoader {
    static constexpr int vectors = Matrix::cols / column_threads, bytes = vector * sizeof(Element);
    typename View::Coord next;
    int destinations[vectors];
    Pack<Element, vector> loaded[vectors];

    DEVICE RowLoader(const BandedStrips& block, index_t strip, index_t first_row)
        : next(block.strip_corner<View>(strip) + View::col(block.p, block.t, first_row * cols + own_column(0))) {
      UNROLL for (int i = 0; i < vectors; ++i) destinations[i] = opaque(shared_offset<Matrix>(own_strip(), own_column(i), own_channel()));
    }

    // A row that is not wanted arrives as zeros.
    DEVICE void start(const BandedStrips& block, bool is_wanted, int stage_offset) {
      UNROLL for (int i = 0; i < vectors; ++i) {
        const auto coord = next + View::col(block.p, block.t, i * column_threads);
        const bool valid = is_wanted & (own_column(i) < cols) & View::inside(block.p, block.t, coord);
        if constexpr (Config::by_cp_async) cp_async<bytes>(stage_offset + destinations[i], View::data(block.p, block.t) + coord.offset[0], valid);
        else loaded[i] = block.load<View>(coord, valid);
      }
      next = next + View::col(block.p, block.t, cols);
    }

    DEVICE void finish(int stage_offset) const {
      if constexpr (!Config::by_cp_async) {
        UNROLL for (int i = 0; i < vectors; ++i) store_shared<bytes>(stage_offset + destinations[i], loaded[i]);
      }
    }
  };

  // Fills a fragment for each of the wave's channels. Element e of all four lies at offset(e).
  template <class Offset> static DEVICE void gather(Fragment (&fragments)[wave_channels], Offset offset) {
    constexpr u32 lower_halves = 0x05040100, upper_halves = 0x07060302;
    constexpr int bytes = wave_channels * sizeof(Element);
    UNROLL for (int e = 0; e < Op::elements; e += 2) {
      const auto first = load_shared<bytes>(offset(e)), second = load_shared<bytes>(offset(e + 1));
      UNROLL for (int c = 0; c < wave_channels; ++c)
        fragments[c].word[e / 2] = permute_bytes(second.word[c / 2], first.word[c / 2], c % 2 ? upper_halves : lower_halves);
    }
  }

  // The filters pass through shared memory, so that their loads are coalesced.
  DEVICE void make_toeplitz(OperandsB& toeplitz) const {
    constexpr int channel_threads = CK_THREADS / Config::tile_channels, loads = ceil_div(taps_y * Taps::cols, channel_threads);
    const u32 channel = u32(thread_index()) / channel_threads;
    const auto position = [](int i) CK_INLINE {
      const int element = math::min(u32(thread_index()) % channel_threads + i * channel_threads, u32(taps_y * Taps::cols - 1));
      return Position{element / Taps::cols, element % Taps::cols};
    };
    Pack<Element, 1> loaded[loads];
    UNROLL for (int i = 0; i < loads; ++i) {
      const auto [y, x] = position(i);
      loaded[i] = load_tap(channel, x < taps_x ? y * taps_x + x : taps);
    }
    UNROLL for (int i = 0; i < loads; ++i) store_shared<sizeof(Element)>(shared_offset<Taps>(position(i).row, position(i).col, channel), loaded[i]);
    barrier();
    UNROLL for (int y = 0; y < taps_y; ++y)
      gather(toeplitz[y], [&](int e) CK_INLINE {
        const auto [j, k] = in_operand(true, lane_index(), e);
        const int row_offset = shared_offset<Taps>(y, 0, 0) - Taps::start;
        return row_offset + shared_offset<Taps>(0, math::min(u32(k - j), u32(taps_x)), wave_index() * wave_channels);
      });
  }

  // Only half of an atom's columns are used. On NVIDIA the compiler drops the other half's registers and instructions.
  DEVICE void write_results(const typename Op::Accumulators (&acc)[wave_channels]) const {
    UNROLL for (int r = 0; r < Op::accumulators; ++r)
      if (Op::accumulator_col(lane_index(), r) < width)
        store_shared<16>(result_offsets.of[r], Pack<float, wave_channels>::of([&](int c) { return acc[c][r]; }));
  }

  // The swizzle keeps a vector's two chunks side by side, in either order.
  static DEVICE void read_results(int offset, float (&sums)[vector]) {
    UNROLL for (int first = 0; first < vector; first += wave_channels) {
      const Pack<float, wave_channels> values{load_shared<16>(offset ^ first * sizeof(float))};
      UNROLL for (int c = 0; c < wave_channels; ++c) sums[first + c] = values[c];
    }
  }

  // The MMAs also multiply each pixel by zeros that stand for no term, so an infinity or a NaN turns results into NaN that
  // do not depend on it. A thread that finds a NaN therefore recomputes its sums from global memory, from their true terms.
  static DEVICE bool has_nan(const float (&sums)[vector]) {
    float total = sums[0];
    UNROLL for (int c = 1; c < vector; ++c) total += sums[c];
    return total != total;
  }

  DEVICE void recompute_output(index_t strip, index_t row, int col, float (&sums)[vector]) const {
    UNROLL for (int c = 0; c < vector; ++c) sums[c] = 0;
    NO_UNROLL for (int tap = 0; tap < taps; ++tap) {
      const index_t pixel = (row + tap / taps_x) * span + col + tap % taps_x;
      const auto pixels = load<Input>(strip_corner<Input>(strip) + Input::col(p, t, pixel), true);
      UNROLL for (int c = 0; c < vector; ++c) multiply_add(sums[c], pixels[c], load_tap(own_channel() + c, tap)[0]);
    }
  }

  DEVICE void recompute_tap(index_t first, index_t end, int y, int x, float (&sums)[vector]) const {
    UNROLL for (int c = 0; c < vector; ++c) sums[c] = 0;
    NO_UNROLL for (index_t iteration = first; iteration < end; ++iteration) {
      const index_t row = iteration % Config::output_rows(p), first_strip = iteration / Config::output_rows(p) * strips;
      NO_UNROLL for (int i = 0; i < strips * width && exists(first_strip + i / width); ++i) {
        const index_t strip = first_strip + i / width, pixel = (row + y) * span + i % width + x;
        const auto coord = strip_corner<Output>(strip) + Output::col(p, t, row * width + i % width);
        if (!Output::inside(p, t, coord)) continue;
        const auto dy = load<Output>(coord, true), pixels = load<Input>(strip_corner<Input>(strip) + Input::col(p, t, pixel), true);
        UNROLL for (int c = 0; c < vector; ++c) multiply_add(sums[c], pixels[c], dy[c]);
      }
      // A gradient that has overflowed is NaN nearly everywhere, and then ends this slow loop at once.
      bool are_all_nan = true;
      UNROLL for (int c = 0; c < vector; ++c) are_all_nan &= sums[c] != sums[c];
      if (are_all_nan) return;
    }
  }

  // CShuffle: the accumulators pass through shared memory, so that a thread stores vectors of channels.
  struct RowStorer {
    static constexpr int vectors = width / column_threads;
    typename Output::Coord next;
    int sources[vectors];
    typename Output::Inputs inputs[vectors] = {};

    DEVICE RowStorer(const BandedStrips& block, index_t strip, index_t first_row)
        : next(block.strip_corner<Output>(strip) + Output::col(block.p, block.t, first_row * width + own_column(0))) {
      UNROLL for (int i = 0; i < vectors; ++i) sources[i] = opaque(shared_offset<Results>(own_strip(), own_column(i), own_channel()));
    }

    DEVICE auto coord(const BandedStrips& block, int i) const { return next + Output::col(block.p, block.t, i * column_threads); }

    // The epilogue's inputs, such as a residual, are loaded before a step's MMAs, which hide their latency.
    DEVICE void start(const BandedStrips& block, bool is_wanted) {
      UNROLL for (int i = 0; i < vectors; ++i)
        if (is_wanted & Output::inside(block.p, block.t, coord(block, i)))
          inputs[i] = ThreadEpilogue::template load<Output>(block.p, block.t, coord(block, i));
    }

    DEVICE void finish(BandedStrips& block, index_t strip, index_t row) {
      float sums[vectors][vector];
      UNROLL for (int i = 0; i < vectors; ++i) read_results(sources[i], sums[i]);
      UNROLL for (int i = 0; i < vectors; ++i) {
        const bool valid = block.exists(strip) & Output::inside(block.p, block.t, coord(block, i));
        if (valid & has_nan(sums[i])) block.recompute_output(strip, row, own_column(i), sums[i]);
        block.epilogue.template store_if<Output>(valid, block.p, block.t, coord(block, i), inputs[i], sums[i]);
      }
      next = next + Output::col(block.p, block.t, width);
    }
  };

  // Wgrad's last step adds up the diagonals, and stores them as the block's split-K partial.
  DEVICE void store_filters(index_t first, index_t end, const Accumulators& acc) {
    constexpr int tap_threads = CK_THREADS / channel_vectors, own_taps = ceil_div(taps, tap_threads);
    const auto own_tap = [](int i) { return u32(thread_index()) / channel_vectors + i * tap_threads; };
    float sums[own_taps][vector] = {};
    UNROLL for (int y = 0; y < taps_y; ++y) {
      barrier();
      write_results(acc[y]);
      barrier();
      UNROLL for (int i = 0; i < own_taps; ++i) {
        if (own_tap(i) / taps_x != y) continue;
        UNROLL for (int j = 0; j < width; ++j) {
          float terms[vector];
          read_results(shared_offset<Results>(j + own_tap(i) % taps_x, j, own_channel()), terms);
          UNROLL for (int c = 0; c < vector; ++c) sums[i][c] += terms[c];
        }
      }
    }
    UNROLL for (int i = 0; i < own_taps; ++i) {
      if (own_tap(i) >= taps || t.row + own_channel() >= Filter::rows(p, t)) continue;
      if (has_nan(sums[i])) recompute_tap(first, end, own_tap(i) / taps_x, own_tap(i) % taps_x, sums[i]);
      UNROLL for (int c = 0; c < vector; ++c) {
        const auto coord = Filter::origin(p, t) + Filter::row(p, t, t.row + own_channel() + c) + Filter::col(p, t, own_tap(i));
        epilogue.template store<Filter>(p, t, coord, epilogue.template load<Filter>(p, t, coord), sums[i] + c);
      }
    }
  }

  // One step's MMAs. From the last row of the filter down, each takes over the outputs, or the row of dy, of the one before.
  DEVICE void multiply(int stage_offset, Accumulators& acc, OperandsB& b) const {
    Fragment a[wave_channels];
    gather(a, [&](int e) CK_INLINE { return stage_offset + input_offsets.of[e]; });
    UNROLL for (int y = taps_y - 1; y >= 0; --y) {
      if (is_wgrad && y == 0) gather(b[0], [&](int e) CK_INLINE { return stage_offset + dy_offsets.of[e]; });
      UNROLL for (int c = 0; c < wave_channels; ++c) {
        if constexpr (is_wgrad) {
          if (y > 0) b[y][c] = b[y - 1][c];
        } else {
          UNROLL for (int r = 0; r < Op::accumulators; ++r) acc[y][c][r] = y > 0 ? acc[y - 1][c][r] : 0;
        }
        Op::multiply(acc[y][c], a[c], b[y][c]);
      }
    }
  }

  // The main loop, for the rows of outputs from `top` to `bottom`. Step r takes the input's row r.
  DEVICE void slide(index_t first_strip, index_t top, index_t bottom, Accumulators& acc, OperandsB& b) {
    // Rows of padding are left out where no output or row of dy has to move past them.
    const index_t first = is_wgrad ? top : math::max(top, index_t(Config::skipped_top_rows));
    const index_t end = is_wgrad ? math::min(bottom + taps_y - 1, Config::image_end(p)) : bottom + taps_y - 1;
    const index_t strip = first_strip + own_strip();
    RowLoader<Input, InputRow, span> input(*this, strip, first);
    RowLoader<Output, DyRow, width> dy(*this, strip, first);
    RowStorer output(*this, strip, top);

    const auto start_loads = [&](index_t step, int stage_offset) CK_INLINE {
      input.start(*this, exists(strip) & (step < end), stage_offset);
      if constexpr (is_wgrad) dy.start(*this, exists(strip) & (step < bottom), stage_offset);
      cp_async_commit_group();
    };
    // Waits for the oldest loads that are in flight, which are those of this stage.
    const auto finish_loads = [&](int stage_offset) CK_INLINE {
      input.finish(stage_offset);
      if constexpr (is_wgrad) dy.finish(stage_offset);
      cp_async_wait_group<stages - 2>();
      barrier();
    };

    UNROLL for (int stage = 0; stage < stages - 1; ++stage) start_loads(first + stage, stage * Config::stage_bytes);
    UNROLL for (int y = 0; y < taps_y; ++y)
      UNROLL for (int c = 0; c < wave_channels; ++c) {
        if constexpr (is_wgrad) b[y][c] = {};
        else UNROLL for (int r = 0; r < Op::accumulators; ++r) acc[y][c][r] = 0;
      }
    finish_loads(0);

    constexpr int last_stage_offset = (stages - 1) * Config::stage_bytes;
    int stage_offset = 0, free_stage_offset = last_stage_offset;
    NO_UNROLL for (index_t step = first; step < end; ++step) {
      const index_t finished_row = step - (taps_y - 1);
      const bool stores = !is_wgrad && finished_row >= top;
      start_loads(step + stages - 1, free_stage_offset);
      output.start(*this, stores & exists(strip));
      multiply(stage_offset, acc, b);
      if (stores) {
        barrier();  // The last step's results have been read.
        write_results(acc[taps_y - 1]);
      }
      free_stage_offset = stage_offset;
      stage_offset = stage_offset == last_stage_offset ? 0 : stage_offset + Config::stage_bytes;
      finish_loads(stage_offset);
      if constexpr (!is_wgrad)
        if (stores) output.finish(*this, strip, finished_row);
    }
    // The zeros that are still in flight must not land on the next strips' rows.
    cp_async_wait_group<0>();
  }

  DEVICE void run_iterations() {
    const index_t first = t.split * Config::block_iterations(p), height = Config::output_rows(p);
    const index_t end = math::min(first + Config::block_iterations(p), Config::iterations(p));
    Accumulators acc = {};
    OperandsB b;
    if constexpr (!is_wgrad) make_toeplitz(b);

    // To the epilogue, all of the block's iterations are one tile.
    epilogue.begin_tile(p, t);
    index_t first_strip = first / height * strips, top = first % height;
    NO_UNROLL for (index_t left = end - first; left > 0; first_strip += strips, top = 0) {
      const index_t rows = math::min(height - top, left);
      slide(first_strip, top, top + rows, acc, b);
      left -= rows;
    }
    if constexpr (is_wgrad) store_filters(first, end, acc);
    epilogue.end_tile(p, t);
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    BandedStrips block(p);
    grid_dependency_wait_and_launch();
    block.run_iterations();
  }
};
