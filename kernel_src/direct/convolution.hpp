// Forward and backward data over a staged patch: result(pixel, column) = sum of window(pixel, d) filter(column, d).
// The filters stay on chip. A bundle's groups share a product, in which the filter is zero between different groups.
#pragma once

#include "direct/patch.hpp"

template <class Config> struct PatchFilter {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Held = typename Config::Held;
  using Element = typename Config::Patch::View::Element;
  using Fragment = typename Op::Fragment;
  static constexpr int m = Config::m, n = Config::n, size = sizeof(Held);
  static constexpr int lane_chunks = Op::elements / 8, step_chunks = lane_chunks * Op::groups;
  static constexpr int steps = ceil_div(Config::chunks, step_chunks);

  // `at(e)` is the address of the lane's chunk e.
  template <class Address> static DEVICE Fragment fragment(Address at) {
    Fragment f;
    if constexpr (Op::by_ldmatrix) {
      f = {ldmatrix<false>(at(0))};
    } else {
      UNROLL for (int e = 0; e < lane_chunks; ++e) f.put(8 * e, Pack<Element, 8>{load_shared<16>(at(e))});
    }
    return f;
  }

  // Pixels and columns past the end repeat the last one. Their results are never stored.
  static DEVICE int window_at(int patch, int pixel) {
    return patch + 2 * Config::corner(math::min(pixel, Config::pixels - 1));
  }
  static DEVICE int filter_at(int bundle, int column) {
    return Config::filters_at + 2 * (bundle * Config::columns + math::min(column, Config::columns - 1)) * Config::filter_pitch;
  }
  static DEVICE int result_at(int bundle, int pixel, int column) {
    return Config::results_at + size * (pixel * Config::result_pitch + bundle * Config::column_parts * n * 16 + column);
  }

  static DEVICE Fragment filter(const Share<Config>& share, int step, int j) {
    const int lane = Op::b_lane(lane_index());
    const int at = filter_at(share.bundle, share.column + 16 * j + Op::b_line(lane)) + 16 * lane_chunks * Op::chunk(lane);
    return fragment([&](int e) { return at + 16 * (step * step_chunks + e); });
  }

  // Written as a constant plus the lane's difference from it, which most steps share.
  static DEVICE Fragment window(int at, int step) {
    const auto reach = [](int chunk) { return 2 * Config::reach(math::min(chunk, Config::chunks - 1)); };
    return fragment([&](int e) {
      const int first = step * step_chunks + e;
      int difference = 0;
      UNROLL for (int group = 1; group < Op::groups; ++group)
        if (Op::chunk(lane_index()) == group) difference = reach(first + group * lane_chunks) - reach(first);
      return at + difference + reach(first);
    });
  }

  // A NaN or an infinity in a window spoils all its columns, through the zeros in the filter too. A lane that meets
  // one works its sums out again, from the terms that belong to them.
  static DEVICE void redo(const Parameters& p, const Tile& t, const Share<Config>& share, int patch, int first) {
    using Terms = typename Config::Terms;
    const GlobalReader<Element, Terms::under_2gb> source(Terms::data(p, t));
    const int lane = u32(thread_index_afresh()) % CK_WAVE;
    NO_UNROLL for (u32 each = 0; each < m * n * Op::accumulators; ++each) {
      const int pixel = first + each / Op::accumulators / n * 16 + Op::accumulator_row(lane, each % Op::accumulators);
      const int column = share.column + each / Op::accumulators % n * 16 + Op::accumulator_col(lane, each % Op::accumulators);
      if (pixel >= Config::pixels || column >= Config::columns) continue;
      const auto row = Terms::origin(p, t) + Terms::row(p, t, share.bundle * Config::columns + column);
      float sum = 0;
      NO_UNROLL for (u32 d = 0; d < 8 * Config::chunks && sum == sum; ++d) {
        const auto place = row + Terms::col(p, t, d);
        const Words<2> value = load_shared<2>(window_at(patch, pixel) + 2 * (Config::reach(d / 8) + d % 8));
        if (Terms::inside(p, t, place))
          sum += widen<Element>(value.word[0]) * load_operand<Terms>(p, t, source, place, true)[0];
      }
      store_shared<size>(result_at(share.bundle, pixel, column), Words<size>{narrow<Held>(sum)});
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::teams * Config::crew(p)) return;
    grid_dependency_wait_and_launch();
    using Walk = TileWalk<Config>;
    Feed<Config, typename Config::Patch, 0> feed;
    // The filters are asked for first, or they would queue behind all blocks' patches.
    Mover<typename Config::Filters>::load(p, Walk::tile(p, 0), Config::filters_at,
                                          [&]() CK_INLINE { Walk::begin(p, feed); });
    for (int line = thread_index(); line < Config::bundles * Config::columns; line += CK_THREADS)
      UNROLL for (int chunk = Config::chunks; chunk < steps * step_chunks; ++chunk)
        store_shared<16>(Config::filters_at + 2 * line * Config::filter_pitch + 16 * chunk, {});
    const Share<Config> share;
    Fragment kept[Config::in_registers ? steps : 1][n];
    if constexpr (Config::in_registers) {
      barrier();
      UNROLL for (int step = 0; step < steps; ++step)
        UNROLL for (int j = 0; j < n; ++j) kept[step][j] = filter(share, step, j);
    }

    const auto multiply = [&](const Tile& t, int slot) CK_INLINE {
      const int lane = lane_index(), patch = feed.buffer(slot) + 16 * share.bundle * Config::bundle_chunks;
      NO_UNROLL for (int first = share.pixel_part * m * 16; first < Config::pixels; first += Config::pixel_parts * m * 16) {
        int at[m];
        UNROLL for (int i = 0; i < m; ++i) at[i] = window_at(patch, first + 16 * i + Op::a_line(lane));
        typename Op::Accumulators sums[m][n] = {};
        UNROLL for (int step = 0; step < steps; ++step) {
          Fragment a[m], b[n];
          UNROLL for (int i = 0; i < m; ++i) a[i] = window(at[i], step);
          UNROLL for (int j = 0; j < n; ++j) b[j] = Config::in_registers ? kept[step][j] : filter(share, step, j);
          Op::multiply(sums, a, b);
          if (step % 2) hold_order(sums);
        }
        float probe = 0;
        UNROLL for (int i = 0; i < m; ++i)
          UNROLL for (int r = 0; r < Op::accumulators; r += Op::run) {
            if (Op::accumulator_col(0, r) == 0) probe += sums[i][0][r];
            const int pixel = first + 16 * i + Op::accumulator_row(lane, r);
            if (Config::pixels % (16 * m) && pixel >= Config::pixels) continue;
            UNROLL for (int j = 0; j < n; ++j)
              store_shared<size * Op::run>(result_at(share.bundle, pixel, share.column + 16 * j + Op::accumulator_col(lane, r)),
                                           Pack<Held, Op::run>::of([&](int e) { return sums[i][j][r + e]; }));
          }
        if (probe - probe != 0) redo(p, t, share, patch, first);
      }
    };
    const auto finish = [&](const Tile& t) CK_INLINE {
      Mover<typename Config::Results>::template drain<Held>(p, t, Config::results_at);
    };
    Walk::run(p, multiply, finish, feed);
  }
};
