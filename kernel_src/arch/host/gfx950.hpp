// The primitives of arch/gfx950.hpp on the CPU. A load spoils its destination when it starts, and lands only when a
// wait leaves it no choice, so one that starts too early shows as surely as one that is awaited too late.
#pragma once

template <class T> T to_scalar(T value) { return value; }
template <class T> void pin(T&) {}
template <class T> void pin_scalar(T&) {}
inline void wait_for_lds_reads() {}
template <int mmas, int lds_reads, int slots> void fill_issue_slots() {}

template <class T, bool under_2gb, int count> struct DmaLoads {
  GlobalReader<T, under_2gb> reader;
  const T* from[count];
  bool any_valid;

  explicit DmaLoads(const T* data) : reader(data) {}
  void begin(bool wave_valid) { any_valid = wave_valid; }
  void aim(int i, offset_t offset, bool valid) {
    reader.template load<16>(offset, valid && any_valid);  // This checks the address.
    from[i] = valid && any_valid ? reader.data + offset : nullptr;
  }
  void pin() {}
  void start(int i, int wave_to) const {
    Wave& wave = this_wave();
    int* destinations = reinterpret_cast<int*>(wave.in);
    destinations[lane_index()] = wave_to;
    meet(wave.meeting, CK_WAVE, [&] {
      for (int lane = 0; lane < CK_WAVE; ++lane) require(destinations[lane] == wave_to, "lanes differ in where an LDS DMA goes");
    });
    cp_async<16>(wave_to + 16 * lane_index(), from[i], from[i]);
    cp_async_commit_group();  // gfx950 counts single loads, where NVIDIA counts groups.
  }
};

template <int pending> void wait_for_dma() { cp_async_wait_group<pending>(); }
