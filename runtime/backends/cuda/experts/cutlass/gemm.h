// CUTLASS's stock grouped GEMM, behind an interface that has none of its types. The emulator has a stand-in for it.
#pragma once
#include <cuda_runtime.h>
#include <stddef.h>
#include <stdint.h>

// For each group, out [m, n] (+)= a [m, k] b [k, n], on row-major bfloat16. All the arrays are on the device, so
// CUTLASS checks none of these rules:
// - Each matrix starts at a multiple of 16 bytes, and so does each of its rows.
// - k >= 1. A group with no work has m = 0.
// - No two results overlap.
struct GemmGroups {
  enum Form {
    kTransposedB,
    kPlain,
    kTransposedAToFloat,  // `out` is float32.
  };
  struct Shape {
    int m, n, k;
  };
  struct Matrices {
    void **data;
    int64_t *ld;
  };

  Form form;
  bool accumulate;  // Not for kTransposedB.
  int count;
  Shape *shapes;
  Matrices a, b, out;
};

struct CutlassLaunch {
  int device, multiprocessors;
  cudaStream_t stream;
};

// The kernels for one compute capability, which run on no other.
struct CutlassKernels {
  size_t (*workspace_bytes)(const GemmGroups &, const CutlassLaunch &);
  // Returns null, or what went wrong. The workspace is aligned to 256 bytes and holds tensor maps, so no other stream
  // may use it. It neither waits nor copies, and can be captured.
  const char *(*multiply)(const GemmGroups &, const CutlassLaunch &, void *workspace);
};

// Each has a null address in a build that lacks it.
extern const CutlassKernels kCutlassSm90 __attribute__((weak)), kCutlassSm100 __attribute__((weak));
