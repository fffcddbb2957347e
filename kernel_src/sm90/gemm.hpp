// Hopper's kernel for every direction and for grouped GEMM: persistent blocks, in which one warp for each operand
// feeds a ring of shared memory by TMA, and consumer warpgroups multiply from the rings with wgmma.
//
// Consumers either share each tile or take tiles in turn, so that one's epilogue hides behind the other's products.
// A slot may serve several steps: a patch with its halo is loaded once, and each tap reads it from another start.
#pragma once

#include "sm90/epilogue.hpp"
#include "sm90/tile_scheduler.hpp"

// `Feed` is generated: the ring's place, the boxes that fill a slot, and where wgmma finds things in one.
template <class Feed> struct Ring {
  int slot = 0;
  u32 parity = 0;

  static DEVICE Signal full(int slot) { return {shared_address(Feed::signals + 16 * slot)}; }
  static DEVICE Signal empty(int slot) { return {shared_address(Feed::signals + 16 * slot + 8)}; }
  DEVICE u32 address() const { return shared_address(Feed::start + slot * Feed::slot_bytes); }

  static DEVICE void initialise(int reading_warps) {
    for (int slot = lane_index(); slot < Feed::slots; slot += 32) {
      full(slot).initialise(1);
      empty(slot).initialise(reading_warps * Feed::receivers);
    }
  }

  // A resident operand fills its ring once, and stays in the phase that has ended.
  DEVICE void advance() {
    if (++slot < Feed::slots) return;
    slot = 0;
    parity ^= !Feed::resident;
  }
  DEVICE void skip(u32 steps) {
    const u32 ahead = slot + steps / Feed::period;
    slot = ahead % Feed::slots;
    if (!Feed::resident) parity ^= ahead / Feed::slots % 2;
  }

  // Tells each block that loads a part of the slot.
  static DEVICE void release(int slot) {
    if (Feed::resident || slot < 0) return;
    if constexpr (Feed::receivers == 1) {
      if (lane_index() == 0) empty(slot).arrive();
    } else {
      if (lane_index() < Feed::receivers) empty(slot).arrive_in_block(lane_index());
    }
  }

  // Of the first 32 bytes of k of the current slot, as this tap and this part of the tile see it.
  DEVICE u64 descriptor(u32 tap, int part) const {
    const u32 shift = Feed::period > 1 ? tap / Feed::taps_across * Feed::tap_down + tap % Feed::taps_across * Feed::tap_across : 0;
    return matrix_descriptor(address() + shift + part * Feed::part_bytes, Feed::leading, Feed::stride, Feed::swizzle);
  }
  static constexpr int k_offset(int k) { return k / Feed::ks_in_block * Feed::k_block_bytes + k % Feed::ks_in_block * Feed::k_bytes; }

  // Moves on after a step. Returns the slot that has now served its last one, or -1.
  DEVICE int end_step(int tap) {
    if (Feed::period > 1 && tap + 1 < Feed::period) return -1;
    const int served = slot;
    advance();
    return served;
  }
};

template <class Config> struct HopperGemm {
  using Parameters = typename Config::Parameters;
  using TileGrid = typename Config::TileGrid;
  using A = typename Config::A;
  using B = typename Config::B;
  static constexpr int sharing = Config::parts_m * Config::parts_n;  // consumers of one tile
  static constexpr int period = math::max(A::period, B::period);
  using Sum = typename Config::Sum;
  using Block = Sum[Config::part_cols / 2];
  using Sums = Block[Config::blocks_m];

  struct Tile : Config::Tile {
    index_t first_step, steps;
  };

  static DEVICE Signal turn(int consumer) { return {shared_address(Config::turn_signals + 8 * consumer)}; }

  // Calls work(tile, its number in this block) for each tile of this block. A cluster splits tiles that are twice the size.
  template <class Work> static DEVICE void for_each_tile(const Parameters& p, Work work) {
    Cursor<typename Config::Scheduler, TileGrid> cursor;
    u32 number = 0;
    NO_UNROLL for (u32 index = blockIdx.x / Config::cluster;; index += gridDim.x / Config::cluster) {
      Tile t{};
      if (!cursor.seek(p, index, t)) return;
      if constexpr (Config::transposed) t.transpose();
      if constexpr (B::receivers > 1) t.row += cluster_rank() * Config::tile_m;
      if constexpr (A::receivers > 1) t.col += cluster_rank() * Config::tile_n;
      t.batch *= Config::phases;
      NO_UNROLL for (int phase = 0; phase < Config::phases; ++phase, ++t.batch) {
        t.derive(p);
        t.first_step = math::max(Config::first_step(p, t), index_t(0));
        t.steps = t.zero_fill ? 0 : math::max(math::min(Config::end_step(p, t), Config::steps(p, t)) - t.first_step, index_t(0));
        if constexpr (TileGrid::is_split) {
          const index_t share = ceil_div(t.steps / period, TileGrid::splits(p)) * period, skipped = math::min(t.split * share, t.steps);
          t.first_step += skipped;
          t.steps = math::min(share, t.steps - skipped);
        }
        work(t, number++);
      }
    }
  }

  template <class Feed> static DEVICE void produce(const Parameters& p) {
    Ring<Feed> ring;
    for_each_tile(p, [&](const Tile& t, u32 number) {
      if (Feed::resident && number > 0) return;
      NO_UNROLL for (index_t step = t.first_step; step < t.first_step + t.steps; step += Feed::period) {
        ring.empty(ring.slot).wait(ring.parity ^ 1);
        if (elected()) {
          ring.full(ring.slot).arrive_expecting(Feed::loaded_bytes);
          Feed::load(p, t, step, ring.address(), ring.full(ring.slot).address);
        }
        ring.advance();
      }
    });
  }

  // Issues the products of one block of 64 rows for 32 bytes of k.
  static DEVICE void multiply(Block& sums, u64 from_a, u64 from_b, int block, int k, bool add) {
    Config::multiply(sums, advanced(from_a, Ring<A>::k_offset(k) + block * A::block_bytes), advanced(from_b, Ring<B>::k_offset(k)), add);
  }

  // The other consumer's products run while this one waits and adds.
  static DEVICE void promote_step(Sums& sums, u64 from_a, u64 from_b) {
    UNROLL for (int block = 0; block < Config::blocks_m; ++block) {
      Block step;
      begin_products();
      UNROLL for (int k = 0; k < Config::depth_bytes / 32; ++k) multiply(step, from_a, from_b, block, k, k > 0);
      commit_products();
      wait_products<0>();
      UNROLL for (int i = 0; i < Config::part_cols / 2; ++i) pin(step[i]), sums[block][i] += step[i];
    }
  }

  template <class Issued>
  static DEVICE void accumulate(index_t steps, int part_m, int part_n, Ring<A>& a, Ring<B>& b, Sums& sums, Issued issued) {
    int served_a = -1, served_b = -1, tap = 0;
    NO_UNROLL for (index_t step = 0; step < steps; ++step) {
      if (A::period == 1 || tap == 0) a.full(a.slot).wait(a.parity);
      if (B::period == 1 || tap == 0) b.full(b.slot).wait(b.parity);
      const u64 from_a = a.descriptor(tap, part_m), from_b = b.descriptor(tap, part_n);
      if constexpr (Config::promotes) {
        promote_step(sums, from_a, from_b);
        a.release(a.end_step(tap));
        b.release(b.end_step(tap));
      } else {
        // One step's products stay in flight while the next is issued, so slots are released a step late.
        begin_products();
        UNROLL for (int k = 0; k < Config::depth_bytes / 32; ++k)
          UNROLL for (int block = 0; block < Config::blocks_m; ++block) multiply(sums[block], from_a, from_b, block, k, k > 0 || step > 0);
        commit_products();
        wait_products<1>();
        a.release(served_a);
        b.release(served_b);
        served_a = a.end_step(tap);
        served_b = b.end_step(tap);
      }
      tap = tap + 1 == period ? 0 : tap + 1;
    }
    issued();
    wait_products<0>();
    a.release(served_a);
    b.release(served_b);
  }

  static DEVICE void consume(const Parameters& p, int consumer) {
    const int part_m = consumer % sharing / Config::parts_n, part_n = consumer % Config::parts_n;
    Ring<A> a;
    Ring<B> b;
    HopperEpilogue<Config> epilogue{consumer};
    for_each_tile(p, [&](const Tile& t, u32 number) {
      if (Config::in_turn && number % 2 != consumer) return a.skip(t.steps), b.skip(t.steps);
      const index_t row = t.row + part_m * Config::blocks_m * 64, col = t.col + part_n * Config::part_cols;
      epilogue.prefetch(p, t, row, col);
      epilogue.request_input(p, t, row, col);
      if constexpr (Config::in_turn) turn(consumer).wait((number / 2 + consumer + 1) % 2);
      const auto pass_turn = [&] {
        if (Config::in_turn && lane_index() == 0) turn(1 - consumer).arrive();
      };
      Sums sums;  // The first step overwrites them.
      if constexpr (Config::may_have_no_steps || Config::promotes) {
        UNROLL for (auto& block : sums)
          UNROLL for (Sum& sum : block) sum = 0;
      }
      accumulate(t.steps, part_m, part_n, a, b, sums, pass_turn);
      UNROLL for (auto& block : sums)
        UNROLL for (Sum& sum : block) pin(sum);
      epilogue.store(p, t, row, col, sums);
    });
    epilogue.finish();
  }

  static DEVICE void run(const Parameters& p) {
    const int warp = __shfl_sync(0xffffffff, wave_index(), 0);
    if (warp == 0) Ring<A>::initialise(4 * sharing);
    if (warp == 1) Ring<B>::initialise(4 * sharing);
    if (warp == 2 && lane_index() < 2) turn(lane_index()).initialise(4);
    if (Config::stages_input && warp == 2 && lane_index() < 3) HopperEpilogue<Config>::input_signal(lane_index()).initialise(1);
    if (warp == 3 && lane_index() == 0) {
      UNROLL for (const TensorMap& map : p.map) prefetch_map(map);
    }
    publish_signals();
    if constexpr (Config::cluster > 1) cluster_barrier();
    else barrier();
    grid_dependency_wait_and_launch();

    if (warp < 4) {
      if constexpr (Config::consumer_registers > 0) give_up_registers<Config::producer_registers>();
      if (warp == 0) produce<A>(p);
      if (warp == 1) produce<B>(p);
    } else {
      if constexpr (Config::consumer_registers > 0) take_registers<Config::consumer_registers>();
      consume(p, warp / 4 - 1);
    }
    // A block must not leave while its partner can still signal it.
    if constexpr (Config::cluster > 1) cluster_barrier();
  }
};
