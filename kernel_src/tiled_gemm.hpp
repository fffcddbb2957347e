// The portable kernel: one block computes one tile of E = epilogue(A B^T), where A, B and E are views.
// Every direction of convolution and grouped GEMM is this kernel with other views; XDL and DL differ in `Op` alone.
#pragma once

#include "loader.hpp"
#include "tile_order.hpp"

template <class Config> struct TiledGemm {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Sum = typename Op::Sum;
  using E = typename Config::E;
  using LoaderA = Loader<typename Config::A, Config, Config::tile_m, Config::turn_a, Config::async_a>;
  using LoaderB = Loader<typename Config::B, Config, Config::tile_n, Config::turn_b, Config::async_b>;

  static constexpr int wave_rows = Config::tile_m / Config::waves_m, wave_cols = Config::tile_n / Config::waves_n;
  static constexpr int m = wave_rows / Op::rows, n = wave_cols / Op::cols;  // instructions in a wave's share
  static constexpr int fragment_k = Op::elements * Op::groups, fragments = Config::tile_k / fragment_k;
  static constexpr int buffer_bytes = LoaderA::bytes + LoaderB::bytes;
  using Sums = typename Op::Sums[m][n];

  struct Fragments { typename Op::Fragment a[m], b[n]; };

  static DEVICE int wave_row() { return wave_index() / Config::waves_n * wave_rows; }
  static DEVICE int wave_col() { return wave_index() % Config::waves_n * wave_cols; }

  static DEVICE void read(Fragments& f, int base, int k) {
    UNROLL for (int i = 0; i < m; ++i) f.a[i] = LoaderA::template fragment<Op, false>(base, wave_row() + i * Op::rows, k);
    UNROLL for (int j = 0; j < n; ++j)
      f.b[j] = LoaderB::template fragment<Op, true>(base + LoaderA::bytes, wave_col() + j * Op::cols, k);
  }

  static DEVICE void multiply(Sums& sums, const Fragments& f) {
    if constexpr (Config::interwave) begin_burst();
    Op::multiply(sums, f.a, f.b);
    if constexpr (Config::interwave) end_burst();
  }

  // The one main loop. A step's operands reach shared memory `ahead` steps early, after `prefetch` steps in flight.
  // With `read_early`, a step's fragments all go to registers first, so that its one buffer refills during the products.
  static DEVICE void accumulate(const Parameters& p, const Tile& t, index_t first_k, index_t end_k, Sums& sums) {
    constexpr int buffers = Config::buffers, prefetch = Config::prefetch, ahead = larger(buffers - 1, 1);
    const index_t steps = ceil_div(end_k - first_k, Config::tile_k);
    const LoaderA a(p, t, t.row);
    const LoaderB b(p, t, t.col);
    typename LoaderA::Staged staged_a[prefetch];
    typename LoaderB::Staged staged_b[prefetch];

    // Where the compiler schedules, steps past the end load zeros: a branch would keep it from mixing loads and products.
    const auto fetch = [&](index_t step, int slot, int base) {
      if (Config::branch_free || step < steps) {
        constexpr bool check_k = Config::branch_free || Config::ragged_k;
        a.template fetch<check_k>(p, t, first_k + step * Config::tile_k, end_k, staged_a[slot % prefetch], base);
        b.template fetch<check_k>(p, t, first_k + step * Config::tile_k, end_k, staged_b[slot % prefetch], base + LoaderA::bytes);
      }
      commit_copies();
    };
    const auto commit = [&](index_t step, int slot, int base) {
      if (Config::branch_free || step < steps) {
        a.commit(staged_a[slot % prefetch], base);
        b.commit(staged_b[slot % prefetch], base + LoaderA::bytes);
      }
    };

    UNROLL for (int step = 0; step < ahead + prefetch - 1; ++step) {
      fetch(step, step, step * buffer_bytes);
      if (step >= prefetch - 1) commit(step - prefetch + 1, step - prefetch + 1, (step - prefetch + 1) * buffer_bytes);
    }
    int reading = 0, writing = (buffers - 1) * buffer_bytes;
    NO_UNROLL for (index_t round = 0; round < steps; round += prefetch) {
      UNROLL for (int slot = 0; slot < prefetch; ++slot) {
        const index_t next = round + slot + ahead;
        if (slot > 0 && round + slot >= steps) break;
        wait_copies<larger(buffers - 2, 0)>();
        barrier();
        if constexpr (Config::read_early) {
          Fragments f[fragments];
          UNROLL for (int k = 0; k < fragments; ++k) read(f[k], reading, k * fragment_k);
          barrier();
          fetch(next + prefetch - 1, slot + ahead + prefetch - 1, writing);
          commit(next, slot + ahead, writing);
          UNROLL for (int k = 0; k < fragments; ++k) multiply(sums, f[k]);
        } else {
          fetch(next + prefetch - 1, slot + ahead + prefetch - 1, writing);
          // A fragment of dot products is hundreds of instructions already.
          constexpr int unrolled = Op::sums == 1 ? 1 : fragments;
          NO_UNROLL for (int first = 0; first < fragments; first += unrolled)
            UNROLL for (int k = first; k < first + unrolled; ++k) {
              Fragments f;
              read(f, reading, k * fragment_k);
              multiply(sums, f);
            }
          if constexpr (buffers == 1) barrier();
          commit(next, slot + ahead, writing);
        }
        if constexpr (Config::interleaved)
          interleave<m * n * fragments * Op::instructions, LoaderA::loads + LoaderB::loads, LoaderA::stores + LoaderB::stores>();
        writing = reading;
        reading = reading == (buffers - 1) * buffer_bytes ? 0 : reading + buffer_bytes;
      }
    }
  }

  // CShuffle: each wave passes its sums through shared memory, `shuffle_rows` at a time, so that a lane gets adjacent
  // columns. The epilogue's inputs and the result then move as wide vectors.
  static DEVICE void store(const Parameters& p, const Tile& t, const Sums& sums) {
    constexpr int height = Config::shuffle_rows, pitch = (wave_cols + Config::shuffle_padding) * 4;
    constexpr int per_row = wave_cols / E::vector, items = ceil_div(height * per_row, CK_WAVE);
    constexpr int together = items % 4 ? 1 : 4, run = smaller(E::vector, 4);
    const int lane = lane_index(), base = wave_index() * height * pitch;
    UNROLL for (int top = 0; top < wave_rows; top += height) {
      if (top == 0) barrier();
      else wave_barrier();
      UNROLL for (int i = 0; i < height / Op::rows; ++i)
        UNROLL for (int j = 0; j < n; ++j)
          UNROLL for (int r = 0; r < Op::sums; r += Op::run) {
            const int row = i * Op::rows + Op::sum_row(lane, r), col = j * Op::cols + Op::sum_col(lane, r);
            const auto pack = Pack<Sum, Op::run>::of([&](int e) { return sums[top / Op::rows + i][j][r + e]; });
            store_shared<4 * Op::run>(base + row * pitch + col * 4, pack);
          }
      wave_barrier();

      // All of a batch's inputs are loaded before any of its stores, which could alias them.
      NO_UNROLL for (int first = 0; first < items; first += together) {
        typename E::Place place[together];
        typename E::Inputs inputs[together];
        int from[together];
        UNROLL for (int i = 0; i < together; ++i) {
          const u32 item = (first + i) * CK_WAVE + lane, r = item / per_row, c = item % per_row * E::vector;
          const index_t row = t.row + wave_row() + top + r, col = t.col + wave_col() + c;
          place[i] = E::origin(p, t) + E::row(p, t, row) + E::col(p, t, col);
          const bool valid = r < height && row < E::rows(p, t) && col < E::cols(p, t) && E::inside(p, t, place[i]);
          from[i] = valid ? base + r * pitch + c * 4 : -1;
          if (valid && !t.blank) inputs[i] = E::read(p, t, place[i]);
        }
        UNROLL for (int i = 0; i < together; ++i) {
          if (from[i] < 0) continue;
          Pack<Sum, E::vector> values;
          UNROLL for (int e = 0; e < E::vector; e += run) values.put(e, Pack<Sum, run>{load_shared<4 * run>(from[i] + 4 * e)});
          store_result<E>(p, t, place[i], inputs[i], values);
        }
      }
    }
  }

  static DEVICE void run(const Parameters& p) {
    using Shape = typename Config::Shape;
    if (block_index() >= Shape::blocks(p)) return;
    await_inputs();
    Tile t{};
    if (!Config::Order::template locate<Shape>(p, gather_by_die<Config::dies>(block_index(), Shape::blocks(p)), t)) return;
    if constexpr (Config::transposed) {
      const index_t row = t.row;
      t.row = t.col;
      t.col = row;
    }
    t.derive(p);

    const index_t depth = t.blank ? 0 : Config::A::cols(p, t);
    index_t first_k = 0, end_k = depth;
    if constexpr (Shape::sliced) {
      const index_t share = ceil_div(ceil_div(depth, Config::tile_k), Shape::slices(p)) * Config::tile_k;
      first_k = index_t(smaller(i64(t.slice) * share, i64(depth)));
      end_k = first_k + smaller(share, depth - first_k);
    }
    Sums sums = {};
    if (first_k < end_k) accumulate(p, t, first_k, end_k, sums);
    store(p, t, sums);
  }
};
