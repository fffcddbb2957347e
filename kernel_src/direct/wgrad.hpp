// Direct convolution, backward weight. Each of a block's GEMMs is
//
//   dw(k, column) = sum over pixels of window(pixel, k) * dy(pixel, column)
//
// where k runs over the window's taps and channels. The windows are read in place from a patch of x (direct/patch.hpp),
// and `Config::Results` copies the tile of dy. Where x has many channels, a block's windows have only one slice of them.
//
// This is split-K over the pixels. A block adds all its tiles to one set of accumulators, reduces those of its waves
// through shared memory, and stores one fp32 partial. It drops the accumulators that pair two merged groups. The
// reduction kernel (gather/gather.hpp) then adds the blocks' partials, and applies the epilogue.
#pragma once

#include "direct/patch.hpp"

template <class Config> struct DirectWgrad {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Element = typename Config::Patch::View::Element;
  using Fragment = typename Op::Fragment;
  using Loop = PersistentLoop<Config>;

  static constexpr int m = Config::m, n = Config::n;             // a wave's MMA atoms along the window and the columns
  static constexpr int pass_pixels = Op::elements * Op::groups;  // the K of one fragment
  static constexpr int window_elements = chunk_elements * Config::window_chunks;
  using Accumulators = typename Op::Accumulators[m][1][n];  // Each row of atoms is multiplied on its own.

  // Shared memory has a row for each pixel, and the pixels are the MMA's K, so both operands must be transposed.
  // A lane takes `reads` reads for a fragment, each of `read_elements` elements from another pixel's row:
  //
  //   by_ldmatrix  ldmatrix.trans transposes 16-bit elements, from one address for each lane.
  //   by_pairs     A lane of TF32's mma.sync holds two lines of two pixels. Those lines are given adjacent elements.
  //   otherwise    A lane gathers one element from each of its pixels.
  static constexpr bool by_ldmatrix = Op::by_ldmatrix && element_bytes == 2, by_pairs = Op::by_ldmatrix && !by_ldmatrix;
  static constexpr int reads = by_ldmatrix ? 1 : by_pairs ? 2 : Op::elements;
  static constexpr int read_elements = by_ldmatrix ? chunk_elements : by_pairs ? 2 : 1;

  // The pixel that a lane's read e addresses. With `by_pairs`, a read has every other pixel, which fills the banks.
  static DEVICE int lane_pixel(int lane, int e) {
    return by_ldmatrix ? lane / 16 * 8 + lane % 8 : (by_pairs ? lane % 4 : Op::chunk(lane)) * reads + e;
  }
  // The first element that it reads of that pixel's row.
  static DEVICE int lane_element(int lane) { return by_ldmatrix ? lane / 8 % 2 * 8 : by_pairs ? lane / 4 * 2 : Op::a_line(lane); }
  // The element that a row or a column of an atom stands for.
  static DEVICE int line_element(int line) { return by_pairs ? line % 8 * 2 + line / 8 : line; }

  // The rows that a lane reads of one operand in one pass. A row that is not valid reads a chunk of zeros instead.
  struct MaskedRows {
    int address[reads], valid[reads];

    DEVICE void set(int e, bool is_valid, int row_address) {
      address[e] = is_valid ? row_address : Config::zeros_offset;
      valid[e] = is_valid;
    }
    // The transposed fragment that starts `offset` bytes into the rows.
    template <bool is_b> DEVICE Fragment fragment(int offset) const {
      Fragment f;
      if constexpr (by_ldmatrix) {
        f = {ldmatrix<true>(address[0] + valid[0] * offset)};
      } else if constexpr (by_pairs) {
        UNROLL for (int e = 0; e < reads; ++e) {
          const Words<8> pair = load_shared<8>(address[e] + valid[e] * offset);
          UNROLL for (int line = 0; line < 2; ++line) f.word[is_b ? 2 * line + e : 2 * e + line] = pair.word[line];
        }
      } else {
        UNROLL for (int e = 0; e < reads; ++e) f.put(e, load_shared<element_bytes>(address[e] + (valid[e] ? offset : 0)).word[0]);
      }
      return prepared<Config>(f);
    }
  };

  // Stores a wave's accumulators to its reduction buffer, or `adds` them to it. The buffers are [buffer][gemm][column][k].
  static DEVICE void write_reduction_buffer(const WaveCoord<Config>& wave, const Accumulators& acc, bool adds) {
    constexpr bool has_k_overhang = atom * m * Config::waves_window > window_elements;
    constexpr bool has_column_overhang = Config::columns % atom != 0;
    const int lane = u32(opaque_thread_index()) % CK_WAVE;
    const int first_k = wave.window_part * m * atom + line_element(Op::accumulator_row(lane, 0));
    const int first_column = wave.first_column + line_element(Op::accumulator_col(lane, 0));
    const u32 buffer = u32(wave.pixel_part) % Config::reduction_buffers;
    const int first_row = (buffer * Config::gemms + wave.gemm) * Config::columns + first_column;
    UNROLL for (int i = 0; i < m; ++i)
      UNROLL for (int j = 0; j < n; ++j)
        UNROLL for (int r = 0; r < Op::accumulators; ++r) {
          // An accumulator's distance from the lane's first is the same in all lanes, and so becomes an immediate.
          const int k = atom * i + line_element(Op::accumulator_row(0, r));
          const int column = atom * j + line_element(Op::accumulator_col(0, r));
          if (has_k_overhang && first_k + k >= window_elements) continue;
          if (has_column_overhang && first_column + column >= Config::columns) continue;
          const int address = 4 * ((first_row + column) * Config::reduction_pitch + first_k + k);
          const float sum = adds ? bit_cast<float>(load_shared<4>(address)) + acc[i][0][j][r] : acc[i][0][j][r];
          store_shared<4>(address, bit_cast<Words<4>>(sum));
        }
  }

  // Adds up the reduction buffers, and stores the block's filters to its partial.
  static DEVICE void store_partial(const Parameters& p, const Tile& t) {
    using Partials = typename Config::Partials;
    using Vector = Pack<float, Partials::vector>;
    constexpr int vectors = Config::filters * Config::weights_per_filter / Partials::vector;
    constexpr int reads_in_flight = 12;
    constexpr int batch = balanced_batch(ceil_div(vectors, CK_THREADS), ceil_div(reads_in_flight, Config::reduction_buffers));
    constexpr int buffer_bytes = 4 * Config::gemms * Config::columns * Config::reduction_pitch;
    const int thread = opaque_thread_index();
    NO_UNROLL for (int first = thread; first < vectors; first += batch * CK_THREADS) {
      float sums[batch][Partials::vector] = {};
      UNROLL for (int i = 0; i < batch; ++i)
        UNROLL for (int buffer = 0; buffer < Config::reduction_buffers; ++buffer) {
          const int weight = math::min(first + i * CK_THREADS, vectors - 1) * Partials::vector;
          const Vector values{load_shared<Vector::bytes>(buffer * buffer_bytes + 4 * Config::weight_offset(weight))};
          UNROLL for (int e = 0; e < Partials::vector; ++e) sums[i][e] += values[e];
        }
      UNROLL for (int i = 0; i < batch; ++i) {
        const u32 vector = first + i * CK_THREADS, weight = vector * Partials::vector;
        const index_t filter = t.batch * Config::filters + weight / Config::weights_per_filter;
        const auto coord = Partials::origin(p, t) + Partials::row(p, t, filter) +
                           Partials::col(p, t, weight % Config::weights_per_filter);
        if ((vector < vectors) & (filter < Partials::rows(p, t)) & Partials::inside(p, t, coord))
          store_global<Vector::bytes>(Partials::data(p, t) + coord.offset[0], Vector::of([&](int e) { return sums[i][e]; }));
      }
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Loop::blocks(p)) return;
    grid_dependency_wait_and_launch();
    using PixelMask = typename Config::PixelMask;
    OperandPipeline<Config, typename Config::Patch, 0> patches;
    OperandPipeline<Config, typename Config::Results, Config::results_offset> dy_tiles;
    Loop::prologue(p, patches, dy_tiles);
    if (thread_index() == 0) store_shared<chunk_bytes>(Config::zeros_offset, {});

    // A lane reads the same elements of every pixel: one column of dy for its first atom, and one k for each of its m.
    // A k past the window's end repeats the last one, and is never stored.
    const WaveCoord<Config> wave;
    const int lane = lane_index(), b_lane = by_pairs ? lane : Op::b_lane(lane);
    const int column = wave.gemm * Config::waves_n * n * atom + wave.first_column + lane_element(b_lane);
    int k_offsets[m];
    UNROLL for (int i = 0; i < m; ++i) {
      constexpr int last_k = window_elements - read_elements;
      const u32 k = math::min((wave.window_part * m + i) * atom + lane_element(lane), last_k);
      const int gemm_offset = chunk_elements * wave.gemm * Config::chunks_per_tap;
      k_offsets[i] = element_bytes * (gemm_offset + Config::chunk_offset(k / chunk_elements) + k % chunk_elements);
    }
    Accumulators acc = {};

    // Multiplies `pass_pixels` pixels. If `is_whole`, the tile is known to have them all.
    // Past the image's edge dy is zero, but the window may still hold an infinity or a NaN, so it is masked too.
    const auto multiply_pass = [&](const Tile& t, int stage, int first_pixel, bool is_whole) CK_INLINE {
      MaskedRows windows, dy;
      UNROLL for (int e = 0; e < reads; ++e) {
        const int a_pixel = first_pixel + lane_pixel(lane, e), b_pixel = first_pixel + lane_pixel(b_lane, e);
        const bool is_in_image = PixelMask::inside(p, t, PixelMask::origin(p, t) + PixelMask::row(p, t, a_pixel));
        const int window = patches.address(stage) + element_bytes * Config::window_offset(a_pixel);
        // `opaque` keeps the compiler from hoisting an address for each fragment of each unrolled pass.
        windows.set(e, (is_whole | (a_pixel < Config::pixels)) & is_in_image, Config::unrolls_passes ? opaque(window) : window);
        dy.set(e, is_whole | (b_pixel < Config::pixels),
               dy_tiles.address(stage) + element_bytes * (b_pixel * Config::result_pitch + column));
      }
      Fragment b[n];
      UNROLL for (int j = 0; j < n; ++j) b[j] = dy.template fragment<true>(element_bytes * atom * j);
      UNROLL for (int i = 0; i < m; ++i) {
        const Fragment a[1] = {windows.template fragment<false>(k_offsets[i])};
        Op::multiply(acc[i], a, b);
        scheduling_barrier(acc[i]);
      }
    };

    // The waves take a tile's passes round-robin. Unrolled passes keep their window offsets in registers from tile to
    // tile, and the reads of each overlap the MMAs of the one before.
    const auto multiply = [&](const Tile& t, int stage) CK_INLINE {
      constexpr int round_pixels = Config::waves_pixels * pass_pixels;
      const int wave_pixel = wave.pixel_part * pass_pixels;
      if constexpr (Config::unrolls_passes) {
        constexpr int tail = Config::pixels / round_pixels * round_pixels;  // the first pixel after the whole rounds
        constexpr bool all_waves_have_tail = Config::pixels - tail > round_pixels - pass_pixels;
        UNROLL for (int first = 0; first < tail; first += round_pixels) multiply_pass(t, stage, first + wave_pixel, true);
        if (tail < Config::pixels && (all_waves_have_tail || tail + wave_pixel < Config::pixels))
          multiply_pass(t, stage, tail + wave_pixel, false);
      } else {
        NO_UNROLL for (int first = wave_pixel; first < Config::pixels; first += round_pixels)
          multiply_pass(t, stage, first, Config::pixels % pass_pixels == 0);
      }
    };
    const auto store_nothing = [](const Tile&) {};
    Loop::run(p, multiply, store_nothing, patches, dy_tiles);

    // Waves that share a reduction buffer add to it in a fixed order, so that the result repeats bit for bit.
    constexpr bool has_own_buffer = Config::reduction_buffers == Config::waves_pixels;
    NO_UNROLL for (u32 round = 0; round < ceil_div(Config::waves_pixels, Config::reduction_buffers); ++round) {
      if (has_own_buffer || u32(wave.pixel_part) / Config::reduction_buffers == round) write_reduction_buffer(wave, acc, round > 0);
      barrier();
    }
    store_partial(p, Loop::tile(p, 0));
  }
};
