// The tiled kernel's main loop on NVIDIA, where cp.async copies both operands to a ring of stages.
//
// A k-tile is multiplied in steps, each of which reads the fragments of the next. The barrier comes before a k-tile's
// last step, so that the MMAs do not stop for it. The other steps share out the copies of the k-tile `lead` further on.
#pragma once

#include "tiled/gemm.hpp"

template <class Config, class Gemm> struct MultistageLoop {
  using Parameters = typename Config::Parameters;
  using Op = typename Config::Op;
  using Accumulators = typename Gemm::Accumulators;
  using Item = typename Gemm::Item;
  using LoaderA = typename Gemm::LoaderA;
  using LoaderB = typename Gemm::LoaderB;
  static constexpr int tile_k = Config::tile_k, lead = Config::stages - 1, stage_bytes = Gemm::stage_bytes, steps = Gemm::fragments;
  static_assert(steps % 2 == 0, "the steps take turns with two sets of fragments");

  const Parameters& p;
  const Item item;
  const LoaderA a;
  const LoaderB b;
  typename Gemm::Fragments fragments[2];
  // As byte offsets. The first stage is filled last, since a persistent block shuffles its previous tile through it.
  int read_stage = stage_bytes, write_stage = 0;

  DEVICE MultistageLoop(const Parameters& p, const Item& item)
      : p(p), item(item), a(p, item.t, item.t.row, Gemm::wave_row()), b(p, item.t, item.t.col, Gemm::wave_col()) {}

  // Starts one of so many parts of the copies of the k-tile at `k`. B's go backwards, which evens out the parts.
  DEVICE void copy(index_t k, int stage, int part = 0, int parts = 1) const {
    typename LoaderA::Registers unused_a;
    typename LoaderB::Registers unused_b;
    a.load(p, item.t, k, item.end_k, unused_a, stage, part, parts);
    b.load(p, item.t, k, item.end_k, unused_b, stage + LoaderA::bytes, parts - 1 - part, parts);
  }

  DEVICE void read(int step) {
    auto& f = fragments[step % 2];
    UNROLL for (int j = 0; j < Gemm::n; ++j) f.b[j] = b.fragment(read_stage + LoaderA::bytes, j * Op::cols, step * Gemm::fragment_k);
    UNROLL for (int i = 0; i < Gemm::m; ++i) f.a[i] = a.fragment(read_stage, i * Op::rows, step * Gemm::fragment_k);
  }

  static DEVICE void await_k_tile() {
    cp_async_wait_group<lead - 1>();
    barrier();
  }

  // The last `lead` k-tiles have no later one to copy.
  template <bool copies> DEVICE void multiply_k_tile(index_t k, Accumulators& acc) {
    const bool is_last = !copies && k + tile_k >= item.end_k;
    static_for<steps - 1>([&](auto step) CK_INLINE {
      read(step.value + 1);
      if constexpr (copies) copy(k + lead * tile_k, write_stage, step.value, steps - 1);
      Gemm::multiply(acc, fragments[step.value % 2]);
    });
    cp_async_commit_group();
    write_stage = read_stage;
    read_stage = read_stage == lead * stage_bytes ? 0 : read_stage + stage_bytes;
    if (!is_last) {
      await_k_tile();
      read(0);
    }
    Gemm::multiply(acc, fragments[1]);
  }

  template <class Meanwhile> DEVICE void run(Accumulators& acc, Meanwhile meanwhile) {
    index_t k = item.first_k;
    NO_UNROLL for (int i = 0; i < lead; ++i) {
      if (k + i * tile_k < item.end_k) copy(k + i * tile_k, (i + 1) * stage_bytes);
      cp_async_commit_group();
    }
    meanwhile();
    await_k_tile();
    if (k < item.end_k) read(0);
    NO_UNROLL for (; k + lead * tile_k < item.end_k; k += tile_k) multiply_k_tile<true>(k, acc);
    NO_UNROLL for (; k < item.end_k; k += tile_k) multiply_k_tile<false>(k, acc);
    if constexpr (Config::overlaps_tiles) barrier();  // The next item's copies overwrite the last k-tiles.
  }
};
