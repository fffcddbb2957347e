// Sorts an expert layer's slots by their experts. A slot is one of a token's `top_k` choices.
//
// It is a stable counting sort with no atomics. Each block takes a chunk of adjacent slots, a tile at a time. A thread
// owns a bucket, and finds that bucket's slots by reading the whole tile from shared memory. The last bucket takes the
// indices that name no expert.
//
//   first launch    counts each chunk's slots in each bucket. It is left out where there is only one chunk
//   second launch   sums those counts to where the chunk's slots start in each bucket, and hands out the positions
#pragma once

#include "core/view.hpp"

template <class Config> struct SortByExpert {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Index = typename Config::Index;  // Each of these views is a vector: it has only rows.
  using Rows = typename Config::Rows;
  using Offsets = typename Config::Offsets;
  using Positions = typename Config::Positions;
  using Counts = typename Config::Counts;  // chunks x buckets

  static constexpr int experts = Config::experts, buckets = experts + 1, own_buckets = ceil_div(buckets, CK_THREADS);
  static constexpr int no_slot = -1;
  // Shared memory holds a tile's buckets, its positions, and the size of each bucket.
  static constexpr int tile_buckets = 0, tile_positions = 4 * CK_THREADS, bucket_sizes = 8 * CK_THREADS;

  static DEVICE int own_bucket(int i) { return i * CK_THREADS + thread_index(); }
  static DEVICE Words<4> word(int value) { return {u32(value)}; }

  template <class View> static DEVICE auto* address(const Parameters& p, const Tile& t, index_t row, index_t col = 0) {
    return View::data(p, t) + (row_start<View>(p, t, row) + View::col(p, t, col)).offset[0];
  }

  static DEVICE int bucket_of(const Parameters& p, const Tile& t, index_t slot) {
    if (slot >= Index::rows(p, t)) return no_slot;
    constexpr int bytes = sizeof(typename Index::Element);
    const auto bits = Pack<typename Index::Element, 1>{load_global<bytes>(address<Index>(p, t, slot))}.bits(0);
    return bits < experts ? int(bits) : experts;  // As unsigned bits, a negative index is a large one.
  }

  // Calls visit(i, slot in the tile) for each slot of this thread's bucket i, in order, and then end_tile(slot, bucket)
  // for the thread's own slot.
  template <class Visit, class EndTile> static DEVICE void walk_chunk(const Parameters& p, const Tile& t, Visit visit, EndTile end_tile) {
    const index_t first = index_t(block_index()) * Config::chunk(p), count = math::min(Config::chunk(p), Index::rows(p, t) - first);
    int next = bucket_of(p, t, first + thread_index());
    NO_UNROLL for (index_t done = 0; done < count; done += CK_THREADS) {
      const int bucket = next, in_tile = math::min(count - done, index_t(CK_THREADS));
      store_shared<4>(tile_buckets + 4 * thread_index(), word(bucket));
      barrier();
      if (done + CK_THREADS < count) next = bucket_of(p, t, first + done + CK_THREADS + thread_index());
      UNROLL for (int i = 0; i < own_buckets; ++i) {
        if (own_bucket(i) >= buckets) continue;
        NO_UNROLL for (int slot = 0; slot < in_tile; slot += 32) {
          Words<16> read[8];
          UNROLL for (int v = 0; v < 8; ++v) read[v] = load_shared<16>(tile_buckets + 4 * slot + 16 * v);
          UNROLL for (int e = 0; e < 32; ++e)
            if (int(read[e / 4].word[e % 4]) == own_bucket(i)) visit(i, slot + e);
        }
      }
      barrier();
      if (bucket != no_slot) end_tile(first + done + thread_index(), bucket);
    }
  }

  static DEVICE void count_chunk(const Parameters& p, const Tile& t, int (&counts)[own_buckets]) {
    walk_chunk(p, t, [&](int i, int) CK_INLINE { ++counts[i]; }, [](index_t, int) {});
  }

  // The slots that each of this thread's buckets has in all, and in the chunks before this one.
  static DEVICE void sum_counts(const Parameters& p, const Tile& t, int (&sizes)[own_buckets], int (&before)[own_buckets]) {
    constexpr int unroll = 32;
    const GlobalReader<int, Counts::under_2gb> reader(Counts::data(p, t));
    const index_t chunks = Counts::rows(p, t);
    UNROLL for (int i = 0; i < own_buckets; ++i)
      NO_UNROLL for (index_t first = 0; first < chunks && own_bucket(i) < buckets; first += unroll) {
        int counts[unroll];
        UNROLL for (int j = 0; j < unroll; ++j) {
          const auto coord = row_start<Counts>(p, t, first + j) + Counts::col(p, t, own_bucket(i));
          counts[j] = load_operand<Counts>(p, t, reader, coord, first + j < chunks)[0];
        }
        UNROLL for (int j = 0; j < unroll; ++j) {
          sizes[i] += counts[j];
          before[i] += first + j < index_t(block_index()) ? counts[j] : 0;
        }
      }
  }

  static DEVICE void place_chunk(const Parameters& p, const Tile& t) {
    int sizes[own_buckets] = {}, next[own_buckets] = {};
    if (Counts::rows(p, t) == 1) count_chunk(p, t, sizes);
    else sum_counts(p, t, sizes, next);
    UNROLL for (int i = 0; i < own_buckets; ++i) store_shared<4>(bucket_sizes + 4 * own_bucket(i), word(sizes[i]));
    barrier();

    UNROLL for (int i = 0; i < own_buckets; ++i) {
      if (own_bucket(i) >= buckets) continue;
      int start = 0;
      NO_UNROLL for (int first = 0; first < own_bucket(i); first += 16) {
        Words<16> earlier[4];
        UNROLL for (int v = 0; v < 4; ++v) earlier[v] = load_shared<16>(bucket_sizes + 4 * first + 16 * v);
        UNROLL for (int e = 0; e < 16; ++e) start += first + e < own_bucket(i) ? earlier[e / 4].word[e % 4] : 0;
      }
      next[i] += start;
      if (block_index() == 0 && own_bucket(i) < experts) store_global<4>(address<Offsets>(p, t, own_bucket(i)), word(start + sizes[i]));
    }

    const auto give_position = [&](int i, int slot) CK_INLINE { store_shared<4>(tile_positions + 4 * slot, word(next[i]++)); };
    walk_chunk(p, t, give_position, [&](index_t slot, int bucket) CK_INLINE {
      const int position = load_shared<4>(tile_positions + 4 * thread_index()).word[0];
      store_global<4>(address<Rows>(p, t, position), word(bucket < experts ? int(uindex_t(slot) / Config::top_k) : -1));
      store_global<4>(address<Positions>(p, t, slot), word(bucket < experts ? position : -1));
    });
  }

  static DEVICE void run(const Parameters& p) {
    grid_dependency_wait_and_launch();
    Tile t{};
    t.derive(p);
    if constexpr (Config::places) {
      place_chunk(p, t);
    } else {
      int counts[own_buckets] = {};
      count_chunk(p, t, counts);
      UNROLL for (int i = 0; i < own_buckets; ++i)
        if (own_bucket(i) < buckets) store_global<4>(address<Counts>(p, t, block_index(), own_bucket(i)), word(counts[i]));
    }
  }
};
