// gfx950's loads straight to the LDS (LDS DMA), and what schedules a loop around them.
#pragma once

#include "arch/platform.hpp"

#if defined(CK_HOST)
#include "arch/host/gfx950.hpp"
#else

// Unlike `wave_uniform`, which the compiler drops where it can prove the lanes equal, this always gives scalar registers.
// Assembly takes only scalars that derive from it: the compiler fails on one that it has left in a vector register.
template <class T> DEVICE T to_scalar(T value) {
  Words<sizeof(T)> v = bit_cast<Words<sizeof(T)>>(value);
  UNROLL for (u32& word : v.word) asm volatile("s_nop 1\n v_readfirstlane_b32 %0, %1\n s_nop 4" : "=s"(word) : "v"(word));
  return bit_cast<T>(v);
}

// Makes the compiler have this value ready here, and forget how it came about.
template <class T> DEVICE void pin(T& value) { asm volatile("" : "+v"(value)); }
template <class T> DEVICE void pin_scalar(T& value) { asm volatile("" : "+s"(value)); }

// A thread's next `count` loads of 16 bytes. Each puts lane i's bytes at `wave_to` + 16 i, or zeros if it is not valid.
//
// They are in assembly and are waited for by hand, since the compiler would drain its own before reads of the LDS.
// The assembly then has to mind two hazards: one instruction must lie between a write of M0 and the load, and five
// between a vector instruction's write of the descriptor and the load.
template <class T, bool under_2gb, int count> struct DmaLoads {
  const T* data;
  const void* from[count];
  bool any_valid;

  DEVICE explicit DmaLoads(const T* data) : data(data) {}
  DEVICE void begin(bool wave_valid) { any_valid = wave_valid; }
  DEVICE void aim(int i, offset_t offset, bool valid) { from[i] = (valid & any_valid) ? static_cast<const void*>(data + offset) : &ck_zeros; }
  DEVICE void pin() {
    UNROLL for (auto& each : from) ::pin(each);
  }
  DEVICE void start(int i, int wave_to) const {
    asm volatile("s_nop 0\n global_load_lds_dwordx4 %0, off" ::"v"(from[i]), "{m0}"(shared_pointer(wave_to)) : "memory");
  }
};

// As in `GlobalReader`, the descriptor's range check gives the zeros. An empty range does so for the whole wave.
template <class T, int count> struct DmaLoads<T, true, count> {
  static constexpr u32 end = GlobalReader<T, true>::end;
  u64 base, size_and_flags;
  u32 from[count];
  u32 __attribute__((ext_vector_type(4))) descriptor;

  DEVICE explicit DmaLoads(const T* data) : base(to_scalar(u64(data))) {}
  DEVICE void begin(bool wave_valid) { size_and_flags = u64(CK_BUFFER_FLAGS) << 32 | (wave_valid ? end - 1 : 0); }
  DEVICE void aim(int i, offset_t offset, bool valid) { from[i] = valid ? u32(offset) * u32(sizeof(T)) : end; }
  DEVICE void pin() {
    UNROLL for (u32& each : from) ::pin(each);
  }
  // The first load makes a scalar copy of the descriptor, which covers both hazards wherever the compiler has kept the
  // original. The others follow it closely, and use the same copy.
  DEVICE void start(int i, int wave_to) {
    if (i == 0) {
      asm volatile("s_mov_b64 s[48:49], %2\n s_mov_b64 s[50:51], %3\n buffer_load_dwordx4 %1, %0, 0 offen lds"
                   : "=&{s[48:51]}"(descriptor)
                   : "v"(from[i]), "s"(base), "s"(size_and_flags), "{m0}"(shared_pointer(wave_to))
                   : "memory");
    } else {
      asm volatile("s_nop 0\n buffer_load_dwordx4 %0, %1, 0 offen lds" ::"v"(from[i]), "{s[48:51]}"(descriptor), "{m0}"(shared_pointer(wave_to))
                   : "memory");
    }
  }
};

// Loads complete in order. This waits until at most so many of the wave's are in flight.
template <int pending> DEVICE void wait_for_dma() { asm volatile("s_waitcnt vmcnt(%0)" ::"n"(pending) : "memory"); }

// One wait for all reads of the LDS, which the compiler knows of, saves it one before each fragment's first use.
DEVICE void wait_for_lds_reads() { __builtin_amdgcn_s_waitcnt(0xc07f); }

// Ends a region, in which each of the MMAs is followed by `slots` other instructions: its share of the LDS reads, and
// then arithmetic. The last quarter of the MMAs gets no reads, so that all have arrived by the region's end.
template <int mmas, int lds_reads, int slots> DEVICE void fill_issue_slots() {
  constexpr int arithmetic = 0x002 | 0x004, mma = 0x008, lds_read = 0x100;  // LLVM's scheduling masks
  constexpr int spread = math::max(mmas * 3 / 4, 1);
  static_for<mmas>([](auto index) CK_INLINE {
    constexpr int i = index.value, reads = i < spread ? ceil_div((i + 1) * lds_reads, spread) - ceil_div(i * lds_reads, spread) : 0;
    __builtin_amdgcn_sched_group_barrier(mma, 1, 0);
    if constexpr (reads > 0) __builtin_amdgcn_sched_group_barrier(lds_read, reads, 0);
    if constexpr (reads < slots) __builtin_amdgcn_sched_group_barrier(arithmetic, slots - reads, 0);
  });
  __builtin_amdgcn_sched_barrier(0);
}

#endif
