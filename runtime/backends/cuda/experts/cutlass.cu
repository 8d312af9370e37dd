// The experts by CUTLASS's grouped GEMM, on packed rows. A kernel describes the groups, so the host never learns how
// many rows an expert has.
#include "experts/cached.cuh"
#include "experts/cutlass/gemm.h"
#include "experts/unfused.cuh"

namespace {

const CutlassKernels *kernels_for(const Device &device) {
  return device.capability == 90 ? &kCutlassSm90 : device.capability == 100 ? &kCutlassSm100 : nullptr;
}

// Each expert has a group for each of `projections` projections from `first_projection` on. A thread for each group.
//
// CUTLASS is never given k = 0, which some releases mishandle. An idle expert has m = 0, unless its weights' gradient
// must be cleared: that is the outer product of a row of `zeros` with itself.
__global__ void describe_kernel(const __grid_constant__ Matmul matmul, int first_projection, int projections,
                                char *zeros, GemmGroups groups) {
  int group = global_thread();
  if (group >= groups.count) return;
  int expert = group / projections, projection = first_projection + group % projections;
  Extent rows = rows_of_expert(matmul.routes, expert);
  Matmul::Part part = matmul.part(projection, expert, rows.first, rows.count);
  if (part.k == 0) {
    part.k = 1;
    part.a.data = part.b.data = zeros;
    if (!zeros) part.m = 0;
  }
  if (!matmul.of.weights.maps[projection].weight) part.m = 0;

  groups.shapes[group] = {int(part.m), int(part.n), int(part.k)};
  auto describe = [&](GemmGroups::Matrices all, Matmul::Matrix one) {
    all.data[group] = one.data;
    all.ld[group] = one.ld;
  };
  describe(groups.a, part.a);
  describe(groups.b, part.b);
  describe(groups.out, part.out);
}

char *row_of_zeros(Call &call, const StackedWeights &weights) {
  size_t bytes = greater(weights.height, weights.width) * sizeof(bf16);
  char *zeros = call.scratch<char>(bytes);
  if (zeros) call.check(cudaMemsetAsync(zeros, 0, bytes, call.device().stream));
  return zeros;
}

void multiply_projections(Call &call, const Matmul &matmul, int first_projection, int projections) {
  GemmGroups groups = {};
  groups.form = matmul.form == Matmul::kForward         ? GemmGroups::kTransposedB
                : matmul.form == Matmul::kInputGradient ? GemmGroups::kPlain
                                                        : GemmGroups::kTransposedAToFloat;
  groups.accumulate = matmul.adds(first_projection);
  groups.count = matmul.routes.experts * projections;
  groups.shapes = call.scratch<GemmGroups::Shape>(groups.count);
  for (GemmGroups::Matrices *each : {&groups.a, &groups.b, &groups.out})
    *each = {call.scratch<void *>(groups.count), call.scratch<int64_t>(groups.count)};
  bool clears = matmul.form == Matmul::kWeightGradient && !matmul.accumulate;
  char *zeros = clears ? row_of_zeros(call, matmul.of.weights) : nullptr;
  call.launch(describe_kernel, one_thread_each(groups.count), matmul, first_projection, projections, zeros, groups);

  const CutlassKernels &kernels = *kernels_for(call.device());
  CutlassLaunch launch = {call.device_index(), call.free_multiprocessors(), call.device().stream};
  void *workspace = call.scratch<char>(kernels.workspace_bytes(groups, launch));
  if (call.result()) return;
  cudaGetLastError();  // CUTLASS would take an error that another call has left for its own.
  if (const char *problem = kernels.multiply(groups, launch, workspace)) {
    call.check(cudaGetLastError());  // An error that has lost the device is still there.
    call.fail("CUTLASS: %s", problem);
  }
}

void multiply_resident(Call &call, const Matmul &matmul) {
  const StackedWeights &weights = matmul.of.weights;
  if (!weights.has(&moe_projection::weight)) return;
  if (matmul.form != Matmul::kInputGradient) return multiply_projections(call, matmul, 0, weights.projections);
  for (int f = 0; f < weights.projections; f++) multiply_projections(call, matmul, f, 1);  // They add to one result.
}

void multiply(Call &call, const Matmul &matmul) {
  Matmul part = matmul;
  launch_by_expert(call, part.routes, part.of.weights, [&] { multiply_resident(call, part); });
}

void forward(Call &call, const moe_experts_args &args) { forward_unfused(call, args, {}, multiply); }

template <bool kAllForms>
void backward(Call &call, const moe_experts_backward_args &args) {
  backward_unfused(call, args, {}, multiply, kAllForms);
}

const char *obstacle(Call &call) {
  int capability = call.device().capability;
  if (capability != 90 && capability != 100) return "it is for GPUs of compute capability 9.0 and 10.0";
  if (kernels_for(call.device())) return nullptr;
  return capability == 90 ? "this build lacks it, which takes CUTLASS's headers and CUDA 12.3"
                          : "this build lacks it, which takes CUTLASS's headers and CUDA 12.8";
}

template <bool kAllForms>
void self_check(Call &call) {
  check_against_portable(call, forward, backward<kAllForms>);
}

// Float32 results with a ragged depth are the least used of CUTLASS's forms, and Hopper's default way has no need of
// them. So they have a verdict of their own.
FastPath cutlass_weight_gradients("cutlass_weight_gradients", obstacle, self_check<true>);

}  // namespace

FastPath cutlass_experts("cutlass_experts", obstacle, self_check<false>);

void multiply_by_cutlass(Call &call, const Matmul &matmul) {
  cutlass_experts.count(call);
  multiply(call, matmul);
}

void forward_cutlass(Call &call, const moe_experts_args &args) {
  cutlass_experts.count(call);
  forward(call, args);
}

void backward_cutlass(Call &call, const moe_experts_backward_args &args) {
  cutlass_experts.count(call);
  if (!cutlass_weight_gradients.is_usable(call)) return backward<false>(call, args);
  cutlass_weight_gradients.count(call);
  backward<true>(call, args);
}
