// The grid of both depthwise kernels, which `StripGrid` in ckbuilder/families/depthwise/base.py sizes.
//
// A block's tile is `tile_channels` channels from t.row on, and one split of their tasks. The block's index is
// (split, batch, channel tile), with the last the fastest, so that blocks which run together read the same pixels.
#pragma once

#include "core/view.hpp"

template <class Config> DEVICE typename Config::Tile locate_channel_tile(const typename Config::Parameters& p) {
  typename Config::Tile t{};
  const u32 channel_tiles = ceil_div(Config::Filter::rows(p, t), Config::tile_channels), batches = Config::batches(p);
  t.row = index_t(block_index() % channel_tiles) * Config::tile_channels;
  t.batch = block_index() / channel_tiles % batches;
  t.split = block_index() / channel_tiles / batches;
  t.derive(p);
  return t;
}
