// Direct convolution, forward and backward data. Each of a block's GEMMs is
//
//   result(pixel, column) = sum over k of window(pixel, k) * filter(column, k)
//
// where k runs over the window's taps and channels. The windows are read in place from a patch (direct/patch.hpp).
// The filters are loaded once, and stay in shared memory or in registers for all of the block's tiles.
//
//   source --> patch --fragment--> MMA --> accumulators --> shared memory --epilogue--> result
//   filters -> shared memory -------^
//
// The results pass through shared memory so that they leave as wide vectors, in the array's own order.
#pragma once

#include "direct/patch.hpp"

template <class Config> struct DirectConvolution {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Staged = typename Config::Staged;
  using Element = typename Config::Patch::View::Element;
  using Fragment = typename Op::Fragment;
  using Loop = PersistentLoop<Config>;

  static constexpr int m = Config::m, n = Config::n;  // MMA atoms in a wave's tile
  static constexpr int staged_bytes = sizeof(Staged);
  // One k-step takes `step_chunks` chunks of the window, of which a lane reads `lane_chunks`.
  static constexpr int lane_chunks = Op::elements / chunk_elements, step_chunks = lane_chunks * Op::groups;
  static constexpr int k_steps = ceil_div(Config::window_chunks, step_chunks);

  // Addresses in shared memory. Pixels and columns past the tile's end repeat the last one, and are never stored.
  static DEVICE int window_address(int patch, int pixel) {
    return patch + element_bytes * Config::window_offset(math::min(pixel, Config::pixels - 1));
  }
  static DEVICE int filter_address(int gemm, int column) {
    const int row = gemm * Config::columns + math::min(column, Config::columns - 1);
    return Config::filters_offset + element_bytes * row * Config::filter_pitch;
  }
  static DEVICE int result_address(int gemm, int pixel, int column) {
    return Config::results_offset + staged_bytes * (pixel * Config::result_pitch + gemm * Config::waves_n * n * atom + column);
  }

  // `address(c)` is where the lane's chunk c lies.
  template <class Address> static DEVICE Fragment read_fragment(Address address) {
    Fragment f;
    if constexpr (Op::by_ldmatrix) {
      f = {ldmatrix<false>(address(0))};
    } else {
      UNROLL for (int c = 0; c < lane_chunks; ++c)
        f.put(chunk_elements * c, Pack<Element, chunk_elements>{load_shared<chunk_bytes>(address(c))});
    }
    return prepared<Config>(f);
  }

  // The B operand of the wave's atom j.
  static DEVICE Fragment filter_fragment(const WaveCoord<Config>& wave, int k_step, int j) {
    const int lane = Op::b_lane(lane_index());
    const int column = wave.first_column + atom * j + Op::b_line(lane);
    const int start = filter_address(wave.gemm, column) + chunk_bytes * lane_chunks * Op::chunk(lane);
    return read_fragment([&](int c) { return start + chunk_bytes * (k_step * step_chunks + c); });
  }

  // The A operand, for a lane whose pixel has its window at `window`. Chunks past the window's end repeat the last one,
  // and meet zeros in the filter.
  //
  // Groups of lanes read different chunks. An address is written as the first group's offset, which is an immediate,
  // plus the lane's distance from it. Most k-steps have the same distances, so the compiler keeps only a few in registers.
  static DEVICE Fragment window_fragment(int window, int k_step) {
    const auto offset = [](int chunk) { return element_bytes * Config::chunk_offset(math::min(chunk, Config::window_chunks - 1)); };
    return read_fragment([&](int c) {
      const int first = k_step * step_chunks + c;
      int distance = 0;
      UNROLL for (int group = 1; group < Op::groups; ++group)
        if (Op::chunk(lane_index()) == group) distance = offset(first + group * lane_chunks) - offset(first);
      return window + distance + offset(first);
    });
  }

  // The filter is padded with zeros, off the groups' diagonal and past the last tap, and 0 * infinity is NaN. A value
  // that is not finite thus spoils results that it has no part in. This computes the lane's results of one pass again,
  // one term at a time and without the padding, and overwrites them in shared memory.
  static DEVICE void recompute_exactly(const Parameters& p, const Tile& t, const WaveCoord<Config>& wave, int patch,
                                       int first_pixel) {
    using Filters = typename Config::FilterMatrix;
    const GlobalReader<Element, Filters::under_2gb> reader(Filters::data(p, t));
    const int lane = u32(opaque_thread_index()) % CK_WAVE;
    NO_UNROLL for (u32 index = 0; index < m * n * Op::accumulators; ++index) {
      const u32 atom_index = index / Op::accumulators;  // The wave's m x n atoms are numbered row by row.
      const int pixel = first_pixel + atom_index / n * atom + Op::accumulator_row(lane, index % Op::accumulators);
      const int column = wave.first_column + atom_index % n * atom + Op::accumulator_col(lane, index % Op::accumulators);
      if (pixel >= Config::pixels || column >= Config::columns) continue;
      const auto filter = Filters::origin(p, t) + Filters::row(p, t, wave.gemm * Config::columns + column);
      float sum = 0;
      NO_UNROLL for (u32 k = 0; k < chunk_elements * Config::window_chunks && sum == sum; ++k) {  // A NaN is final.
        const auto coord = filter + Filters::col(p, t, k);
        const int window = window_address(patch, pixel);
        const u32 offset = Config::chunk_offset(k / chunk_elements) + k % chunk_elements;
        const auto value = load_shared<element_bytes>(window + element_bytes * offset);
        if (Filters::inside(p, t, coord))
          sum += widen<Element>(value.word[0]) * load_operand<Filters>(p, t, reader, coord, true)[0];
      }
      store_shared<staged_bytes>(result_address(wave.gemm, pixel, column), Words<staged_bytes>{narrow<Staged>(sum)});
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Loop::blocks(p)) return;
    grid_dependency_wait_and_launch();

    // The filters are requested before the first patches, or they would queue behind those of all blocks.
    OperandPipeline<Config, typename Config::Patch, 0> patches;
    TileCopy<typename Config::Filters>::load_all(p, Loop::tile(p, 0), Config::filters_offset,
                                                 [&]() CK_INLINE { Loop::prologue(p, patches); });
    // Zeros pad each filter to whole k-steps.
    for (int row = thread_index(); row < Config::gemms * Config::columns; row += CK_THREADS)
      UNROLL for (int chunk = Config::window_chunks; chunk < k_steps * step_chunks; ++chunk)
        store_shared<chunk_bytes>(Config::filters_offset + element_bytes * row * Config::filter_pitch + chunk_bytes * chunk, {});

    const WaveCoord<Config> wave;
    Fragment resident_filters[Config::filters_in_registers ? k_steps : 1][n];
    if constexpr (Config::filters_in_registers) {
      barrier();
      UNROLL for (int k_step = 0; k_step < k_steps; ++k_step)
        UNROLL for (int j = 0; j < n; ++j) resident_filters[k_step][j] = filter_fragment(wave, k_step, j);
    }

    // In each pass a wave computes m x n atoms over the whole window, and puts them into shared memory.
    const auto multiply = [&](const Tile& t, int stage) CK_INLINE {
      constexpr int pass_pixels = m * atom, round_pixels = Config::waves_pixels * pass_pixels;
      const int lane = lane_index(), patch = patches.address(stage) + chunk_bytes * wave.gemm * Config::chunks_per_tap;
      NO_UNROLL for (int first_pixel = wave.pixel_part * m * atom; first_pixel < Config::pixels; first_pixel += round_pixels) {
        int windows[m];
        UNROLL for (int i = 0; i < m; ++i) windows[i] = window_address(patch, first_pixel + atom * i + Op::a_line(lane));
        typename Op::Accumulators acc[m][n] = {};
        UNROLL for (int k_step = 0; k_step < k_steps; ++k_step) {
          Fragment a[m], b[n];
          UNROLL for (int i = 0; i < m; ++i) a[i] = window_fragment(windows[i], k_step);
          UNROLL for (int j = 0; j < n; ++j)
            b[j] = Config::filters_in_registers ? resident_filters[k_step][j] : filter_fragment(wave, k_step, j);
          Op::multiply(acc, a, b);
          if (k_step % 2) scheduling_barrier(acc);  // The fragments of two k-steps may be in flight.
        }

        // A window that is not finite spoils all columns of its pixel, so the probe adds only one column of each.
        float probe = 0;
        UNROLL for (int i = 0; i < m; ++i)
          UNROLL for (int r = 0; r < Op::accumulators; r += Op::run) {
            if (Op::accumulator_col(0, r) == 0) probe += acc[i][0][r];
            const int pixel = first_pixel + atom * i + Op::accumulator_row(lane, r);
            if (Config::pixels % pass_pixels != 0 && pixel >= Config::pixels) continue;
            UNROLL for (int j = 0; j < n; ++j) {
              const int address = result_address(wave.gemm, pixel, wave.first_column + atom * j + Op::accumulator_col(lane, r));
              store_shared<staged_bytes * Op::run>(address, Pack<Staged, Op::run>::of([&](int e) { return acc[i][j][r + e]; }));
            }
          }
        const bool is_inf_or_nan = probe - probe != 0;  // x - x is 0 for every finite x.
        if (is_inf_or_nan) recompute_exactly(p, t, wave, patch, first_pixel);
      }
    };

    Epilogue<typename Config::Visitor> epilogue;
    const auto store = [&](const Tile& t) CK_INLINE {
      epilogue.begin_tile(p, t);
      TileCopy<typename Config::Results>::template store_all<Staged>(p, t, Config::results_offset, epilogue);
      epilogue.end_tile(p, t);
    };
    Loop::run(p, multiply, store, patches);
  }
};
