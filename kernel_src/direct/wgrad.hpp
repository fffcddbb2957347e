// Backward weight over a staged patch: filter(column, d) = sum over pixels of window(pixel, d) result(pixel, column).
// A block sums all its tiles in registers and stores one fp32 slice. Sums that pair two groups are dropped.
#pragma once

#include "direct/patch.hpp"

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
        f = {ldmatrix<true>(at[0] + real[0] * offset)};
      } else {
        UNROLL for (int e = 0; e < reads; ++e) f.put(e, load_shared<2>(at[e] + (real[e] ? offset : 0)).word[0]);
      }
      return f;
    }
  };

  using Sums = typename Op::Accumulators[m][1][n];

  // The waves that shared the pixels meet in a few planes of shared memory, each a matrix of columns by depth.
  static DEVICE void put_down(const Share<Config>& share, const Sums& sums, bool adds) {
    const int lane = u32(thread_index_afresh()) % CK_WAVE;
    const int d = share.depth_part * m * 16 + Op::accumulator_row(lane, 0), k = share.column + Op::accumulator_col(lane, 0);
    const int line = (u32(share.pixel_part) % Config::planes * Config::bundles + share.bundle) * Config::columns + k;
    UNROLL for (int i = 0; i < m; ++i)
      UNROLL for (int j = 0; j < n; ++j)
        UNROLL for (int r = 0; r < Op::accumulators; ++r) {
          const int down = 16 * i + Op::accumulator_row(0, r), across = 16 * j + Op::accumulator_col(0, r);
          if (16 * m * Config::depth_parts > 8 * Config::chunks && d + down >= 8 * Config::chunks) continue;
          if (Config::columns % 16 && k + across >= Config::columns) continue;
          const int at = 4 * ((line + across) * Config::sum_pitch + d + down);
          const float sum = adds ? bit_cast<float>(load_shared<4>(at)) + sums[i][0][j][r] : sums[i][0][j][r];
          store_shared<4>(at, bit_cast<Words<4>>(sum));
        }
  }

  // Adds up the planes, and stores the block's `filters` of so many `weights` to its slice, in which they are adjacent.
  static DEVICE void store_slice(const Parameters& p, const Tile& t) {
    using Slice = typename Config::Slice;
    using Run = Pack<float, Slice::vector>;
    constexpr int items = Config::filters * Config::weights / Slice::vector, rounds = ceil_div(items, CK_THREADS);
    constexpr int together = ceil_div(rounds, ceil_div(rounds, ceil_div(12, Config::planes)));
    constexpr int plane_bytes = 4 * Config::bundles * Config::columns * Config::sum_pitch;
    const int thread = thread_index_afresh();
    NO_UNROLL for (int first = thread; first < items; first += together * CK_THREADS) {
      float totals[together][Slice::vector] = {};
      UNROLL for (int i = 0; i < together; ++i)
        UNROLL for (int plane = 0; plane < Config::planes; ++plane) {
          const int weight = math::min(first + i * CK_THREADS, items - 1) * Slice::vector;
          const Run run{load_shared<Run::bytes>(plane * plane_bytes + 4 * Config::sum_at(weight))};
          UNROLL for (int e = 0; e < Slice::vector; ++e) totals[i][e] += run[e];
        }
      UNROLL for (int i = 0; i < together; ++i) {
        const u32 item = first + i * CK_THREADS, weight = item * Slice::vector;
        const index_t filter = t.batch * Config::filters + weight / Config::weights;
        const auto place = Slice::origin(p, t) + Slice::row(p, t, filter) + Slice::col(p, t, weight % Config::weights);
        if ((item < items) & (filter < Slice::rows(p, t)))
          store_global<Run::bytes>(Slice::data(p, t) + place.offset[0], Run::of([&](int e) { return totals[i][e]; }));
      }
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::teams * Config::crew(p)) return;
    grid_dependency_wait_and_launch();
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
      const u32 d = math::min((share.depth_part * m + i) * 16 + element_of(lane), last);
      reach[i] = 2 * (8 * share.bundle * Config::bundle_chunks + Config::reach(d / 8) + d % 8);
    }
    Sums sums = {};

    // Adds the products of the pixels from `first` on. If `is_full`, the tile is known to have them all.
    const auto multiply_step = [&](const Tile& t, int slot, int first, bool is_full) CK_INLINE {
      Lines windows, lines;
      UNROLL for (int e = 0; e < reads; ++e) {
        const int pixel = first + pixel_of(lane, e), line = first + pixel_of(b_lane, e);
        const bool is_inside = Pixels::inside(p, t, Pixels::origin(p, t) + Pixels::row(p, t, pixel));
        const int window = patch.buffer(slot) + 2 * Config::corner(pixel);
        windows.set(e, (is_full | (pixel < Config::pixels)) & is_inside, Config::unrolled ? opaque(window) : window);
        lines.set(e, is_full | (line < Config::pixels), results.buffer(slot) + 2 * (line * Config::result_pitch + column));
      }
      Fragment b[n];
      UNROLL for (int j = 0; j < n; ++j) b[j] = lines.fragment(32 * j);
      UNROLL for (int i = 0; i < m; ++i) {
        const Fragment a[1] = {windows.fragment(reach[i])};
        Op::multiply(sums[i], a, b);
        hold_order(sums[i]);
      }
    };
    // Unrolled, the steps keep their pixels' corners from tile to tile, and each one's reads overlap the products before.
    const auto multiply = [&](const Tile& t, int slot) CK_INLINE {
      constexpr int stride = Config::pixel_parts * step_pixels;
      const int own = share.pixel_part * step_pixels;
      if constexpr (Config::unrolled) {
        constexpr int whole = Config::pixels / stride * stride;
        constexpr bool all_have_more = Config::pixels - whole > stride - step_pixels;
        UNROLL for (int first = 0; first < whole; first += stride) multiply_step(t, slot, first + own, true);
        if (whole < Config::pixels && (all_have_more || whole + own < Config::pixels))
          multiply_step(t, slot, whole + own, false);
      } else {
        NO_UNROLL for (int first = own; first < Config::pixels; first += stride)
          multiply_step(t, slot, first, Config::pixels % step_pixels == 0);
      }
    };
    Walk::run(p, multiply, [](const Tile&) {}, patch, results);

    // Where the parts of the pixels outnumber the planes, they take turns.
    NO_UNROLL for (u32 turn = 0; turn < ceil_div(Config::pixel_parts, Config::planes); ++turn) {
      if (Config::planes == Config::pixel_parts || u32(share.pixel_part) / Config::planes == turn) put_down(share, sums, turn > 0);
      barrier();
    }
    store_slice(p, Walk::tile(p, 0));
  }
};
