// Softmax, its relatives and cross-entropy.
#include "common/exponentials.cuh"
#include "kernels.cuh"

namespace {

template <class T>
__global__ void softmax_kernel(moe_softmax_args args, Teams teams) {
  Team team(teams);
  const T *in = team.row_of<const T>(args.in);
  Exponentials sum = sum_exponentials(team, in);
  if (args.kind == MOE_LOGSUMEXP) {
    if (team.leads()) static_cast<T *>(args.out)[team.row] = T(sum.logsumexp());
    return;
  }
  float total = sum.divisor(), share = 1 / total, log_total = logf(total);
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> x = load_chunk(in + at, left);
    for (int i = 0; i < kChunk<T>; i++)
      x[i] = args.kind == MOE_SOFTMAX ? expf(x[i] - sum.shift) * share : x[i] - sum.shift - log_total;
    store_pack(team.row_of<T>(args.out) + at, left, x);
  });
}

template <class T>
__global__ void softmax_backward_kernel(moe_softmax_backward_args args, Teams teams) {
  Team team(teams);
  const T *out = team.row_of<const T>(args.out), *grad_out = team.row_of<const T>(args.grad_out);
  bool plain = args.kind == MOE_SOFTMAX;
  float total = plain ? team.dot(out, grad_out) : team.sum_row(grad_out);
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> y = load_chunk(out + at, left), grad = load_chunk(grad_out + at, left);
    for (int i = 0; i < kChunk<T>; i++) grad[i] = plain ? y[i] * (grad[i] - total) : grad[i] - expf(y[i]) * total;
    store_pack(team.row_of<T>(args.grad_in) + at, left, grad);
  });
}

template <class T>
__global__ void cross_entropy_kernel(moe_cross_entropy_args args, Teams teams, Faults faults) {
  Team team(teams);
  const T *logits = team.row_of<const T>(args.logits);
  Exponentials sum = sum_exponentials(team, logits);
  float log_sum = logf(sum.total), mean = 0;  // Of the logits less their max, which keeps its digits.
  if (args.smoothing != 0) {
    team.for_chunks<T>([&](int64_t at, int64_t left) {
      Chunk<T> x = load_chunk(logits + at, left);
      for (int i = 0; i < kChunk<T>; i++) mean += i < left ? x[i] - sum.shift : 0;
    });
    mean = team.sum(mean) / args.classes;
  }
  if (!team.leads()) return;

  int64_t label = args.labels[team.row];
  float loss = 0;
  if (label != args.ignored && faults.admits(MOE_FAULT_LABEL, label, args.classes))
    loss = log_sum - (1 - args.smoothing) * (float(logits[label]) - sum.shift) - args.smoothing * mean;
  args.logsumexp[team.row] = {sum.shift, log_sum};
  args.losses[team.row] = loss;
}

template <class T>
__global__ void cross_entropy_backward_kernel(moe_cross_entropy_backward_args args, Teams teams) {
  const moe_cross_entropy_args &loss = args.forward;
  Team team(teams);
  int64_t label = loss.labels[team.row];
  bool counts = label != loss.ignored && label >= 0 && label < loss.classes;
  moe_logsumexp_parts logsumexp = loss.logsumexp[team.row];
  float grad_loss = args.grad_losses[team.row];
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> x = load_chunk(team.row_of<const T>(loss.logits) + at, left);
    for (int i = 0; i < kChunk<T>; i++) {
      float target = (at + i == label ? 1 - loss.smoothing : 0) + loss.smoothing / loss.classes;
      x[i] = counts ? (expf(x[i] - logsumexp.max - logsumexp.log_sum) - target) * grad_loss : 0;
    }
    store_pack(team.row_of<T>(args.grad_logits) + at, left, x);
  });
}

}  // namespace

void softmax(Call &call, const moe_softmax_args &args) {
  Teams teams(args.rows, args.size, args.dtype);
  call.launch(FOR_FLOAT_TYPE(args.dtype, softmax_kernel), teams.grid(), args, teams);
}

void softmax_backward(Call &call, const moe_softmax_backward_args &args) {
  Teams teams(args.rows, args.size, args.dtype);
  call.launch(FOR_FLOAT_TYPE(args.dtype, softmax_backward_kernel), teams.grid(), args, teams);
}

void cross_entropy(Call &call, const moe_cross_entropy_args &args) {
  Teams teams(args.rows, args.classes, args.dtype);
  call.launch(FOR_FLOAT_TYPE(args.dtype, cross_entropy_kernel), teams.grid(), args, teams, call.faults());
}

void cross_entropy_backward(Call &call, const moe_cross_entropy_backward_args &args) {
  Teams teams(args.forward.rows, args.forward.classes, args.forward.dtype);
  call.launch(FOR_FLOAT_TYPE(args.forward.dtype, cross_entropy_backward_kernel), teams.grid(), args, teams);
}
