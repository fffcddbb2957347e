// The host's model of TMA, and of the mbarriers that count its bytes.
//
// A load fills its destination with NaN when it is issued, and lands only when a thread waits for its mbarrier.
// A store reads shared memory, and writes the tensor, only in the wait that covers its bulk group.
#pragma once

#include "arch/host/cluster.hpp"

// What `backends/host_tma.py` puts in a TensorMap. Axes run from the contiguous one outward; unused ones have extent 1.
struct TensorMapFields {
  char* address;
  i64 byte_strides[4];  // of every axis but the first
  i64 extents[5];
  u16 box[5];  // in im2col mode: channels, then pixels
  u16 traversal_strides[5];
  short lower_corner[3], upper_corner[3];
  u8 rank, element_bytes, swizzle_bytes;
  bool is_im2col, is_tf32;

  int row_bytes() const { return box[0] * element_bytes; }
  int rows() const {
    if (is_im2col) return box[1];
    int count = 1;
    for (int axis = 1; axis < rank; ++axis) count *= ceil_div(int(box[axis]), traversal_strides[axis]);
    return count;
  }
};
DEVICE const TensorMapFields& fields_of(const TensorMap& map) { return reinterpret_cast<const TensorMapFields&>(map); }

// Walks the rows of a box in the order in which they lie in shared memory.
struct BoxWalk {
  const TensorMapFields& map;
  const TmaCopy& copy;
  i64 at[5];

  explicit BoxWalk(const TmaCopy& copy) : map(fields_of(*copy.map)), copy(copy) {
    for (int axis = 0; axis < 5; ++axis) at[axis] = copy.coordinates[axis];
  }

  bool is_spatial(int axis) const { return map.is_im2col && axis < map.rank - 1; }

  // Where the tensor's row starts, or null if it is out of bounds. In im2col mode the offsets select the filter's tap.
  char* tensor_row() const {
    char* row = map.address;
    for (int axis = 1; axis < map.rank; ++axis) {
      const i64 index = at[axis] + (is_spatial(axis) ? copy.im2col_offsets[axis - 1] : 0);
      if (index < 0 || index >= map.extents[axis]) return nullptr;
      row += index * map.byte_strides[axis - 1];
    }
    return row;
  }

  // Tiled mode wraps at the end of the box. Im2col mode wraps at the end of the bounding box, and runs on through images.
  void advance() {
    for (int axis = 1; axis < map.rank; ++axis) {
      at[axis] += map.traversal_strides[axis];
      if (map.is_im2col && !is_spatial(axis)) return;
      const i64 begin = map.is_im2col ? map.lower_corner[axis - 1] : copy.coordinates[axis];
      const i64 end = map.is_im2col ? map.extents[axis] + map.upper_corner[axis - 1] : begin + map.box[axis];
      if (at[axis] < end) return;
      at[axis] = begin;
    }
  }
};

// Calls move(chunk in shared memory, chunk in the tensor, its bytes that are in bounds) for each 16 bytes of the box.
template <class Move> DEVICE void for_each_chunk(const TmaCopy& copy, Move move) {
  BoxWalk walk(copy);
  const TensorMapFields& map = walk.map;
  const i64 first_byte = walk.at[0] * map.element_bytes, tensor_row_bytes = map.extents[0] * map.element_bytes;
  for (int at = copy.shared.begin; at < copy.shared.end; walk.advance()) {
    char* row = walk.tensor_row();
    for (i64 byte = first_byte; byte < first_byte + map.row_bytes(); byte += 16, at += 16) {
      const bool is_inside = row && byte >= 0 && byte < tensor_row_bytes;
      const int bytes = is_inside ? int(math::min<i64>(tensor_row_bytes - byte, 16)) : 0;
      move(checked_shared(swizzled(at, map.swizzle_bytes), 16), is_inside ? row + byte : nullptr, bytes);
    }
  }
}

// Elements out of bounds arrive as zeros. A map of type TFLOAT32 rounds to nearest on the way.
MODEL void complete_load(const TmaCopy& copy) {
  const bool is_tf32 = fields_of(*copy.map).is_tf32;
  for_each_chunk(copy, [&](char* shared, const char* tensor, int bytes) {
    Words<16> chunk{};
    if (bytes == 16) __builtin_memcpy(&chunk, tensor, 16);
    else if (bytes) __builtin_memcpy(&chunk, tensor, bytes);
    if (is_tf32)
      for (u32& word : chunk.word) word = (word & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 : round_off(word, 13) << 13;
    __builtin_memcpy(shared, &chunk, 16);
  });
}

MODEL u64 checksum(SharedRange range) {
  u64 sum = 0;
  for (int at = range.begin; at < range.end; at += 8) sum = sum * 0x100000001b3 + *reinterpret_cast<const u64*>(this_block->shared + at);
  return sum;
}

// An H100 clips a store's innermost axis only to whole 16 bytes, so it writes past a row that ends within a chunk.
MODEL void complete_store(const TmaCopy& copy) {
  require(checksum(copy.shared) == copy.checksum, "shared memory changed while a TMA store was reading it");
  for_each_chunk(copy, [](const char* shared, char* tensor, int bytes) {
    if (bytes) __builtin_memcpy(tensor, shared, 16);
  });
}

// It lives in the mbarrier's own 8 bytes, so one that was never initialised has the -1 of unwritten shared memory.
struct MbarrierState {
  short expected_arrivals, pending_arrivals;
  int pending_bytes : 31;
  u32 parity : 1;  // of the phase that has not completed

  void complete_phase_if_due() {
    if (pending_arrivals || pending_bytes) return;
    pending_arrivals = expected_arrivals;
    parity ^= 1;
  }
};
static_assert(sizeof(MbarrierState) == 8);

DEVICE MbarrierState& mbarrier_storage(Block& block, int at) {
  require(at >= 0 && at + 8 <= CK_SHARED_BYTES && at % 8 == 0, "an mbarrier is misaligned or outside shared memory");
  return *reinterpret_cast<MbarrierState*>(block.shared + at);
}
MODEL MbarrierState& mbarrier_state(Block& block, int at) {
  MbarrierState& state = mbarrier_storage(block, at);
  require(state.expected_arrivals > 0, "an mbarrier is used before it is initialised");
  return state;
}
DEVICE void wake_mbarrier_waiters() { ++this_block->cluster->mbarrier_events.round; }

MODEL void mbarrier_arrive(Block& block, int at, int expected_bytes) {
  MbarrierState& state = mbarrier_state(block, at);
  require(state.pending_arrivals > 0, "an mbarrier gets more arrivals in one phase than it expects");
  state.pending_bytes += expected_bytes;
  require(state.pending_bytes < 1 << 20, "an mbarrier expects 2**20 bytes or more");
  --state.pending_arrivals;
  state.complete_phase_if_due();
  wake_mbarrier_waiters();
}

// The cp.async copies that an arrival covers take this as their group, which comes before any that a thread commits.
DEVICE int group_of_mbarrier(int at) { return -CK_SHARED_BYTES - at; }

MODEL void mbarrier_arrive_after_cp_async(int at) {
  Fiber& self = *this_block->running;
  for (int i = 0; i < self.copy_count; ++i)
    if (self.copies[i].group >= 0) self.copies[i].group = group_of_mbarrier(at);
  async_state().has_cp_async[at / 8] = true;
  mbarrier_arrive(*this_block, at, 0);
}

// Those copies land when a wait for their mbarrier returns.
MODEL void complete_cp_async(int at) {
  if (!async_state().has_cp_async[at / 8]) return;
  async_state().has_cp_async[at / 8] = false;
  for (Fiber& fiber : this_block->fibers) land_copies(fiber, [&](int group) { return group == group_of_mbarrier(at); });
}

MODEL void mbarrier_wait(int at, u32 parity) {
  MbarrierState& state = mbarrier_state(*this_block, at);
  TmaQueue& loads = async_state().loads;
  while (state.parity == parity) {
    // Loads land one at a time, and only once nothing else holds the phase back.
    int next = state.pending_arrivals ? loads.count : 0;
    while (next < loads.count && loads.copies[next].mbarrier != at) ++next;
    if (next == loads.count) {
      await_next_round(this_block->cluster->mbarrier_events);
      continue;
    }
    const TmaCopy load = loads.take(next);
    complete_load(load);
    state.pending_bytes -= load.shared.end - load.shared.begin;
    state.complete_phase_if_due();
  }
  complete_cp_async(at);
}

struct Mbarrier {
  u32 address;

  DEVICE void init(int arrivals) const {
    require(arrivals > 0 && arrivals <= 0x7fff, "an mbarrier's count of arrivals is out of range");
    mbarrier_storage(*this_block, shared_offset(address)) = {short(arrivals), short(arrivals), 0, 0};
  }
  DEVICE void arrive() const { mbarrier_arrive(*this_block, shared_offset(address), 0); }
  DEVICE void arrive_after_cp_async() const { mbarrier_arrive_after_cp_async(shared_offset(address)); }
  DEVICE void arrive_in_block(u32 rank) const {
    async_state(block_of_rank(rank)).has_remote_arrival |= rank != cluster_rank();
    mbarrier_arrive(block_of_rank(rank), shared_offset(address), 0);
  }
  DEVICE void arrive_and_expect_tx(int bytes) const { mbarrier_arrive(*this_block, shared_offset(address), bytes); }
  DEVICE void wait(u32 parity) const { mbarrier_wait(shared_offset(address), parity); }
};
// The model's mbarriers are visible to the cluster at once, so it cannot tell whether this fence is missing.
DEVICE void fence_mbarrier_init() {}

struct TmaCoordinates { int of_axis[5]; };
struct Im2colOffsets { u16 of_axis[3]; };

// Checks what loads and stores have in common.
MODEL TmaCopy describe_copy(const TensorMap& tensor_map, u32 address, const TmaCoordinates& start) {
  const TensorMapFields& map = fields_of(tensor_map);
  const int at = shared_offset(address), bytes = map.rows() * map.row_bytes();
  require(this_block->running->has_waited_for_grid, "TMA touches global memory before griddepcontrol.wait");
  require(reinterpret_cast<u64>(map.address) % 16 == 0, "a tensor map's address is not a multiple of 16");
  require(i64(start.of_axis[0]) * map.element_bytes % 16 == 0, "a TMA box does not start at a multiple of 16 bytes");
  require(at % 128 == 0, "a TMA box in shared memory is not aligned to 128 bytes");
  require(!map.swizzle_bytes || map.row_bytes() == map.swizzle_bytes, "rows narrower than their swizzle are not modelled");
  checked_shared(at, bytes);
  TmaCopy copy{&tensor_map};
  __builtin_memcpy(copy.coordinates, start.of_axis, sizeof copy.coordinates);
  copy.shared = {at, at + bytes};
  return copy;
}

// With a multicast mask, the box and its bytes go to the same offsets in each block whose rank's bit is set.
MODEL void tma_load(const TensorMap& tensor_map, u32 to, u32 mbarrier, TmaCoordinates start, Im2colOffsets offsets, u32 multicast_mask) {
  const TensorMapFields& map = fields_of(tensor_map);
  TmaCopy load = describe_copy(tensor_map, to, start);
  load.mbarrier = shared_offset(mbarrier);
  for (int i = 0; map.is_im2col && i < map.rank - 2; ++i) {
    const int window = start.of_axis[i + 1], offset_bits = 16 / (map.rank - 2);
    require(window >= map.lower_corner[i] && window < map.extents[i + 1] + map.upper_corner[i], "an im2col load starts outside its bounding box");
    require(offsets.of_axis[i] >> offset_bits == 0, "an im2col offset is out of range");
    load.im2col_offsets[i] = offsets.of_axis[i];
  }
  const u32 receivers = multicast_mask ? multicast_mask : 1u << cluster_rank();
  for (u32 rank = 0; receivers >> rank; ++rank) {
    if (!(receivers >> rank & 1)) continue;
    Block& block = block_of_rank(rank);
    mbarrier_state(block, load.mbarrier);
    __builtin_memset(block.shared + load.shared.begin, 0xff, load.shared.end - load.shared.begin);
    async_state(block).loads.push(load);
  }
  wake_mbarrier_waiters();
}

MODEL void tma_store(const TensorMap& tensor_map, u32 from, TmaCoordinates start) {
  require(!fields_of(tensor_map).is_im2col, "stores in im2col mode are not modelled");
  for (int coordinate : start.of_axis) require(coordinate >= 0, "a TMA store starts at a negative coordinate");
  TmaCopy store = describe_copy(tensor_map, from, start);
  require_proxy_fence(store.shared);
  store.thread = thread_index();
  store.group = thread_state().bulk_groups;
  store.checksum = checksum(store.shared);
  async_state().stores.push(store);
}

DEVICE void tma_store_commit() { ++thread_state().bulk_groups; }

MODEL void complete_stores_before(int group) {
  TmaQueue& stores = async_state().stores;
  for (int i = 0; i < stores.count;) {
    if (stores.copies[i].thread == thread_index() && stores.copies[i].group < group) complete_store(stores.take(i));
    else ++i;
  }
}
template <int pending> DEVICE void tma_store_wait() { complete_stores_before(thread_state().bulk_groups - pending); }
