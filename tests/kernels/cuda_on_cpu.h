// Enough of CUDA's thread model to run our kernels, unchanged, on one CPU thread.
//
// Warps run last to first. The lanes of a warp run one by one up to each shuffle or barrier, upward
// in one warp and downward in the next, so that a missing barrier shows as a wrong result.
#include <stdlib.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define sqrtf __builtin_sqrtf
#define fabsf __builtin_fabsf

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

static inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

namespace emulator {

const int LANES = 32;
static ucontext_t scheduler, fibers[LANES];
static char stacks[LANES][1 << 15];
static bool finished[LANES], on_fiber, diverged;
static double mailbox[LANES];
static void (*body)();

static void run_lane() {
  body();
  finished[threadIdx.x % LANES] = true;
}

static void barrier() {
  if (on_fiber) {
    swapcontext(&fibers[threadIdx.x % LANES], &scheduler);
  } else {
    diverged = true;
  }
}

static void resume(unsigned first, int lane, bool fresh) {
  if (fresh) {
    getcontext(&fibers[lane]);
    fibers[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
    fibers[lane].uc_link = &scheduler;
    makecontext(&fibers[lane], run_lane, 0);
    finished[lane] = false;
  }
  threadIdx.x = first + lane;
  on_fiber = true;
  swapcontext(&scheduler, &fibers[lane]);
  on_fiber = false;
}

static void run_warp(unsigned first) {
  resume(first, 0, true);
  if (finished[0]) {  // it met no barrier, so neither may the others, and they need no fibers
    for (threadIdx.x = first + LANES - 1; threadIdx.x > first; --threadIdx.x) body();
    return;
  }
  for (int lane = 1; lane < LANES; ++lane) resume(first, lane, true);
  static bool upward;
  upward = !upward;
  while (true) {
    for (int lane = 1; lane < LANES; ++lane) diverged |= finished[lane] != finished[0];
    if (diverged || finished[0]) return;
    for (int i = 0; i < LANES; ++i) resume(first, upward ? i : LANES - 1 - i, false);
  }
}

// Returns 0, or 1 if the arguments do not fit, or 2 if only part of a warp reached a barrier.
template <typename... A, size_t... I>
int launch(void (*kernel)(A...), unsigned blocks, unsigned threads, void** values,
           const size_t* sizes, size_t count, std::index_sequence<I...>) {
  if (count != sizeof...(A) || ((sizes[I] != sizeof(A)) || ...) || threads % LANES) return 1;
  static void (*chosen)(A...);
  static void** arguments;
  chosen = kernel;
  arguments = values;
  body = [] { chosen(*(A*)arguments[I]...); };
  diverged = false;
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
    for (unsigned warp = threads / LANES; warp-- > 0 && !diverged;) run_warp(warp * LANES);
  }
  return diverged ? 2 : 0;
}

template <typename... A>
auto indices(void (*)(A...)) {
  return std::index_sequence_for<A...>();
}

}  // namespace emulator

static inline void __syncwarp() { emulator::barrier(); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  if (mask != 0xFFFFFFFFu) abort();
  emulator::mailbox[threadIdx.x % emulator::LANES] = value;
  emulator::barrier();
  const T other = emulator::mailbox[threadIdx.x % emulator::LANES ^ lanes];
  emulator::barrier();
  return other;
}

#define EXPORT(name)                                                                          \
  extern "C" int launch_##name(unsigned blocks, unsigned threads, void** values,              \
                               const size_t* sizes, size_t count) {                           \
    return emulator::launch(name, blocks, threads, values, sizes, count,                      \
                            emulator::indices(name));                                         \
  }
