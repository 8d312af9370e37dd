// What decides among a device's kernels: the user's settings, and the checks of its fast paths.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// Which kernels a GPU multiplies the experts with. Other devices have one way only.
typedef enum {
  MOE_EXPERT_GEMM_AUTO,     // By a rule of the shapes.
  MOE_EXPERT_GEMM_GROUPED,  // The portable grouped GEMM.
  MOE_EXPERT_GEMM_CUBLAS,
  MOE_EXPERT_GEMM_TIMED,  // Whichever was faster in a shape's first calls, so runs need not repeat bit for bit.
  MOE_EXPERT_GEMM_WGMMA,
  MOE_EXPERT_GEMM_CUTLASS,
} moe_expert_gemm;

// All zeros by default. They may change between any two calls.
typedef struct {
  moe_expert_gemm expert_gemm;
  bool allow_tf32;              // Float32 matmuls may round their operands to 10 bits of mantissa.
  bool allow_nondeterministic;  // A kernel whose sums depend on scheduling may be used where it is faster.
} moe_kernel_settings;

typedef enum {
  MOE_PATH_UNAVAILABLE,  // Not for this GPU, not built, or its library is missing.
  MOE_PATH_PASSED,
  MOE_PATH_FAILED,
  MOE_PATH_FORCED_ON,
  MOE_PATH_FORCED_OFF,
} moe_fast_path_state;

// A kernel for one kind of GPU, which is used only once it has agreed with the portable one on a small problem.
typedef struct {
  const char *name;
  moe_fast_path_state state;
  const char *reason;  // Why it is unavailable or has failed; otherwise NULL. Valid until the process ends.
  int64_t calls;       // Those that took it so far, on this kind of GPU. A graph's replays are not counted.
} moe_fast_path;

enum { MOE_MAX_FAST_PATHS = 8 };
