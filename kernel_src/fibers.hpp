// Runs a block on one CPU thread: each of its threads is a fiber, which runs until it must wait for others.
#pragma once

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

enum Status { finished, out_of_memory, deadlock, bad_access };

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
  bool done;
  const Meeting* meeting;  // what it waits at, until that round is over
  u32 round;
  int copy_groups, copy_count;
  PendingCopy copies[512];

  bool can_run() const { return !done && (!meeting || meeting->round != round); }
};

// Lanes put their operands in `in`; the last one to arrive fills `out`.
struct Wave {
  Meeting meeting;
  alignas(64) char in[1 << 16], out[1 << 17];
};

struct Block {
  static constexpr int waves = CK_THREADS / CK_WAVE;
  // The odd 64 bytes keep the tops of the stacks out of one another's cache sets.
  static constexpr int stack_bytes = (1 << 16) + 64;

  u32 index;
  Status status;
  void (*kernel)(const void*);
  const void* parameters;
  char* shared;
  Context scheduler;
  Meeting meeting;
  Fiber* running;
  Fiber fibers[CK_THREADS];
  Wave wave[waves];
  alignas(64) char stacks[CK_THREADS][stack_bytes];
};

inline thread_local Block* this_block;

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
  block.kernel(block.parameters);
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

// Each wave runs as far as it can before the next starts, which is the order that a missing barrier survives least.
inline void run_block(Block& block, int order) {
  // NaN in every float type: a result that depends on unwritten shared memory shows it.
  __builtin_memset(block.shared, 0xff, CK_SHARED_BYTES);
  block.meeting = {};
  for (Wave& wave : block.wave) wave.meeting = {};
  for (int i = 0; i < CK_THREADS; ++i) {
    Fiber& fiber = block.fibers[i];
    fiber.index = i;
    fiber.done = false;
    fiber.meeting = nullptr;
    fiber.copy_groups = fiber.copy_count = 0;
    fiber.context.start(block.stacks[i], Block::stack_bytes, fiber_main);
  }
  int waves[Block::waves], lanes[CK_WAVE], left = CK_THREADS;
  for (u32 pass = 0; left > 0; ++pass) {
    arrange(waves, order, block.index * 64 + pass);
    arrange(lanes, order, block.index * 64 + pass);
    bool any_ran = false;
    for (int wave : waves)
      for (bool ran = true; ran;) {
        ran = false;
        for (int lane : lanes) {
          Fiber& fiber = block.fibers[wave * CK_WAVE + lane];
          if (!fiber.can_run()) continue;
          block.running = &fiber;
          block.scheduler.switch_to(fiber.context);
          if (block.status != finished) return;
          left -= fiber.done;
          any_ran = ran = true;
        }
      }
    if (!any_ran) {
      block.status = deadlock;
      return;
    }
  }
}

inline int run_blocks(void (*kernel)(const void*), const void* parameters, long first, long end, int order) {
  void* memory = __builtin_malloc(sizeof(Block) + 64);
  char* shared = static_cast<char*>(__builtin_malloc(CK_SHARED_BYTES + !CK_SHARED_BYTES));
  Status status = out_of_memory;
  if (memory && shared) {
    Block& block = *reinterpret_cast<Block*>((reinterpret_cast<u64>(memory) + 63) / 64 * 64);
    this_block = &block;
    block.status = finished;
    block.kernel = kernel;
    block.parameters = parameters;
    block.shared = shared;
    for (long index = first; index < end && block.status == finished; ++index) {
      block.index = u32(index);
      run_block(block, order);
    }
    status = block.status;
  }
  __builtin_free(shared);
  __builtin_free(memory);
  return status;
}
