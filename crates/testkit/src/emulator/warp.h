// Runs the lanes of a warp in step, for kernels whose lanes exchange values. Each lane has a stack of its own, and
// gives way to the next at each exchange.
#include <ucontext.h>

#include <cstdlib>
#include <functional>

namespace warp {
constexpr unsigned LANES = 32;

struct Lane {
  ucontext_t context;
  // A lane may reach its next exchange before a later lane has read what it offered at this one.
  unsigned long long offered[2];
  unsigned exchanges;
  bool has_ended;
  char stack[64 << 10];
};

// The driver runs one kernel at a time.
Lane lanes[LANES];
Lane* current;
ucontext_t scheduler;
const std::function<void()>* running;

unsigned long long shuffle(unsigned long long value, unsigned from) {
  const unsigned exchange = current->exchanges++;
  current->offered[exchange % 2] = value;
  swapcontext(&current->context, &scheduler);
  // On a GPU, a lane that has left gives any value.
  if (lanes[from].exchanges <= exchange) abort();
  return lanes[from].offered[exchange % 2];
}

void run_lane() {
  (*running)();
  current->has_ended = true;
}

void run_warp(unsigned first_thread, unsigned& thread) {
  for (Lane& lane : lanes) {
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack, 0, sizeof lane.stack};
    lane.context.uc_link = &scheduler;
    makecontext(&lane.context, run_lane, 0);
    lane.exchanges = 0;
    lane.has_ended = false;
  }
  for (bool is_running = true; is_running;) {
    is_running = false;
    for (unsigned number = 0; number < LANES; number++) {
      current = &lanes[number];
      if (current->has_ended) continue;
      thread = first_thread + number;
      swapcontext(&scheduler, &current->context);
      is_running = true;
    }
  }
}

// `thread` is the index that the kernel reads.
void run_block(const std::function<void()>& kernel, unsigned threads, unsigned& thread) {
  running = &kernel;
  for (unsigned first = 0; first < threads; first += LANES) run_warp(first, thread);
}
}  // namespace warp
