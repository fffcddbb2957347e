// The mean and the variance of each row of a view, in a fixed order and without atomics.
//
// It is launched twice. The first launch reads the values, and stores the moments of each chunk of columns. The second
// reads those partials as its columns, and merges them. Nothing sums the values' own squares, which would cancel where
// the mean is far larger than the deviation.
#pragma once

#include "core/view.hpp"

struct Moments {
  float count, mean, squares;  // `squares` sums the squared deviations from the mean.

  // The pairwise update of Chan, Golub and LeVeque.
  DEVICE void merge(const Moments& other) {
    if (other.count == 0) return;
    const float total = count + other.count, distance = other.mean - mean, step = distance * (other.count / total);
    squares += other.squares + count * step * distance;
    mean += step;
    count = total;
  }
};

template <class Config> struct RowMoments {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Source = typename Config::Source;  // the values, or the first of the partials' three planes
  using Element = typename Source::Element;
  using Real = conditional_t<sizeof(Element) == 8 || is_same_v<Element, int32>, double, float>;

  // `lanes` threads share a row's columns. Adjacent threads lie along the side on which memory runs.
  static constexpr int lanes = Config::lanes, threads_across = CK_THREADS / lanes;
  static constexpr int own_rows = Source::along_rows ? Source::vector : 1, own_cols = Source::vector / own_rows;
  static constexpr int lane_stride = Source::along_rows ? threads_across : 1;

  // A thread sums its few values' distances from its first one, which is near enough to their mean.
  static DEVICE void add_values(const Parameters& p, const Tile& t, index_t row, index_t first_col, Moments (&moments)[own_rows]) {
    const GlobalReader<Element, Source::under_2gb> reader(Source::data(p, t));
    const auto start = Source::origin(p, t) + Source::row(p, t, row);
    const auto load = [&](index_t col) CK_INLINE {
      return load_operand<Source>(p, t, reader, start + Source::col(p, t, col), col < Source::cols(p, t));
    };
    const auto first = load(first_col);
    Real sums[own_rows] = {}, squares[own_rows] = {};
    int count = 0;
    NO_UNROLL for (int step = 0; step < Config::loads; step += Config::unroll) {
      const auto col = [&](int j) CK_INLINE { return first_col + (step + j) * lanes * own_cols; };
      if (col(0) >= Source::cols(p, t)) break;
      Pack<Element, Source::vector> loaded[Config::unroll];
      UNROLL for (int j = 0; j < Config::unroll; ++j) loaded[j] = load(col(j));
      UNROLL for (int j = 0; j < Config::unroll; ++j) {
        const bool valid = col(j) < Source::cols(p, t);
        count += valid ? own_cols : 0;
        UNROLL for (int e = 0; e < Source::vector; ++e) {
          const Real distance = valid ? Real(loaded[j][e]) - Real(first[e % own_rows]) : 0;
          sums[e % own_rows] += distance;
          squares[e % own_rows] += distance * distance;
        }
      }
    }
    if (count == 0) return;
    UNROLL for (int r = 0; r < own_rows; ++r) {
      const Real offset = sums[r] / count;
      moments[r] = {float(count), float(Real(first[r]) + offset), float(fn::max(squares[r] - sums[r] * offset, Real(0)))};
    }
  }

  static DEVICE void add_partials(const Parameters& p, const Tile& t, index_t row, index_t first_col, Moments& moments) {
    const offset_t plane = Config::plane(p);
    NO_UNROLL for (index_t col = first_col; col < Source::cols(p, t); col += lanes) {
      const float* const from = Source::data(p, t) + (Source::origin(p, t) + Source::row(p, t, row) + Source::col(p, t, col)).offset[0];
      const auto load = [&](int i) CK_INLINE { return Pack<float, 1>{load_global<4>(from + i * plane)}[0]; };
      moments.merge({load(0), load(1), load(2)});
    }
  }

  // Leaves the moments of all lanes with lane 0. Each thread writes only its own part of shared memory, and only once.
  static DEVICE void merge_lanes(int lane, Moments (&moments)[own_rows]) {
    using Stored = Pack<float, 4>;
    const auto at = [](int thread, int r) { return (r * CK_THREADS + thread) * Stored::bytes; };
    UNROLL for (int half = lanes / 2; half > 0; half /= 2) {
      if (lane >= half && lane < 2 * half)
        UNROLL for (int r = 0; r < own_rows; ++r) {
          const float fields[4] = {moments[r].count, moments[r].mean, moments[r].squares};
          store_shared<Stored::bytes>(at(thread_index(), r), Stored::of([&](int i) { return fields[i]; }));
        }
      barrier();
      if (lane < half)
        UNROLL for (int r = 0; r < own_rows; ++r) {
          const Stored other{load_shared<Stored::bytes>(at(thread_index() + half * lane_stride, r))};
          moments[r].merge({other[0], other[1], other[2]});
        }
    }
  }

  static DEVICE void store(float* to, float value) { store_global<4>(to, Pack<float, 1>::of([&](int) { return value; })); }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    Tile t{};
    t.derive(p);
    const index_t chunk = block_index() / u32(Config::row_blocks(p)), row_block = block_index() % u32(Config::row_blocks(p));
    const int lane = u32(thread_index()) / lane_stride % lanes;
    const int across = Source::along_rows ? u32(thread_index()) % threads_across : u32(thread_index()) / lanes;
    const index_t row = (row_block * threads_across + across) * own_rows, rows = Source::rows(p, t);

    Moments moments[own_rows] = {};
    if (row < rows) {
      if constexpr (Config::of_partials) add_partials(p, t, row, lane, moments[0]);
      else add_values(p, t, row, (chunk * Config::loads * lanes + lane) * own_cols, moments);
    }
    merge_lanes(lane, moments);
    if (lane > 0 || row >= rows) return;

    UNROLL for (int r = 0; r < own_rows; ++r) {
      if constexpr (Config::of_partials) {
        store(Config::mean(p) + row, moments[r].mean);
        store(Config::variance(p) + row, moments[r].squares / moments[r].count);
      } else {
        float* const to = Config::partials(p) + offset_t(chunk) * rows + row + r;
        const offset_t plane = Config::plane(p);
        store(to, moments[r].count);
        store(to + plane, moments[r].mean);
        store(to + 2 * plane, moments[r].squares);
      }
    }
  }
};
