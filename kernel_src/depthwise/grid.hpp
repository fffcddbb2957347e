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
  // Shared memory holds a row for each accumulator, with one more as padding against bank conflicts. If it has too few
  // rows, the accumulators take several passes.
  template <class Accumulator, int channels, int taps, class Store>
  static DEVICE void reduce(const typename Config::Parameters& p, const typename Config::Tile& t,
                            const Accumulator (&sums)[channels][taps], Store store) {
    constexpr int size = sizeof(Accumulator), pitch = (CK_THREADS + 1) * size;
    constexpr int per_thread = channels * taps, per_pass = math::min(per_thread, CK_SHARED_BYTES / pitch);
    UNROLL for (int first = 0; first < per_thread; first += per_pass) {
      const int rows = math::min(per_pass, per_thread - first);
      if (first > 0) barrier();
      UNROLL for (int row = 0; row < rows; ++row)
        store_shared<size>(row * pitch + thread_index() * size, bit_cast<Words<size>>(sums[(first + row) / taps][(first + row) % taps]));
      barrier();
      NO_UNROLL for (u32 i = thread_index(); i < channel_vectors * rows; i += CK_THREADS) {
        const u32 vector = i / rows, row = i % rows;
        const index_t channel = t.row + vector * channels + (first + row) / taps;
        if (channel >= Config::Filter::rows(p, t)) break;
        Accumulator sum = 0;
        for (int j = 0; j < task_threads; ++j) {
          const int thread = Config::channels_last ? j * channel_vectors + vector : vector * task_threads + j;
          sum = fn::add(sum, bit_cast<Accumulator>(load_shared<size>(row * pitch + thread * size)));
        }
        store(channel, (first + row) % taps, sum);
      }
    }
  }
};
