// Copies a view whose memory runs along its rows to one whose memory runs along its columns.
// A tile passes through shared memory as words that each hold adjacent columns.
#pragma once

#include "core/view.hpp"

template <class Config> struct Transpose {
  using Parameters = typename Config::Parameters;
  using From = typename Config::From;
  using To = typename Config::To;
  using Element = typename To::Element;
  static constexpr int rows = Config::tile_rows, cols = Config::tile_cols;
  static constexpr int per_word = 4 / sizeof(Element), words = cols / per_word;

  // The odd pitch puts both a column's and a row's words in different banks.
  static DEVICE int at(int row, int col) { return row * (words | 1) * 4 + col * sizeof(Element); }

  static DEVICE void stage(const Parameters& p, const typename Config::Tile& t) {
    // Adjacent threads read up to 128 adjacent bytes.
    constexpr int vector = From::vector, across = math::min(math::min(rows, 64) / vector, CK_WAVE);
    constexpr int down = math::min(CK_THREADS / across, words), row_step = CK_THREADS / down * vector;
    constexpr int row_count = rows / row_step, word_count = ceil_div(words, down);
    static_assert(CK_THREADS % down == 0 && rows % row_step == 0);
    const GlobalReader<typename From::Element, From::under_2gb> source(From::data(p, t));
    const u32 thread = thread_index();
    const int own_row = (thread % across + thread / (across * down) * across) * vector, own_word = thread / across % down;
    Pack<typename From::Element, vector> loaded[row_count][word_count][per_word];
    UNROLL for (int i = 0; i < row_count; ++i) {
      const index_t row = t.row + own_row + i * row_step;
      const auto start = From::origin(p, t) + From::row(p, t, row);
      UNROLL for (int j = 0; j < word_count; ++j)
        UNROLL for (int part = 0; part < per_word; ++part) {
          const int word = own_word + j * down;
          const index_t col = t.col + word * per_word + part;
          const auto place = start + From::col(p, t, col);
          const bool valid = (word < words) & (row < From::rows(p, t)) & (col < From::cols(p, t)) & From::inside(p, t, place);
          loaded[i][j][part] = load_operand<From>(p, t, source, place, valid);
        }
    }
    UNROLL for (int i = 0; i < row_count; ++i)
      UNROLL for (int j = 0; j < word_count; ++j)
        UNROLL for (int e = 0; e < vector; ++e) {
          Pack<Element, per_word> word;
          if constexpr (is_same_v<Element, typename From::Element>) {
            UNROLL for (int part = 0; part < per_word; ++part) word.put(part, loaded[i][j][part].bits(e));
          } else {
            word = word.of([&](int part) { return loaded[i][j][part][e]; });
          }
          if (own_word + j * down < words) store_shared<4>(at(own_row + i * row_step + e, (own_word + j * down) * per_word), word);
        }
  }

  static DEVICE void drain(const Parameters& p, const typename Config::Tile& t) {
    constexpr int bytes = To::vector * sizeof(Element), in_row = cols / To::vector, items = rows * in_row;
    UNROLL for (int first = 0; first < items; first += CK_THREADS) {
      const u32 item = first + u32(thread_index()) % CK_THREADS;
      if (item >= items) return;
      const int row = item / in_row, col = item % in_row * To::vector;
      Words<bytes> chunk;
      UNROLL for (int w = 0; w < ceil_div(bytes, 4); ++w) chunk.word[w] = load_shared<math::min(bytes, 4)>(at(row, col) + 4 * w).word[0];
      const auto place = To::origin(p, t) + To::row(p, t, t.row + row) + To::col(p, t, t.col + col);
      if ((t.row + row < To::rows(p, t)) & (t.col + col < To::cols(p, t)) & To::inside(p, t, place))
        store_global<bytes>(To::data(p, t) + place.offset[0], chunk);
    }
  }

  // False if `block` is past this copy's tiles; it then counts from their end.
  static DEVICE bool take(const Parameters& p, u32& block) {
    const u32 blocks = Config::blocks(p), channel_tiles = Config::channel_tiles(p);
    if (block >= blocks) return block -= blocks, false;
    // Backwards, since L2 holds the end of what the last kernel wrote, and the next one starts at the beginning.
    const u32 tile = blocks - 1 - block, pixels = tile / channel_tiles, channels = tile % channel_tiles;
    typename Config::Tile t{};
    t.row = index_t(Config::channels_are_rows ? channels : pixels) * rows;
    t.col = index_t(Config::channels_are_rows ? pixels : channels) * cols;
    stage(p, t);
    barrier();
    drain(p, t);
    return true;
  }
};

// Several copies in one launch.
template <class... Configs> struct Transposes {
  template <class Parameters> static DEVICE void run(const Parameters& p) {
    grid_dependency_wait_and_launch();
    u32 block = block_index();
    (void)(Transpose<Configs>::take(p, block) || ...);
  }
};
