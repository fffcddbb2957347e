// The epilogue of Hopper's GEMM. A consumer warpgroup stores its accumulators in boxes of 64 x `box_n`, by one of
// three paths:
//
//   direct    32-bit results and split-K partials go straight from the accumulators' registers to global memory.
//   staged    16-bit results are computed in those registers, and written to a buffer in shared memory by stmatrix.
//             They leave it by a TMA store or, where TMA cannot, as wide vectors. A residual may come in by TMA to the
//             same buffer, where each result then replaces its own input.
//   shuffled  The accumulators themselves pass through the buffer, as in CK's CShuffle, so that a thread gets adjacent
//             elements. 8-bit results, and large inputs that TMA cannot bring, then move as wide vectors. 32-bit results
//             may go this way too, so that a warp stores whole cache lines.
//
// A gate takes the staged path. Each two boxes of E, which is stored only if it is kept, make one box of its result.
// The functions that store a box take their `Output`'s views and TMA store from `Config`, or from its `Gate`.
//
// A buffer holds a box as swizzled lines that run along the result's memory: along N, or along M if `stores_along_m`.
#pragma once

#include "arch/sm90.hpp"
#include "common/gate.hpp"
#include "common/swizzle.hpp"

template <class Config, class Epilogue> struct Sm90Moments;  // The source includes sm90/moments.hpp if it needs this.

struct NoMoments {
  DEVICE void begin_tile(index_t, index_t) {}
  template <class... Arguments> DEVICE void finish_block(const Arguments&...) {}
  template <class... Arguments> DEVICE void add_box(const Arguments&...) {}
  template <class... Arguments> DEVICE void finish_box(const Arguments&...) {}
};

template <class Config> struct Sm90Epilogue {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Accumulator = typename Config::Accumulator;
  using Accumulators = Accumulator[Config::m_atoms][Config::wgmma_n / 2];
  using Callbacks = Epilogue<typename Config::Visitor>;  // what happens to each element (common/epilogue.hpp)

  // Two views of the result. `E` is oriented as the accumulators are, and has vectors of one or two elements.
  // `Lines` is oriented as a buffer is: its rows are the lines, and its vectors are as wide as memory allows.
  using E = typename Config::E;
  using Lines = typename Config::Lines;
  using Gate = typename Config::Gate;

  static constexpr bool along_m = Config::stores_along_m;
  static constexpr int box_n = Config::box_n, boxes_n = Config::wgmma_n / box_n, boxes = Config::m_atoms * boxes_n;
  static constexpr int accumulators_per_box = box_n / 2;  // in each thread
  static constexpr int buffers = Config::epilogue_buffers, element_bytes = Config::shuffle_epilogue ? 4 : 2;
  static constexpr int line_length = along_m ? 64 : box_n, line_bytes = line_length * element_bytes;
  static constexpr int vectors_per_line = line_length / Lines::vector;
  static constexpr int vectors_per_thread = 64 * box_n / Lines::vector / warpgroup_threads;

  int consumer;
  int buffer = 0;
  u32 residual_parity = 0;
  conditional_t<Config::takes_moments, Sm90Moments<Config, Sm90Epilogue>, NoMoments> moments;

  static DEVICE Mbarrier residual_barrier(int consumer) { return {shared_address(Config::residual_barrier_offset + 8 * consumer)}; }

  // Whether a box lies within the tile, which the launch may have narrowed.
  static DEVICE bool has_box(const Parameters& p, int box) {
    const int first_col = box % boxes_n * box_n;
    return first_col < Config::min_wgmma_n || first_col < Config::launch_tile_n(p);
  }

  static DEVICE u32 thread_in_warpgroup() { return u32(thread_index()) % warpgroup_threads; }

  // wgmma's layout of accumulators. Warp w has rows 16w to 16w + 15. Of each 8 columns, lane 4r + c has columns 2c and
  // 2c + 1, first of row r and then of row r + 8.
  static DEVICE int accumulator_row(u32 thread, int i) { return thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8; }
  static DEVICE int accumulator_col(u32 thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

  // Where a thread's vector i lies in a buffer. Adjacent threads have adjacent vectors, so their stores coalesce.
  static DEVICE int vector_line(u32 thread, int i) { return i * (warpgroup_threads / vectors_per_line) + thread / vectors_per_line; }
  static DEVICE int vector_element(u32 thread) { return thread % vectors_per_line * Lines::vector; }

  DEVICE int buffer_offset(int number) const {
    return Config::epilogue_offset + (consumer * buffers + number) * 64 * box_n * element_bytes;
  }

  // Consecutive boxes take different buffers. One barrier for each box then says both that its buffer is written and
  // that the next box's buffer is free.
  DEVICE int next_buffer() {
    const int offset = buffer_offset(buffer);
    buffer = buffer + 1 == buffers ? 0 : buffer + 1;
    return offset;
  }

  // An element of a view, and whether it lies within the result.
  template <class View> struct Position {
    typename View::Coord coord;
    bool valid;

    DEVICE Position() {}
    DEVICE Position(const Parameters& p, const Tile& t, index_t row, index_t col)
        : coord(View::origin(p, t) + View::row(p, t, row) + View::col(p, t, col)),
          valid((row < View::rows(p, t)) & (col < View::cols(p, t)) & View::inside(p, t, coord)) {}
  };

  // The position of an element of a line, in the box whose first element is (row, col).
  template <class View = Lines>
  static DEVICE Position<View> line_position(const Parameters& p, const Tile& t, index_t row, index_t col, int line, int element) {
    return {p, t, (along_m ? col : row) + line, (along_m ? row : col) + element};
  }

  // Before the main loop, prefetches into L2 what the epilogue will read. That includes a result that has no runs
  // as long as a 32-byte sector, since L2 has to read each sector that is filled only in part.
  static DEVICE void prefetch_inputs(const Parameters& p, const Tile& t, index_t row, index_t col) {
    if constexpr (Config::prefetch_step > 0) {
      constexpr int height = 64 * Config::m_atoms, lines = along_m ? Config::wgmma_n : height;
      constexpr int per_line = ceil_div(along_m ? height : Config::wgmma_n, Config::prefetch_step);
      NO_UNROLL for (u32 i = thread_in_warpgroup(); i < lines * per_line && !t.zero_fill; i += warpgroup_threads) {
        const auto position = line_position(p, t, row, col, i / per_line, i % per_line * Config::prefetch_step);
        if (position.valid) Config::prefetch(p, t, position.coord);
      }
    }
  }

  // Before the main loop, starts the TMA loads of the residual. There is then a buffer for every box of the tile.
  DEVICE void load_residual(const Parameters& p, const Tile& t, index_t row, index_t col) {
    if (!Config::stages_residual || thread_in_warpgroup() != 0) return;
    // The previous tile's results must have left the buffers.
    tma_store_wait<0>();
    const Mbarrier loaded = residual_barrier(consumer);
    loaded.arrive_and_expect_tx(Config::m_atoms * 64 * Config::launch_tile_n(p) / Config::consumers_n * element_bytes);
    NO_UNROLL for (int box = 0; box < boxes; ++box) {
      if (Config::min_wgmma_n < Config::wgmma_n && !has_box(p, box)) continue;
      Config::load_residual_box(p, t, row + box / boxes_n * 64, col + box % boxes_n * box_n, shared_address(buffer_offset(box)), loaded.address);
    }
  }

  // Copies a staged box to global memory where TMA cannot: for the last rows of a group, the phases of a stride, and
  // lines that are not aligned to 16 bytes.
  template <class Output> static DEVICE void store_box_by_vectors(const Parameters& p, const Tile& t, index_t row, index_t col, int offset) {
    using Stored = typename Output::Lines;
    static_assert(Stored::vector == Lines::vector);
    constexpr int unroll = Config::stores_by_tma ? 1 : math::min(vectors_per_thread, 4), bytes = 2 * Lines::vector;
    const u32 thread = opaque(thread_in_warpgroup());
    NO_UNROLL for (int first = 0; first < vectors_per_thread; first += unroll)
      UNROLL for (int i = first; i < first + unroll; ++i) {
        const auto position = line_position<Stored>(p, t, row, col, vector_line(thread, i), vector_element(thread));
        const auto vector = load_shared<bytes>(offset + swizzle<line_bytes>(vector_line(thread, i), 2 * vector_element(thread)));
        if (position.valid) store_global<bytes>(Stored::data(p, t) + position.coord.offset[0], vector);
      }
  }

  // The same where lines are evenly spaced, as with channels first. A thread then needs only its first vector's position.
  static DEVICE void store_even_lines(const Parameters& p, const Tile& t, index_t row, index_t col, int offset) {
    // A batch is the whole box or a multiple of eight lines, so the swizzle repeats in each.
    constexpr int bytes = 2 * Lines::vector, batch = math::min(vectors_per_thread, bytes == 2 ? 8 : 4);
    const u32 thread = opaque(thread_in_warpgroup());
    const auto first = line_position(p, t, row, col, vector_line(thread, 0), vector_element(thread));
    const i64 line_stride = Lines::row(p, t, 1).offset[0];
    auto* to = Lines::data(p, t) + first.coord.offset[0];
    index_t lines_left = first.valid ? Lines::rows(p, t) - (along_m ? col : row) - vector_line(thread, 0) : 0;
    NO_UNROLL for (int done = 0; done < vectors_per_thread; done += batch) {
      Words<bytes> loaded[batch];
      UNROLL for (int i = 0; i < batch; ++i)
        loaded[i] = load_shared<bytes>(offset + swizzle<line_bytes>(vector_line(thread, i), 2 * vector_element(thread)));
      UNROLL for (int i = 0; i < batch; ++i) store_global_if<bytes>(vector_line(0, i) < lines_left, to + vector_line(0, i) * line_stride, loaded[i]);
      offset += vector_line(0, batch) * line_bytes;
      to += vector_line(0, batch) * line_stride;
      lines_left -= vector_line(0, batch);
    }
  }

  // Sends a staged box from its buffer to global memory.
  template <class Output> DEVICE void store_staged_box(const Parameters& p, const Tile& t, index_t row, index_t col, int offset) const {
    if constexpr (Config::stores_by_tma) {
      fence_proxy_async();
      // The next box's buffer was last used `buffers` - 1 boxes ago, so all later stores may stay in flight.
      if (!Config::stages_residual && thread_in_warpgroup() == 0) tma_store_wait<math::max(buffers - 2, 0)>();
    }
    warpgroup_barrier(consumer);

    // TMA clips a box at the end of the array, but not at the end of a group within it.
    const bool by_tma = Config::stores_by_tma && (!Config::ragged_m || (along_m ? col + box_n : row + 64) <= t.count);
    if constexpr (Config::has_even_lines) store_even_lines(p, t, row, col, offset);
    else if (!by_tma) store_box_by_vectors<Output>(p, t, row, col, offset);
    if (Config::stores_by_tma && thread_in_warpgroup() == 0) {
      if (by_tma) Output::store_box(p, t, row, col, shared_address(offset));
      // Every box commits a group, if only an empty one, because the wait above counts groups as boxes.
      tma_store_commit();
    }
  }

  // Where a thread's accumulators of one box lie in E, and what the epilogue's expression reads for them.
  static constexpr int vectors = accumulators_per_box / E::vector;
  using Positions = Position<E>[vectors];
  using Inputs = typename E::Inputs[vectors];

  static DEVICE void load_inputs(const Parameters& p, const Tile& t, index_t row, index_t col, Positions& positions, Inputs& inputs) {
    const u32 thread = opaque(thread_in_warpgroup());
    UNROLL for (int i = 0; i < accumulators_per_box; i += E::vector) {
      const index_t r = row + accumulator_row(thread, i), c = col + accumulator_col(thread, i);
      const auto& position = positions[i / E::vector] = {p, t, r, c};
      if constexpr (Config::clamps_inputs) {
        // Without a branch around the load, the compiler loads a channel's bias once for all its pixels.
        const Position<E> clamped(p, t, math::min(r, E::rows(p, t) - 1), math::min(c, E::cols(p, t) - E::vector));
        inputs[i / E::vector] = Callbacks::template load<E>(p, t, clamped.coord);
      } else if (position.valid && !t.zero_fill) {
        inputs[i / E::vector] = Callbacks::template load<E>(p, t, position.coord);
      }
    }
  }

  // The unrounded result for accumulator i of a box. The whole box is staged, in bounds or not, so only a visitor needs
  // to know which elements are.
  static DEVICE auto visit(const Parameters& p, const Tile& t, const Positions& positions, const Inputs& inputs, int i,
                           Accumulator accumulator, Callbacks& callbacks) {
    constexpr bool has_visitor = !is_same_v<typename Config::Visitor, NoVisitor>;
    const int v = i / E::vector;
    const bool is_visited = has_visitor && positions[v].valid && !t.zero_fill;
    return callbacks.template visit<E>(p, t, positions[v].coord, is_visited, inputs[v], i % E::vector, accumulator);
  }

  // Writes result(i) for each of a box's accumulators to a buffer, and stores that. Before the eight results from i on
  // replace what the buffer holds at `at`, it calls before_writing(i, at).
  template <class Output, bool may_be_nonzero, class Result, class Callback>
  DEVICE void stage_box(const Parameters& p, const Tile& t, index_t row, index_t col, Result result, Callback before_writing) {
    const u32 lane = lane_index(), warp = thread_in_warpgroup() / 32;
    const int offset = next_buffer();
    // One stmatrix writes a warp's 16 x 16 results, which are 8 of each thread's. A lane names 8 elements of a line.
    UNROLL for (int j = 0; j < box_n / 16; ++j) {
      const int line = along_m ? 16 * j + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
      const int element = along_m ? 16 * warp + lane / 8 % 2 * 8 : 16 * j + lane / 16 * 8;
      const int at = offset + swizzle<line_bytes>(line, 2 * element);
      before_writing(8 * j, at);
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        pairs[i] = narrow_pair<typename E::Element>(result(8 * j + 2 * i), result(8 * j + 2 * i + 1));
        if (may_be_nonzero && t.zero_fill) pairs[i] = 0;
      }
      stmatrix<along_m>(at, pairs);
    }
    store_staged_box<Output>(p, t, row, col, offset);
  }

  // The direct and the staged path, for one box.
  DEVICE void store_from_registers(const Parameters& p, const Tile& t, index_t row, index_t col, const Accumulator* acc, Callbacks& callbacks) {
    // All inputs are loaded before any store, which could alias them.
    Positions positions;
    Inputs inputs = {};
    load_inputs(p, t, row, col, positions, inputs);

    if constexpr (buffers == 0) {
      UNROLL for (int i = 0; i < vectors; ++i)
        if (positions[i].valid) callbacks.template store<E>(p, t, positions[i].coord, inputs[i], acc + i * E::vector);
    } else {
      const auto result = [&](int i) { return visit(p, t, positions, inputs, i, acc[i], callbacks); };
      stage_box<Config, E::has_op>(p, t, row, col, result, [&]([[maybe_unused]] int first, [[maybe_unused]] int at) {
        if constexpr (Config::stages_residual) {
          // ldmatrix undoes stmatrix, so it gives each thread the residuals of its own accumulators, two in a word.
          const Words<16> residuals = ldmatrix<along_m>(at);
          UNROLL for (int i = 0; i < 8; i += E::vector) {
            const u32 bits = E::vector == 2 ? residuals.word[i / 2] : residuals.word[i / 2] >> i % 2 * 16 & 0xffff;
            Config::set_residual(inputs[(first + i) / E::vector], bits);
          }
        }
      });
    }
  }

  // Interleaved columns leave lane c of four with result c of every 4, where stmatrix wants results 2c and 2c + 1 of
  // every 8. Given a lane's results c and 4 + c, this fetches those from the other lanes.
  static DEVICE void regroup(float& first, float& second) {
    const int lane = lane_index(), c = lane % 4, source = lane - c + 2 * c % 4 + c / 2;
    const float one = __shfl_sync(0xffffffff, c % 2 ? second : first, source);
    const float other = __shfl_sync(0xffffffff, c % 2 ? first : second, source ^ 1);
    first = c < 2 ? one : other;
    second = c < 2 ? other : one;
  }

  // Stores one box of a gate's result, from the atom whose first element is (row, col) of E.
  DEVICE void store_gated_box(const Parameters& p, const Tile& t, index_t row, index_t col, int box, const Accumulator* acc, Callbacks& callbacks) {
    constexpr bool is_interleaved = Gate::run == 1;
    static_assert(!along_m && (is_interleaved || 2 * Gate::run == Config::wgmma_n) && boxes_n % 2 == 0);
    const auto nothing = [](int, int) {};
    float values[2 * accumulators_per_box], gated[accumulators_per_box];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int first_col = is_interleaved ? (2 * box + half) * box_n : box * box_n + half * Gate::run;
      float* const own = values + half * accumulators_per_box;
      Positions positions;
      Inputs inputs = {};
      load_inputs(p, t, row, col + first_col, positions, inputs);
      UNROLL for (int i = 0; i < accumulators_per_box; ++i) own[i] = visit(p, t, positions, inputs, i, acc[first_col / 2 + i], callbacks);
      if constexpr (Gate::keeps_ungated) stage_box<Config, E::has_op>(p, t, row, col + first_col, [&](int i) { return own[i]; }, nothing);
    }
    UNROLL for (int i = 0; i < accumulators_per_box; ++i) {
      const int gate = is_interleaved ? i / 4 * 8 + i % 2 * 4 + i / 2 % 2 * 2 : i;
      gated[i] = Gate::apply(values[gate], values[gate + (is_interleaved ? 1 : accumulators_per_box)]);
      if (is_interleaved && i % 2) regroup(gated[i - 1], gated[i]);
    }
    stage_box<Gate, true>(p, t, row, col / 2 + box * box_n, [&](int i) { return gated[i]; }, nothing);
  }

  // The shuffled path, for the whole tile. A box's large inputs are loaded `prefetch` boxes early, which hides L2's latency.
  DEVICE void store_shuffled(const Parameters& p, const Tile& t, index_t row, index_t col, const Accumulators& acc, Callbacks& callbacks) {
    constexpr int prefetch = !Lines::has_op || Lines::vector < 4 ? 0 : vectors_per_thread > 2 ? 1 : 2, read = math::min(Lines::vector, 4);
    Position<Lines> positions[boxes][vectors_per_thread];
    typename Lines::Inputs early_inputs[boxes][vectors_per_thread] = {};
    const u32 thread = opaque(thread_in_warpgroup());
    UNROLL for (int box = -prefetch; box < boxes; ++box) {
      if (const int next = box + prefetch; next < boxes && has_box(p, next)) {
        UNROLL for (int i = 0; i < vectors_per_thread; ++i) {
          const index_t top = row + next / boxes_n * 64, left = col + next % boxes_n * box_n;
          positions[next][i] = line_position(p, t, top, left, vector_line(thread, i), vector_element(thread));
          if (positions[next][i].valid && !t.zero_fill) early_inputs[next][i] = callbacks.template load<Lines>(p, t, positions[next][i].coord);
        }
      }
      if (box < 0 || !has_box(p, box)) continue;

      // A thread's accumulators come in pairs along N, which are adjacent in a line unless lines run along M.
      constexpr int run = along_m ? 1 : 2;
      const int offset = next_buffer();
      const Accumulator* box_acc = acc[box / boxes_n] + box % boxes_n * accumulators_per_box;
      UNROLL for (int i = 0; i < accumulators_per_box; i += run) {
        const int r = accumulator_row(thread, i), c = accumulator_col(thread, i);
        const auto pack = Pack<Accumulator, run>::of([&](int e) { return box_acc[i + e]; });
        store_shared<4 * run>(offset + swizzle<line_bytes>(along_m ? c : r, 4 * (along_m ? r : c)), pack);
      }
      warpgroup_barrier(consumer);

      UNROLL for (int i = 0; i < vectors_per_thread; ++i) {
        Pack<Accumulator, Lines::vector> values;
        UNROLL for (int e = 0; e < Lines::vector; e += read) {
          const int at = offset + swizzle<line_bytes>(vector_line(thread, i), 4 * (vector_element(thread) + e));
          values.put(e, Pack<Accumulator, read>{load_shared<4 * read>(at)});
        }
        const auto& [coord, valid] = positions[box][i];
        if (valid) {
          const auto inputs = Config::merge_inputs(early_inputs[box][i], callbacks.template load<Lines>(p, t, coord));
          callbacks.template store<Lines>(p, t, coord, inputs, values);
        }
      }
    }
  }

  // Stores this consumer's part of a tile, whose first element is (row, col).
  DEVICE void store_tile(const Parameters& p, const Tile& t, index_t row, index_t col, const Accumulators& acc) {
    Callbacks callbacks;
    callbacks.begin_tile(p, t);
    if constexpr (Config::shuffle_epilogue) {
      store_shuffled(p, t, row, col, acc, callbacks);
    } else if constexpr (is_gated<Gate>) {
      UNROLL for (int m = 0; m < Config::m_atoms; ++m)
        UNROLL for (int box = 0; box < boxes_n / 2; ++box) store_gated_box(p, t, row + 64 * m, col, box, acc[m], callbacks);
    } else {
      if constexpr (Config::stages_residual) {
        residual_barrier(consumer).wait(residual_parity);
        residual_parity ^= 1;
      }
      UNROLL for (int box = 0; box < boxes; ++box) {
        const int m = box / boxes_n, first_col = box % boxes_n * box_n, offset = buffer_offset(buffer);
        if (has_box(p, box)) {
          store_from_registers(p, t, row + 64 * m, col + first_col, acc[m] + first_col / 2, callbacks);
          moments.add_box(p, t, row + 64 * m, col + first_col, box, offset);
        } else if constexpr (Config::stages_residual) {
          next_buffer();  // Each box's residual lies in the buffer of its own number, so this one still takes its turn.
        }
        moments.finish_box(p, t, box);
      }
      // The next tile's residual must not land in a buffer that another warp still reads.
      if constexpr (Config::takes_moments && Config::stages_residual) warpgroup_barrier(consumer);
    }
    callbacks.end_tile(p, t);
  }

  // The block's shared memory must outlive the TMA stores that read it.
  DEVICE void wait_for_stores() const {
    if (Config::stores_by_tma && thread_in_warpgroup() == 0) tma_store_wait<0>();
  }
};
