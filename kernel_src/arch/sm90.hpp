// Hopper's own instructions, each wrapped once. Those whose operand lists vary (wgmma, TMA) are generated.
// The host has a model of each, under the same name.
#pragma once

#include "arch/platform.hpp"

constexpr int warpgroup = 128;

struct alignas(64) TensorMap { u64 words[16]; };

// How wgmma finds an operand: `stride` bytes between sets of 8 lines, `leading` between blocks of the swizzle's width.
// The swizzle goes by absolute address, so an operand may start at any line.
DEVICE u64 matrix_descriptor(u32 address, int leading, int stride, int swizzle) {
  const u32 mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
  return u64(stride >> 4 | mode << 30) << 32 | ((address & 0x3ffff) >> 4 | leading >> 4 << 16);
}
DEVICE u64 advanced(u64 descriptor, int bytes) { return descriptor >> 32 << 32 | u32(u32(descriptor) + (bytes >> 4)); }

#if defined(CK_HOST)
#include "arch/host/tma.hpp"
#include "arch/host/wgmma.hpp"
#else

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
DEVICE void warpgroup_barrier(int number) { asm volatile("bar.sync %0, 128;" ::"r"(number + 1) : "memory"); }

// True in one lane. Unlike a test of the lane's number, it lets the compiler keep what follows in uniform registers.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

template <int count> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count)); }
template <int count> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count)); }

// A barrier in shared memory. A phase ends when its arrivals, and the bytes that they announced, have all come.
struct Signal {
  u32 address;

  DEVICE void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  DEVICE void arrive_in_block(u32 rank) const {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address), "r"(rank) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Returns once the latest phase of this parity has ended. Parity 1 counts as ended from the start.
  DEVICE void wait(u32 parity) const {
    asm volatile("{ .reg .pred ended;\nAGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                 "@!ended bra AGAIN; }" ::"r"(address), "r"(parity) : "memory");
  }
};
DEVICE void publish_signals() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Makes this thread's stores to shared memory visible to TMA and wgmma.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int pending> DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> DEVICE void wait_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory"); }
// Keeps the compiler from moving uses of a sum across the wait that completes it.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

template <bool transposed> DEVICE void stmatrix(int at, const u32 (&v)[4]) {
#define CK_STMATRIX(suffix)                                                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(at)), \
               "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory")
  if constexpr (transposed) CK_STMATRIX(".trans");
  else CK_STMATRIX("");
}

#endif
