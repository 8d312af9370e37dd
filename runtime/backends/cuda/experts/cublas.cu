// The experts by cuBLAS, which is fastest in float32 and knows GPUs that we do not, but takes only batches of equal
// matrices.
//
// With a capacity each expert is one batch, and all strides are even. Otherwise an expert takes as many batches as its
// rows need, and a kernel lists the matrices, since only the device knows whose weights go with which batch.
#include "experts/unfused.cuh"
#include "kernels.cuh"

namespace {

// lists [projections, 3, stride]: each batch's a, each b and each out. A thread for each batch.
__global__ void list_kernel(const __grid_constant__ Matmul matmul, void **lists, int64_t stride) {
  const Slots &slots = matmul.slots;
  int64_t batch = global_thread();
  if (batch >= slots.batches(matmul.routes)) return;
  int expert = slots.expert_of_batch(matmul.routes, batch);
  for (int f = 0; f < matmul.of.weights.projections; f++) {
    Matmul::Part part = matmul.part(f, expert, batch * slots.height, slots.height);
    void **entry = lists + 3 * f * stride + batch;
    entry[0] = part.a.data;
    entry[stride] = part.b.data;
    entry[2 * stride] = part.out.data;
  }
}

void multiply(Call &call, const Matmul &matmul) {
  int64_t batches = matmul.slots.batches(matmul.routes), height = matmul.slots.height;
  int64_t list_stride = round_up(batches, kListAlignment);
  void **lists = matmul.slots.tiled ? call.scratch<void *>(3 * matmul.of.weights.projections * list_stride) : nullptr;
  if (lists) call.launch(list_kernel, one_thread_each(batches), matmul, lists, list_stride);

  moe_dtype out_dtype = matmul.form == Matmul::kWeightGradient ? MOE_FLOAT32 : matmul.dtype;
  for (int f = 0; f < matmul.of.weights.projections && !call.result(); f++) {
    if (!matmul.of.weights.maps[f].weight) continue;
    Matmul::Part first = matmul.part(f, 0, 0, height), second = matmul.part(f, 1, height, height);
    auto stride = [&](Matmul::Matrix Matmul::Part::*matrix, moe_dtype dtype) {
      return ((second.*matrix).data - (first.*matrix).data) / int64_t(moe_dtype_size(dtype));
    };
    moe_gemm_args args = {};
    args.batch = batches, args.m = first.m, args.n = first.n, args.k = first.k;
    args.dtype = matmul.dtype, args.out_dtype = out_dtype;
    args.a = {first.a.data, stride(&Matmul::Part::a, matmul.dtype), first.a.ld, first.a.transposed};
    args.b = {first.b.data, stride(&Matmul::Part::b, matmul.dtype), first.b.ld, first.b.transposed};
    args.out = first.out.data, args.accumulate = matmul.adds(f);
    if (lists)
      multiply_listed(call, args, first.out.ld, lists + 3 * f * list_stride);
    else
      multiply_strided(call, args, first.out.ld, stride(&Matmul::Part::out, out_dtype));
  }
}

}  // namespace

// Tiles cost one spare batch for each expert, so they are kept to about an eighth of its rows. A capacity is used
// unless it is so generous that tiles take far fewer slots.
Slots slots_for_cublas(const moe_routes &routes) {
  Slots tiled = {int(greater(power_of_two(routes.max_rows / routes.experts / 8, 512), 16)), true};
  bool is_tight = routes.capacity > 0 && routes.capacity < routes.routes &&
                  2 * routes.capacity * routes.experts <= 3 * tiled.count(routes);
  return is_tight ? Slots{int(routes.capacity), false} : tiled;
}

void forward_cublas(Call &call, const moe_experts_args &args) {
  forward_unfused(call, args, slots_for_cublas(args.routes), multiply);
}

// With tiled slots the depth of the weights' gradients differs by expert, which cuBLAS cannot do.
void backward_cublas(Call &call, const moe_experts_backward_args &args) {
  Slots slots = slots_for_cublas(args.forward.routes);
  backward_unfused(call, args, slots, multiply, !slots.tiled);
}
