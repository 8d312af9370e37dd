// Mistakes in calls of CUTLASS.
#include "experts/cutlass/gemm.h"
#include "harness.cuh"

namespace {

template <class T>
T *on_device(std::vector<T> values) {
  void *copy = unwritten();
  ok(cudaMemcpyAsync(copy, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, stream));
  return static_cast<T *>(copy);
}

// Two groups, each the outer product of eight zeros with themselves, on a Hopper GPU.
struct Groups {
  int k = 1, shift = 0, out_stride = 64;
  int64_t ld = 8;
  const CutlassKernels *kernels = &kCutlassSm90;

  void multiply() const {
    char *zeros = on_device(std::vector<char>(sizeof(Floats))) + shift;
    float *out;
    void *workspace;
    ok(cudaMalloc(reinterpret_cast<void **>(&out), 2 * sizeof(Floats)));
    GemmGroups::Matrices in = {on_device<void *>({zeros, zeros}), on_device<int64_t>({ld, ld})};
    GemmGroups groups = {GemmGroups::kTransposedAToFloat,
                         false,
                         2,
                         on_device<GemmGroups::Shape>({{8, 8, k}, {8, 8, 1}}),
                         in,
                         in,
                         {on_device<void *>({out, out + out_stride}), on_device<int64_t>({8, 8})}};
    CutlassLaunch launch = {0, 2, stream};
    ok(cudaMalloc(&workspace, kernels->workspace_bytes(groups, launch)));
    const char *problem = kernels->multiply(groups, launch, workspace);
    expect(!problem, problem);
    expect_all(out, 0, 2 * kCount);
  }
};

void multiply_with(void (*mistake)(Groups &)) {
  Groups groups;
  if (bug) mistake(groups);
  groups.multiply();
}

const Injected injected = {
    {"cutlass-no-depth", [] { multiply_with([](Groups &g) { g.k = 0; }); }},
    {"cutlass-misaligned-matrix", [] { multiply_with([](Groups &g) { g.shift = 8; }); }},
    {"cutlass-misaligned-rows", [] { multiply_with([](Groups &g) { g.ld = 12; }); }},
    {"cutlass-overlapping-results", [] { multiply_with([](Groups &g) { g.out_stride = 60; }); }},
    {"cutlass-for-another-gpu", [] { multiply_with([](Groups &g) { g.kernels = &kCutlassSm100; }); }},
};

}  // namespace
