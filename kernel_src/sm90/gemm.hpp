// Hopper's GEMM, E = epilogue(A B^T): a persistent, warp-specialised kernel on TMA and wgmma. Every direction of
// convolution, as an implicit GEMM, and grouped GEMM are this kernel with other tensor maps.
//
//   warps 0 and 1      the producers of A and B   global memory --TMA--> stages in shared memory
//   warpgroups 1 to 3  the consumers              stages --wgmma--> accumulators --sm90/epilogue.hpp--> global memory
//
// Consumers follow one of two schedules. Cooperative ones split each tile among them. In ping-pong two consumers take
// alternate tiles, so that the epilogue of one runs behind the MMAs of the other.
//
// Each operand has a pipeline of its own, because their stages need not last equally long:
//   halo      A stage holds a patch of the image with its border. It serves one k-tile for each tap of the filter, and
//             a tap only moves the start address in the wgmma descriptor.
//   resident  The stages hold all k-tiles of the weights. They are loaded once, and serve every tile of the block.
//
// An operand that TMA cannot address comes by cp.async (sm90/cp_async.hpp), and an expert layer may have block scales
// (sm90/block_scales.hpp).
// An operand that has to be transposed or converted reaches wgmma through registers (sm90/fragments.hpp).
//
// With open sizes a launch may narrow its tiles along N, so that they fill its last wave. The main loop then exists once
// for each width from `wgmma_n` down to `min_wgmma_n`, and the epilogue leaves out the boxes past the width.
//
// ckbuilder/families/sm90/plan.py generates `Config` and explains its members. M and N are wgmma's throughout: under
// `swap_ab` they are the problem's N and M.
#pragma once

#include "sm90/block_scales.hpp"
#include "sm90/cp_async.hpp"
#include "sm90/epilogue.hpp"
#include "sm90/fragments.hpp"
#include "sm90/tile_scheduler.hpp"

// One warp's position in an operand's circular buffer of stages. Each stage has two mbarriers: `full` completes when
// TMA has delivered its bytes, and `empty` when every consumer warp that reads the stage has released it.
template <class Operand> struct Pipeline {
  static constexpr int no_stage = -1;

  int stage = 0;
  u32 parity = 0;  // of the mbarriers' phase, which flips with each pass through the stages

  static DEVICE Mbarrier full(int stage) { return {shared_address(Operand::barrier_offset + 16 * stage)}; }
  static DEVICE Mbarrier empty(int stage) { return {shared_address(Operand::barrier_offset + 16 * stage + 8)}; }
  DEVICE int offset() const { return Operand::smem_offset + stage * Operand::stage_bytes; }
  DEVICE u32 address() const { return shared_address(offset()); }

  // Under multicast a producer also writes the other block's stage, so it waits for the consumers of both blocks.
  static DEVICE void init_barriers(int consumer_warps) {
    for (int stage = lane_index(); stage < Operand::stages; stage += 32) {
      full(stage).init(Operand::by_cp_async ? warpgroup_threads : 1);
      empty(stage).init(consumer_warps * Operand::multicast_blocks);
    }
  }

  // A resident operand keeps its parity, so every later wait finds the first phase complete.
  DEVICE void advance() {
    if (++stage < Operand::stages) return;
    stage = 0;
    parity ^= !Operand::resident;
  }

  // Passes over the stages of a tile that the other ping-pong consumer takes.
  DEVICE void skip(u32 k_tiles) {
    const u32 position = stage + k_tiles / Operand::k_tiles_per_stage;
    stage = position % Operand::stages;
    if (!Operand::resident) parity ^= position / Operand::stages % 2;
  }

  // Ends a consumer's k-tile. Returns the stage if that was the last k-tile that it serves, and else `no_stage`.
  DEVICE int finish_k_tile(int tap) {
    if (Operand::k_tiles_per_stage > 1 && tap + 1 < Operand::k_tiles_per_stage) return no_stage;
    const int finished = stage;
    advance();
    return finished;
  }

  // Gives a stage back to its producer. Under multicast lane r tells the producer in the cluster's block r.
  static DEVICE void release(int stage) {
    if (Operand::resident || stage < 0) return;
    if constexpr (Operand::multicast_blocks == 1) {
      if (lane_index() == 0) empty(stage).arrive();
    } else {
      if (lane_index() < Operand::multicast_blocks) empty(stage).arrive_in_block(lane_index());
    }
  }

  // The wgmma descriptor of a consumer's part of the current stage. In a halo patch, tap (y, x) of the filter reads
  // the same pixels y * tap_y_bytes + x * tap_x_bytes further on.
  DEVICE u64 descriptor(u32 tap, int part) const {
    const u32 tap_y = tap / Operand::taps_x, tap_x = tap % Operand::taps_x;
    const u32 tap_offset = Operand::k_tiles_per_stage > 1 ? tap_y * Operand::tap_y_bytes + tap_x * Operand::tap_x_bytes : 0;
    const u32 start = address() + tap_offset + part * Operand::consumer_bytes;
    return matrix_descriptor(start, Operand::leading_bytes, Operand::stride_bytes, Operand::swizzle_bytes);
  }

  // One wgmma takes 32 bytes of K, called a k-step. This is how far k-step k lies from the start of its k-tile.
  static constexpr int k_step_offset(int k) {
    return k / Operand::k_steps_per_panel * Operand::k_panel_bytes + k % Operand::k_steps_per_panel * 32;
  }
};

template <class Config> struct Sm90Gemm {
  using Parameters = typename Config::Parameters;
  using TileGrid = typename Config::TileGrid;
  using A = typename Config::A;
  using B = typename Config::B;
  using Scales = conditional_t<Config::block_scales, Sm90BlockScales<Config>, Unscaled>;

  static constexpr int consumers_per_tile = Config::consumers_m * Config::consumers_n;
  static constexpr bool narrows = Config::min_wgmma_n < Config::wgmma_n;
  static constexpr int k_steps = Config::tile_k_bytes / 32;
  static constexpr int halo_taps = math::max(A::k_tiles_per_stage, B::k_tiles_per_stage);

  // An atom is the 64 x wgmma_n result of one instruction. A consumer has `m_atoms` of them, one below the other.
  using Accumulator = typename Config::Accumulator;
  using Atom = Accumulator[Config::wgmma_n / 2];
  using Accumulators = Atom[Config::m_atoms];
  using ReaderA = conditional_t<Config::widens_a, WideningReader<A>, TransposingReader<A>>;

  struct Tile : Config::Tile {
    index_t first_k_tile, k_tiles;
  };

  // In ping-pong it completes when the other consumer has issued all MMAs of its tile.
  static DEVICE Mbarrier order_barrier(int consumer) { return {shared_address(Config::order_barrier_offset + 8 * consumer)}; }

  // Calls work(tile, number) for each tile of this block, numbered from 0. Producers and consumers all run this loop,
  // and so agree on the tiles without communicating.
  template <class Work> static DEVICE void for_each_tile(const Parameters& p, Work work) {
    PersistentScheduler<typename Config::Scheduler, TileGrid> scheduler;
    u32 number = 0;
    NO_UNROLL for (u32 index = blockIdx.x / Config::cluster_size;; index += gridDim.x / Config::cluster_size) {
      Tile t{};
      if (!scheduler.locate(p, index, t)) return;
      if constexpr (Config::swap_ab) t.transpose();

      // A cluster gets two adjacent tiles, which have the multicast operand in common.
      if constexpr (B::multicast_blocks > 1) t.row += cluster_rank() * Config::tile_m;
      if constexpr (A::multicast_blocks > 1) t.col += cluster_rank() * Config::tile_n;

      if constexpr (narrows) t.col = t.col / Config::tile_n * Config::launch_tile_n(p);

      // Strided backward data is a GEMM for each phase of the stride. Their K differ, so a block may take them all.
      t.batch *= Config::stride_phases;
      NO_UNROLL for (int phase = 0; phase < Config::stride_phases; ++phase, ++t.batch) {
        t.derive(p);

        // The k-tiles that would read nothing but padding are left out.
        t.first_k_tile = math::max(Config::first_useful_k_tile(p, t), index_t(0));
        const index_t end_k_tile = math::min(Config::end_useful_k_tile(p, t), Config::k_tiles(p, t));
        t.k_tiles = t.zero_fill ? 0 : math::max(end_k_tile - t.first_k_tile, index_t(0));

        // Under split-K each split takes the same whole number of halo patches, so the last ones may get less or nothing.
        if constexpr (TileGrid::is_split) {
          const index_t per_split = ceil_div(t.k_tiles / halo_taps, TileGrid::splits(p)) * halo_taps;
          const index_t skipped = math::min(t.split * per_split, t.k_tiles);
          t.first_k_tile += skipped;
          t.k_tiles = math::min(per_split, t.k_tiles - skipped);
        }
        work(t, number++);
      }
    }
  }

  template <class Operand> static DEVICE void load_stage(const Parameters& p, const Tile& t, index_t k_tile, Pipeline<Operand>& pipeline) {
    // This waits for the release of the previous pass, and so returns at once in the first.
    pipeline.empty(pipeline.stage).wait(pipeline.parity ^ 1);
    if (elect_one()) {
      pipeline.full(pipeline.stage).arrive_and_expect_tx(Operand::transaction_bytes(p));
      Operand::load(p, t, k_tile, pipeline.address(), pipeline.full(pipeline.stage).address);
    }
    pipeline.advance();
  }

  template <class Operand> static DEVICE void producer(const Parameters& p) {
    Pipeline<Operand> pipeline;
    for_each_tile(p, [&](const Tile& t, u32 number) {
      if (Operand::resident && number > 0) return;
      NO_UNROLL for (index_t k_tile = t.first_k_tile; k_tile < t.first_k_tile + t.k_tiles; k_tile += Operand::k_tiles_per_stage)
        load_stage(p, t, k_tile, pipeline);
    });
  }

  // As with FlashAttention-3's paged keys, the mbarrier alone orders the copies before the wgmmas, with no proxy fence.
  template <class Operand>
  static DEVICE void copy_stage(const Parameters& p, const Tile& t, index_t k_tile, const CpAsyncLoader<Config, Operand>& loader,
                                Pipeline<Operand>& pipeline) {
    pipeline.empty(pipeline.stage).wait(pipeline.parity ^ 1);
    loader.load(p, t, k_tile, pipeline.offset());
    pipeline.full(pipeline.stage).arrive_after_cp_async();
    pipeline.advance();
  }

  // All four warps copy one operand. They copy the other too, or else the first warp starts its TMA loads.
  template <class Copied, class Other> static DEVICE void cp_async_producer(const Parameters& p, int warp) {
    Pipeline<Copied> copied;
    Pipeline<Other> other;
    for_each_tile(p, [&](const Tile& t, u32 number) {
      if (t.k_tiles == 0) return;
      CpAsyncLoader<Config, Copied> loader(p, t);
      NO_UNROLL for (index_t k_tile = t.first_k_tile; k_tile < t.first_k_tile + t.k_tiles; ++k_tile) {
        loader.prepare(p, t, k_tile);
        if constexpr (Other::by_cp_async) copy_stage(p, t, k_tile, {p, t}, other);
        else if (warp == 0 && !(Other::resident && number > 0)) load_stage(p, t, k_tile, other);
        copy_stage(p, t, k_tile, loader, copied);
      }
    });
    // A thread must not exit before its copies have landed.
    cp_async_commit_group();
    cp_async_wait_group<0>();
  }

  // Issues the wgmma of atom m for k-step k, on the atom's first n columns. Unless it `accumulates`, it overwrites them.
  template <int n> static DEVICE void mma(Atom& atom, u64 descriptor_a, u64 descriptor_b, int m, int k, bool accumulates) {
    Config::wgmma(Constant<n>{}, atom, advance_descriptor(descriptor_a, Pipeline<A>::k_step_offset(k) + m * A::m_atom_bytes),
                  advance_descriptor(descriptor_b, Pipeline<B>::k_step_offset(k)), accumulates);
  }

  // Promotion: fp8's wgmma accumulates with only 13 bits of fraction. So each k-tile gets accumulators of its own,
  // which the CUDA cores then add in fp32. The other consumer's MMAs run meanwhile.
  static DEVICE void mma_and_promote(Accumulators& acc, u64 descriptor_a, u64 descriptor_b, const typename Scales::Factors& factors) {
    UNROLL for (int m = 0; m < Config::m_atoms; ++m) {
      Atom partial;
      warpgroup_arrive();
      UNROLL for (int k = 0; k < k_steps; ++k) mma<Config::wgmma_n>(partial, descriptor_a, descriptor_b, m, k, k > 0);
      warpgroup_commit_batch();
      warpgroup_wait<0>();
      UNROLL for (int i = 0; i < Config::wgmma_n / 2; ++i) {
        warpgroup_fence_operand(partial[i]);
        acc[m][i] += partial[i] * factors.of(m, i);
      }
    }
  }

  // The next k-tile reuses the fragments' registers, so this one's MMAs have to end. The other consumer's fill the gap.
  static DEVICE void mma_from_registers(Accumulators& acc, const ReaderA& reader, int offset_a, u64 descriptor_b, bool accumulates) {
    int a[Config::m_atoms][k_steps][4];
    UNROLL for (int m = 0; m < Config::m_atoms; ++m)
      UNROLL for (int k = 0; k < k_steps; ++k) reader.read(a[m][k], offset_a + m * A::m_atom_bytes, k);
    // The registers have to be written before the wgmma.fence.
    UNROLL for (auto& atom : a)
      UNROLL for (auto& fragment : atom)
        UNROLL for (int& word : fragment) warpgroup_fence_operand(word);
    warpgroup_arrive();
    UNROLL for (int k = 0; k < k_steps; ++k)
      UNROLL for (int m = 0; m < Config::m_atoms; ++m)
        Config::wgmma(Constant<Config::wgmma_n>{}, acc[m], a[m][k],
                      advance_descriptor(descriptor_b, Pipeline<B>::k_step_offset(k)), accumulates || k > 0);
    warpgroup_commit_batch();
    warpgroup_wait<0>();
  }

  // Multiplies one tile. It calls `after_last_issue` while the last MMAs are still running.
  template <int n, class Callback>
  static DEVICE void main_loop(index_t k_tiles, int part_m, int part_n, Pipeline<A>& a, Pipeline<B>& b, const Scales& scales,
                               Accumulators& acc, Callback after_last_issue) {
    int finished_a = a.no_stage, finished_b = b.no_stage, tap = 0;
    [[maybe_unused]] const ReaderA reader_a;
    NO_UNROLL for (index_t k_tile = 0; k_tile < k_tiles; ++k_tile) {
      // These loads come before the waits, past which the compiler cannot sink them in among the MMAs.
      const typename Scales::Factors factors = scales.load(k_tile);
      if (A::k_tiles_per_stage == 1 || tap == 0) a.full(a.stage).wait(a.parity);
      if (B::k_tiles_per_stage == 1 || tap == 0) b.full(b.stage).wait(b.parity);
      const u64 descriptor_a = a.descriptor(tap, part_m), descriptor_b = b.descriptor(tap, part_n);

      if constexpr (Config::promotes || Config::a_in_registers) {
        if constexpr (Config::promotes) mma_and_promote(acc, descriptor_a, descriptor_b, factors);
        else mma_from_registers(acc, reader_a, a.offset() + part_m * A::consumer_bytes, descriptor_b, k_tile > 0);
        a.release(a.finish_k_tile(tap));
        b.release(b.finish_k_tile(tap));
      } else {
        warpgroup_arrive();
        UNROLL for (int k = 0; k < k_steps; ++k)
          UNROLL for (int m = 0; m < Config::m_atoms; ++m) mma<n>(acc[m], descriptor_a, descriptor_b, m, k, k > 0 || k_tile > 0);
        warpgroup_commit_batch();

        // This k-tile's MMAs stay in flight, so the stages to release are those of the k-tile before.
        warpgroup_wait<1>();
        a.release(finished_a);
        b.release(finished_b);
        finished_a = a.finish_k_tile(tap);
        finished_b = b.finish_k_tile(tap);
      }
      tap = tap + 1 == halo_taps ? 0 : tap + 1;
    }
    after_last_issue();
    warpgroup_wait<0>();
    a.release(finished_a);
    b.release(finished_b);
  }

  // Calls work(Constant<n>) with the launch's N.
  template <int n = Config::wgmma_n, class Work> static DEVICE void with_launch_n(const Parameters& p, Work work) {
    if constexpr (n > Config::min_wgmma_n) {
      if (Config::launch_tile_n(p) < n) return with_launch_n<n - Config::box_n>(p, work);
    }
    work(Constant<n>{});
  }

  static DEVICE void consumer(const Parameters& p, int index) {
    const int part_m = index % consumers_per_tile / Config::consumers_n, part_n = index % Config::consumers_n;
    Pipeline<A> a;
    Pipeline<B> b;
    Sm90Epilogue<Config> epilogue{index};
    for_each_tile(p, [&](const Tile& t, u32 number) {
      const index_t row = t.row + part_m * Config::m_atoms * 64, col = t.col + part_n * Config::wgmma_n;
      epilogue.moments.begin_tile(row, col);
      if (Config::pingpong && number % 2 != index) {
        a.skip(t.k_tiles);
        b.skip(t.k_tiles);
        return;
      }
      epilogue.prefetch_inputs(p, t, row, col);
      epilogue.load_residual(p, t, row, col);
      const Scales scales(p, t, row + epilogue.accumulator_row(epilogue.thread_in_warpgroup(), 0), col);

      // Ping-pong consumers run their main loops in the order of the tiles. Consumer 0 starts, since its first wait is
      // for parity 1. The order also keeps a consumer from waiting a whole pass early, which parity could not tell.
      if constexpr (Config::pingpong) order_barrier(index).wait((number / 2 + index + 1) % 2);
      const auto start_other_consumer = [&] {
        if (Config::pingpong && lane_index() == 0) order_barrier(1 - index).arrive();
      };

      // The first wgmma overwrites the accumulators, so they need zeros only if it may never come.
      Accumulators acc;
      if constexpr (Config::k_may_be_empty || Config::promotes) {
        UNROLL for (Atom& atom : acc)
          UNROLL for (Accumulator& value : atom) value = 0;
      }
      with_launch_n(p, [&](auto n) { main_loop<decltype(n)::value>(t.k_tiles, part_m, part_n, a, b, scales, acc, start_other_consumer); });
      UNROLL for (Atom& atom : acc)
        UNROLL for (Accumulator& value : atom) warpgroup_fence_operand(value);
      epilogue.store_tile(p, t, row, col, acc);
    });
    epilogue.moments.finish_block(p, index);
    epilogue.wait_for_stores();
  }

  static DEVICE void run(const Parameters& p) {
    // The shuffle tells the compiler that all lanes agree, so what follows from `warp` can stay in uniform registers.
    const int warp = __shfl_sync(0xffffffff, wave_index(), 0);

    // Setting up touches no array, so it overlaps the end of the previous kernel.
    if (warp == 0) Pipeline<A>::init_barriers(warps_per_warpgroup * consumers_per_tile);
    if (warp == 1) Pipeline<B>::init_barriers(warps_per_warpgroup * consumers_per_tile);
    if (warp == 2 && lane_index() < 2) order_barrier(lane_index()).init(warps_per_warpgroup);
    if (Config::stages_residual && warp == 2 && lane_index() < 3) Sm90Epilogue<Config>::residual_barrier(lane_index()).init(1);
    if constexpr (Config::has_tensor_maps) {
      if (warp == 3 && lane_index() == 0) {
        UNROLL for (const TensorMap& map : p.map) prefetch_tensor_map(map);
      }
    }
    fence_mbarrier_init();
    if constexpr (Config::cluster_size > 1) cluster_barrier();
    else barrier();
    grid_dependency_wait_and_launch();

    // The producers' warpgroup needs few registers, and hands the rest to the consumers if their accumulators are many.
    if (warp < warps_per_warpgroup) {
      if constexpr (Config::consumer_registers > 0) warpgroup_reg_dealloc<Config::producer_registers>();
      if constexpr (A::by_cp_async) {
        cp_async_producer<A, B>(p, warp);
      } else if constexpr (B::by_cp_async) {
        cp_async_producer<B, A>(p, warp);
      } else {
        if (warp == 0) producer<A>(p);
        if (warp == 1) producer<B>(p);
      }
    } else {
      if constexpr (Config::consumer_registers > 0) warpgroup_reg_alloc<Config::consumer_registers>();
      consumer(p, warp / warps_per_warpgroup - 1);
    }

    // A block must not exit while the other block of its cluster can still arrive at its mbarriers.
    if constexpr (Config::cluster_size > 1) cluster_barrier();
  }
};
