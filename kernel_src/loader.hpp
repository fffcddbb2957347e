// Brings tiles of one operand from global to shared memory, and hands them to the waves as fragments.
#pragma once

#include "indexing.hpp"

// Lines of `line_bytes` without padding. The 16-byte chunks within each 128 bytes are permuted, so that eight
// adjacent lines put any one chunk in different banks. With `apart`, lines that many apart do so too.
template <int line_bytes, int apart> DEVICE int swizzle(int line, int byte) {
  constexpr u32 lines_per_128 = larger(128 / line_bytes, 1), chunks = smaller(line_bytes / 16, 8);
  u32 flip = u32(line) / lines_per_128 % chunks;
  if constexpr (apart > 0) flip ^= u32(line) / apart % 8;
  return u32(line) / lines_per_128 * (lines_per_128 * line_bytes) + ((u32(line) % lines_per_128 * line_bytes + byte) ^ flip << 4);
}

// The view's rows are the operand's M or N, and its columns are K. Its vectors run along one of them, the inner axis.
// A thread carries one `unit` of the inner axis on each of several lines of the outer axis.
//
// A tile normally keeps the order of global memory. If K is the outer axis and ldmatrix cannot turn the tile round,
// the threads do (`turned`): each takes adjacent k, and stores them side by side.
template <class View, class Config, int rows, bool turned, bool async> struct Loader {
  using Element = typename View::Element;
  using Place = typename View::Place;
  using Piece = Pack<Element, View::vector>;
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

  struct Staged { Piece piece[lines][pieces]; };

  Source<Element, View::under_2gb> source;
  Place fixed[row_count];
  int first_inner, line_set;

  static DEVICE bool active() { return units * line_sets == CK_THREADS || thread_index() < units * line_sets; }
  DEVICE int line(int l) const { return turned ? line_set * lines + l : line_set + l * line_sets; }
  DEVICE int row_of(int i) const { return k_inner ? line(i) : first_inner + i * View::vector; }
  DEVICE int k_of(int j) const { return k_inner ? first_inner + j * View::vector : line(j); }

  static DEVICE int at(int row, int k) {
    if constexpr (stored_k_inner) return swizzle<depth * size, turned && (unit > 1) ? larger(unit, 8) : 0>(row, k * size);
    else return swizzle<rows * size, 0>(k, row * size);
  }

  // Rows past the end repeat the last ones: their results are never stored, and the main loop needs no test for them.
  template <class Parameters, class Tile>
  DEVICE Loader(const Parameters& p, const Tile& t, index_t first_row) : source(View::data(p, t)) {
    const u32 thread = thread_index();
    line_set = thread / side_by_side % line_sets;
    first_inner = (thread % side_by_side + thread / (side_by_side * line_sets) * side_by_side) * unit;
    const index_t last_row = View::rows(p, t) - (k_inner ? 1 : View::vector);
    UNROLL for (int i = 0; i < row_count; ++i)
      fixed[i] = View::origin(p, t) + View::row(p, t, smaller(first_row + row_of(i), last_row));
  }

  // Starts the loads of the step at `first_k`: into the buffer at `base` if they are asynchronous, else into registers.
  template <bool check_k, class Parameters, class Tile>
  DEVICE void fetch(const Parameters& p, const Tile& t, index_t first_k, index_t end_k, Staged& staged, int base) const {
    if (!active()) return;
    UNROLL for (int j = 0; j < k_count; ++j) {
      const bool k_valid = !check_k || k_of(j) < end_k - first_k;
      const Place own = uniform_steps ? View::run(p, t, k_of(j)) : Place{};
      const Place step = View::col(p, t, uniform_steps ? first_k : first_k + k_of(j));
      UNROLL for (int i = 0; i < row_count; ++i) {
        const Place place = fixed[i] + own + step;
        const bool valid = k_valid & View::inside(p, t, place);
        if constexpr (async) {
          copy_async<Piece::bytes>(base + at(row_of(i), k_of(j)), source.data + place.offset[0], valid);
        } else {
          staged.piece[k_inner ? i : j][k_inner ? j : i] = load_operand<View>(p, t, source, place, valid);
        }
      }
    }
  }

  // Stores what `fetch` left in registers. Pieces are joined only now, so that `fetch` waits for no load.
  DEVICE void commit(const Staged& staged, int base) const {
    if (async || !active()) return;
    using Stored = Pack<Element, store_width>;
    if constexpr (turned) {
      UNROLL for (int e = 0; e < unit; ++e)
        UNROLL for (int first = 0; first < lines; first += store_width) {
          Stored stored;
          UNROLL for (int l = 0; l < store_width; ++l) stored.put(l, staged.piece[first + l][e / View::vector].bits(e % View::vector));
          store_shared<Stored::bytes>(base + at(first_inner + e, line(first)), stored);
        }
    } else {
      UNROLL for (int l = 0; l < lines; ++l) {
        Stored stored;
        UNROLL for (int i = 0; i < pieces; ++i) stored.put(i * View::vector, staged.piece[l][i]);
        store_shared<16>(base + (k_inner ? at(line(l), first_inner) : at(first_inner, line(l))), stored);
      }
    }
  }

  // This lane's fragment of the instruction whose first element is (row, k).
  template <class Op, bool is_b> static DEVICE typename Op::Fragment fragment(int base, int row, int k) {
    const int lane = is_b ? Op::b_lane(lane_index()) : lane_index(), lane_line = is_b ? Op::b_line(lane) : Op::a_line(lane);
    typename Op::Fragment fragment;
    if constexpr (!stored_k_inner) {
      fragment = {load_matrices<true>(base + at(row + lane / 8 % 2 * 8, k + lane / 16 * 8 + lane % 8))};
    } else if constexpr (Op::by_ldmatrix) {
      fragment = {load_matrices<false>(base + at(row + lane_line, k + Op::chunk(lane) * Op::elements))};
    } else {
      UNROLL for (int e = 0; e < Op::elements; e += 16 / size)
        fragment.put(e, Pack<Element, 16 / size>{load_shared<16>(base + at(row + lane_line, k + Op::chunk(lane) * Op::elements + e))});
    }
    return Op::prepare(fragment);
  }
};
