// Runs a cluster of blocks on one CPU thread: each of their threads is a fiber, which runs until it must wait for others.
#pragma once

// Blocks in a cluster. Only a model of sm_90 has more than one.
#ifndef CK_CLUSTER
#define CK_CLUSTER 1
#endif

#if defined(__x86_64__) && defined(__ELF__) && !defined(__SANITIZE_ADDRESS__)

// Pushes the registers that a call preserves, and pops those of the other stack.
extern "C" void ck_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden ck_switch_stack
  .globl ck_switch_stack
ck_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

struct Context {
  void* top;
  void start(char* stack, int bytes, void (*entry)()) {
    // Six registers, the entry point, and the return address that the entry point never uses.
    void** frame = reinterpret_cast<void**>(stack + bytes) - 8;
    frame[6] = reinterpret_cast<void*>(entry);
    frame[7] = nullptr;
    top = frame;
  }
  void switch_to(Context& other) { ck_switch_stack(&top, other.top); }
};

#else

#define _XOPEN_SOURCE 700
#include <ucontext.h>

struct Context {
  ucontext_t state;
  void start(char* stack, int bytes, void (*entry)()) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = bytes;
    makecontext(&state, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&state, &other.state); }
};

#endif

enum Status { finished, out_of_memory, deadlock, broken_rule };

constexpr int max_message_bytes = 256;

struct Launch {
  void (*kernel)(const void*);
  const void* parameters;
  long blocks;
  char* message;  // receives the reason for a failure
};

// Bytes of shared memory from `begin` up to `end`.
struct SharedRange {
  int begin, end;

  bool overlaps(SharedRange other) const { return begin < other.end && other.begin < end; }
  void include(int at, int bytes) {
    begin = end ? math::min(begin, at) : at;
    end = math::max(end, at + bytes);
  }
};

// A point at which a fixed number of threads wait for one another.
struct Meeting {
  int arrived;
  u32 round;
};

struct PendingCopy {
  int to, bytes, group;
  const void* from;
};

struct Fiber {
  Context context;
  int index;
  bool done, has_waited_for_grid;
  SharedRange unfenced;    // spans what it has stored since its last proxy fence
  const Meeting* meeting;  // what it waits at, until that round is over
  u32 round;
  int copy_groups, copy_count;
  PendingCopy copies[1024];

  bool can_run() const { return !done && (!meeting || meeting->round != round); }
};

// Lanes put their operands in `in`; the last one to arrive fills `out`.
struct Wave {
  Meeting meeting;
  alignas(64) char in[1 << 16], out[1 << 17];
};

struct Cluster;

struct Block {
  static constexpr int waves = CK_THREADS / CK_WAVE;
  // The odd 64 bytes keep the tops of the stacks out of one another's cache sets.
  static constexpr int stack_bytes = (1 << 16) + 64;

  u32 index;
  int live_threads;
  Cluster* cluster;
  char* shared;
  // What an architecture's model keeps for the block, from malloc, and what it checks when the last thread exits.
  struct {
    void* state;
    void (*check_exit)();
  } model;
  Context scheduler;
  Meeting meeting;
  Fiber* running;
  Fiber fibers[CK_THREADS];
  Wave wave[waves];
  alignas(64) char stacks[CK_THREADS][stack_bytes];
};

struct Cluster {
  const Launch* launch;
  Status status;
  Meeting meeting;
  Meeting mbarrier_events;  // its round advances with everything that may let an mbarrier's phase complete
  Block blocks[CK_CLUSTER];
};

inline thread_local Block* this_block;

// Ends the launch with an error: the scheduler never resumes a cluster that has failed.
[[noreturn]] __attribute__((noinline, cold)) inline void fail(const char* reason) {
  Block& block = *this_block;
  block.cluster->status = broken_rule;
  __builtin_snprintf(block.cluster->launch->message, max_message_bytes, "failed in thread %d of block %u: %s",
                     block.running->index, block.index, reason);
  block.running->context.switch_to(block.scheduler);
  __builtin_trap();
}

inline void require(bool condition, const char* reason) {
  if (__builtin_expect(!condition, false)) fail(reason);
}

// Lets the other threads run until the meeting's current round is over.
inline void await_next_round(const Meeting& meeting) {
  Fiber& self = *this_block->running;
  self.meeting = &meeting;
  self.round = meeting.round;
  self.context.switch_to(this_block->scheduler);
}

// Returns once `count` threads have come. The last of them calls `last` before any goes on.
template <class Last> void meet(Meeting& meeting, int count, Last last) {
  Block& block = *this_block;
  Fiber& self = *block.running;
  self.meeting = &meeting;
  self.round = meeting.round;
  if (++meeting.arrived == count) {
    last();
    meeting.arrived = 0;
    ++meeting.round;
  }
  self.context.switch_to(block.scheduler);
}

inline void fiber_main() {
  Block& block = *this_block;
  const Launch& launch = *block.cluster->launch;
  launch.kernel(launch.parameters);
  if (--block.live_threads == 0 && block.model.check_exit) block.model.check_exit();
  block.running->done = true;
  block.running->context.switch_to(block.scheduler);
}

// 0 is ascending, 1 is descending, and any other order is a seed.
template <int count> void arrange(int (&turns)[count], int order, u32 salt) {
  for (int i = 0; i < count; ++i) turns[i] = order == 1 ? count - 1 - i : i;
  u64 state = u64(order) << 32 | salt;
  for (int i = count - 1; order > 1 && i > 0; --i) {
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    const int other = int((state >> 33) % u32(i + 1)), kept = turns[i];
    turns[i] = turns[other];
    turns[other] = kept;
  }
}

inline void start_block(Block& block, u32 index) {
  // NaN in every float type: a result that depends on unwritten shared memory shows it.
  __builtin_memset(block.shared, 0xff, CK_SHARED_BYTES);
  block.index = index;
  block.live_threads = CK_THREADS;
  block.meeting = {};
  for (Wave& wave : block.wave) wave.meeting = {};
  for (int i = 0; i < CK_THREADS; ++i) {
    Fiber& fiber = block.fibers[i];
    fiber.index = i;
    fiber.done = fiber.has_waited_for_grid = false;
    fiber.meeting = nullptr;
    fiber.unfenced = {};
    fiber.copy_groups = fiber.copy_count = 0;
    fiber.context.start(block.stacks[i], Block::stack_bytes, fiber_main);
  }
}

// Names the first thread that waits for an mbarrier, if any does, since those at other barriers only wait for it.
inline void report_deadlock(Cluster& cluster) {
  cluster.status = deadlock;
  for (const Block& block : cluster.blocks)
    for (const Fiber& fiber : block.fibers)
      if (!fiber.done && fiber.meeting == &cluster.mbarrier_events) {
        __builtin_snprintf(cluster.launch->message, max_message_bytes,
                           "deadlocked: thread %d of block %u waits for an mbarrier whose phase never completes", fiber.index, block.index);
        return;
      }
}

// Each wave runs as far as it can before the next starts, which is the order that a missing barrier survives least.
inline void run_cluster(Cluster& cluster, u32 index, int order) {
  cluster.meeting = cluster.mbarrier_events = {};
  for (int rank = 0; rank < CK_CLUSTER; ++rank) start_block(cluster.blocks[rank], index * CK_CLUSTER + rank);
  int waves[CK_CLUSTER * Block::waves], lanes[CK_WAVE], left = CK_CLUSTER * CK_THREADS;
  for (u32 pass = 0; left > 0; ++pass) {
    arrange(waves, order, index * 64 + pass);
    arrange(lanes, order, index * 64 + pass);
    bool any_ran = false;
    for (int wave : waves) {
      Block& block = *(this_block = &cluster.blocks[wave / Block::waves]);
      for (bool ran = true; ran;) {
        ran = false;
        for (int lane : lanes) {
          Fiber& fiber = block.fibers[wave % Block::waves * CK_WAVE + lane];
          if (!fiber.can_run()) continue;
          block.running = &fiber;
          block.scheduler.switch_to(fiber.context);
          if (cluster.status != finished) return;
          left -= fiber.done;
          any_ran = ran = true;
        }
      }
    }
    if (!any_ran) return report_deadlock(cluster);
  }
}

// Runs the launch's clusters from `first` up to `end`.
inline int run_clusters(const Launch& launch, long first, long end, int order) {
  void* memory = __builtin_malloc(sizeof(Cluster) + 64);
  if (!memory) return out_of_memory;
  Cluster& cluster = *reinterpret_cast<Cluster*>((reinterpret_cast<u64>(memory) + 63) / 64 * 64);
  cluster.launch = &launch;
  cluster.status = finished;
  for (Block& block : cluster.blocks) {
    block.cluster = &cluster;
    // An allocation of its own lets AddressSanitizer see an access past its end.
    block.shared = static_cast<char*>(__builtin_malloc(CK_SHARED_BYTES + !CK_SHARED_BYTES));
    if (!block.shared) cluster.status = out_of_memory;
  }
  for (long index = first; index < end && cluster.status == finished; ++index) {
    for (Block& block : cluster.blocks) block.model = {};
    run_cluster(cluster, u32(index), order);
    for (Block& block : cluster.blocks) __builtin_free(block.model.state);
  }
  const Status status = cluster.status;
  for (Block& block : cluster.blocks) __builtin_free(block.shared);
  __builtin_free(memory);
  return status;
}
