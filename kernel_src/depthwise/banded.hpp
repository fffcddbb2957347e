// Depthwise convolution with a large filter, on the matrix cores. A task is one tile of the output, and each wave takes
// one channel of it. The block stages the tile's input patch in shared memory, and a wave computes
//
//   Result(i, j) = sum over (y, x) of Patch(i + y, j + x) Taps(y, x)
//                = sum over y, k of Patch(i + y, k) T_y(j, k),   where T_y(j, k) = Taps(y, k - j).
//
// So each row y of taps is one GEMM: the patch, shifted up by y rows, times the banded Toeplitz matrix T_y. That matrix
// is never stored. Its fragments are read straight from the row of taps, which has zeros on either side.
//
// Forward and in backward data, `Taps` is the filter and `Result` a tile of the output. In backward weight (wgrad),
// `Taps` is a tile of dy and `Result` is the filter, which accumulates over the block's tasks.
#pragma once

#include "common/epilogue.hpp"
#include "common/mma.hpp"
#include "depthwise/grid.hpp"

template <class Config> struct BandedDepthwise {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using ThreadEpilogue = Epilogue<typename Config::Visitor>;

  // The views of global memory. Rows are (task, channel), or for the filter channels. Columns are (row, column).
  using Input = typename Config::Input;
  using Output = typename Config::Output;
  using Filter = typename Config::Filter;
  using Element = typename Input::Element;

  // The matrices in each channel's shared memory, with `rows`, `cols`, `pitch` and `start`. Result overwrites Patch.
  using Patch = typename Config::Patch;
  using Taps = typename Config::Taps;
  using Result = typename Config::Result;

  static constexpr int fragment_k = Op::elements * Op::groups;
  static constexpr int m = ceil_div(Result::rows, Op::rows), n = ceil_div(Result::cols, Op::cols);  // MMA atoms
  using Accumulators = typename Op::Accumulators[n][m][1];  // Each column of atoms is an m x 1 operand of Op::multiply.

  template <class Matrix> static DEVICE int shared_offset(int channel, int row, int col) {
    constexpr int element_bytes = is_same_v<Matrix, Result> ? 4 : 2;
    return channel * Config::channel_bytes + Matrix::start + row * Matrix::pitch + col * element_bytes;
  }

  // A patch that holds the whole image ends in a row of zeros, which stands for all padding. The unsigned minimum sends
  // the rows above the image there too.
  static DEVICE int patch_row(int row) { return math::min(u32(row + Config::row_shift), u32(Patch::rows - 1)); }

  // Calls body(j, i, r, row, col) for each of the lane's accumulators: acc[j][i][0][r] is Result(row, col).
  template <class Body> static DEVICE void for_each_accumulator(Body body) {
    UNROLL for (int j = 0; j < n; ++j)
      UNROLL for (int i = 0; i < m; ++i)
        UNROLL for (int r = 0; r < Op::accumulators; ++r)
          body(j, i, r, i * Op::rows + Op::accumulator_row(lane_index(), r), j * Op::cols + Op::accumulator_col(lane_index(), r));
  }

  // The whole block walks over a matrix of all its channels, in the view's vectors. A thread calls load(coord, valid) for
  // up to four vectors, so that their loads are in flight together, and then use(loaded, coord, valid, shared_offset).
  template <class View, class Matrix, class Load, class Use>
  static DEVICE void for_each_vector(const Parameters& p, const Tile& t, index_t task, Load load, Use use) {
    constexpr int vector_channels = View::along_rows ? View::vector : 1, vector_pixels = View::vector / vector_channels;
    constexpr int channel_vectors = Config::tile_channels / vector_channels, pixel_vectors = Matrix::rows * Matrix::cols / vector_pixels;
    constexpr int vectors = channel_vectors * pixel_vectors, vectors_per_thread = ceil_div(vectors, CK_THREADS);
    constexpr int in_flight = ceil_div(vectors_per_thread, ceil_div(vectors_per_thread, 4));
    NO_UNROLL for (u32 first = thread_index(); first < vectors; first += in_flight * CK_THREADS) {
      typename View::Coord coord[in_flight];
      bool valid[in_flight];
      int offset[in_flight];
      decltype(load(coord[0], true)) loaded[in_flight];
      UNROLL for (int j = 0; j < in_flight; ++j) {
        const u32 i = first + j * CK_THREADS;
        const u32 channel = (View::along_rows ? i % channel_vectors : i / pixel_vectors) * vector_channels;
        const u32 pixel = (View::along_rows ? i / channel_vectors : i % pixel_vectors) * vector_pixels;
        coord[j] = View::origin(p, t) + View::row(p, t, task * Filter::rows(p, t) + t.row + channel) + View::col(p, t, pixel);
        valid[j] = (i < vectors) & (t.row + index_t(channel) < Filter::rows(p, t)) & View::inside(p, t, coord[j]);
        offset[j] = shared_offset<Matrix>(channel, pixel / Matrix::cols, pixel % Matrix::cols);
        loaded[j] = load(coord[j], valid[j]);
      }
      UNROLL for (int j = 0; j < in_flight; ++j)
        if (first + j * CK_THREADS < vectors) use(loaded[j], coord[j], valid[j], offset[j]);
    }
  }

  // Copies from global to shared memory. A vector of channels is transposed: each element goes to its own channel.
  template <class View, class Matrix> static DEVICE void stage(const Parameters& p, const Tile& t, index_t task) {
    const GlobalReader<Element, View::under_2gb> reader(View::data(p, t));
    const auto load = [&](const auto& coord, bool valid) CK_INLINE { return load_operand<View>(p, t, reader, coord, valid); };
    const auto store = [](const Pack<Element, View::vector>& vector, const auto&, bool, int offset) CK_INLINE {
      if constexpr (View::along_rows) {
        UNROLL for (int e = 0; e < View::vector; ++e) store_shared<2>(offset + e * Config::channel_bytes, {vector.bits(e)});
      } else {
        store_shared<2 * View::vector>(offset, vector);
      }
    };
    for_each_vector<View, Matrix>(p, t, task, load, store);
  }

  // CShuffle: the accumulators pass through shared memory, so that a thread gets those that are adjacent in the result.
  template <class View>
  static DEVICE void shuffle_and_store(const Parameters& p, const Tile& t, ThreadEpilogue& epilogue, index_t task, const Accumulators& acc) {
    wave_barrier();  // The wave has finished reading the patch that it now overwrites.
    for_each_accumulator([&](int j, int i, int r, int row, int col) CK_INLINE {
      store_shared<4>(shared_offset<Result>(wave_index(), row, col), bit_cast<Words<4>>(acc[j][i][0][r]));
    });
    barrier();
    const auto load = [&](const auto& coord, bool valid) CK_INLINE {
      return valid ? epilogue.template load<View>(p, t, coord) : typename View::Inputs{};
    };
    const auto store = [&](const typename View::Inputs& inputs, const auto& coord, bool valid, int offset) CK_INLINE {
      constexpr int element_distance = View::along_rows ? Config::channel_bytes : 4;
      Pack<float, View::vector> values;
      UNROLL for (int e = 0; e < View::vector; ++e) values.put(e, load_shared<4>(offset + e * element_distance).word[0]);
      if (valid) epilogue.template store<View>(p, t, coord, inputs, values);
    };
    for_each_vector<View, Result>(p, t, task, load, store);
  }

  // The A operand: the fragment of the patch whose first element is (row, col).
  static DEVICE typename Op::Fragment patch_fragment(int row, int col) {
    const int offset =
        shared_offset<Patch>(wave_index(), patch_row(row + Op::a_line(lane_index())), col + Op::chunk(lane_index()) * Op::elements);
    typename Op::Fragment fragment;
    if constexpr (Op::by_ldmatrix) {
      fragment = {ldmatrix<false>(offset)};
    } else {
      UNROLL for (int e = 0; e < Op::elements; e += 8) fragment.put(e, Pack<Element, 8>{load_shared<16>(offset + 2 * e)});
    }
    return fragment;
  }

  // The B operand: the Toeplitz fragment whose element (j, k) is Taps(y, x + k - j). Its rows are not aligned in shared
  // memory, so a lane reads element by element.
  static DEVICE typename Op::Fragment toeplitz_fragment(int y, int x) {
    const int lane = lane_index();
    typename Op::Fragment fragment;
    UNROLL for (int e = 0; e < Op::elements; ++e) {
      const int element = Op::b_element(e, Op::per_lane);
      const int k_minus_j = Op::by_ldmatrix ? Op::k_index(lane, element) - Op::row(lane, element, Op::per_lane)
                                            : Op::chunk(lane) * Op::elements + e - Op::b_line(lane);
      fragment.put(e, load_shared<2>(shared_offset<Taps>(wave_index(), y, x + k_minus_j)).word[0]);
    }
    return fragment;
  }

  // One GEMM for each row of taps. Fragments that lie wholly outside the band are skipped at compile time.
  static DEVICE void main_loop(Accumulators& acc) {
    constexpr int k_fragments = Patch::cols / fragment_k;
    const auto corner_tap = [](int j, int k) { return k * fragment_k - j * Op::cols - Config::col_shift; };
    const auto meets_band = [&](int j, int k) {
      return corner_tap(j, k) + fragment_k > 0 && corner_tap(j, k) - Op::cols + 1 < Taps::cols;
    };
    NO_UNROLL for (int y = 0; y < Taps::rows; ++y) {
      typename Op::Fragment b[k_fragments][n][1];
      UNROLL for (int k = 0; k < k_fragments; ++k)
        UNROLL for (int j = 0; j < n; ++j)
          if (meets_band(j, k)) b[k][j][0] = toeplitz_fragment(y, corner_tap(j, k));
      UNROLL for (int k = 0; k < k_fragments; ++k) {
        typename Op::Fragment a[m];
        UNROLL for (int i = 0; i < m; ++i) a[i] = patch_fragment(i * Op::rows + y, k * fragment_k);
        UNROLL for (int j = 0; j < n; ++j)
          if (meets_band(j, k)) Op::multiply(acc[j], a, b[k][j]);
      }
    }
  }

  // The MMAs also multiply each pixel by the zeros outside the band, so an infinity or a NaN turns results into NaN that
  // do not depend on it. A lane that holds a NaN therefore recomputes its accumulators with FMAs, from their true terms.
  static DEVICE void recompute_if_nan(const Parameters& p, const Tile& t, index_t task, Accumulators& acc) {
    bool has_nan = false;
    for_each_accumulator([&](int j, int i, int r, int, int) CK_INLINE { has_nan |= acc[j][i][0][r] != acc[j][i][0][r]; });
    if (!has_nan) return;

    const auto read = [](int offset) CK_INLINE { return widen<Element>(load_shared<2>(offset).word[0]); };
    const auto dy_corner = Output::origin(p, t) + Output::row(p, t, task * Filter::rows(p, t));
    NO_UNROLL for (int e = 0; e < n * m * Op::accumulators; ++e) {
      const int row = e / Op::accumulators % m * Op::rows + Op::accumulator_row(lane_index(), e % Op::accumulators);
      const int col = e / Op::accumulators / m * Op::cols + Op::accumulator_col(lane_index(), e % Op::accumulators);
      float sum = 0;
      NO_UNROLL for (int tap = 0; tap < Taps::rows * Taps::cols; ++tap) {
        const int y = tap / Taps::cols, x = tap % Taps::cols;
        const u32 k = col + x + Config::col_shift;
        // In wgrad, a tile's dy past the image's edge is no true term either.
        if (k < Patch::cols && (!Config::is_wgrad || Output::inside(p, t, dy_corner + Output::col(p, t, tap)))) {
          const float pixel = read(shared_offset<Patch>(wave_index(), patch_row(row + y), k));
          sum = native::fma(pixel, read(shared_offset<Taps>(wave_index(), y, x)), sum);
        }
      }
      // Registers cannot be indexed by e, so each accumulator tests whether it is the one.
      for_each_accumulator([&](int j, int i, int r, int, int) CK_INLINE {
        if ((j * m + i) * Op::accumulators + r == e) acc[j][i][0][r] = sum;
      });
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    // The zeros around the rows of taps are written here, and never overwritten.
    for (int offset = thread_index() * 16; offset < CK_SHARED_BYTES; offset += CK_THREADS * 16) store_shared<16>(offset, {});
    grid_dependency_wait_and_launch();
    const Tile t = locate_channel_tile<Config>(p);
    const index_t first = t.split * Config::block_iterations(p);
    const index_t end = math::min(first + Config::block_iterations(p), Config::tasks(p));

    // To the epilogue, all of the block's tasks are one tile.
    ThreadEpilogue epilogue;
    epilogue.begin_tile(p, t);
    Accumulators filter_acc = {};
    NO_UNROLL for (index_t task = first; task < end; ++task) {
      barrier();
      stage<Input, Patch>(p, t, task);
      if constexpr (Config::is_wgrad) stage<Output, Taps>(p, t, task);
      else if (task == first) stage<Filter, Taps>(p, t, 0);
      barrier();

      // Each task starts from zero even in wgrad, so that it can be recomputed alone.
      Accumulators acc = {};
      main_loop(acc);
      recompute_if_nan(p, t, task, acc);
      if constexpr (Config::is_wgrad)
        for_each_accumulator([&](int j, int i, int r, int, int) CK_INLINE { filter_acc[j][i][0][r] += acc[j][i][0][r]; });
      else shuffle_and_store<Output>(p, t, epilogue, task, acc);
    }
    if constexpr (Config::is_wgrad) {
      barrier();
      shuffle_and_store<Filter>(p, t, epilogue, 0, filter_acc);
    }
    epilogue.end_tile(p, t);
  }
};
