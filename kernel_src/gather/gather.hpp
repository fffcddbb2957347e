// Result(i) = epilogue(sum over j of Terms(i, j)). Each result gathers its own terms and adds them in a fixed order,
// so it needs no atomics. This is column to image (j runs over the filter's taps), image to column (there is one term)
// and the split-K reduction (j runs over the splits).
#pragma once

#include "common/epilogue.hpp"

// Lets L2 drop a line of 128 bytes without writing it back. What the line holds is then undefined.
DEVICE void discard_l2_line([[maybe_unused]] void* line) {
#if defined(__CUDACC_RTC__)
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#elif defined(CK_HOST)
  __builtin_memset(line, 0xff, 128);
#endif
}

template <class Config> struct Gather {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Terms = typename Config::Terms;
  using Result = typename Config::Result;
  using Element = typename Terms::Element;
  using Accumulator = AccumulatorOf<Element>;

  // A thread computes `vectors` vectors of `width` results, and one term of such a vector takes `loads` loads.
  static constexpr int width = math::max(Terms::vector, Result::vector), loads = width / Terms::vector;
  static constexpr int vectors = Config::vectors_per_thread;
  // The block's threads form `parts` rows of `threads_across`. Each row adds its own part of the same vectors' terms.
  static constexpr int parts = Config::threads_per_sum, threads_across = CK_THREADS / parts;
  static constexpr bool is_copy = Config::single_term && !Result::has_op && is_same_v<Element, typename Result::Element>;

  // The coordinates of the loads for the vector that starts at row `first`. Rows are evenly spaced within runs of
  // `Config::row_run`. A vector that can touch only two runs needs the divisions only for its first and last load.
  static DEVICE void locate(const Parameters& p, const Tile& t, index_t first, typename Terms::Coord (&rows)[loads]) {
    const auto row = [&](index_t i) CK_INLINE { return Terms::row(p, t, i); };
    if constexpr (Config::single_term && loads > 2 && Config::row_run >= width) {
      constexpr int last = width - Terms::vector;
      const auto in_first_run = Terms::origin(p, t) + row(first);
      const auto in_second_run = Terms::origin(p, t) + row(first + last) - row(last);
      const int left_in_run = Config::row_run - uindex_t(first) % Config::row_run;
      UNROLL for (int i = 0; i < loads; ++i) {
        auto base = in_first_run;
        if (i * Terms::vector >= left_in_run) base = in_second_run;
        rows[i] = base + row(i * Terms::vector);
      }
    } else {
      UNROLL for (int i = 0; i < loads; ++i) rows[i] = Terms::origin(p, t) + row(first + i * Terms::vector);
    }
  }

  template <class Reader>
  static DEVICE Pack<Element, width> load_term(const Parameters& p, const Tile& t, const Reader& reader,
                                               const typename Terms::Coord (&rows)[loads], index_t term, bool valid) {
    Pack<Element, width> pack;
    UNROLL for (int i = 0; i < loads; ++i) {
      const auto coord = Terms::mapped(p, t, rows[i] + Terms::col(p, t, term));
      pack.put(i * Terms::vector, load_operand<Terms>(p, t, reader, coord, valid & Terms::inside(p, t, coord)));
    }
    return pack;
  }

  // Adds the other parts' accumulators to those of part 0, in order, through shared memory.
  static DEVICE void reduce_parts(Accumulator (&acc)[width]) {
    constexpr int size = sizeof(Accumulator), run = math::min(width, 16 / size);
    using Run = Pack<Accumulator, run>;
    const auto at = [](int thread, int e) { return (e * CK_THREADS + thread * run) * size; };
    UNROLL for (int e = 0; e < width; e += run)
      store_shared<Run::bytes>(at(thread_index(), e), Run::of([&](int k) { return acc[e + k]; }));
    barrier();
    if (thread_index() >= threads_across) return;
    UNROLL for (int part = 1; part < parts; ++part)
      UNROLL for (int e = 0; e < width; e += run) {
        const Run other{load_shared<Run::bytes>(at(part * threads_across + thread_index(), e))};
        UNROLL for (int k = 0; k < run; ++k) acc[e + k] = fn::add(acc[e + k], other[k]);
      }
  }

  // Split-K partials are dead once they are summed, but L2 would still write them back, at a later kernel's cost.
  // Eight adjacent threads have read each 128-byte line between them, and they take turns to discard those lines.
  static DEVICE void discard_terms(const Parameters& p, const Tile& t, index_t own_row, int part) {
    static_assert(vectors == 1 && sizeof(Element) * width == 16 && threads_across % 8 == 0);
    wave_barrier();
    const int thread_in_line = u32(thread_index()) % 8;
    const index_t first = own_row - thread_in_line * width;
    if (first + 8 * width > Result::rows(p, t)) return;
    NO_UNROLL for (index_t term = part + thread_in_line * parts; term < Terms::cols(p, t); term += 8 * parts) {
      Element* const line = Terms::data(p, t) + (Terms::origin(p, t) + Terms::row(p, t, first) + Terms::col(p, t, term)).offset[0];
      if (reinterpret_cast<u64>(line) % 128 == 0) discard_l2_line(line);
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    Tile t{};
    t.batch = block_index() % u32(Config::batches(p));
    t.derive(p);
    const GlobalReader<Element, Terms::under_2gb> reader(Terms::data(p, t));
    const index_t results = Result::rows(p, t), terms = Terms::cols(p, t);
    // With one part this is a constant, and the compiler then folds each term's division into taps.
    const int part = parts > 1 ? u32(thread_index()) / threads_across : 0;
    const index_t block_in_batch = block_index() / u32(Config::batches(p));
    const index_t first = (block_in_batch * vectors * threads_across + u32(thread_index()) % threads_across) * width;

    Pack<Element, width> copies[vectors];
    Accumulator acc[vectors][width] = {};
    UNROLL for (int v = 0; v < vectors; ++v) {
      const index_t i = first + v * threads_across * width;
      typename Terms::Coord rows[loads];
      locate(p, t, i, rows);
      if constexpr (is_copy) {
        copies[v] = load_term(p, t, reader, rows, 0, i < results);
      } else {
        // The loads of `unroll` terms are all in flight before the first is added.
        NO_UNROLL for (index_t term = part; term < terms; term += Config::unroll * parts) {
          Pack<Element, width> loaded[Config::unroll];
          UNROLL for (int j = 0; j < Config::unroll; ++j)
            loaded[j] = load_term(p, t, reader, rows, term + j * parts, i < results && term + j * parts < terms);
          UNROLL for (int j = 0; j < Config::unroll; ++j) {
            UNROLL for (int e = 0; e < width; ++e) acc[v][e] = fn::add(acc[v][e], loaded[j][e]);
#ifdef CK_HOST
            asm volatile("");  // This keeps GCC 12 from vectorising the loop, which gave wrong sums of integer pairs.
#endif
          }
        }
      }
    }
    if constexpr (parts > 1) {
      static_assert(vectors == 1);
      reduce_parts(acc[0]);
    }

    Epilogue<typename Config::Visitor> epilogue;
    epilogue.begin_tile(p, t);
    UNROLL for (int v = 0; v < vectors; ++v)
      UNROLL for (int e = 0; e < width; e += Result::vector) {
        const index_t i = first + v * threads_across * width + e;
        const auto coord = Result::origin(p, t) + Result::row(p, t, i);
        if (part > 0 || i >= results || !Result::inside(p, t, coord)) continue;
        if constexpr (is_copy) {  // A copy has no accumulators and no epilogue: it keeps every bit, a NaN's too.
          Pack<Element, Result::vector> bits;
          UNROLL for (int k = 0; k < Result::vector; ++k) bits.put(k, copies[v].bits(e + k));
          store_global<sizeof(Element) * Result::vector>(Result::data(p, t) + coord.offset[0], bits);
        } else {
          epilogue.template store<Result>(p, t, coord, epilogue.template load<Result>(p, t, coord), acc[v] + e);
        }
      }
    epilogue.end_tile(p, t);
    if constexpr (Config::discards) discard_terms(p, t, first, part);
  }
};
