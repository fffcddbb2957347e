// Brings the k-tiles of one operand from global to shared memory, and hands them to the waves as MMA fragments.
#pragma once

#include "common/swizzle.hpp"
#include "core/view.hpp"

// The view's rows are the operand's M or N, and its columns are K. It is K-major if its vectors run along K, and
// MN-major otherwise. A line of the tile runs along that contiguous axis, and a thread moves one chunk from each of
// several lines.
//
// Shared memory normally keeps the major axis of global memory. If the operand is MN-major and the fragments' reads
// cannot transpose it, the threads do so in registers: each takes adjacent lines, and stores their elements side by side.
template <class Config, bool is_b> struct Loader {
  using View = conditional_t<is_b, typename Config::B, typename Config::A>;
  using Op = typename Config::Op;
  using Element = typename View::Element;
  using Coord = typename View::Coord;
  using Vector = Pack<Element, View::vector>;
  static constexpr int rows = is_b ? Config::tile_n : Config::tile_m, tile_k = Config::tile_k;
  static constexpr bool transposes = is_b ? Config::transpose_b : Config::transpose_a;
  static constexpr bool is_async = is_b ? Config::async_b : Config::async_a;
  static constexpr bool bypasses_l1 = is_b ? Config::bypass_l1_b : Config::bypass_l1_a;
  static constexpr bool is_ocp_as_fnuz = is_b ? Config::ocp_as_fnuz_b : Config::ocp_as_fnuz_a;
  static constexpr int size = sizeof(Element), bytes = rows * tile_k * size;
  static constexpr bool k_major = !View::along_rows, shared_k_major = k_major || transposes;
  // For gfx950's transposed reads, the tile is cut into panels whose lines have 128 bytes, and a thread moves a vector
  // from each. It then has few different k, each of which may cost it a division. The multistage loop copies likewise.
  static constexpr bool in_panels = !shared_k_major && !Op::by_ldmatrix;
  static constexpr bool by_panels = in_panels || (Config::multistage && !k_major && Vector::bytes == 16 && View::col_run % tile_k != 0);
  static constexpr int panel_rows = 128 / size;

  // The tile has `tile_lines` lines, each shared by `chunks` threads. A thread makes `vectors` loads from a line: the
  // parts of its chunk of `chunk` elements, or its chunks in several panels.
  static constexpr int line_length = k_major ? tile_k : rows, tile_lines = k_major ? rows : tile_k;
  static constexpr int chunk = transposes ? math::max(View::vector, rows / CK_THREADS) : 16 / size;
  static constexpr int chunks = by_panels ? math::min(line_length / chunk, math::max(CK_THREADS / tile_k, 8)) : line_length / chunk;
  static constexpr int vector_stride = by_panels ? chunks * chunk : View::vector;
  static constexpr int vectors = (by_panels ? line_length : chunk) / vector_stride;
  // The threads form `thread_lines` rows of `chunks`, and each thread moves its chunk of `lines` lines.
  static constexpr int lines = math::max(chunks * tile_lines / CK_THREADS, 1), thread_lines = tile_lines / lines;
  // This many adjacent threads read adjacent chunks. Unless they take a whole line, they cover one cache line.
  static constexpr int coalesced_threads = transposes || by_panels ? math::min(chunks, 128 / (chunk * size)) : chunks;
  // A thread's loads have this many different rows, and this many different k.
  static constexpr int row_count = k_major ? lines : vectors, k_count = k_major ? vectors : lines;
  static constexpr int store_width = math::min(transposes ? lines : chunk, 16 / size);
  static constexpr int loads = lines * vectors, stores = loads * View::vector / store_width;
  static constexpr int reads = sizeof(typename Op::Fragment) / (in_panels ? 8 : 16);  // for one fragment
  static_assert(chunks * vectors * View::vector == line_length && thread_lines * lines == tile_lines && chunks * thread_lines <= CK_THREADS);

  // In a convolution, K runs over taps and channels. If no k-tile straddles two taps, all threads share one division
  // of k into those, which AMD's scalar unit can do.
  static constexpr bool uniform_k_tiles = View::col_run % tile_k == 0;
  // Otherwise this many of a thread's adjacent k lie within one tap, and share a division.
  static constexpr int k_stride = k_major ? View::vector : 1;
  static constexpr int k_per_division = k_major || transposes ? math::max(math::min(View::col_run / k_stride, k_count), 1) : 1;

  // Where the next k-tile continues the same lines, L2 can fetch both from DRAM at once.
  static constexpr int fetch_bytes = Config::streams_weights && k_major && View::col_run % (256 / size) == 0 ? 256 : 128;
  // If the lines are a constant number of elements apart, a thread works out the address of its first alone.
  static constexpr int line_stride = is_b ? Config::line_stride_b : Config::line_stride_a;
  static constexpr bool has_row_residue = is_b ? Config::has_n_residue : Config::has_m_residue;

  using Stored = Pack<Element, store_width>;
  struct Registers { Vector vector[lines][vectors]; };

  GlobalReader<Element, View::under_2gb> reader;
  Coord row_coords[row_count];
  mutable index_t gathered_k[k_count];  // If K is gathered: where this thread's k of the next k-tile are stored.
  int first_element, thread_line;
  index_t rows_left;  // from this thread's first line on
  u32 write_offset, read_offset;  // of this thread's first store and first fragment within a stage

  // A small tile leaves threads spare. They sit out, or repeat the others' work where a branch would cost more.
  static constexpr int active_threads = chunks * thread_lines;
  static DEVICE bool is_active() { return active_threads == CK_THREADS || Config::branch_free || thread_index() < active_threads; }
  DEVICE int line(int l) const { return transposes ? thread_line * lines + l : thread_line + l * thread_lines; }
  DEVICE int row_of(int i) const { return k_major ? line(i) : first_element + i * vector_stride; }
  DEVICE int k_of(int j) const { return k_major ? first_element + j * View::vector : line(j); }

  static DEVICE u32 offset_of(int row, int k) {
    if constexpr (shared_k_major) return swizzle<tile_k * size, transposes && (chunk > 1)>(row, k * size);
    else if constexpr (in_panels) return u32(row) / panel_rows * tile_k * 128 + swizzle<128>(k, u32(row) % panel_rows * size);
    else return swizzle<rows * size, false>(k, row * size);
  }

  // The offset of the element that lies (row, k) on from the one at `first`. The swizzle is linear over XOR, so
  // offset(a + b) = offset(a) ^ offset(b) where a and b share no bit. Only the low bits need the XOR; the rest
  // becomes the instruction's immediate, and all of a thread's addresses take just a few registers.
  static DEVICE int advance(u32 first, int row, int k) {
    return (first ^ offset_of(row, k) % swizzle_span) + offset_of(row, k) / swizzle_span * swizzle_span;
  }

  // Rows past the end repeat the last ones: their results are never stored, and the main loop needs no test for them.
  template <class Parameters, class Tile>
  DEVICE Loader(const Parameters& p, const Tile& t, index_t first_row, int wave_row) : reader(View::data(p, t)) {
    const u32 thread = u32(thread_index()) % active_threads;
    thread_line = thread / coalesced_threads % thread_lines;
    first_element = (thread % coalesced_threads + thread / (coalesced_threads * thread_lines) * coalesced_threads) * chunk;
    write_offset = offset_of(row_of(0), k_of(0));
    if constexpr (Config::dma) {
      // LDS DMA gives each lane the next 16 bytes, so a thread loads the chunk that the swizzle puts there.
      static_assert((k_major ? tile_k * size == 128 : in_panels) && Vector::bytes == 16 && thread_lines >= 16);
      first_element ^= (write_offset ^ thread * 16) / size;
      write_offset = thread / CK_WAVE * CK_WAVE * 16;
    }
    const int lane = is_b ? Op::b_lane(lane_index()) : lane_index();
    if constexpr (in_panels) {
      // In a transposed read, each 16 lanes name the 8-byte pieces of 16 rows, for one k after another.
      const int pieces = 2 * size, row = Op::a_line(lane) / 16 * 16 + lane % pieces * (8 / size);
      read_offset = offset_of(wave_row + row, Op::chunk(lane) * (16 / size) + lane % 16 / pieces);
    } else {
      // For ldmatrix.trans, each eight lanes name the lines of one 8 x 8 quarter of a 16 x 16 fragment.
      read_offset = shared_k_major ? offset_of(wave_row + (is_b ? Op::b_line(lane) : Op::a_line(lane)), Op::chunk(lane) * (16 / size))
                                   : offset_of(wave_row + lane / 8 % 2 * 8, lane / 16 * 8 + lane % 8);
    }
    const index_t last_row = View::rows(p, t) - (k_major ? 1 : View::vector);
    UNROLL for (int i = 0; i < row_count; ++i) row_coords[i] = row_start<View>(p, t, math::min(first_row + row_of(i), last_row));
    rows_left = View::rows(p, t) - first_row - thread_line;
    look_up_k(p, t, 0);
  }

  // Indices are read one k-tile early, so that no load waits for its address. A gathered K is never split.
  template <class Parameters, class Tile> DEVICE void look_up_k(const Parameters& p, const Tile& t, index_t first_k) const {
    if constexpr (View::gathers_cols) {
      UNROLL for (int j = 0; j < k_count; ++j) gathered_k[j] = View::look_up(p, t, first_k + k_of(j));
    }
  }

  // Starts the global loads of the k-tile at `first_k`: with cp.async into `stage`, or else into `registers`.
  // They may be cut into several `parts`, of which this starts one.
  template <class Parameters, class Tile>
  DEVICE void load(const Parameters& p, const Tile& t, index_t first_k, index_t end_k, Registers& registers, int stage, int part = 0, int parts = 1) const {
    if (!is_active()) return;
    Coord k_tile_coord{};
    if constexpr (uniform_k_tiles) {
      // `wave_uniform` keeps AMD's compiler from adding each term of these offsets to every thread's own, one by one.
      k_tile_coord = View::col(p, t, first_k);
      UNROLL for (offset_t& offset : k_tile_coord.offset) offset = wave_uniform(offset);
    }
    UNROLL for (int j = 0; j < k_count; ++j) {
      const bool k_valid = Config::has_k_residue ? k_of(j) < end_k - first_k : !Config::branch_free || first_k < end_k;
      const Coord within_tap = View::run(p, t, uniform_k_tiles ? k_of(j) : j % k_per_division * k_stride);
      const index_t k = View::gathers_cols ? gathered_k[j] : first_k + k_of(j - j % k_per_division);
      const Coord tap = uniform_k_tiles ? k_tile_coord : View::col(p, t, k);
      UNROLL for (int i = 0; i < row_count; ++i) {
        if ((j * row_count + i) * parts / loads != part) continue;
        const Coord coord = View::mapped(p, t, row_coords[i] + within_tap + tap);
        const bool valid = k_valid & View::inside(p, t, coord);
        if constexpr (is_async) {
          const int to = k_major ? advance(write_offset, i * thread_lines, j * View::vector)
                                 : advance(write_offset, i * vector_stride, j * thread_lines);
          if constexpr (line_stride == 0) {
            cp_async<Vector::bytes, fetch_bytes, bypasses_l1>(stage + to, reader.data + coord.offset[0], valid);
          } else {
            const Coord first = k_major ? row_coords[0] + within_tap + tap : row_coords[i] + View::run(p, t, k_of(0)) + tap;
            const int lines_on = (k_major ? i : j) * thread_lines;
            const bool is_past_end = k_major && has_row_residue && lines_on >= rows_left;
            cp_async<Vector::bytes, fetch_bytes, bypasses_l1>(stage + to, reader.data + first.offset[0] + lines_on * line_stride, k_valid & !is_past_end);
          }
        } else {
          registers.vector[k_major ? i : j][k_major ? j : i] = load_operand<View>(p, t, reader, coord, valid);
        }
      }
    }
    look_up_k(p, t, first_k + tile_k);
  }

  // The transposition in registers: element e of each of the `store_width` lines from `first` on.
  static DEVICE Stored transposed(const Registers& registers, int first, int e) {
    const auto vector = [&](int l) -> const Vector& { return registers.vector[first + l][e / View::vector]; };
    Stored stored;
#if defined(CK_BUFFER_FLAGS)  // The target is an AMD chip, or the host's model of one.
    // One v_perm_b32 packs an element from each of two words. AMD's compiler does not find it by itself.
    if constexpr (size < 4 && store_width > 1) {
      const u32 word = e % View::vector * size / 4, byte = e % View::vector * size % 4;
      const u32 selector = size == 2 ? 0x05040100 + byte * 0x01010101 : 0x0c0c0400 + byte * 0x0101;
      UNROLL for (int l = 0; l < store_width; l += 2)
        stored.put(l, permute_bytes(vector(l + 1).word[word], vector(l).word[word], selector));
      return stored;
    }
#endif
    UNROLL for (int l = 0; l < store_width; ++l) stored.put(l, vector(l).bits(e % View::vector));
    return stored;
  }

  // Read as FNUZ, a byte of OCP's e4m3 has half its value, which the scales make good. Only its -0 would be a NaN, so
  // the sign is cleared wherever the other seven bits are zero.
  static DEVICE void store_elements(int at, Stored stored) {
    if constexpr (is_ocp_as_fnuz) {
      constexpr u32 magnitudes = 0x7f7f7f7f;
      UNROLL for (u32& word : stored.word) word &= ((word & magnitudes) + magnitudes) | magnitudes;
    }
    store_shared<Stored::bytes>(at, stored);
  }

  // Stores what `load` left in registers. Narrow vectors are packed only now, so that `load` waits for none of them.
  DEVICE void store(const Registers& registers, int stage) const {
    if (is_async || !is_active()) return;
    if constexpr (transposes) {
      UNROLL for (int e = 0; e < chunk; ++e)
        UNROLL for (int first = 0; first < lines; first += store_width)
          store_elements(stage + advance(write_offset, e, first), transposed(registers, first, e));
    } else if constexpr (in_panels) {
      UNROLL for (int l = 0; l < lines; ++l)
        UNROLL for (int i = 0; i < vectors; ++i)
          store_shared<16>(stage + advance(write_offset, i * vector_stride, l * thread_lines), registers.vector[l][i]);
    } else {
      UNROLL for (int l = 0; l < lines; ++l) {
        Stored stored;
        UNROLL for (int i = 0; i < vectors; ++i) stored.put(i * View::vector, registers.vector[l][i]);
        store_elements(stage + (k_major ? advance(write_offset, l * thread_lines, 0) : advance(write_offset, 0, l * thread_lines)), stored);
      }
    }
  }

  // This lane's fragment of the MMA that starts at (row, k) of its wave's tile.
  DEVICE typename Op::Fragment fragment(int stage, int row, int k) const {
    if constexpr (Op::by_ldmatrix) return Op::prepare({ldmatrix<!shared_k_major>(stage + advance(read_offset, row, k))});
    else if constexpr (in_panels) return read_fragment([&](int e) CK_INLINE { return advance(stage + read_offset, row, k + e); });
    else return read_fragment([&](int e) CK_INLINE { return stage + advance(read_offset ^ k * size, row, e); });
  }

  // Reads a fragment, given the offset that this lane names for the part that lies so far along K from its start.
  template <class Offset> static DEVICE typename Op::Fragment read_fragment(Offset offset) {
    constexpr int per_chunk = 16 / size, per_read = Op::elements / reads;
    typename Op::Fragment fragment;
    UNROLL for (int e = 0; e < Op::elements; e += per_read) {
      const int at = offset(e / per_chunk * per_chunk * Op::groups + e % per_chunk);
      if constexpr (in_panels) fragment.put(e, Pack<Element, per_read>{load_shared_transposed<size>(at)});
      else fragment.put(e, Pack<Element, per_read>{load_shared<16>(at)});
    }
    return Op::prepare(fragment);
  }
};
