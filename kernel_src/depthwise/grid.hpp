// What the depthwise kernels share: their grid, the threads of a block, and their FMA.
//
// A block's tile is `tile_channels` channels from t.row on, and one split of their tasks. The block's index is
// (split, batch, channel tile), with the last the fastest, so that blocks which run together read the same pixels.
#pragma once

#include "core/view.hpp"

template <class Accumulator> DEVICE void multiply_add(Accumulator& acc, Accumulator a, Accumulator b) {
  if constexpr (is_same_v<Accumulator, int>) acc = fn::add(acc, a * b);
  else acc = native::fma(a, b, acc);
}

template <class Config> DEVICE typename Config::Tile locate_channel_tile(const typename Config::Parameters& p) {
  typename Config::Tile t{};
  const u32 channel_tiles = ceil_div(Config::Filter::rows(p, t), Config::tile_channels), batches = Config::batches(p);
  t.row = index_t(block_index() % channel_tiles) * Config::tile_channels;
  t.batch = block_index() / channel_tiles % batches;
  t.split = block_index() / channel_tiles / batches;
  t.derive(p);
  return t;
}

// A block of `channel_vectors` x `task_threads` threads, each with a few adjacent channels. Whichever of the two is
// adjacent in memory goes to adjacent threads.
template <class Config> struct ChannelThreads {
  static constexpr int channel_vectors = Config::channel_vectors, task_threads = Config::task_threads;

  static DEVICE int channel_vector() {
    return Config::channels_last ? u32(thread_index()) % channel_vectors : u32(thread_index()) / task_threads;
  }
  static DEVICE int task_thread() {
    return Config::channels_last ? u32(thread_index()) / channel_vectors : u32(thread_index()) % task_threads;
  }

  // Adds the accumulators of each channel's threads in a fixed order, and calls store(channel, tap, sum) for each sum.
  // Shared memory holds a row for each accumulator, with one more as padding against bank conflicts.
  template <class Accumulator, int channels, int taps, class Store>
  static DEVICE void reduce(const typename Config::Parameters& p, const typename Config::Tile& t,
                            const Accumulator (&sums)[channels][taps], Store store) {
    constexpr int per_thread = channels * taps;
    constexpr int size = sizeof(Accumulator);
    const auto offset = [](int e, int thread) { return (e * (CK_THREADS + 1) + thread) * size; };
    UNROLL for (int e = 0; e < per_thread; ++e)
      store_shared<size>(offset(e, thread_index()), bit_cast<Words<size>>(sums[e / taps][e % taps]));
    barrier();
    NO_UNROLL for (u32 i = thread_index(); i < channel_vectors * per_thread && t.row + i / taps < Config::Filter::rows(p, t); i += CK_THREADS) {
      Accumulator sum = 0;
      for (int j = 0; j < task_threads; ++j) {
        const int thread = Config::channels_last ? j * channel_vectors + i / per_thread : i / per_thread * task_threads + j;
        sum = fn::add(sum, bit_cast<Accumulator>(load_shared<size>(offset(i % per_thread, thread))));
      }
      store(t.row + i / taps, i % taps, sum);
    }
  }
};
