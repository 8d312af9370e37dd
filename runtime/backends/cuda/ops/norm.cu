// LayerNorm and RMSNorm.
#include "common/reduce.cuh"
#include "common/team.cuh"
#include "kernels.cuh"

namespace {

template <class T>
__global__ void norm_kernel(moe_norm_args args, Teams teams) {
  Team team(teams);
  const T *in = team.row_of<const T>(args.in);
  float mean = args.mean ? team.sum_row(in) / args.size : 0, squares = 0;
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> x = load_chunk(in + at, left, mean);
    for (int i = 0; i < kChunk<T>; i++) squares += (x[i] - mean) * (x[i] - mean);
  });
  float rstd = rsqrtf(team.sum(squares) / args.size + args.eps);

  if (team.leads()) {
    if (args.mean) args.mean[team.row] = mean;
    args.rstd[team.row] = rstd;
  }
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> x = load_chunk(in + at, left);
    Chunk<T> gain = load_optional<T>(args.gain, at, args.size, 1), bias = load_optional<T>(args.bias, at, args.size, 0);
    for (int i = 0; i < kChunk<T>; i++) x[i] = (x[i] - mean) * rstd * gain[i] + bias[i];
    store_pack(team.row_of<T>(args.out) + at, left, x);
  });
}

template <class T>
__global__ void norm_backward_kernel(moe_norm_backward_args args, Teams teams) {
  const moe_norm_args &norm = args.forward;
  Team team(teams);
  float mean = norm.mean ? norm.mean[team.row] : 0, rstd = norm.rstd[team.row];
  Chunk<T> normalized, grad;  // `grad` is that of `normalized`.
  auto read = [&](int64_t at, int64_t left) {
    Chunk<T> gain = load_optional<T>(norm.gain, at, norm.size, 1);
    normalized = load_chunk(team.row_of<const T>(norm.in) + at, left, mean);
    grad = load_chunk(team.row_of<const T>(args.grad_out) + at, left);
    for (int i = 0; i < kChunk<T>; i++) {
      normalized[i] = (normalized[i] - mean) * rstd;
      grad[i] *= gain[i];
    }
  };

  float grads = 0, products = 0;
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    read(at, left);
    for (int i = 0; i < kChunk<T>; i++) {
      grads += grad[i];
      products += grad[i] * normalized[i];
    }
  });
  float mean_grad = norm.mean ? team.sum(grads) / norm.size : 0, mean_product = team.sum(products) / norm.size;

  team.for_chunks<T>([&](int64_t at, int64_t left) {
    read(at, left);
    for (int i = 0; i < kChunk<T>; i++) grad[i] = (grad[i] - mean_grad - normalized[i] * mean_product) * rstd;
    store_pack(team.row_of<T>(args.grad_in) + at, left, grad);
  });
}

// Sums down the columns, a chunk of them for each line of the reduction.
template <class T>
struct ParameterGradients : moe_norm_backward_args {
  struct State {
    Chunk<T> gain, bias;
  };
  INLINE State none() const { return {}; }

  INLINE State merge(State a, const State &b) const {
    for (int i = 0; i < kChunk<T>; i++) a.gain[i] += b.gain[i], a.bias[i] += b.bias[i];
    return a;
  }

  INLINE State read(int64_t, int64_t chunk, int64_t row) const {
    int64_t column = chunk * kChunk<T>, at = row * forward.size + column, left = forward.size - column;
    float mean = forward.mean ? forward.mean[row] : 0, rstd = forward.rstd[row];
    Chunk<T> x = load_chunk(static_cast<const T *>(forward.in) + at, left);
    Chunk<T> grad = load_chunk(static_cast<const T *>(grad_out) + at, left);
    for (int i = 0; i < kChunk<T>; i++) x[i] = grad[i] * (x[i] - mean) * rstd;
    return {x, grad};
  }

  INLINE void finish(int64_t chunk, const State &total) const {
    int64_t column = chunk * kChunk<T>;
    if (grad_gain) store_pack(grad_gain + column, forward.size - column, total.gain);
    if (grad_bias) store_pack(grad_bias + column, forward.size - column, total.bias);
  }
};

template <class T>
void sum_parameter_gradients(Call &call, const moe_norm_backward_args &args) {
  reduce(call, {1, args.forward.rows, ceil_div(args.forward.size, kChunk<T>)}, ParameterGradients<T>{args});
}

}  // namespace

void norm(Call &call, const moe_norm_args &args) {
  Teams teams(args.rows, args.size, args.dtype);
  call.launch(FOR_FLOAT_TYPE(args.dtype, norm_kernel), teams.grid(), args, teams);
}

void norm_backward(Call &call, const moe_norm_backward_args &args) {
  const moe_norm_args &norm = args.forward;
  Teams teams(norm.rows, norm.size, norm.dtype);
  call.launch(FOR_FLOAT_TYPE(norm.dtype, norm_backward_kernel), teams.grid(), args, teams);
  if (args.grad_gain || args.grad_bias) FOR_FLOAT_TYPE(norm.dtype, sum_parameter_gradients)(call, args);
}
