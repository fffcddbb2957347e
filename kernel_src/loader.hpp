// Brings tiles of one operand from global to shared memory, and hands them to the waves as fragments.
#pragma once

#include "indexing.hpp"
#include "swizzle.hpp"

// The view's rows are the operand's M or N, and its columns are K. Its vectors run along one of them, the inner axis.
// A thread carries one `unit` of the inner axis on each of several lines of the outer axis.
//
// A tile normally keeps the order of global memory. If K is the outer axis and ldmatrix cannot turn the tile round,
// the threads do (`turned`): each takes adjacent k, and stores them side by side.
template <class Config, bool is_b> struct Loader {
  using View = Either<is_b, typename Config::B, typename Config::A>;
  using Op = typename Config::Op;
  using Element = typename View::Element;
  using Place = typename View::Place;
  using Piece = Pack<Element, View::vector>;
  static constexpr int rows = is_b ? Config::tile_n : Config::tile_m;
  static constexpr bool turned = is_b ? Config::turn_b : Config::turn_a, async = is_b ? Config::async_b : Config::async_a;
  static constexpr int size = sizeof(Element), depth = Config::tile_k, bytes = rows * depth * size;
  static constexpr bool k_inner = !View::along_rows, stored_k_inner = k_inner || turned;

  static constexpr int inner = k_inner ? depth : rows, outer = k_inner ? rows : depth;
  static constexpr int unit = turned ? larger(View::vector, rows / CK_THREADS) : 16 / size;
  static constexpr int pieces = unit / View::vector, units = inner / unit;
  static constexpr int lines = larger(units * outer / CK_THREADS, 1), line_sets = outer / lines;
  static constexpr int side_by_side = turned ? smaller(units, 128 / (unit * size)) : units;
  static constexpr int row_count = k_inner ? lines : pieces, k_count = k_inner ? pieces : lines;
  static constexpr int store_width = smaller(turned ? lines : unit, 16 / size);
  static constexpr int loads = lines * pieces, stores = lines * unit / store_width;
  static_assert(units * unit == inner && line_sets * lines == outer && units * line_sets <= CK_THREADS);

  // Where steps never straddle the end of the view's innermost run of k, a step's place is the same for all threads.
  static constexpr bool uniform_steps = View::col_run % depth == 0;
  // Otherwise this many of a thread's adjacent k lie in one run, and share the divisions that find its place.
  static constexpr int k_step = k_inner ? View::vector : 1;
  static constexpr int sharing = k_inner || turned ? larger(smaller(View::col_run / k_step, k_count), 1) : 1;

  using Stored = Pack<Element, store_width>;
  struct Staged { Piece piece[lines][pieces]; };

  Source<Element, View::under_2gb> source;
  Place fixed[row_count];
  int first_inner, line_set;
  u32 writes_at, reads_at;  // this thread's first places in a buffer

  // A small tile leaves threads spare. They sit out, or repeat the others' work where a branch would cost more.
  static constexpr int carriers = units * line_sets;
  static DEVICE bool active() { return carriers == CK_THREADS || Config::branch_free || thread_index() < carriers; }
  DEVICE int line(int l) const { return turned ? line_set * lines + l : line_set + l * line_sets; }
  DEVICE int row_of(int i) const { return k_inner ? line(i) : first_inner + i * View::vector; }
  DEVICE int k_of(int j) const { return k_inner ? first_inner + j * View::vector : line(j); }

  static DEVICE u32 at(int row, int k) {
    if constexpr (stored_k_inner) return swizzle<depth * size, turned && (unit > 1)>(row, k * size);
    else return swizzle<rows * size, false>(k, row * size);
  }

  // The place that is (row, k) on from `first`, whose own row and k share no bit with these. The swizzle is linear
  // in the bits, so all of a thread's places are a few registers plus constants.
  static DEVICE int beyond(u32 first, int row, int k) { return (first ^ at(row, k) % 128) + at(row, k) / 128 * 128; }

  // Rows past the end repeat the last ones: their results are never stored, and the main loop needs no test for them.
  template <class Parameters, class Tile>
  DEVICE Loader(const Parameters& p, const Tile& t, index_t first_row, int wave_row) : source(View::data(p, t)) {
    const u32 thread = u32(thread_index()) % carriers;
    line_set = thread / side_by_side % line_sets;
    first_inner = (thread % side_by_side + thread / (side_by_side * line_sets) * side_by_side) * unit;
    writes_at = at(row_of(0), k_of(0));
    const int lane = is_b ? Op::b_lane(lane_index()) : lane_index();
    reads_at = stored_k_inner ? at(wave_row + (is_b ? Op::b_line(lane) : Op::a_line(lane)), Op::chunk(lane) * Op::elements)
                              : at(wave_row + lane / 8 % 2 * 8, lane / 16 * 8 + lane % 8);
    const index_t last_row = View::rows(p, t) - (k_inner ? 1 : View::vector);
    UNROLL for (int i = 0; i < row_count; ++i)
      fixed[i] = View::origin(p, t) + View::row(p, t, smaller(first_row + row_of(i), last_row));
  }

  // Starts the loads of the step at `first_k`: into the buffer at `base` if they are asynchronous, else into registers.
  template <class Parameters, class Tile>
  DEVICE void fetch(const Parameters& p, const Tile& t, index_t first_k, index_t end_k, Staged& staged, int base) const {
    if (!active()) return;
    Place common{};
    if constexpr (uniform_steps) {
      // `uniform` keeps AMD's compiler from adding the terms of these sums to each thread's places one by one.
      common = View::col(p, t, first_k);
      UNROLL for (offset_t& offset : common.offset) offset = uniform(offset);
    }
    UNROLL for (int j = 0; j < k_count; ++j) {
      const bool k_valid = Config::ragged_k ? k_of(j) < end_k - first_k : !Config::branch_free || first_k < end_k;
      const Place own = View::run(p, t, uniform_steps ? k_of(j) : j % sharing * k_step);
      const Place step = uniform_steps ? common : View::col(p, t, first_k + k_of(j - j % sharing));
      UNROLL for (int i = 0; i < row_count; ++i) {
        const Place place = fixed[i] + own + step;
        const bool valid = k_valid & View::inside(p, t, place);
        if constexpr (async) {
          const int to = k_inner ? beyond(writes_at, i * line_sets, j * View::vector) : beyond(writes_at, i * View::vector, j * line_sets);
          copy_async<Piece::bytes>(base + to, source.data + place.offset[0], valid);
        } else {
          staged.piece[k_inner ? i : j][k_inner ? j : i] = load_operand<View>(p, t, source, place, valid);
        }
      }
    }
  }

  // Element e of the staged lines from `first` on.
  static DEVICE Stored across_lines(const Staged& staged, int first, int e) {
    const auto piece = [&](int l) -> const Piece& { return staged.piece[first + l][e / View::vector]; };
    Stored stored;
#if defined(CK_BUFFER_FLAGS)  // AMD, real or modelled
    // One permutation joins two elements. AMD's compiler does not find it by itself.
    if constexpr (size < 4 && store_width > 1) {
      const u32 word = e % View::vector * size / 4, byte = e % View::vector * size % 4;
      const u32 selector = size == 2 ? 0x05040100 + byte * 0x01010101 : 0x0c0c0400 + byte * 0x0101;
      UNROLL for (int l = 0; l < store_width; l += 2)
        stored.put(l, permute_bytes(piece(l + 1).word[word], piece(l).word[word], selector));
      return stored;
    }
#endif
    UNROLL for (int l = 0; l < store_width; ++l) stored.put(l, piece(l).bits(e % View::vector));
    return stored;
  }

  // Stores what `fetch` left in registers. Pieces are joined only now, so that `fetch` waits for no load.
  DEVICE void commit(const Staged& staged, int base) const {
    if (async || !active()) return;
    if constexpr (turned) {
      UNROLL for (int e = 0; e < unit; ++e)
        UNROLL for (int first = 0; first < lines; first += store_width)
          store_shared<Stored::bytes>(base + beyond(writes_at, e, first), across_lines(staged, first, e));
    } else {
      UNROLL for (int l = 0; l < lines; ++l) {
        Stored stored;
        UNROLL for (int i = 0; i < pieces; ++i) stored.put(i * View::vector, staged.piece[l][i]);
        store_shared<16>(base + (k_inner ? beyond(writes_at, l * line_sets, 0) : beyond(writes_at, 0, l * line_sets)), stored);
      }
    }
  }

  // This lane's fragment of the instruction that starts at (row, k) of its wave's share.
  DEVICE typename Op::Fragment fragment(int base, int row, int k) const {
    typename Op::Fragment fragment;
    if constexpr (Op::by_ldmatrix) {
      fragment = {load_matrices<!stored_k_inner>(base + beyond(reads_at, row, k))};
    } else {
      UNROLL for (int e = 0; e < Op::elements; e += 16 / size)
        fragment.put(e, Pack<Element, 16 / size>{load_shared<16>(base + beyond(reads_at ^ k * size, row, e))});
    }
    return Op::prepare(fragment);
  }
};
