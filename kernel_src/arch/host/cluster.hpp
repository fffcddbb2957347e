// The host's model of sm_90, first part: warp collectives, clusters, shared memory addresses and the proxy fence.
// arch/host/tma.hpp adds mbarriers and TMA, and arch/host/wgmma.hpp adds wgmma.
//
// Every asynchronous operation completes as late as the kernel's waits allow, so a missing wait gives a wrong result.
// What the PTX manual forbids or leaves undefined ends the launch with an error that names the rule.
#pragma once

#include "core/numbers.hpp"

// The model is the same for every kernel, so inlining it would only lengthen compilation.
#define MODEL __attribute__((noinline)) inline

struct Dim { u32 x; };
#define blockIdx (Dim{block_index()})
#define gridDim (Dim{u32(this_block->cluster->launch->blocks)})

// Every lane of the warp contributes a value, and sees those of all 32 until its next collective.
template <class T> MODEL const T* exchange_in_warp(u32 mask, const T& value) {
  require(mask == 0xffffffff, "only collectives of a whole warp are modelled");
  Wave& warp = this_wave();
  reinterpret_cast<T*>(warp.in)[lane_index()] = value;
  meet(warp.meeting, 32, [&] { __builtin_memcpy(warp.out, warp.in, 32 * sizeof(T)); });
  return reinterpret_cast<const T*>(warp.out);
}

template <class T> DEVICE T __shfl_sync(u32 mask, T value, int lane) { return exchange_in_warp(mask, value)[lane & 31]; }
template <class T> DEVICE T __shfl_up_sync(u32 mask, T value, int distance) {
  const int lane = lane_index();
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}
DEVICE u32 __ballot_sync(u32 mask, bool vote) {
  const bool* votes = exchange_in_warp(mask, vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(votes[lane]) << lane;
  return bits;
}
DEVICE int __popc(u32 bits) { return __builtin_popcount(bits); }

DEVICE bool elect_one() {
  wave_barrier();
  return lane_index() == 0;
}

// These affect only speed and the allocation of registers.
DEVICE void prefetch_tensor_map(const TensorMap&) {}
template <int count> DEVICE void warpgroup_reg_dealloc() { static_assert(count >= 24 && count <= 256 && count % 8 == 0); }
template <int count> DEVICE void warpgroup_reg_alloc() { static_assert(count >= 24 && count <= 256 && count % 8 == 0); }

DEVICE u32 cluster_rank() { return block_index() % CK_CLUSTER; }

// A block of this cluster whose shared memory is about to be accessed.
DEVICE Block& block_of_rank(u32 rank) {
  require(rank < CK_CLUSTER, "a rank lies outside the cluster");
  Block& block = this_block->cluster->blocks[rank];
  require(block.live_threads > 0, "the shared memory of a block that has exited is accessed");
  return block;
}

// As on an H100, the system keeps the first KiB of shared memory, and an address has the block's rank in its top byte.
constexpr u32 reserved_shared_bytes = 1024;
DEVICE u32 shared_address(int at) { return (cluster_rank() << 24) + reserved_shared_bytes + at; }
DEVICE int shared_offset(u32 address) { return int(address - shared_address(0)); }

// TMA and wgmma permute 16-byte chunks by absolute address: bits 4 and up are XORed with bits 7 and up, of which a
// swizzle of 32, 64 or 128 bytes takes one, two or three. The reserved bytes are a whole period, so offsets serve too.
DEVICE int swizzled(int at, int swizzle_bytes) { return swizzle_bytes ? at ^ (at >> 3 & (swizzle_bytes - 16)) : at; }

// TMA and wgmma read through the async proxy, which sees a thread's stores only after its fence.proxy.async.
DEVICE void fence_proxy_async() { this_block->running->unfenced = {}; }
MODEL void require_proxy_fence(SharedRange read) {
  for (const Fiber& fiber : this_block->fibers)
    require(!fiber.unfenced.overlaps(read), "the async proxy reads a store to shared memory that no fence.proxy.async followed");
}

// stmatrix: lanes 8m to 8m + 7 name the rows of matrix m, and each lane holds two elements of each matrix.
template <bool transposed> MODEL void stmatrix(int at, const u32 (&v)[4]) {
  struct Fragment { u16 element[4][2]; };
  const Fragment* lanes = exchange_in_warp(0xffffffff, bit_cast<Fragment>(v));
  const int matrix = lane_index() / 8, row = lane_index() % 8;
  u16 line[8];
  for (int col = 0; col < 8; ++col)
    line[col] = transposed ? lanes[4 * col + row / 2].element[matrix][row % 2] : lanes[4 * row + col / 2].element[matrix][col % 2];
  store_shared<16>(at, bit_cast<Words<16>>(line));
}

// A TMA copy between a box of a tensor and shared memory that has been issued and has not completed.
struct TmaCopy {
  const TensorMap* map;
  int coordinates[5], im2col_offsets[3];
  SharedRange shared;
  int mbarrier;       // of a load: the offset of the mbarrier that counts its bytes
  int thread, group;  // of a store: who issued it, and in which bulk group
  u64 checksum;       // of a store: of what shared memory held when it was issued
};

// In the order of issue.
struct TmaQueue {
  static constexpr int capacity = 2048;
  int count;
  TmaCopy copies[capacity];

  void push(const TmaCopy& copy) {
    require(count < capacity, "too many TMA copies are in flight");
    copies[count++] = copy;
  }
  TmaCopy take(int i) {
    const TmaCopy copy = copies[i];
    __builtin_memmove(copies + i, copies + i + 1, (--count - i) * sizeof(TmaCopy));
    return copy;
  }
};

// One warp's quarter of a wgmma that has been issued and has not completed.
struct Wgmma {
  void (*execute)(const Wgmma&, int first_row);
  u64 a, b;
  bool accumulates;
  int group;
  void* accumulators[32];    // of each lane
  const int* fragments[32];  // of each lane, if A is in registers
};

struct WgmmaQueue {
  static constexpr int capacity = 256;
  int issued, completed;
  Wgmma ring[capacity];
};

// What a block has in flight. It starts as zeros.
struct AsyncState {
  Meeting named_barriers[16];
  struct Thread {
    int bulk_groups, wgmma_groups, wgmmas;  // committed, committed and issued so far
    bool has_wgmma_fence;                   // since it last touched an accumulator
  } threads[CK_THREADS];
  TmaQueue loads, stores;
  WgmmaQueue wgmmas[Block::waves];
  bool has_cp_async[CK_SHARED_BYTES / 8 + 1];  // for the mbarrier at each place: whether copies wait for it
  bool has_remote_arrival;  // another block has arrived at one of its mbarriers since the last cluster barrier
};

// A block's shared memory and registers go to the next block when it exits.
inline void require_nothing_in_flight() {
  const AsyncState& state = *static_cast<const AsyncState*>(this_block->model.state);
  require(state.loads.count == 0, "the block exits while a TMA load is in flight");
  require(state.stores.count == 0, "the block exits while a TMA store may still read its shared memory");
  for (const Fiber& fiber : this_block->fibers) require(fiber.copy_count == 0, "the block exits while a cp.async is in flight");
  for (const WgmmaQueue& queue : state.wgmmas) require(queue.completed == queue.issued, "the block exits while a wgmma is in flight");
  require(!state.has_remote_arrival, "the block exits with no cluster barrier since another block arrived at its mbarrier");
}

MODEL AsyncState& async_state(Block& block = *this_block) {
  if (!block.model.state) block.model = {__builtin_calloc(1, sizeof(AsyncState)), require_nothing_in_flight};
  require(block.model.state, "the host has no memory for the model");
  return *static_cast<AsyncState*>(block.model.state);
}
DEVICE AsyncState::Thread& thread_state() { return async_state().threads[thread_index()]; }

MODEL void cluster_barrier() {
  meet(this_block->cluster->meeting, CK_CLUSTER * CK_THREADS, [] {
    for (u32 rank = 0; rank < CK_CLUSTER; ++rank) async_state(block_of_rank(rank)).has_remote_arrival = false;
  });
}

MODEL void warpgroup_barrier(int number) {
  require(number >= 0 && number < 15, "a block has only 16 named barriers");
  meet(async_state().named_barriers[number + 1], warpgroup_threads, [] {});
}
