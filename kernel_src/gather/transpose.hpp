// The transposing copy between a channels-first array and a channels-last one.
//
// The source's memory runs along its rows, and the result's along its columns. A block reads a tile by vectors of
// rows, packs adjacent columns into 32-bit words in shared memory, and writes the tile by vectors of columns. On the
// way it applies the source's prologue op and converts to the result's type.
#pragma once

#include "core/view.hpp"

template <class Config> struct Transpose {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Source = typename Config::Source;
  using Result = typename Config::Result;
  using Element = typename Result::Element;
  static constexpr int rows = Config::tile_rows, cols = Config::tile_cols;
  static constexpr int cols_per_word = 4 / sizeof(Element), words_per_row = cols / cols_per_word;

  // Rows are padded to an odd number of words, which spreads both a row and a column over all banks.
  static DEVICE int shared_offset(int row, int col) { return row * (words_per_row | 1) * 4 + col * sizeof(Element); }

  static DEVICE void load_tile(const Parameters& p, const Tile& t) {
    // A run of `adjacent_threads` reads up to 64 adjacent elements. Such runs take different words of the same rows,
    // and any that remain take further rows.
    constexpr int vector = Source::vector, adjacent_threads = math::min(math::min(rows, 64) / vector, CK_WAVE);
    constexpr int word_step = math::min(CK_THREADS / adjacent_threads, words_per_row), row_step = CK_THREADS / word_step * vector;
    constexpr int row_passes = rows / row_step, word_passes = ceil_div(words_per_row, word_step);
    static_assert(CK_THREADS % word_step == 0 && rows % row_step == 0);
    const GlobalReader<typename Source::Element, Source::under_2gb> reader(Source::data(p, t));
    const u32 thread = thread_index();
    const int first_row = (thread % adjacent_threads + thread / (adjacent_threads * word_step) * adjacent_threads) * vector;
    const int first_word = thread / adjacent_threads % word_step;

    // All loads are issued before the first is used.
    Pack<typename Source::Element, vector> loaded[row_passes][word_passes][cols_per_word];
    UNROLL for (int i = 0; i < row_passes; ++i) {
      const index_t row = t.row + first_row + i * row_step;
      const auto row_start = Source::origin(p, t) + Source::row(p, t, row);
      UNROLL for (int j = 0; j < word_passes; ++j)
        UNROLL for (int c = 0; c < cols_per_word; ++c) {
          const int word = first_word + j * word_step;
          const index_t col = t.col + word * cols_per_word + c;
          const auto coord = row_start + Source::col(p, t, col);
          const bool valid = (word < words_per_row) & (row < Source::rows(p, t)) & (col < Source::cols(p, t)) & Source::inside(p, t, coord);
          loaded[i][j][c] = load_operand<Source>(p, t, reader, coord, valid);
        }
    }

    // Element e of each column's vector makes one word of row e.
    UNROLL for (int i = 0; i < row_passes; ++i)
      UNROLL for (int j = 0; j < word_passes; ++j)
        UNROLL for (int e = 0; e < vector; ++e) {
          Pack<Element, cols_per_word> packed;
          if constexpr (is_same_v<Element, typename Source::Element>) {
            UNROLL for (int c = 0; c < cols_per_word; ++c) packed.put(c, loaded[i][j][c].bits(e));
          } else {
            packed = packed.of([&](int c) { return loaded[i][j][c][e]; });
          }
          const int word = first_word + j * word_step;
          if (word < words_per_row) store_shared<4>(shared_offset(first_row + i * row_step + e, word * cols_per_word), packed);
        }
  }

  static DEVICE void store_tile(const Parameters& p, const Tile& t) {
    constexpr int bytes = Result::vector * sizeof(Element), vectors_per_row = cols / Result::vector, vectors = rows * vectors_per_row;
    UNROLL for (int first = 0; first < vectors; first += CK_THREADS) {
      const u32 index = first + u32(thread_index()) % CK_THREADS;
      if (index >= vectors) return;
      const int row = index / vectors_per_row, col = index % vectors_per_row * Result::vector;

      // The padding leaves rows aligned to only 4 bytes, so a vector is read word by word.
      Words<bytes> vector;
      UNROLL for (int w = 0; w < ceil_div(bytes, 4); ++w) vector.word[w] = load_shared<math::min(bytes, 4)>(shared_offset(row, col) + 4 * w).word[0];
      const auto coord = Result::origin(p, t) + Result::row(p, t, t.row + row) + Result::col(p, t, t.col + col);
      if ((t.row + row < Result::rows(p, t)) & (t.col + col < Result::cols(p, t)) & Result::inside(p, t, coord))
        store_global<bytes>(Result::data(p, t) + coord.offset[0], vector);
    }
  }

  // Copies tile number `block` and returns true. If there is no such tile, it subtracts this copy's tiles from `block`.
  static DEVICE bool try_copy(const Parameters& p, u32& block) {
    const u32 blocks = Config::blocks(p), channel_tiles = Config::channel_tiles(p);
    if (block >= blocks) {
      block -= blocks;
      return false;
    }
    // Tiles go backwards: L2 holds the end of what the previous kernel wrote, and the next kernel starts at the beginning.
    const u32 tile = blocks - 1 - block, pixel_tile = tile / channel_tiles, channel_tile = tile % channel_tiles;
    Tile t{};
    t.row = index_t(Config::channels_are_rows ? channel_tile : pixel_tile) * rows;
    t.col = index_t(Config::channels_are_rows ? pixel_tile : channel_tile) * cols;
    load_tile(p, t);
    barrier();
    store_tile(p, t);
    return true;
  }
};

// Several copies in one launch. Each takes the blocks that follow those of the one before.
template <class... Configs> struct Transposes {
  template <class Parameters> static DEVICE void run(const Parameters& p) {
    grid_dependency_wait_and_launch();
    u32 block = block_index();
    (void)(Transpose<Configs>::try_copy(p, block) || ...);
  }
};
