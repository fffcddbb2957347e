// Direct convolution with many channels, forward and backward data. A block computes one tile of
//
//   result(pixel, column) = sum over slices, sum over k of window(slice, pixel, k) * filter(slice, column, k)
//
// where a slice is 64 or 128 bytes of the source's channels, and k runs over its taps and channels. Each slice's patch
// is copied to shared memory once (direct/patch.hpp), and serves all taps. The filters are too large to stay on chip.
// A first kernel packs them as the lanes' own fragments, so that a wave streams them from L2 straight to its registers.
//
//   source ---> patch --fragment--> MMA --> accumulators --epilogue--> result
//   filters --> workspace ----------^
//
// Only the patch is shared, so a block meets at a barrier once or twice for each slice, and never between taps.
#pragma once

#include "common/tile_scheduler.hpp"
#include "direct/patch.hpp"

// Which pixel, column and chunk each lane works on. Any order gives the same sums, as long as both kernels keep to it.
template <class Config> struct SlicedLanes {
  using Op = typename Config::Op;
  static constexpr int lane_chunks = Op::elements / chunk_elements, distinct_lanes = atom * Op::groups;
  static constexpr int k_steps = Config::window_chunks / (lane_chunks * Op::groups);

  // The pixels are the operand that leaves a lane the results of fewer pixels, and so of more columns.
  static constexpr bool pixels_are_a = Op::by_ldmatrix;
  static constexpr int lane_pixels = pixels_are_a ? 2 : 1, lane_columns = Op::accumulators / lane_pixels;  // in one atom
  static DEVICE int pixel_line(int lane, int r) { return pixels_are_a ? Op::accumulator_row(lane, r) : Op::accumulator_col(lane, r); }
  static DEVICE int column_line(int lane, int r) { return pixels_are_a ? Op::accumulator_col(lane, r) : Op::accumulator_row(lane, r); }

  // AMD's LDS serves lines 0-3 and 12-15 of one group of lanes together with lines 4-11 of the next. A pixel's pitch is
  // an odd number of chunks. So these lie in different banks if the former are the even pixels, the latter the odd
  // ones, and the two groups' chunks are two apart.
  static DEVICE int pixel(u32 line) { return line / 8 * 8 + line % 4 * 2 + (line / 4 + line / 8) % 2; }
  static DEVICE int chunk(u32 k_step, u32 group) {
    const u32 i = k_step * Op::groups + group;
    return lane_chunks > 1 ? i * lane_chunks : i / 4 * 4 + i % 2 * 2 + i / 2 % 2;
  }

  // Some bits of a column's line tell which lane holds its results, and the others which of that lane's accumulators.
  static DEVICE int line_digit(int line, bool of_accumulator) {
    const int accumulator_bits = column_line(0, Op::accumulators - 1);
    int digit = 0;
    UNROLL for (int bit = 3; bit >= 0; --bit)
      if (bool(accumulator_bits >> bit & 1) == of_accumulator) digit = 2 * digit + (line >> bit & 1);
    return digit;
  }
  // A lane's slots are its columns of all n atoms. They come in runs of adjacent columns, which it stores as vectors.
  static DEVICE int slot(int j, int line) { return j * lane_columns + line_digit(line, true); }
  static DEVICE int column(u32 slot, int line) {
    constexpr int run = Config::column_run, holders = atom / lane_columns;
    return (slot / run * holders + line_digit(line, false)) * run + slot % run;
  }

  // Where a lane's chunk c of a fragment of the filters lies in the workspace, in elements. The order is
  // [channel tile][wave's columns][slice][k-step][atom][chunk][lane], and `fragment` counts the first five.
  static DEVICE offset_t packed_offset(offset_t fragment, int c, int lane) {
    return ((fragment * lane_chunks + c) * distinct_lanes + lane) * chunk_elements;
  }
};

// The first kernel. Each thread makes one lane's fragment, with its prologue op applied and prepared for the MMA.
template <class Config> struct PackFilters {
  using Parameters = typename Config::Parameters;
  using Op = typename Config::Op;
  using Filters = typename Config::FilterMatrix;
  using Element = typename Filters::Element;
  using Lanes = SlicedLanes<Config>;

  static DEVICE void run(const Parameters& p) {
    grid_dependency_wait_and_launch();
    const u32 thread = block_index() * CK_THREADS + thread_index(), lane = thread % Lanes::distinct_lanes;
    const u32 fragment = thread / Lanes::distinct_lanes, step = fragment / Config::n, k_step = step % Lanes::k_steps;
    const u32 slice = step / Lanes::k_steps, stream = slice / Config::slices;
    if (stream >= Config::channel_tiles * Config::waves_n) return;
    typename Config::Tile t{};
    t.batch = stream / Config::waves_n;
    t.col = slice % Config::slices;
    t.derive(p);

    const GlobalReader<Element, Filters::under_2gb> reader(Filters::data(p, t));
    typename Op::Fragment values;
    UNROLL for (int e = 0; e < Op::elements; ++e) {
      // With ldmatrix, each word would have come from the chunk that another lane names.
      constexpr int per_word = 4 / element_bytes;
      const int naming_lane = Op::by_ldmatrix ? Op::b_lane(e / per_word * 8 + lane / 4) : lane, line = Op::b_line(naming_lane);
      const int element = Op::by_ldmatrix ? lane % 4 * per_word + e % per_word : e;
      const int column = stream % Config::waves_n * Config::n * atom + Lanes::column(Lanes::slot(fragment % Config::n, line), line);
      const int k = chunk_elements * Lanes::chunk(k_step, Op::chunk(naming_lane)) + element;
      const auto coord = Filters::origin(p, t) + Filters::row(p, t, column) + Filters::col(p, t, k);
      values.put(e, load_operand<Filters>(p, t, reader, coord, (column < Config::columns) & Filters::inside(p, t, coord)).bits(0));
    }
    values = Op::prepare(values);
    UNROLL for (int c = 0; c < Lanes::lane_chunks; ++c) {
      Words<chunk_bytes> words;
      UNROLL for (int w = 0; w < 4; ++w) words.word[w] = values.word[4 * c + w];
      store_global<chunk_bytes>(Config::Packed::data(p, t) + Lanes::packed_offset(fragment, c, lane), words);
    }
  }
};

template <class Config> struct SlicedConvolution {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Op = typename Config::Op;
  using Patch = typename Config::Patch;
  using Results = typename Config::Results;
  using Element = typename Patch::View::Element;
  using Fragment = typename Op::Fragment;
  using Lanes = SlicedLanes<Config>;

  static constexpr int m = Config::m, n = Config::n;  // a wave's MMA atoms along the pixels and the columns
  static constexpr int k_steps = Lanes::k_steps, slots = n * Lanes::lane_columns;
  // A row of atoms has 16 pixels, and is multiplied on its own.
  using Row = typename Op::Accumulators[Lanes::pixels_are_a ? 1 : n][Lanes::pixels_are_a ? n : 1];

  static DEVICE int wave_pixel() { return wave_index() / Config::waves_n * m * atom; }
  static DEVICE int wave_column() { return wave_index() % Config::waves_n * n * atom; }

  // `load(c)` gives the lane's chunk c.
  template <class Load> static DEVICE Fragment from_chunks(Load load) {
    Fragment f;
    UNROLL for (int c = 0; c < Lanes::lane_chunks; ++c) f.put(chunk_elements * c, Pack<Element, chunk_elements>{load(c)});
    return f;
  }

  static DEVICE void main_loop(const Parameters& p, Tile t, Row (&acc)[m]) {
    using Copier = TileCopy<Patch>;
    // The filters of `filter_sets` k-steps are in registers or on their way, and so are a few rows' windows.
    constexpr int sets = Config::filter_sets, rows_ahead = Config::rows_ahead;
    static_assert(k_steps % sets == 0, "a k-step has to find its filters in the same registers in every slice");
    Fragment filters[sets][n], windows[rows_ahead + 1][1];
    typename Copier::template Prefetched<Copier::rounds> prefetched;

    const int lane = lane_index();
    const Element* packed = Config::Packed::data(p, t);
    const offset_t first_slice = (t.batch * Config::waves_n + wave_index() % Config::waves_n) * Config::slices;
    // A k-step past the slice's end is one of the next slice. Past the last slice, it loads what nothing uses.
    const auto load_filters = [&](int slice, int k_step, int j) CK_INLINE {
      const offset_t own_slice = first_slice + math::min(slice + k_step / k_steps, Config::slices - 1);
      const offset_t start = Lanes::packed_offset(own_slice * k_steps * n, 0, 0);
      const offset_t constant = Lanes::packed_offset(k_step % k_steps * n + j, 0, 0);
      // NVIDIA folds the constant into the load only if it is added to the pointer. On AMD that would take a buffer
      // descriptor for each fragment, and more scalar registers than there are.
      constexpr bool in_pointer = Op::by_ldmatrix;
      const GlobalReader<Element, Config::Packed::under_2gb> reader(in_pointer ? packed + start + constant : packed);
      filters[k_step % sets][j] = from_chunks([&](int c) CK_INLINE {
        const offset_t own = Lanes::packed_offset(0, c, lane % Lanes::distinct_lanes);
        return reader.template load<chunk_bytes>(in_pointer ? own : start + own + constant, true);
      });
    };

    // Pixels past the tile's end repeat the last one, and are never stored.
    int starts[m], stage = 0;
    UNROLL for (int i = 0; i < m; ++i) {
      const int pixel = math::min(wave_pixel() + atom * i + Lanes::pixel(Op::a_line(lane)), Config::pixels - 1);
      starts[i] = element_bytes * Config::window_offset(pixel) + chunk_bytes * Lanes::chunk(0, Op::chunk(lane));
    }
    // The rows of all k-steps are numbered in the order in which they are multiplied.
    const auto read_windows = [&](int row) CK_INLINE {
      if (row >= k_steps * m) return;
      const int address = starts[row % m] + element_bytes * Config::chunk_offset(Lanes::chunk(row / m, 0));
      Fragment& f = windows[row % (rows_ahead + 1)][0];
      if constexpr (Op::by_ldmatrix) f = {ldmatrix<false>(address)};
      else f = from_chunks([&](int c) CK_INLINE { return load_shared<chunk_bytes>(address + chunk_bytes * c); });
    };

    Copier::start_loads(p, t, 0, prefetched, stage);
    cp_async_commit_group();
    UNROLL for (int k_step = 0; k_step < sets - 1; ++k_step)
      UNROLL for (int j = 0; j < n; ++j) load_filters(0, k_step, j);

    NO_UNROLL for (int slice = 0; slice < Config::slices; ++slice) {
      if (Config::stages == 1 && Config::slices > 1) barrier();  // All waves have read the slice before.
      Copier::store_prefetched(0, prefetched, stage);
      cp_async_wait_group<0>();
      Copier::round_in_place(stage);
      barrier();  // This slice has arrived, and the other stage is free.

      // At a branch, AMD's compiler loses count of the loads in flight. So loads to registers are masked instead.
      const int next_stage = Config::stages == 1 ? 0 : Patch::stage_bytes - stage;
      const bool has_next = ++t.col < Config::slices;
      if (Config::slices > 1 && (has_next || !Patch::async)) Copier::start_loads(p, t, 0, prefetched, next_stage, has_next);
      cp_async_commit_group();

      UNROLL for (int row = 0; row < rows_ahead; ++row) read_windows(row);
      static_for<k_steps>([&](auto step) CK_INLINE {
        constexpr int k_step = decltype(step)::value;
        UNROLL for (int i = 0; i < m; ++i) {
          read_windows(k_step * m + i + rows_ahead);
          UNROLL for (int j = i; j < n; j += m) load_filters(slice, k_step + sets - 1, j);
          const Fragment pixels[1] = {prepared<Config>(windows[(k_step * m + i) % (rows_ahead + 1)][0])};
          if constexpr (Lanes::pixels_are_a) Op::multiply(acc[i], pixels, filters[k_step % sets]);
          else Op::multiply(acc[i], filters[k_step % sets], pixels);
          scheduling_barrier(acc[i]);
        }
      });
      UNROLL for (int i = 0; i < m; ++i) starts[i] += next_stage - stage;
      stage = next_stage;
    }
  }

  // One result, term by term from the arrays, and without the zeros that pad the filter.
  static DEVICE float exact_sum(const Parameters& p, Tile t, int pixel, int column) {
    using Filters = typename Config::FilterMatrix;
    using Windows = typename Config::WindowMatrix;
    const GlobalReader<Element, Filters::under_2gb> filters(Filters::data(p, t));
    const GlobalReader<Element, Windows::under_2gb> source(Windows::data(p, t));
    float sum = 0;
    NO_UNROLL for (t.col = 0; t.col < Config::slices; ++t.col)
      NO_UNROLL for (u32 k = 0; k < chunk_elements * Config::window_chunks && sum == sum; ++k) {  // A NaN is final.
        const auto tap = Filters::origin(p, t) + Filters::row(p, t, column) + Filters::col(p, t, k);
        const auto at = Windows::origin(p, t) + Windows::row(p, t, pixel) + Windows::col(p, t, k);
        if (Filters::inside(p, t, tap))
          sum += load_operand<Windows>(p, t, source, at, Windows::inside(p, t, at))[0] * load_operand<Filters>(p, t, filters, tap, true)[0];
      }
    return sum;
  }

  // A vector of the lane's results: that of its pixel `part` in row i, from this slot on.
  struct Place {
    int pixel, column;
    typename Results::Coord coord;
    bool valid;
  };
  static DEVICE Place place(const Parameters& p, const Tile& t, int lane, int i, int part, int slot) {
    const int pixel = wave_pixel() + atom * i + Lanes::pixel(Lanes::pixel_line(lane, 0) + 8 * part);
    const int column = wave_column() + Lanes::column(slot, Lanes::column_line(lane, 0));
    const auto coord = Results::origin(p, t) + Results::row(p, t, pixel) + Results::col(p, t, column);
    const bool is_in_tile = (pixel < Config::pixels) & (Config::columns == Config::waves_n * n * atom || column < Config::columns);
    return {pixel, column, coord, bool(is_in_tile & Results::inside(p, t, coord))};
  }

  using Stores = Epilogue<typename Config::Visitor>;

  static DEVICE void store(const Parameters& p, const Tile& t, const Row (&acc)[m], Stores& epilogue) {
    constexpr int vector = Results::vector, batch = math::min(Lanes::lane_columns, slots / vector);
    const int lane = u32(opaque_thread_index()) % CK_WAVE;
    static_for<m * Lanes::lane_pixels>([&](auto index) CK_INLINE {
      constexpr int i = decltype(index)::value / Lanes::lane_pixels, part = decltype(index)::value % Lanes::lane_pixels;
      float sums[slots];
      UNROLL for (int j = 0; j < n; ++j)
        UNROLL for (int r = 0; r < Op::accumulators; ++r)
          if (Lanes::pixel_line(0, r) == 8 * part)
            sums[Lanes::slot(j, Lanes::column_line(0, r))] = acc[i][Lanes::pixels_are_a ? 0 : j][Lanes::pixels_are_a ? j : 0][r];
      // All of a batch's inputs are loaded before any of its stores, which could alias them.
      UNROLL for (int first = 0; first < slots; first += batch * vector) {
        Place places[batch];
        typename Results::Inputs inputs[batch];
        UNROLL for (int v = 0; v < batch; ++v) {
          places[v] = place(p, t, lane, i, part, first + v * vector);
          places[v].valid &= first + v * vector < slots;
          if (places[v].valid) inputs[v] = epilogue.template load<Results>(p, t, places[v].coord);
        }
        UNROLL for (int v = 0; v < batch; ++v)
          if (places[v].valid) epilogue.template store<Results>(p, t, places[v].coord, inputs[v], sums + first + v * vector);
      }
    });
  }

  // With phases the filter is padded with zeros past its last tap, and 0 * infinity is NaN. A window that is not finite
  // spoils all columns of its pixel, so one atom of each row tells.
  static DEVICE bool is_spoiled(const Row (&acc)[m]) {
    float probe = 0;
    UNROLL for (int i = 0; i < m; ++i)
      UNROLL for (int r = 0; r < Op::accumulators; ++r)
        if (Lanes::column_line(0, r) == 0) probe += acc[i][0][0][r];
    return probe - probe != 0;  // x - x is 0 for every finite x.
  }

  static DEVICE void store_exactly(const Parameters& p, const Tile& t, Stores& epilogue) {
    const int lane = u32(opaque_thread_index()) % CK_WAVE;
    NO_UNROLL for (u32 index = 0; index < m * Lanes::lane_pixels * slots; index += Results::vector) {
      const Place at = place(p, t, lane, index / slots / Lanes::lane_pixels, index / slots % Lanes::lane_pixels, index % slots);
      if (!at.valid) continue;
      float sums[Results::vector];
      UNROLL for (int e = 0; e < Results::vector; ++e) sums[e] = exact_sum(p, t, at.pixel, at.column + e);
      epilogue.template store<Results>(p, t, at.coord, epilogue.template load<Results>(p, t, at.coord), sums);
    }
  }

  static DEVICE void run(const Parameters& p) {
    const u32 blocks = Config::channel_tiles * Config::pixel_tiles(p);
    if (block_index() >= blocks) return;
    grid_dependency_wait_and_launch();
    // Adjacent blocks have the same pixels, and so share their patches in L2. The views read the slice from `col`.
    const u32 block = remap_xcd<Config::xcds>(block_index(), blocks);
    Tile t{};
    t.batch = block % Config::channel_tiles;
    t.row = block / Config::channel_tiles;
    t.derive(p);

    Row acc[m] = {};
    main_loop(p, t, acc);
    Stores epilogue;
    epilogue.begin_tile(p, t);
    if (Config::has_phases && is_spoiled(acc)) store_exactly(p, t, epilogue);
    else store(p, t, acc, epilogue);
    epilogue.end_tile(p, t);
  }
};
