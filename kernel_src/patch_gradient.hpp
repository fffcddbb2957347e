// Backward weight over a staged patch: filter(column, d) = sum over pixels of window(pixel, d) result(pixel, column).
// A block sums all its tiles in registers and stores one fp32 slice. Sums that pair two groups are dropped.
#pragma once

#include "patch.hpp"

template <class Config> struct PatchGradient {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Element = typename Config::Patch::View::Element;
  using Fragment = typename Op::Fragment;
  static constexpr int m = Config::m, n = Config::n, step_pixels = Op::elements * Op::groups;

  // Both operands are stored with a line for each pixel, and must be turned round. ldmatrix does so from one address
  // a lane; without it a lane gathers an element from each of its pixels.
  static constexpr int reads = Op::by_ldmatrix ? 1 : Op::elements;
  static DEVICE int pixel_of(int lane, int e) {
    return Op::by_ldmatrix ? lane / 16 * 8 + lane % 8 : Op::chunk(lane) * reads + e;
  }
  static DEVICE int element_of(int lane) { return Op::by_ldmatrix ? lane / 8 % 2 * 8 : Op::a_line(lane); }

  // A pixel past the image's edge reads zeros in both operands, since its window may hold a NaN.
  struct Lines {
    int at[reads], real[reads];

    DEVICE void set(int e, bool is_real, int address) { at[e] = is_real ? address : Config::zeros_at, real[e] = is_real; }
    DEVICE Fragment fragment(int offset) const {
      Fragment f;
      if constexpr (Op::by_ldmatrix) {
        f = {load_matrices<true>(at[0] + real[0] * offset)};
      } else {
        UNROLL for (int e = 0; e < reads; ++e) f.put(e, load_shared<2>(at[e] + (real[e] ? offset : 0)).word[0]);
      }
      return f;
    }
  };

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::teams * Config::crew(p)) return;
    await_inputs();
    using Walk = TileWalk<Config>;
    using Pixels = typename Config::Pixels;
    Feed<Config, typename Config::Patch, 0> patch;
    Feed<Config, typename Config::Results, Config::results_at> results;
    Walk::begin(p, patch, results);
    if (thread_index() == 0) store_shared<16>(Config::zeros_at, {});

    const Share<Config> share;
    const int lane = lane_index(), b_lane = Op::b_lane(lane);
    const int column = share.bundle * Config::column_parts * n * 16 + share.column + element_of(b_lane);
    int reach[m];
    UNROLL for (int i = 0; i < m; ++i) {
      constexpr int last = 8 * Config::chunks - (Op::by_ldmatrix ? 8 : 1);
      const u32 d = smaller((share.depth_part * m + i) * 16 + element_of(lane), last);
      reach[i] = 2 * (8 * share.bundle * Config::bundle_chunks + Config::reach(d / 8) + d % 8);
    }
    typename Op::Sums sums[m][1][n] = {};

    const auto multiply = [&](const Tile& t, int slot) CK_INLINE {
      constexpr int step = Config::pixel_parts * step_pixels;
      NO_UNROLL for (int first = share.pixel_part * step_pixels; first < Config::pixels; first += step) {
        Lines windows, lines;
        UNROLL for (int e = 0; e < reads; ++e) {
          const int pixel = first + pixel_of(lane, e), line = first + pixel_of(b_lane, e);
          const bool is_inside = Pixels::inside(p, t, Pixels::origin(p, t) + Pixels::row(p, t, pixel));
          windows.set(e, (pixel < Config::pixels) & is_inside, patch.buffer(slot) + 2 * Config::corner(pixel));
          lines.set(e, line < Config::pixels, results.buffer(slot) + 2 * (line * Config::result_pitch + column));
        }
        Fragment b[n];
        UNROLL for (int j = 0; j < n; ++j) b[j] = lines.fragment(32 * j);
        UNROLL for (int i = 0; i < m; ++i) {
          const Fragment a[1] = {windows.fragment(reach[i])};
          Op::multiply(sums[i], a, b);
          hold_order(sums[i]);
        }
      }
    };
    Walk::run(p, multiply, [](const Tile&) {}, patch, results);

    // The waves that shared the pixels add up their sums over the buffers, each starting at another part of the depth.
    NO_UNROLL for (int turn = 0; turn < Config::pixel_parts; ++turn) {
      const int own = u32(thread_index_afresh()) % CK_WAVE;
      const int d = share.depth_part * m * 16 + Op::sum_row(own, 0), k = share.column + Op::sum_col(own, 0);
      const int first = 4 * ((share.bundle * Config::columns + k) * Config::filter_pitch + d);
      UNROLL for (int i = 0; i < m; ++i) {
        if (u32(turn + share.pixel_part) % Config::pixel_parts != i % Config::pixel_parts) continue;
        UNROLL for (int j = 0; j < n; ++j)
          UNROLL for (int r = 0; r < Op::sums; ++r) {
            const int down = 16 * i + Op::sum_row(0, r), across = 16 * j + Op::sum_col(0, r);
            if (16 * m * Config::depth_parts > 8 * Config::chunks && d + down >= 8 * Config::chunks) continue;
            if (Config::columns % 16 && k + across >= Config::columns) continue;
            const int at = first + 4 * (across * Config::filter_pitch + down);
            if (turn) sums[i][0][j][r] += bit_cast<float>(load_shared<4>(at));
            store_shared<4>(at, bit_cast<Words<4>>(sums[i][0][j][r]));
          }
      }
      barrier();
    }
    Mover<typename Config::Filters>::template drain<float>(p, Walk::tile(p, 0), 0);
  }
};
