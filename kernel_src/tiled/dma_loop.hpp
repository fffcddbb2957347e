// The tiled kernel's main loop on gfx950, whose global loads go straight to the LDS (LDS DMA).
//
// A k-tile is multiplied in steps, each with one set of fragments. Meanwhile the stages of the k-tile before are
// refilled: B's in the first half of the steps, and A's in the second. A has three stages, and B two or three.
// Each half also works out the addresses of the other half's loads, so that no load waits for arithmetic.
#pragma once

#include "arch/gfx950.hpp"
#include "tiled/gemm.hpp"

// One operand's loader, with its ring of stages and the loads that it will start next.
template <class Config, bool is_b, int stages, int stage_bytes, int offset_in_stage> struct DmaOperand {
  using Loader = ::Loader<Config, is_b>;
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using View = typename Loader::View;
  using Coord = typename View::Coord;
  static constexpr int lead = stages - 1, loads = Loader::loads, reads = Loader::reads;  // Loads run `lead` k-tiles ahead.

  // Tests of bounds are shared where they can be. If each k-tile lies within one of the filter's `masked_taps`, a row is
  // tested for all of them before the loop. If the rows of `loads_per_tap` adjacent loads do, those share one test.
  static constexpr int masked_taps = is_b ? Config::masked_taps_b : Config::masked_taps_a;
  static constexpr int loads_per_tap = is_b ? Config::loads_per_tap_b : Config::loads_per_tap_a;

  Loader loader;
  Coord taps[Loader::k_count];
  u32 tap_bit, inside_taps[Loader::row_count] = {};
  DmaLoads<typename View::Element, View::under_2gb, loads> next;
  int read_stage = 0, step = -stage_bytes;  // as a byte offset, and how far the latest turn moved it
  // Where the wave's first load goes: in the first stage, and in the one that is being refilled.
  int first_write, write_offset;
  // The swizzle puts each read of a k-tile at a constant distance from one of these. Those that none needs take no register.
  int read_offsets[8];

  DEVICE DmaOperand(const Parameters& p, const Tile& t, index_t first_row, int wave_row)
      : loader(p, t, first_row, wave_row), next(loader.reader.data) {
    UNROLL for (int i = 0; i < Loader::row_count; ++i) {
      Coord& row = loader.row_coords[i];
      UNROLL for (int tap = 0; tap < masked_taps; ++tap)
        inside_taps[i] |= u32(View::inside(p, t, row + View::col(p, t, tap * View::inner_cols))) << tap;
      if constexpr (masked_taps > 0) pin(inside_taps[i]);
      if constexpr (loads_per_tap > 0) {
        UNROLL for (int axis = 0; axis < int(sizeof(row.at) / sizeof(uindex_t)); ++axis)
          row.at[axis] = wave_uniform(loader.row_coords[i - i % loads_per_tap].at[axis]);
      }
    }
    first_write = to_scalar(offset_in_stage + int(loader.write_offset));
    write_offset = first_write + lead * stage_bytes;
    UNROLL for (int chunk = 0; chunk < 8; ++chunk) read_offsets[chunk] = offset_in_stage + (loader.read_offset ^ chunk * 16);
  }

  // Addresses are worked out in two parts: the divisions of K into taps, and then each load's sum and bounds.
  DEVICE void divide_k(const Parameters& p, const Tile& t, index_t first_k) {
    UNROLL for (int j = 0; j < Loader::k_count; ++j) {
      taps[j] = View::col(p, t, first_k + (Loader::uniform_k_tiles ? 0 : loader.k_of(j)));
      if constexpr (Loader::uniform_k_tiles) taps[j].offset[0] = wave_uniform(taps[j].offset[0]);
    }
    if constexpr (masked_taps > 0) tap_bit = 1u << divide(first_k, View::inner_cols) % 32u;
  }
  // A k-tile past the end loads zeros, so that the count of loads in flight is always the same.
  DEVICE void aim(const Parameters& p, const Tile& t, index_t k_left) {
    next.begin(Config::has_k_residue || k_left > 0);
    UNROLL for (int load = 0; load < loads; ++load) {
      const int i = load % Loader::row_count, j = load / Loader::row_count;
      const Coord coord = loader.row_coords[i] + View::run(p, t, Loader::uniform_k_tiles ? loader.k_of(j) : 0) + taps[j];
      const bool is_inside = masked_taps > 0 ? inside_taps[i] & tap_bit : View::inside(p, t, coord);
      next.aim(load, View::mapped(p, t, coord).offset[0], (!Config::has_k_residue || loader.k_of(j) < k_left) & is_inside);
    }
  }
  DEVICE void start(int load, int first) {
    const int i = load % Loader::row_count, j = load / Loader::row_count;
    next.start(load, first + Loader::offset_of(i * (Loader::k_major ? Loader::thread_lines : Loader::vector_stride), j * Loader::thread_lines));
  }

  DEVICE auto fragment(int row, int k) const {
    return Loader::read_fragment([&](int e) CK_INLINE {
      const int distance = Loader::offset_of(row, k + e);
      return read_offsets[distance % 128 / 16] + distance / 128 * 128;
    });
  }

  DEVICE void turn() {
    if constexpr (stages == 2) {  // The two stages change places.
      step = -step;
      write_offset -= step;
    } else {
      step = read_stage == lead * stage_bytes ? -lead * stage_bytes : stage_bytes;
      write_offset = first_write + read_stage;
      read_stage += step;
    }
    UNROLL for (int& offset : read_offsets) offset += step;
  }
};

template <class Config, class Gemm> struct DmaLoop {
  using Op = typename Config::Op;
  using Accumulators = typename Gemm::Accumulators;
  using Fragments = typename Gemm::Fragments;
  using A = DmaOperand<Config, false, 3, Gemm::stage_bytes, 0>;
  using B = DmaOperand<Config, true, Config::stages, Gemm::stage_bytes, Gemm::LoaderA::bytes>;
  static constexpr int m = Gemm::m, n = Gemm::n, tile_k = Config::tile_k, steps = Gemm::fragments, half = steps / 2;
  // In the largest tile a quarter of the atoms are multiplied within their own step, which saves fragments' registers.
  static constexpr int atoms = m * n, prompt_atoms = atoms >= 32 ? atoms / 4 : 0;

  const typename Config::Parameters& p;
  const typename Config::Tile& t;
  const index_t end_k;
  A a;
  B b;

  DEVICE DmaLoop(const typename Config::Parameters& p, const typename Config::Tile& t, index_t end_k)
      : p(p), t(t), end_k(to_scalar(end_k)), a(p, t, t.row, Gemm::wave_row()), b(p, t, t.col, Gemm::wave_col()) {}

  template <class Operand> DEVICE void fill_stage(Operand& operand, index_t first_k, int stage) {
    operand.divide_k(p, t, first_k + stage * tile_k);
    operand.aim(p, t, end_k - first_k - stage * tile_k);
    UNROLL for (int load = 0; load < Operand::loads; ++load) operand.start(load, operand.first_write + stage * Gemm::stage_bytes);
  }

  // Waits for all loads but those of later k-tiles. After the barrier, the other waves' have come too.
  static DEVICE void await_k_tile() {
    wait_for_dma<A::loads + (B::lead - 1) * B::loads>();
    barrier();
  }

  // B's fragments come first, since the first MMAs need them all.
  DEVICE void read(Fragments& f, int step) const {
    UNROLL for (int j = 0; j < n; ++j) f.b[j] = b.fragment(j * Op::cols, step * Gemm::fragment_k);
    UNROLL for (int i = 0; i < m; ++i) f.a[i] = a.fragment(i * Op::rows, step * Gemm::fragment_k);
  }

  // A step's loads are cut into `parts`, and this starts one of those.
  DEVICE void start_loads(int step, int part, int parts) {
    const int loads = step < half ? B::loads : A::loads, first = step % half * parts + part;
    UNROLL for (int load = first * loads / (half * parts); load < (first + 1) * loads / (half * parts); ++load) {
      if (step < half) b.start(load, b.write_offset);
      else a.start(load, a.write_offset);
    }
  }
  DEVICE void work_out_addresses(index_t k, int step) {
    if (step == 0) a.aim(p, t, end_k - k - A::lead * tile_k);
    if (step == half - 1) b.divide_k(p, t, k + (B::lead + 1) * tile_k);
    if (step == half) b.aim(p, t, end_k - k - (B::lead + 1) * tile_k);
    if (step == steps - 1) a.divide_k(p, t, k + (A::lead + 1) * tile_k);
  }
  DEVICE void pin_addresses(int step) {
    if (step == 0) a.next.pin();
    if (step == half) b.next.pin();
  }

  DEVICE void turn(index_t& k) {
    if constexpr (A::lead == B::lead) b.read_stage = a.read_stage;  // One count then serves both.
    a.turn();
    b.turn();
    k += tile_k;
  }
  DEVICE void pin_turn(index_t& k) {
    pin_scalar(k);
    pin_scalar(a.write_offset);
    pin_scalar(b.write_offset);
    pin_scalar(a.read_stage);
    if constexpr (A::lead != B::lead) pin_scalar(b.step);
  }

  static DEVICE void multiply_atom(Accumulators& acc, const Fragments& f, int i) { Op::multiply(acc[i / n][i % n], f.a[i / n], f.b[i % n]); }

  // Intrawave: all that a step does goes between MMAs. Those are the ones of the step before, whose fragments are `last`,
  // and then its own first few. The compiler spreads only independent instructions well, so the step has three regions:
  // the loads, the reads with the arithmetic of addresses, and the turn of the stages.
  template <int step> DEVICE void interleaved_step(index_t& k, const Fragments& last, Fragments& own, Accumulators& acc) {
    constexpr bool is_first = step == 0, is_last = step == steps - 1;
    constexpr int slots = Op::rows == 16 ? 3 : 7;  // An MMA lasts as long as it takes to issue so many other instructions.
    constexpr int parts = math::max(math::min((step < half ? B::loads : A::loads) / half, atoms / 4), 1);
    constexpr int first_read = math::min(is_first + parts, atoms);
    constexpr int first_turn = is_last ? math::max(atoms - math::min(ceil_div(atoms, 4), 6), first_read) : atoms;
    const auto multiply = [&](int first, int end) CK_INLINE {
      UNROLL for (int i = first + prompt_atoms; i < math::min(end, atoms) + prompt_atoms; ++i)
        multiply_atom(acc, i < atoms ? last : own, i % atoms);
    };

    if constexpr (is_first) {
      multiply(0, 1);
      Gemm::end_region();
      await_k_tile();
    }
    UNROLL for (int part = 0; part < parts; ++part) {
      Gemm::end_region();
      multiply(is_first + part, is_first + part + 1);
      Gemm::end_region();
      start_loads(step, part, parts);
    }
    Gemm::end_region();

    read(own, step);
    multiply(first_read, first_turn);
    work_out_addresses(k, step);
    fill_issue_slots<(first_turn - first_read) * Op::instructions, m * A::reads + n * B::reads, slots>();
    pin_addresses(step);

    if constexpr (is_last) {
      Gemm::end_region();
      multiply(first_turn, atoms);
      turn(k);
      fill_issue_slots<(atoms - first_turn) * Op::instructions, 0, slots>();
      pin_turn(k);
    }
    wait_for_lds_reads();
    Gemm::end_region();
  }

  // Ping-pong, the interwave form: the two waves of a SIMD take turns. One reads and loads while the other multiplies,
  // and they change over at each barrier.
  template <int step> DEVICE void ping_pong_step(index_t& k, Accumulators& acc) {
    Fragments f;
    read(f, step);
    start_loads(step, 0, 1);
    work_out_addresses(k, step);
    pin_addresses(step);
    if constexpr (step == steps - 1) {
      turn(k);
      pin_turn(k);
    }
    wait_for_lds_reads();
    Gemm::end_region();
    if constexpr (step == steps - 1) await_k_tile();
    else barrier();
    Gemm::multiply(acc, f);
    barrier();
    Gemm::end_region();
  }

  DEVICE void run(index_t first_k, Accumulators& acc) {
    index_t k = to_scalar(first_k);
    // The loads start in the order in which the loop would have started them.
    if constexpr (B::lead == 2) fill_stage(b, k, 0);
    fill_stage(a, k, 0);
    fill_stage(b, k, B::lead - 1);
    fill_stage(a, k, 1);
    b.divide_k(p, t, k + B::lead * tile_k);
    b.aim(p, t, end_k - k - B::lead * tile_k);
    a.divide_k(p, t, k + A::lead * tile_k);
    if constexpr (Config::interwave) {
      // Waves are dealt to the four SIMDs in turn, and the second on each runs one barrier behind the first.
      const bool is_behind = wave_index() >= 4;
      await_k_tile();
      if (is_behind) barrier();
      NO_UNROLL while (k < end_k) static_for<steps>([&](auto step) CK_INLINE { ping_pong_step<step.value>(k, acc); });
      if (!is_behind) barrier();
    } else {
      Fragments f[2] = {};
      NO_UNROLL while (k < end_k)
        static_for<steps>([&](auto step) CK_INLINE { interleaved_step<step.value>(k, f[1 - step.value % 2], f[step.value % 2], acc); });
      UNROLL for (int i = prompt_atoms; i < atoms; ++i) multiply_atom(acc, f[1], i);
    }
    wait_for_dma<0>();  // The shuffle reuses the stages.
  }
};
