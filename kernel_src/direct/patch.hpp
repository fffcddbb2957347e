// What the direct kernels share: copies of a tile, the persistent loop over tiles, and the grid of waves.
//
// With few channels, an implicit GEMM reads each pixel once for every tap. A direct kernel instead copies the patch of
// the source that a tile of pixels needs, halo included, to shared memory once, and the MMAs read every tap from there.
// The patch consists of 16-byte chunks, and chunk i of a pixel's window starts at the element
//
//   Config::window_offset(pixel) + Config::chunk_offset(i)
//
// Except in direct/sliced.hpp, blocks are persistent. Each keeps one channel tile, which is `Config::gemms` independent
// GEMMs, and loops over tiles of pixels. Small groups are merged into one GEMM with a block-diagonal filter.
// ckbuilder/families/direct/geometry.py defines the layouts. Offsets that `Config` computes count elements; addresses
// in shared memory count bytes.
#pragma once

#include "common/epilogue.hpp"
#include "common/mma.hpp"

constexpr int element_bytes = CK_ELEMENT_BYTES;  // of the operands
constexpr int chunk_bytes = 16, chunk_elements = chunk_bytes / element_bytes;
constexpr int atom = 16;  // the M and N of the matrix instruction

// Keeps the MMAs so far ahead of all later reads. AMD's compiler would read all of an unrolled loop's fragments first,
// and spill.
template <class Accumulators> DEVICE void scheduling_barrier(const Accumulators& acc) {
  fence_accumulators(acc);
#if defined(__HIP__)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// The thread's index, hidden from the optimiser. What derives from it is recomputed here, and takes no registers in
// the rest of the loop.
DEVICE int opaque_thread_index() {
  const int thread = opaque(thread_index());
#if !defined(CK_HOST)
  __builtin_assume(u32(thread) < CK_THREADS);
#endif
  return thread;
}

// A fragment from shared memory as the matrix instruction takes it. The copies have done any rounding to TF32.
template <class Config> DEVICE typename Config::Op::Fragment prepared(const typename Config::Op::Fragment& fragment) {
  return Config::Patch::rounds_to_tf32 ? fragment : Config::Op::prepare(fragment);
}

// The size of the fewest equal batches, of up to `max_batch`, that cover `count`.
constexpr int balanced_batch(int count, int max_batch) { return ceil_div(count, ceil_div(count, math::max(max_batch, 1))); }

// A block's copy of a patch, a tile of results or the filters, between global and shared memory.
//
// Row i of `Copy::View` is one chunk, whose `width` elements are adjacent in shared memory from `Copy::shared_offset(i)`
// on. In global memory it takes `vectors` accesses. In each round, adjacent threads take adjacent chunks.
template <class Copy> struct TileCopy {
  using View = typename Copy::View;
  using Element = typename View::Element;
  using Vector = Pack<Element, View::vector>;
  static constexpr int width = Copy::width, vectors = width / View::vector, rounds = ceil_div(Copy::chunks, CK_THREADS);

  template <int n> struct Prefetched { Vector vector[n][vectors]; };

  // With the plain index, the compiler hoists the chunks' address arithmetic out of the loop over tiles.
  static DEVICE int copying_thread() { return Copy::hoisted ? thread_index() : opaque_thread_index(); }

  // Starts the loads of n rounds: with cp.async to shared memory at `base`, or else into `prefetched`. Unless
  // `is_wanted`, they read nothing and give zeros.
  template <int n, class Parameters, class Tile>
  static DEVICE void start_loads(const Parameters& p, const Tile& t, int first_round, Prefetched<n>& prefetched, int base,
                                 bool is_wanted = true) {
    const GlobalReader<Element, View::under_2gb> reader(View::data(p, t));
    const auto origin = View::origin(p, t);
    const int thread = copying_thread();
    UNROLL for (int i = 0; i < n; ++i) {
      const int chunk = (first_round + i) * CK_THREADS + thread;
      if (Copy::async && chunk >= Copy::chunks) continue;
      const auto row = origin + View::row(p, t, chunk);
      UNROLL for (int v = 0; v < vectors; ++v) {
        const auto coord = row + View::col(p, t, v * View::vector);
        const bool valid = is_wanted & (chunk < Copy::chunks) & View::inside(p, t, coord);
        if constexpr (Copy::async) {
          const int address = base + element_bytes * Copy::shared_offset(chunk) + v * Vector::bytes;
          cp_async<Vector::bytes>(address, reader.data + coord.offset[0], valid);
        } else {
          prefetched.vector[i][v] = load_operand<View>(p, t, reader, coord, valid);
        }
      }
    }
  }

  // Stores to shared memory what `start_loads` left in registers.
  template <int n> static DEVICE void store_prefetched(int first_round, const Prefetched<n>& prefetched, int base) {
    if constexpr (!Copy::async) {
      const int thread = copying_thread();
      UNROLL for (int i = 0; i < n; ++i) {
        const int chunk = (first_round + i) * CK_THREADS + thread;
        Pack<Element, width> elements;
        UNROLL for (int v = 0; v < vectors; ++v) elements.put(v * View::vector, prefetched.vector[i][v]);
        if constexpr (Copy::rounds_to_tf32) round_to_tf32(elements);
        if (chunk < Copy::chunks)
          store_shared<element_bytes * width>(base + element_bytes * Copy::shared_offset(chunk), elements);
      }
    }
  }

  // Rounds the chunks that this thread's cp.async has brought. A thread sees its own copies without a barrier.
  static DEVICE void round_in_place(int base) {
    if constexpr (Copy::async && Copy::rounds_to_tf32) {
      constexpr int batch = balanced_batch(rounds, 4);
      const int thread = copying_thread();
      UNROLL for (int first_round = 0; first_round < rounds; first_round += batch) {
        const auto chunk = [&](int i) { return (first_round + i) * CK_THREADS + thread; };
        const auto address = [&](int i) { return base + element_bytes * Copy::shared_offset(chunk(i)); };
        Words<element_bytes * width> values[batch] = {};
        UNROLL for (int i = 0; i < batch; ++i)
          if (chunk(i) < Copy::chunks) values[i] = load_shared<element_bytes * width>(address(i));
        UNROLL for (int i = 0; i < batch; ++i) {
          round_to_tf32(values[i]);
          if (chunk(i) < Copy::chunks) store_shared<element_bytes * width>(address(i), values[i]);
        }
      }
    }
  }

  // Copies everything to shared memory, and calls `after_first_loads` while the first batch is in flight.
  template <class Parameters, class Tile, class Function>
  static DEVICE void load_all(const Parameters& p, const Tile& t, int base, Function after_first_loads) {
    constexpr int max_registers = 40, registers_per_chunk = math::max(vectors, chunk_bytes / 4);
    constexpr int batch = balanced_batch(rounds, max_registers / registers_per_chunk);
    NO_UNROLL for (int first_round = 0; first_round < rounds; first_round += batch) {
      Prefetched<batch> prefetched;
      start_loads(p, t, first_round, prefetched, base);
      if (first_round == 0) after_first_loads();
      store_prefetched(first_round, prefetched, base);
    }
  }

  // Copies a tile of results from shared memory at `base` through the epilogue to global memory. `Staged` is fp32, or,
  // if there is no epilogue op, may be the result's 16-bit type. A visitor then sees accumulators that are rounded.
  template <class Staged, class Parameters, class Tile, class Visitor>
  static DEVICE void store_all(const Parameters& p, const Tile& t, int base, Epilogue<Visitor>& epilogue) {
    constexpr int staged_bytes = sizeof(Staged), run = math::min(width, 16 / staged_bytes);
    constexpr int max_vectors = 4, batch = balanced_batch(rounds, max_vectors / vectors);
    constexpr bool is_rounded = staged_bytes < 4;
    const auto origin = View::origin(p, t);
    const int thread = copying_thread();
    const auto store_batch = [&](int first_round) CK_INLINE {
      // All of a batch's inputs are loaded before any of its stores, which could alias them.
      typename View::Coord coord[batch][vectors];
      typename View::Inputs inputs[batch][vectors];
      Pack<Staged, width> staged[batch];
      bool valid[batch][vectors];
      UNROLL for (int i = 0; i < batch; ++i) {
        const int unclamped = (first_round + i) * CK_THREADS + thread, chunk = math::min(unclamped, Copy::chunks - 1);
        UNROLL for (int e = 0; e < width; e += run) {
          const int address = base + staged_bytes * (Copy::shared_offset(chunk) + e);
          staged[i].put(e, Pack<Staged, run>{load_shared<staged_bytes * run>(address)});
        }
        UNROLL for (int v = 0; v < vectors; ++v) {
          coord[i][v] = origin + View::row(p, t, chunk) + View::col(p, t, v * View::vector);
          valid[i][v] = (unclamped < Copy::chunks) & View::inside(p, t, coord[i][v]);
          if (valid[i][v]) inputs[i][v] = epilogue.template load<View>(p, t, coord[i][v]);
        }
      }
      UNROLL for (int i = 0; i < batch; ++i)
        UNROLL for (int v = 0; v < vectors; ++v) {
          if (!valid[i][v]) continue;
          Pack<Staged, View::vector> values;
          UNROLL for (int e = 0; e < View::vector; ++e) values.put(e, staged[i].bits(v * View::vector + e));
          if constexpr (is_rounded) {  // These are the result's bits already, so they are stored as they are.
            UNROLL for (int e = 0; e < View::vector; ++e)
              epilogue.template visit<View>(p, t, coord[i][v], true, inputs[i][v], e, values[e]);
            store_global<Vector::bytes>(View::data(p, t) + coord[i][v].offset[0], values);
          } else {
            epilogue.template store<View>(p, t, coord[i][v], inputs[i][v], values);
          }
        }
    };
    if constexpr (Copy::hoisted) {  // Hoisted addresses lie in registers, which a loop cannot index.
      UNROLL for (int first_round = 0; first_round < rounds; first_round += batch) store_batch(first_round);
    } else {
      NO_UNROLL for (int first_round = 0; first_round < rounds; first_round += batch) store_batch(first_round);
    }
  }
};

// One operand's pipeline into shared memory at `base`. With cp.async it has `Config::stages` stages. Otherwise it has
// one, and the next tile is prefetched into registers while the current one is multiplied.
template <class Config, class Copy, int base> struct OperandPipeline {
  using Copier = TileCopy<Copy>;
  typename Copier::template Prefetched<Copier::rounds> prefetched;

  static DEVICE int address(int stage) { return base + (Copy::async ? stage * Copy::stage_bytes : 0); }

  // The two kinds of load start at different points of the loop. This does nothing unless `async` is the operand's kind.
  template <bool async> DEVICE void start_loads(const typename Config::Parameters& p, const typename Config::Tile& t, int stage) {
    if constexpr (async == Copy::async) Copier::start_loads(p, t, 0, prefetched, address(stage));
  }
  DEVICE void store_prefetched() const { Copier::store_prefetched(0, prefetched, base); }
  DEVICE void round_in_place(int stage) const { Copier::round_in_place(address(stage)); }
};

// A block's loop over its tiles of pixels. The blocks of one channel tile take those round-robin. Adjacent blocks have
// the same pixels and different channel tiles, so that between them they use whole cache lines at about the same time.
template <class Config> struct PersistentLoop {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;

  static constexpr int blocks_per_pixel_tile = Config::channel_tiles * Config::slices;
  static DEVICE index_t blocks(const Parameters& p) { return blocks_per_pixel_tile * Config::blocks_per_channel_tile(p); }
  static DEVICE index_t first_pixel_tile() { return block_index() / blocks_per_pixel_tile; }

  // The views read the channel tile from `batch`, the pixel tile from `row`, and the split-K partial from `split`.
  // In backward weight a block may have only a slice of the source's channels, which they read from `col`.
  static DEVICE Tile tile(const Parameters& p, index_t pixel_tile) {
    Tile t{};
    t.batch = block_index() % Config::channel_tiles;
    t.col = block_index() / Config::channel_tiles % Config::slices;
    t.split = first_pixel_tile();
    t.row = pixel_tile;
    t.derive(p);
    return t;
  }

  // A cp.async group is committed even past the last tile, so that the count of groups in flight stays the same.
  template <bool async, class... Operands>
  static DEVICE void start_loads(const Parameters& p, index_t pixel_tile, int stage, Operands&... operands) {
    if (pixel_tile < Config::pixel_tiles(p)) {
      const Tile t = tile(p, pixel_tile);
      (operands.template start_loads<async>(p, t, stage), ...);
    }
    if constexpr (async) cp_async_commit_group();
  }

  // Fills the operands' pipelines.
  template <class... Operands> static DEVICE void prologue(const Parameters& p, Operands&... operands) {
    start_loads<false>(p, first_pixel_tile(), 0, operands...);
    NO_UNROLL for (int stage = 0; stage < Config::stages; ++stage)
      start_loads<true>(p, first_pixel_tile() + stage * Config::blocks_per_channel_tile(p), stage, operands...);
  }

  // For each tile, `multiply(t, stage)` may read the operands, and then `store(t)` may read what any thread wrote in it.
  template <class Multiply, class Store, class... Operands>
  static DEVICE void run(const Parameters& p, Multiply multiply, Store store, Operands&... operands) {
    int stage = 0;
    NO_UNROLL for (index_t i = first_pixel_tile(); i < Config::pixel_tiles(p); i += Config::blocks_per_channel_tile(p)) {
      (operands.store_prefetched(), ...);
      cp_async_wait_group<Config::stages - 1>();
      (operands.round_in_place(stage), ...);
      barrier();  // The operands have arrived, and the last tile's results have been read.
      start_loads<false>(p, i + Config::blocks_per_channel_tile(p), 0, operands...);
      const Tile t = tile(p, i);
      multiply(t, stage);
      barrier();  // The stage is free, and the results are complete.
      start_loads<true>(p, i + Config::stages * Config::blocks_per_channel_tile(p), stage, operands...);
      store(t);
      stage = stage + 1 == Config::stages ? 0 : stage + 1;
    }
  }
};

// A wave's position in the block's grid of GEMMs x columns x window x pixels. Only backward weight splits the window.
template <class Config> struct WaveCoord {
  int gemm, first_column, window_part, pixel_part;

  DEVICE WaveCoord() {
    u32 wave = wave_index();
    gemm = wave % Config::gemms;
    wave /= Config::gemms;
    first_column = wave % Config::waves_n * Config::n * atom;
    wave /= Config::waves_n;
    window_part = wave % Config::waves_window;
    pixel_part = wave / Config::waves_window;
  }
};
