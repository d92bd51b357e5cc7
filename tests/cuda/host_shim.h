// Runs printed CUDA C on the host, with a coroutine for each thread of a warp. A thread runs until
// it waits at a barrier, so a missing barrier changes the results.
#include <string.h>
#include <ucontext.h>

#define __global__
#define __grid_constant__
#define __shared__
#define __launch_bounds__(count)
#define __builtin_assume(condition)
#define __ldg(address) (*(address))

enum { WARP_SIZE = 32, STACK_BYTES = 1 << 20 };
enum Status { SUCCESS, TRAPPED, DEADLOCKED };

static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, contexts[WARP_SIZE];
static unsigned awaited_masks[WARP_SIZE];  // 0 for a thread that is not at a barrier.
static long long exchanged[WARP_SIZE];
static Status status;
double pool[1 << 15];

static void __syncwarp(unsigned mask) {
  awaited_masks[threadIdx.x % WARP_SIZE] = mask;
  swapcontext(&contexts[threadIdx.x % WARP_SIZE], &scheduler);
}

static void __trap() {
  status = TRAPPED;
  setcontext(&scheduler);
}

template <class To, class From> To bit_cast(From x) {
  To result = 0;
  memcpy(&result, &x, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

template <class T> T __shfl_sync(unsigned mask, T x, int source, int width) {
  int lane = threadIdx.x % WARP_SIZE;
  exchanged[lane] = bit_cast<long long>(x);
  __syncwarp(mask);
  x = bit_cast<T>(exchanged[lane / width * width + source % width]);
  __syncwarp(mask);
  return x;
}

template <class T> T __shfl_xor_sync(unsigned mask, T x, int distance, int width) {
  return __shfl_sync(mask, x, threadIdx.x % width ^ distance, width);
}

static unsigned __ballot_sync(unsigned mask, bool x) {
  unsigned bits = 0;
  exchanged[threadIdx.x % WARP_SIZE] = x;
  __syncwarp(mask);
  for (int lane = 0; lane < WARP_SIZE; ++lane) bits |= unsigned(exchanged[lane] != 0) << lane;
  __syncwarp(mask);
  return bits & mask;
}

// These replace <math.h>, which takes longer to compile than most kernels.
static float fabs(float x) { return __builtin_fabsf(x); }
static double fabs(double x) { return __builtin_fabs(x); }
static float sqrt(float x) { return __builtin_sqrtf(x); }
static double sqrt(double x) { return __builtin_sqrt(x); }
static float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
static double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

static int min(int x, int y) { return x < y ? x : y; }
static int max(int x, int y) { return x < y ? y : x; }
static int __double2int_rz(double x) { return x >= 0x1p31 ? ~0u >> 1 : x > -0x1p31 ? int(x) : 1u << 31; }
static long long __double2ll_rz(double x) {
  return x >= 0x1p63 ? ~0ull >> 1 : x > -0x1p63 ? (long long)x : 1ull << 63;
}
#define __float2int_rz __double2int_rz
#define __float2ll_rz __double2ll_rz
#define __int_as_float bit_cast<float, int>
#define __float_as_int bit_cast<int, float>
#define __longlong_as_double bit_cast<double, long long>
#define __double_as_longlong bit_cast<long long, double>

static void run_thread();  // Calls the kernel.
static const void* kernel_arguments;

// Resumes the threads at each barrier that all threads of its mask have reached.
static unsigned release_barriers() {
  unsigned released = 0;
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    unsigned mask = awaited_masks[lane], arrived = 0;
    for (int other = 0; other < WARP_SIZE; ++other)
      arrived |= unsigned(awaited_masks[other] == mask) << other;
    if (arrived == mask) released |= mask;
  }
  return released;
}

static void run_warp(int first_thread) {
  static char stacks[WARP_SIZE][STACK_BYTES];
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    getcontext(&contexts[lane]);
    contexts[lane].uc_stack = {.ss_sp = stacks[lane], .ss_size = STACK_BYTES};
    contexts[lane].uc_link = &scheduler;
    makecontext(&contexts[lane], run_thread, 0);
  }
  for (unsigned runnable = ~0u; runnable && !status; runnable = release_barriers())
    for (int lane = 0; lane < WARP_SIZE; ++lane)
      if (runnable >> lane & 1) {
        awaited_masks[lane] = 0;
        threadIdx.x = first_thread + lane;
        swapcontext(&scheduler, &contexts[lane]);
      }
  for (unsigned mask : awaited_masks)
    if (mask && !status) status = DEADLOCKED;
}

extern "C" int launch(int block_count, int block_size, int shared_bytes, const void* arguments) {
  kernel_arguments = arguments;
  status = SUCCESS;
  for (blockIdx.x = 0; blockIdx.x < block_count; ++blockIdx.x) {
    memset(pool, 0xff, shared_bytes);  // NaN, so that reading what no thread wrote shows.
    for (int thread = 0; thread < block_size; thread += WARP_SIZE) run_warp(thread);
  }
  return status;
}
