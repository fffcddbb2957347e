// The portable kernel: one block computes one tile of E = epilogue(A B^T), where A, B and E are views.
// Every direction of convolution and grouped GEMM is this kernel with other views; XDL and DL differ in `Op` alone.
#pragma once

#include "loader.hpp"
#include "tile_order.hpp"

// A loop whose index is a constant from the start. Arrays in a loop that the compiler unrolls late may stay in memory.
template <int i> struct Constant { static constexpr int value = i; };
template <int count, class Body> DEVICE void repeat(Body body) {
  if constexpr (count > 0) {
    repeat<count - 1>(body);
    body(Constant<count - 1>{});
  }
}

template <class Config> struct TiledGemm {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Sum = typename Op::Sum;
  using E = typename Config::E;
  using LoaderA = Loader<Config, false>;
  using LoaderB = Loader<Config, true>;

  static constexpr int wave_rows = Config::tile_m / Config::waves_m, wave_cols = Config::tile_n / Config::waves_n;
  static constexpr int m = wave_rows / Op::rows, n = wave_cols / Op::cols;  // instructions in a wave's share
  static constexpr int fragment_k = Op::elements * Op::groups, fragments = Config::tile_k / fragment_k;
  static constexpr int buffer_bytes = LoaderA::bytes + LoaderB::bytes;
  using Sums = typename Op::Sums[m][n];

  struct Fragments { typename Op::Fragment a[m], b[n]; };

  static DEVICE int wave_row() { return wave_index() / Config::waves_n * wave_rows; }
  static DEVICE int wave_col() { return wave_index() % Config::waves_n * wave_cols; }

  static DEVICE void multiply(Sums& sums, const Fragments& f) {
    if constexpr (Config::interwave) begin_burst();
    Op::multiply(sums, f.a, f.b);
    if constexpr (Config::interwave) end_burst();
  }

  // Ends a stretch of code that AMD's compiler schedules as one, with these accesses spread among its products.
  template <int products = 0, int reads = 0, int stores = 0, int loads = 0> static DEVICE void schedule() {
#if defined(__HIP__)
    interleave<products, reads, stores, loads>();
#endif
  }

  // The one main loop. A step's operands wait in one of `prefetch` sets of registers, and reach shared memory `ahead`
  // steps early. A plain step loads, multiplies and stores in turn. An overlapped step has products to hide every
  // access behind: it reads all its fragments during the last products of the step before, and refills during its own.
  static DEVICE void accumulate(const Parameters& p, const Tile& t, index_t first_k, index_t end_k, Sums& sums) {
    constexpr int buffers = Config::buffers, prefetch = Config::prefetch, ahead = larger(buffers - 1, 1);
    const index_t steps = ceil_div(end_k - first_k, Config::tile_k);
    const LoaderA a(p, t, t.row, wave_row());
    const LoaderB b(p, t, t.col, wave_col());
    typename LoaderA::Staged staged_a[prefetch];
    typename LoaderB::Staged staged_b[prefetch];
    Fragments held_over{};
    int reading = 0, writing = (buffers - 1) * buffer_bytes;

    // If `branch_free`, steps past the end load zeros: at a branch, AMD's compiler loses count of the loads in flight.
    const auto fetch = [&](index_t step, int slot, int base) CK_INLINE {
      if (Config::branch_free || step < steps) {
        a.fetch(p, t, first_k + step * Config::tile_k, end_k, staged_a[slot % prefetch], base);
        b.fetch(p, t, first_k + step * Config::tile_k, end_k, staged_b[slot % prefetch], base + LoaderA::bytes);
      }
      commit_copies();
    };
    const auto commit = [&](index_t step, int slot, int base) CK_INLINE {
      if (Config::branch_free || step < steps) {
        a.commit(staged_a[slot % prefetch], base);
        b.commit(staged_b[slot % prefetch], base + LoaderA::bytes);
      }
    };
    const auto read = [&](Fragments& f, int k) CK_INLINE {
      UNROLL for (int i = 0; i < m; ++i) f.a[i] = a.fragment(reading, i * Op::rows, k * fragment_k);
      UNROLL for (int j = 0; j < n; ++j) f.b[j] = b.fragment(reading + LoaderA::bytes, j * Op::cols, k * fragment_k);
    };

    const auto take_step = [&](index_t step, int slot) CK_INLINE {
      const index_t next = step + ahead;
      if constexpr (buffers == prefetch) reading = slot * buffer_bytes, writing = (slot + ahead) % buffers * buffer_bytes;
      wait_copies<larger(buffers - 2, 0)>();
      barrier();
      if constexpr (Config::overlapped) {
        constexpr int products = m * n * Op::instructions, reads = (m + n) * sizeof(typename Op::Fragment) / 16;
        Fragments f[fragments];
        UNROLL for (int k = 0; k < fragments - 1; ++k) read(f[k], k);
        multiply(sums, held_over);
        schedule<products, (fragments - 1) * reads>();
        read(held_over, fragments - 1);
        if constexpr (buffers == 1) barrier();
        commit(next, slot + ahead, writing);
        fetch(next + prefetch, slot + ahead, writing);
        UNROLL for (int k = 0; k < fragments - 1; ++k) multiply(sums, f[k]);
        schedule<(fragments - 1) * products, reads, LoaderA::stores + LoaderB::stores, LoaderA::loads + LoaderB::loads>();
        if constexpr (Op::sums > 1) settle(sums);
      } else {
        fetch(next + prefetch - 1, slot + ahead + prefetch - 1, writing);
        schedule();
        // A fragment of dot products is hundreds of instructions already.
        constexpr int unrolled = Op::sums == 1 ? 1 : fragments;
        NO_UNROLL for (int first = 0; first < fragments; first += unrolled)
          UNROLL for (int k = first; k < first + unrolled; ++k) {
            Fragments f;
            read(f, k);
            multiply(sums, f);
            if constexpr (sizeof(typename Op::Fragment) > 16) schedule();  // Reading these further ahead would spill.
          }
        if constexpr (Op::sums > 1) settle(sums);
        schedule();
        if constexpr (buffers == 1) barrier();
        commit(next, slot + ahead, writing);
        schedule();
      }
      writing = reading;
      reading = reading == (buffers - 1) * buffer_bytes ? 0 : reading + buffer_bytes;
    };

    repeat<ahead + prefetch - 1 + Config::overlapped>([&](auto early) CK_INLINE {
      constexpr int step = decltype(early)::value, arrived = step - prefetch + 1;
      fetch(step, step, step * buffer_bytes);
      schedule();
      if (arrived >= 0 && arrived < ahead) commit(arrived, arrived, arrived * buffer_bytes);
    });
    // Registers cannot be indexed, so the loop makes whole rounds of the slots, and the steps that are left follow it.
    index_t round = 0;
    NO_UNROLL for (; round + prefetch <= steps; round += prefetch)
      repeat<prefetch>([&](auto slot) CK_INLINE { take_step(round + slot.value, slot.value); });
    repeat<prefetch - 1>([&](auto slot) CK_INLINE {
      if (round + slot.value < steps) take_step(round + slot.value, slot.value);
    });
    if constexpr (Config::overlapped) multiply(sums, held_over);
  }

  // CShuffle: each wave passes its sums through shared memory, `height` rows at a time, so that a lane gets adjacent
  // columns. The epilogue's inputs and the result then move as wide vectors.
  static DEVICE void store(const Parameters& p, const Tile& t, const Sums& sums) {
    constexpr int height = Config::shuffle_height, pitch = (wave_cols + Config::shuffle_padding) * 4;
    constexpr int per_row = wave_cols / E::vector, items = ceil_div(height * per_row, CK_WAVE);
    constexpr int together = items % 4 ? 1 : 4, run = smaller(E::vector, 4);
    const int lane = lane_index(), base = wave_index() * height * pitch;
    UNROLL for (int top = 0; top < wave_rows; top += height) {
      if (top == 0) barrier();
      else wave_barrier();
      UNROLL for (int i = top / Op::rows; i < ceil_div(top + height, Op::rows); ++i)
        UNROLL for (int j = 0; j < n; ++j)
          UNROLL for (int r = 0; r < Op::sums; r += Op::run) {
            // A pass may take half of an instruction's rows. Which half a sum lies in is the same for all lanes.
            if (height < Op::rows && Op::sum_row(0, r) / height != top % Op::rows / height) continue;
            const int row = i * Op::rows + Op::sum_row(lane, r) - top, col = j * Op::cols + Op::sum_col(lane, r);
            const auto pack = Pack<Sum, Op::run>::of([&](int e) { return sums[i][j][r + e]; });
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
          from[i] = valid ? int(base + r * pitch + c * 4) : -1;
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
