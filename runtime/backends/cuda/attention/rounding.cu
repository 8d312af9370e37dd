// The correction for a logsumexp that has lost digits, as under a large finite mask.
#include "attention/problem.cuh"
#include "common/team.cuh"

namespace {

template <class T>
__global__ void correct_kernel(const __grid_constant__ moe_attention_backward_args args, void *corrected, Teams teams) {
  Team team(teams);
  const moe_attention_args &forward = args.forward;
  int64_t head = team.row / forward.queries;
  const T *from = row_address<T>(args.grad_out, head / forward.heads, head % forward.heads, team.row % forward.queries);
  float factor = expf(-forward.logsumexp_error[team.row]);
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> grad = load_chunk(from + at, left);
    for (int i = 0; i < kChunk<T>; i++) grad[i] *= factor;
    store_pack(team.row_of<T>(corrected) + at, left, grad);
  });
}

}  // namespace

moe_heads correct_for_rounding(Call &call, const moe_attention_backward_args &args) {
  const moe_attention_args &forward = args.forward;
  int64_t rows = forward.batch * forward.heads * forward.queries, head = forward.queries * forward.value_dim;
  void *corrected = call.scratch<char>(rows * forward.value_dim * moe_dtype_size(forward.dtype));
  Teams teams(rows, forward.value_dim, forward.dtype);
  call.launch(FOR_FLOAT_TYPE(forward.dtype, correct_kernel), teams.grid(), args, corrected, teams);
  return {corrected, forward.heads * head, head, forward.value_dim};
}
