// The gated delta rule one position at a time, for decoding. A block keeps 32 columns of a head's state in registers:
// a lane has one column, and a warp every eighth row. The state is read once and written once.
#include "deltanet/problem.cuh"

namespace deltanet {
namespace {

constexpr int kWarps = kThreads / kWarp;

// Sums down the rows. The output is decay * q S + (q . k) * update, so one round of them serves a position.
struct Dots {
  float q_state, k_state, qq, kk, qk;
};

struct RecurrentMemory {
  float q[MOE_MAX_DELTA_KEY_DIM], k[MOE_MAX_DELTA_KEY_DIM];
  Dots dots[kWarps][kWarp];
};
static_assert(MOE_MAX_DELTA_KEY_DIM <= kThreads);

INLINE float element_of(const moe_delta_rule_args &args, const moe_heads &heads, int64_t batch, int64_t head,
                        int64_t position, int i) {
  return load_float(heads.data, args.dtype,
                    batch * heads.batch_stride + head * heads.head_stride + position * heads.position_stride + i);
}

// For a key_dim of at most kKeys.
template <int kKeys>
__global__ void __launch_bounds__(kThreads) recurrent_kernel(moe_delta_rule_args args, unsigned slices) {
  constexpr int kRows = kKeys / kWarps;
  auto &memory = shared_memory<RecurrentMemory>();
  const unsigned number = blockIdx.x / slices, heads = args.heads, batch = number / heads, head = number % heads;
  const int key_head = head / (heads / unsigned(args.key_heads)), column = blockIdx.x % slices * kWarp + lane_index();
  const int rows = column < args.value_dim ? (int(args.key_dim) - warp_index() + kWarps - 1) / kWarps : 0;
  const int64_t first = (number * args.key_dim + warp_index()) * args.value_dim + column;
  const int stride = kWarps * args.value_dim;

  float state[kRows];
#pragma unroll
  for (int r = 0; r < kRows; r++) state[r] = r < rows && args.state ? args.state[first + r * stride] : 0;

  for (int64_t t = 0; t < args.positions; t++) {
    if (int i = threadIdx.x; i < args.key_dim) {
      memory.q[i] = element_of(args, args.q, batch, key_head, t, i);
      memory.k[i] = element_of(args, args.k, batch, key_head, t, i);
    }
    int64_t token = batch * args.positions + t, gate = token * heads + head;
    float decay = decay_at(args, token, head), beta = load_float(args.beta, args.beta_dtype, gate);
    float v = column < args.value_dim ? element_of(args, args.v, batch, head, t, column) : 0;
    __syncthreads();

    Dots own = {};
    float keys[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; r++) {
      if (r >= rows) break;
      float q = memory.q[r * kWarps + warp_index()], k = keys[r] = memory.k[r * kWarps + warp_index()];
      own = {own.q_state + q * state[r], own.k_state + k * state[r], own.qq + q * q, own.kk + k * k, own.qk + q * k};
    }
    memory.dots[warp_index()][lane_index()] = own;
    __syncthreads();
    if (column >= args.value_dim) continue;

    Dots all = {};
    for (int warp = 0; warp < kWarps; warp++) {
      Dots part = memory.dots[warp][lane_index()];
      all = {all.q_state + part.q_state, all.k_state + part.k_state, all.qq + part.qq, all.kk + part.kk,
             all.qk + part.qk};
    }
    float k_factor = norm_factor(args, all.kk), update = k_factor * beta * (v - decay * k_factor * all.k_state);
#pragma unroll
    for (int r = 0; r < kRows; r++) state[r] = decay * state[r] + keys[r] * update;
    if (warp_index() == 0)
      store_float(args.out, args.dtype, gate * args.value_dim + column,
                  args.scale * norm_factor(args, all.qq) * (decay * all.q_state + all.qk * update));
  }

#pragma unroll
  for (int r = 0; r < kRows; r++)
    if (r < rows) args.final_state[first + r * stride] = state[r];
}

}  // namespace

void run_recurrent(Call &call, const moe_delta_rule_args &args) {
  unsigned slices = ceil_div(args.value_dim, kWarp);
  auto kernel = args.key_dim <= kUsualKeyDim ? recurrent_kernel<kUsualKeyDim> : recurrent_kernel<MOE_MAX_DELTA_KEY_DIM>;
  call.launch(kernel, {args.batch * args.heads * slices, sizeof(RecurrentMemory)}, args, slices);
}

}  // namespace deltanet
