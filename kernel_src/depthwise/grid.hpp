// How the blocks of both depthwise kernels share out channels and tasks. `Grid` in depthwise_launch.py counts them.
#pragma once

#include "common/epilogue.hpp"

// A block takes the channels from t.row on, and one slice of the tasks.
template <class Config> DEVICE typename Config::Tile locate_strips(const typename Config::Parameters& p) {
  typename Config::Tile t{};
  const u32 groups = ceil_div(Config::Filter::rows(p, t), Config::block_channels), batches = Config::batches(p);
  t.row = index_t(block_index() % groups) * Config::block_channels;
  t.batch = block_index() / groups % batches;
  t.split = block_index() / groups / batches;
  t.derive(p);
  return t;
}
