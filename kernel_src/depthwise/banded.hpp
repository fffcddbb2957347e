// Depthwise convolution with a large filter, on matrix cores. A wave takes one channel, and a task is one tile.
//
// Sums(i, j) = the sum over (y, x) of Patch(i + y, j + x) Taps(y, x). For each y that is a product of the patch's rows
// with a banded matrix, whose entry (j, k) is Taps(y, k - j). Forward and in backward data the taps are the filter.
// In backward weight they are a tile of the output's gradient, and the sums are the filter.
#pragma once

#include "depthwise/grid.hpp"
#include "common/mma.hpp"

template <class Config> struct DepthwiseBands {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Filter = typename Config::Filter;
  using Element = typename In::Element;

  // Each of these gives its rows, its columns, its pitch in bytes and where it starts in a channel's shared memory.
  // Zeros lie between the rows of taps, and the sums take the patch's place.
  using Patch = typename Config::Patch;
  using Taps = typename Config::Taps;
  using Sums = typename Config::Sums;

  static constexpr int group = CK_THREADS / CK_WAVE, depth = Op::elements * Op::groups;
  static constexpr int m = ceil_div(Sums::rows, Op::rows), n = ceil_div(Sums::cols, Op::cols);
  using Accumulators = typename Op::Accumulators[n][m][1];

  template <class Area> static DEVICE int at(int member, int row, int col) {
    return member * Config::channel_bytes + Area::start + row * Area::pitch + col * (is_same_v<Area, Sums> ? 4 : 2);
  }
  // A patch that holds the whole image ends with a row of zeros, which stands for all the padding.
  static DEVICE int patch_row(int row) { return math::min(u32(row + Config::row_shift), u32(Patch::rows - 1)); }

  // Calls second(first(place, valid), place, valid, shared) for each vector of an area, in batches that are in flight
  // together.
  template <class View, class Area, class First, class Second>
  static DEVICE void each_vector(const Parameters& p, const Tile& t, index_t task, First first, Second second) {
    constexpr int deep = View::along_rows ? View::vector : 1, wide = View::vector / deep;
    constexpr int members = group / deep, pixels = Area::rows * Area::cols / wide, count = members * pixels;
    constexpr int each = ceil_div(count, CK_THREADS), together = ceil_div(each, ceil_div(each, 4));
    NO_UNROLL for (u32 start = thread_index(); start < count; start += together * CK_THREADS) {
      typename View::Coord place[together];
      bool valid[together];
      int shared[together];
      decltype(first(place[0], true)) carried[together];
      UNROLL for (int j = 0; j < together; ++j) {
        const u32 i = start + j * CK_THREADS;
        const u32 member = (View::along_rows ? i % members : i / pixels) * deep;
        const u32 pixel = (View::along_rows ? i / members : i % pixels) * wide;
        place[j] =
            View::origin(p, t) + View::row(p, t, task * Filter::rows(p, t) + t.row + member) + View::col(p, t, pixel);
        valid[j] = (i < count) & (t.row + index_t(member) < Filter::rows(p, t)) & View::inside(p, t, place[j]);
        shared[j] = at<Area>(member, pixel / Area::cols, pixel % Area::cols);
        carried[j] = first(place[j], valid[j]);
      }
      UNROLL for (int j = 0; j < together; ++j)
        if (start + j * CK_THREADS < count) second(carried[j], place[j], valid[j], shared[j]);
    }
  }

  template <class View, class Area> static DEVICE void stage(const Parameters& p, const Tile& t, index_t task) {
    const GlobalReader<Element, View::under_2gb> source(View::data(p, t));
    each_vector<View, Area>(
        p, t, task,
        [&](const auto& place, bool valid) CK_INLINE { return load_operand<View>(p, t, source, place, valid); },
        [](const Pack<Element, View::vector>& piece, const auto&, bool, int to) CK_INLINE {
          if constexpr (View::along_rows) {
            UNROLL for (int e = 0; e < View::vector; ++e)
              store_shared<2>(to + e * Config::channel_bytes, {piece.bits(e)});
          } else {
            store_shared<2 * View::vector>(to, piece);
          }
        });
  }

  // The sums pass through shared memory, so that a thread gets those that are adjacent in the result.
  template <class View>
  static DEVICE void store(const Parameters& p, const Tile& t, index_t task, const Accumulators& sums) {
    wave_barrier();
    each_sum([&](int j, int i, int r, int row, int col) CK_INLINE {
      store_shared<4>(at<Sums>(wave_index(), row, col), bit_cast<Words<4>>(sums[j][i][0][r]));
    });
    barrier();
    each_vector<View, Sums>(
        p, t, task,
        [&](const auto& place, bool valid) CK_INLINE { return valid ? View::read(p, t, place)
            : typename View::Inputs{}; },
        [&](const typename View::Inputs& inputs, const auto& place, bool valid, int from) CK_INLINE {
          Pack<float, View::vector> values;
          UNROLL for (int e = 0; e < View::vector; ++e)
            values.put(e, load_shared<4>(from + e * (View::along_rows ? Config::channel_bytes : 4)).word[0]);
          if (valid) Epilogue<>{}.template store<View>(p, t, place, inputs, values);
        });
  }

  template <class Visit> static DEVICE void each_sum(Visit visit) {
    UNROLL for (int j = 0; j < n; ++j)
      UNROLL for (int i = 0; i < m; ++i)
        UNROLL for (int r = 0; r < Op::accumulators; ++r)
          visit(j, i, r, i * Op::rows + Op::accumulator_row(lane_index(), r), j * Op::cols + Op::accumulator_col(lane_index(), r));
  }

  static DEVICE typename Op::Fragment patch_fragment(int row, int col) {
    const int from = at<Patch>(wave_index(), patch_row(row + Op::a_line(lane_index())),
        col + Op::chunk(lane_index()) * Op::elements);
    typename Op::Fragment fragment;
    if constexpr (Op::by_ldmatrix) {
      fragment = {ldmatrix<false>(from)};
    } else {
      UNROLL for (int e = 0; e < Op::elements; e += 8) fragment.put(e, Pack<Element, 8>{load_shared<16>(from + 2 * e)});
    }
    return fragment;
  }

  // The part of a band whose entry (0, 0) is tap (y, x).
  static DEVICE typename Op::Fragment band_fragment(int y, int x) {
    const int lane = lane_index();
    typename Op::Fragment fragment;
    UNROLL for (int e = 0; e < Op::elements; ++e) {
      const int own = Op::b_element(e, Op::per_lane);
      const int offset = Op::by_ldmatrix ? Op::k_index(lane, own) - Op::row(lane, own, Op::per_lane)
                                         : Op::chunk(lane) * Op::elements + e - Op::b_line(lane);
      fragment.put(e, load_shared<2>(at<Taps>(wave_index(), y, x + offset)).word[0]);
    }
    return fragment;
  }

  static DEVICE void multiply(Accumulators& sums) {
    constexpr int ks = Patch::cols / depth;
    const auto corner = [](int j, int k) { return k * depth - j * Op::cols - Config::col_shift; };
    const auto in_band = [&](int j, int k) {
      return corner(j, k) + depth > 0 && corner(j, k) - Op::cols + 1 < Taps::cols;
    };
    NO_UNROLL for (int y = 0; y < Taps::rows; ++y) {
      typename Op::Fragment bands[ks][n][1];
      UNROLL for (int k = 0; k < ks; ++k)
        UNROLL for (int j = 0; j < n; ++j)
          if (in_band(j, k)) bands[k][j][0] = band_fragment(y, corner(j, k));
      UNROLL for (int k = 0; k < ks; ++k) {
        typename Op::Fragment rows[m];
        UNROLL for (int i = 0; i < m; ++i) rows[i] = patch_fragment(i * Op::rows + y, k * depth);
        UNROLL for (int j = 0; j < n; ++j)
          if (in_band(j, k)) Op::multiply(sums[j], rows, bands[k][j]);
      }
    }
  }

  // A pixel that is not finite also meets the band's zeros, and spoils sums that it has no part in. So every sum that
  // comes out NaN is made again, from its own terms alone.
  static DEVICE void mend(const Parameters& p, const Tile& t, index_t task, Accumulators& sums) {
    bool spoilt = false;
    each_sum([&](int j, int i, int r, int, int) CK_INLINE { spoilt |= sums[j][i][0][r] != sums[j][i][0][r]; });
    if (!spoilt) return;
    const auto value = [](int from) CK_INLINE { return widen<Element>(load_shared<2>(from).word[0]); };
    const auto corner = Out::origin(p, t) + Out::row(p, t, task * Filter::rows(p, t));
    NO_UNROLL for (int e = 0; e < n * m * Op::accumulators; ++e) {
      const int row = e / Op::accumulators % m * Op::rows + Op::accumulator_row(lane_index(), e % Op::accumulators);
      const int col = e / Op::accumulators / m * Op::cols + Op::accumulator_col(lane_index(), e % Op::accumulators);
      float sum = 0;
      NO_UNROLL for (int tap = 0; tap < Taps::rows * Taps::cols; ++tap) {
        const int y = tap / Taps::cols, x = tap % Taps::cols;
        const u32 k = col + x + Config::col_shift;
        if (k < Patch::cols && (!Config::gradient || Out::inside(p, t, corner + Out::col(p, t, tap))))
          sum = native::fma(value(at<Patch>(wave_index(), patch_row(row + y), k)), value(at<Taps>(wave_index(), y,
              x)), sum);
      }
      each_sum([&](int j, int i, int r, int, int) CK_INLINE {
        if ((j * m + i) * Op::accumulators + r == e) sums[j][i][0][r] = sum;
      });
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    for (int i = thread_index() * 16; i < CK_SHARED_BYTES; i += CK_THREADS * 16) store_shared<16>(i, {});
    grid_dependency_wait_and_launch();
    const Tile t = locate_strips<Config>(p);
    const index_t first = t.split * Config::turns(p), end = math::min(first + Config::turns(p), Config::tasks(p));
    Accumulators total = {};
    NO_UNROLL for (index_t task = first; task < end; ++task) {
      barrier();
      stage<In, Patch>(p, t, task);
      if constexpr (Config::gradient) stage<Out, Taps>(p, t, task);
      else if (task == first) stage<Filter, Taps>(p, t, 0);
      barrier();
      Accumulators sums = {};
      multiply(sums);
      mend(p, t, task, sums);
      if constexpr (Config::gradient)
        each_sum([&](int j, int i, int r, int, int) CK_INLINE { total[j][i][0][r] += sums[j][i][0][r]; });
      else store<Out>(p, t, task, sums);
    }
    if constexpr (Config::gradient) {
      barrier();
      store<Filter>(p, t, 0, total);
    }
  }
};
