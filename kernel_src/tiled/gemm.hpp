// The portable GEMM: a block computes one tile of E = epilogue(A B^T), where A, B and E are views (core/view.hpp).
// Every direction of convolution, as an implicit GEMM, and every grouped GEMM is this kernel with other views.
// CK's XDL and DL kernels differ in `Op` alone: matrix instructions (common/mma.hpp) or dot products (common/dot.hpp).
//
//   global memory --load--> registers --store--> shared memory --fragment--> registers --Op--> accumulators
//                 \_____cp.async or LDS DMA_____/
#pragma once

#include "common/epilogue.hpp"
#include "common/gate.hpp"
#include "tiled/block_scales.hpp"
#include "tiled/loader.hpp"
#include "tiled/shuffle_layout.hpp"
#include "tiled/stream_k.hpp"
#include "tiled/work_queue.hpp"

// The source includes tiled/dma_loop.hpp or tiled/multistage_loop.hpp if it needs one of these.
template <class Config, class Gemm> struct DmaLoop;
template <class Config, class Gemm> struct MultistageLoop;

template <class Config> struct TiledGemm {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Accumulator = typename Op::Accumulator;
  using E = typename Config::E;
  using LoaderA = Loader<Config, false>;
  using LoaderB = Loader<Config, true>;
  using Scales = conditional_t<Config::block_scales, BlockScales<Config>, NoScales>;
  using Gate = typename Config::Gate;
  using Item = WorkItem<Tile>;

  static constexpr int wave_rows = Config::tile_m / Config::waves_m, wave_cols = Config::tile_n / Config::waves_n;
  static constexpr int m = wave_rows / Op::rows, n = wave_cols / Op::cols;  // MMA atoms in a wave's tile
  static constexpr int fragment_k = Op::elements * Op::groups, fragments = Config::tile_k / fragment_k;
  static constexpr int operand_bytes = LoaderA::bytes + LoaderB::bytes, stage_bytes = operand_bytes + Scales::bytes;
  using Accumulators = typename Op::Accumulators[m][n];

  struct Fragments { typename Op::Fragment a[m], b[n]; };

  static DEVICE int wave_row() { return wave_index() / Config::waves_n * wave_rows; }
  static DEVICE int wave_col() { return wave_index() % Config::waves_n * wave_cols; }

  static DEVICE void multiply(Accumulators& acc, const Fragments& f) {
    if constexpr (Config::interwave) raise_wave_priority();
    Op::multiply(acc, f.a, f.b);
    if constexpr (Config::interwave) lower_wave_priority();
  }

  // One quarter of the wave's tile: that of these halves of A's and B's fragments.
  static DEVICE void multiply_quarter(Accumulators& acc, const Fragments& f, int half_a, int half_b) {
    UNROLL for (int i = half_a * m / 2; i < (half_a + 1) * m / 2; ++i) {
      using Row = typename Op::Accumulators[1][math::max(n / 2, 1)];
      using Half = typename Op::Fragment[math::max(n / 2, 1)];
      Op::multiply(reinterpret_cast<Row&>(acc[i][half_b * n / 2]), {f.a[i]}, reinterpret_cast<const Half&>(f.b[half_b * n / 2]));
    }
  }

  // Ends a region that AMD's compiler schedules as one, and has it spread these accesses among the region's MMAs.
  template <int mmas = 0, int lds_reads = 0, int lds_stores = 0, int global_loads = 0> static DEVICE void end_region() {
#if defined(__HIP__)
    interleave<mmas, lds_reads, lds_stores, global_loads>();
#endif
  }

  // The main loop that takes any operands. A k-tile waits in one of `prefetch` sets of registers, and is stored to shared
  // memory `lead` iterations before it is multiplied.
  //
  // A plain iteration loads, multiplies and stores in turn. An interleaved one hides every access behind MMAs: it reads
  // its fragments during the last MMAs of the iteration before, and stores and loads during its own.
  template <class Meanwhile>
  static DEVICE void main_loop(const Parameters& p, const Tile& t, index_t first_k, index_t end_k, Accumulators& acc, Meanwhile meanwhile) {
    constexpr int stages = Config::stages, prefetch = Config::prefetch, lead = math::max(stages - 1, 1);
    const index_t k_tiles = ceil_div(end_k - first_k, Config::tile_k);
    const LoaderA a(p, t, t.row, wave_row());
    const LoaderB b(p, t, t.col, wave_col());
    const Scales scales(p, t);
    typename Scales::Registers prefetched_scales[prefetch];
    typename LoaderA::Registers prefetched_a[prefetch];
    typename LoaderB::Registers prefetched_b[prefetch];
    Fragments deferred{};  // An interleaved iteration leaves its last fragments for the next one to multiply.
    int read_stage = 0, write_stage = (stages - 1) * stage_bytes;  // as byte offsets

    // If `branch_free`, k-tiles past the end load zeros: at a branch, AMD's compiler loses count of the loads in flight.
    const auto load = [&](index_t k_tile, int set, int stage) CK_INLINE {
      if (Config::branch_free || k_tile < k_tiles) {
        a.load(p, t, first_k + k_tile * Config::tile_k, end_k, prefetched_a[set % prefetch], stage);
        b.load(p, t, first_k + k_tile * Config::tile_k, end_k, prefetched_b[set % prefetch], stage + LoaderA::bytes);
        scales.load(p, t, first_k + k_tile * Config::tile_k, end_k, prefetched_scales[set % prefetch]);
      }
      cp_async_commit_group();
    };
    const auto store = [&](index_t k_tile, int set, int stage) CK_INLINE {
      if (Config::branch_free || k_tile < k_tiles) {
        a.store(prefetched_a[set % prefetch], stage);
        b.store(prefetched_b[set % prefetch], stage + LoaderA::bytes);
        scales.store(prefetched_scales[set % prefetch], stage + operand_bytes);
      }
    };
    const auto read = [&](Fragments& f, int k) CK_INLINE {
      UNROLL for (int i = 0; i < m; ++i) f.a[i] = a.fragment(read_stage, i * Op::rows, k * fragment_k);
      UNROLL for (int j = 0; j < n; ++j) f.b[j] = b.fragment(read_stage + LoaderA::bytes, j * Op::cols, k * fragment_k);
    };

    const auto read_half = [&](Fragments& f, int half) CK_INLINE {
      UNROLL for (int i = half * m / 2; i < (half + 1) * m / 2; ++i) f.a[i] = a.fragment(read_stage, i * Op::rows, 0);
      UNROLL for (int j = half * n / 2; j < (half + 1) * n / 2; ++j) f.b[j] = b.fragment(read_stage + LoaderA::bytes, j * Op::cols, 0);
    };

    const auto iterate = [&](index_t k_tile, int set) CK_INLINE {
      const index_t next = k_tile + lead;
      if constexpr (stages == prefetch) {  // The stages follow the register sets, so their offsets are constants.
        read_stage = set * stage_bytes;
        write_stage = (set + lead) % stages * stage_bytes;
      }
      cp_async_wait_group<math::max(stages - 2, 0)>();
      barrier();
      if constexpr (Config::by_quarters) {
        // The k-tile has a single fragment along K, so what it defers is the last quarter of the wave's tile.
        constexpr int mmas = m * n * Op::instructions / 4, reads = (m * LoaderA::reads + n * LoaderB::reads) / 2;
        read_half(deferred, 0);
        multiply_quarter(acc, deferred, 1, 1);  // of the k-tile before
        end_region<mmas, reads>();
        read_half(deferred, 1);
        multiply_quarter(acc, deferred, 0, 0);
        end_region<mmas, reads>();
        if constexpr (stages == 1) barrier();
        store(next, set + lead, write_stage);
        load(next + prefetch, set + lead, write_stage);
        multiply_quarter(acc, deferred, 0, 1);
        multiply_quarter(acc, deferred, 1, 0);
        end_region<2 * mmas, 0, LoaderA::stores + LoaderB::stores, LoaderA::loads + LoaderB::loads>();
      } else if constexpr (Config::interleaved) {
        constexpr int mmas = m * n * Op::instructions, reads = m * LoaderA::reads + n * LoaderB::reads;
        Fragments f[fragments];
        UNROLL for (int k = 0; k < fragments - 1; ++k) read(f[k], k);
        multiply(acc, deferred);
        end_region<mmas, (fragments - 1) * reads>();
        read(deferred, fragments - 1);
        if constexpr (stages == 1) barrier();
        store(next, set + lead, write_stage);
        load(next + prefetch, set + lead, write_stage);
        UNROLL for (int k = 0; k < fragments - 1; ++k) multiply(acc, f[k]);
        end_region<(fragments - 1) * mmas, reads, LoaderA::stores + LoaderB::stores, LoaderA::loads + LoaderB::loads>();
        if constexpr (Op::accumulators > 1) fence_accumulators(acc);
      } else {
        load(next + prefetch - 1, set + lead + prefetch - 1, write_stage);
        end_region();
        // One fragment of dot products is hundreds of instructions already, so that loop is not unrolled.
        constexpr int unrolled = Op::accumulators == 1 ? 1 : fragments;
        Accumulators unscaled = {};
        NO_UNROLL for (int first = 0; first < fragments; first += unrolled)
          UNROLL for (int k = first; k < first + unrolled; ++k) {
            Fragments f;
            read(f, k);
            multiply(Config::block_scales ? unscaled : acc, f);
            if constexpr (sizeof(typename Op::Fragment) > 16) end_region();  // Reading these further ahead would spill.
          }
        if constexpr (Config::block_scales) Scales::add_scaled(acc, unscaled, read_stage + operand_bytes, wave_row(), wave_col());
        if constexpr (Op::accumulators > 1) fence_accumulators(acc);
        end_region();
        if constexpr (stages == 1) barrier();
        store(next, set + lead, write_stage);
        end_region();
      }
      write_stage = read_stage;
      read_stage = read_stage == (stages - 1) * stage_bytes ? 0 : read_stage + stage_bytes;
    };

    // The prologue fills the pipeline.
    static_for<lead + prefetch - 1 + Config::interleaved>([&](auto index) CK_INLINE {
      constexpr int k_tile = decltype(index)::value, arrived = k_tile - prefetch + 1;
      load(k_tile, k_tile, k_tile * stage_bytes);
      end_region();
      if constexpr (arrived == 0) meanwhile();
      if (arrived >= 0 && arrived < lead) store(arrived, arrived, arrived * stage_bytes);
    });
    // Registers cannot be indexed, so the loop is unrolled over the register sets, and a tail takes what is left.
    index_t k_tile = 0;
    NO_UNROLL for (; k_tile + prefetch <= k_tiles; k_tile += prefetch)
      static_for<prefetch>([&](auto set) CK_INLINE { iterate(k_tile + set.value, set.value); });
    static_for<prefetch - 1>([&](auto set) CK_INLINE {
      if (k_tile + set.value < k_tiles) iterate(k_tile + set.value, set.value);
    });
    if constexpr (Config::by_quarters) multiply_quarter(acc, deferred, 1, 1);
    else if constexpr (Config::interleaved) multiply(acc, deferred);
  }

  // Adds an item's products to the accumulators. `meanwhile` may use those, and shared memory. If the configuration
  // `overlaps_tiles`, it runs while the first loads are in flight, and otherwise before them.
  template <class Meanwhile> static DEVICE void multiply_item(const Parameters& p, const Item& item, Accumulators& acc, Meanwhile meanwhile) {
    const auto loop = [&](auto after_first_loads) CK_INLINE {
      if constexpr (Config::dma) DmaLoop<Config, TiledGemm>(p, item.t, item.end_k).run(item.first_k, acc);
      else if constexpr (Config::multistage) MultistageLoop<Config, TiledGemm>(p, item).run(acc, after_first_loads);
      else main_loop(p, item.t, item.first_k, item.end_k, acc, after_first_loads);
    };
    if constexpr (Config::overlaps_tiles) {
      loop(meanwhile);
    } else {
      meanwhile();
      if (item.first_k < item.end_k) loop([] {});
    }
  }

  // CShuffle: each wave passes its accumulators through shared memory, `height` rows at a time, so that a lane gets
  // adjacent columns. The epilogue's inputs and the result then move as wide vectors. If there is no epilogue, the
  // configuration may have the results rounded first, so that fewer bytes pass.
  static DEVICE void shuffle_and_store(const Parameters& p, const Tile& t, const Accumulators& acc) {
    using Shuffled = conditional_t<Config::rounds_first, typename E::Element, Accumulator>;
    constexpr int size = sizeof(Shuffled), height = Config::shuffle_height;
    constexpr int adjacent = is_gated<Gate> ? 2 : 1;  // A lane takes so many vectors side by side.
    constexpr int vectors_per_row = wave_cols / E::vector, vectors_per_lane = ceil_div(height * vectors_per_row, adjacent * CK_WAVE) * adjacent;
    constexpr int unroll = vectors_per_lane % 4 ? adjacent : 4, run = math::min(E::vector, 16 / size);
    using Layout = ShuffleLayout<Op, size, wave_cols, adjacent * E::vector * size>;
    // Otherwise a persistent block would keep all that follows from its lane in registers, from tile to tile.
    const int lane = Config::persistent ? u32(opaque(thread_index())) % CK_WAVE : lane_index();
    const int base = wave_index() * height * Layout::pitch;
    Epilogue<typename Config::Visitor> epilogue;
    epilogue.begin_tile(p, t);
    // NVRTC 13.0 would leave a plain loop rolled here, and the accumulators in memory.
    static_for<wave_rows / height>([&](auto pass) CK_INLINE {
      constexpr int top = pass.value * height;
      if (top == 0) barrier();
      else wave_barrier();
      UNROLL for (int i = top / Op::rows; i < ceil_div(top + height, Op::rows); ++i)
        UNROLL for (int j = 0; j < n; ++j)
          UNROLL for (int r = 0; r < Op::accumulators; r += Op::run) {
            // A pass may take half of an atom's rows. Which half an accumulator lies in is the same for all lanes.
            if (height < Op::rows && Op::accumulator_row(0, r) / height != top % Op::rows / height) continue;
            const int address = Layout::of_accumulator(base, lane, i * Op::rows - top, j * Op::cols, r);
            const auto pack = Pack<Shuffled, Op::run>::of([&](int e) { return acc[i][j][r + e]; });
            store_shared<size * Op::run>(address, pack);
          }
      wave_barrier();

      // The inputs of `unroll` vectors are loaded before any of their stores, which could alias them.
      NO_UNROLL for (int first = 0; first < vectors_per_lane; first += unroll) {
        typename E::Coord coord[unroll];
        typename E::Inputs inputs[unroll];
        Words<size * run> rounded[unroll];
        index_t rows[unroll], cols[unroll];
        int shared_offset[unroll];  // It is -1 for a vector outside the result.
        UNROLL for (int i = 0; i < unroll; ++i) {
          const u32 vector = (first + i - i % adjacent) * CK_WAVE + lane * adjacent + i % adjacent;
          const u32 r = vector / vectors_per_row, c = vector % vectors_per_row * E::vector;
          const index_t row = rows[i] = t.row + wave_row() + top + r, col = cols[i] = t.col + wave_col() + c;
          coord[i] = E::origin(p, t) + E::row(p, t, row) + E::col(p, t, col);
          const bool valid = r < height && row < E::rows(p, t) && col < E::cols(p, t) && E::inside(p, t, coord[i]);
          const int start = Layout::of_run(base, r, c);
          shared_offset[i] = valid ? start : -1;
          if constexpr (Config::rounds_first) rounded[i] = load_shared<size * run>(r < height ? start : base);
          else if (valid && !t.zero_fill) inputs[i] = epilogue.template load<E>(p, t, coord[i]);
        }
        UNROLL for (int i = 0; i < unroll; i += adjacent) {
          if constexpr (Config::rounds_first) {
            store_global_if<size * run>(shared_offset[i] >= 0, E::data(p, t) + coord[i].offset[0], rounded[i]);
          } else if (shared_offset[i] >= 0) {
            Pack<Accumulator, adjacent * E::vector> values;
            UNROLL for (int e = 0; e < adjacent * E::vector; e += run)
              values.put(e, Pack<Accumulator, run>{load_shared<size * run>(Layout::within_run(shared_offset[i], size * e))});
            if constexpr (is_gated<Gate>) store_gated<Gate, E>(epilogue, p, t, rows[i], cols[i], coord + i, inputs + i, values);
            else epilogue.template store<E>(p, t, coord[i], inputs[i], values);
          }
        }
      }
    });
    epilogue.end_tile(p, t);
  }

  // Stream-K's sums of a part of a tile go to their slot as the lanes hold them.
  static DEVICE void store_partial(const Parameters& p, const Item& item, const Accumulators& acc) {
    const int lane = u32(opaque(thread_index())) % CK_WAVE;
    UNROLL for (int i = 0; i < m; ++i)
      UNROLL for (int j = 0; j < n; ++j)
        UNROLL for (int r = 0; r < Op::accumulators; r += Op::run) {
          const int row = wave_row() + i * Op::rows + Op::accumulator_row(lane, r), col = wave_col() + j * Op::cols + Op::accumulator_col(lane, r);
          const auto pack = Pack<Accumulator, Op::run>::of([&](int e) { return acc[i][j][r + e]; });
          store_global<sizeof(Accumulator) * Op::run>(partial_at<Config>(p, item.t, item.slot, row, col), pack);
        }
  }

  static DEVICE void store_item(const Parameters& p, const Item& item, const Accumulators& acc) {
    if constexpr (Config::stream_k)
      if (item.slot >= 0) return store_partial(p, item, acc);
    shuffle_and_store(p, item.t, acc);
  }

  static DEVICE void clear(Accumulators& acc) {
    UNROLL for (int i = 0; i < m; ++i)
      UNROLL for (int j = 0; j < n; ++j)
        UNROLL for (int r = 0; r < Op::accumulators; ++r) acc[i][j][r] = 0;
  }

  // A persistent block stores each item once the next one's loads have started. The item after its last has no K.
  static DEVICE void run_persistent(const Parameters& p) {
    WorkQueue<Config> queue(p);
    Item item{}, previous{};
    if (!queue.next(p, item)) return;
    Accumulators acc = {};
    NO_UNROLL for (bool has_previous = false, has_item = true;; has_previous = true) {
      multiply_item(p, item, acc, [&]() CK_INLINE {
        if (has_previous) store_item(p, previous, acc);
        if constexpr (!(Config::multistage && Config::overlaps_tiles)) barrier();  // The first k-tile overwrites the shuffle.
        clear(acc);
      });
      if (!has_item) return;
      previous = item;
      has_item = queue.next(p, item);
    }
  }

  static DEVICE void run(const Parameters& p) {
    using TileGrid = typename Config::TileGrid;
    if (block_index() >= Config::Grid::blocks(p)) return;
    grid_dependency_wait_and_launch();
    if constexpr (Config::persistent) {
      run_persistent(p);
    } else {
      Item item{};
      const u32 index = remap_xcd<Config::xcds>(block_index(), TileGrid::blocks(p));
      if (!Config::Scheduler::template locate<TileGrid>(p, Config::reverses_tiles ? TileGrid::blocks(p) - 1 - index : index, item.t)) return;
      complete_item<Config>(p, item);
      Accumulators acc = {};
      multiply_item(p, item, acc, [] {});
      shuffle_and_store(p, item.t, acc);
    }
  }
};
