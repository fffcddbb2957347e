// Copies a 16-bit view whose memory runs along its rows to one whose memory runs along its columns.
// A tile passes through shared memory as words that each hold two adjacent columns.
#pragma once

#include "indexing.hpp"

template <class Config> struct Transpose {
  using Parameters = typename Config::Parameters;
  using From = typename Config::From;
  using To = typename Config::To;
  static constexpr int rows = Config::tile_rows, pairs = Config::tile_cols / 2, vector = From::vector;

  // The odd pitch puts both a column's and a row's words in different banks.
  static DEVICE int at(int row, int pair) { return (row * (pairs + 1) + pair) * 4; }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    await_inputs();
    const typename Config::Tile t{};
    const index_t first_row = index_t(block_index() / u32(Config::col_tiles(p))) * rows;
    const index_t first_col = block_index() % u32(Config::col_tiles(p)) * Config::tile_cols;
    const Source<typename From::Element, From::under_2gb> source(From::data(p, t));

    // Adjacent threads read up to 128 adjacent bytes.
    constexpr int across = smaller(64 / vector, CK_WAVE), down = smaller(CK_THREADS / across, pairs);
    constexpr int row_step = CK_THREADS / down * vector, row_count = rows / row_step, pair_count = pairs / down;
    const u32 thread = thread_index();
    const int own_row = (thread % across + thread / (across * down) * across) * vector, own_pair = thread / across % down;
    Pack<typename From::Element, vector> loaded[row_count][pair_count][2];
    UNROLL for (int i = 0; i < row_count; ++i) {
      const index_t row = first_row + own_row + i * row_step;
      const auto start = From::origin(p, t) + From::row(p, t, row);
      UNROLL for (int j = 0; j < 2 * pair_count; ++j) {
        const index_t col = first_col + 2 * (own_pair + j / 2 * down) + j % 2;
        const auto place = start + From::col(p, t, col);
        const bool valid = (row < From::rows(p, t)) & (col < From::cols(p, t)) & From::inside(p, t, place);
        loaded[i][j / 2][j % 2] = load_operand<From>(p, t, source, place, valid);
      }
    }
    UNROLL for (int i = 0; i < row_count; ++i)
      UNROLL for (int j = 0; j < pair_count; ++j)
        UNROLL for (int e = 0; e < vector; ++e)
          store_shared<4>(at(own_row + i * row_step + e, own_pair + j * down), {loaded[i][j][0].bits(e) | loaded[i][j][1].bits(e) << 16});
    barrier();

    UNROLL for (int item = 0; item < rows * pairs / 4; item += CK_THREADS) {
      const int row = (item + thread) / (pairs / 4), pair = (item + thread) % (pairs / 4) * 4;
      Words<16> chunk;
      UNROLL for (int w = 0; w < 4; ++w) chunk.word[w] = load_shared<4>(at(row, pair + w)).word[0];
      const auto place = To::origin(p, t) + To::row(p, t, first_row + row) + To::col(p, t, first_col + 2 * pair);
      if (first_row + row < To::rows(p, t) && first_col + 2 * pair < To::cols(p, t))
        store_global<16>(To::data(p, t) + place.offset[0], chunk);
    }
  }
};
