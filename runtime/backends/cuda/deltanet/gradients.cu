// The inputs' gradients, from the states, the updates and the gradients of both. A block takes one chunk of a key head,
// and its heads in turn, so the sums over those need no atomics.
//
// g's gradient is the sum over all the decays that span its position of the gradient of their logarithms. Nothing in
// that cancels, and it is exactly 0 where a document starts.
#include "deltanet/gates.cuh"

namespace deltanet {
namespace {

PORTABLE int heads_per_key_head(const Problem &problem) { return int(problem.heads) / int(problem.key_heads); }

template <class T>
INLINE ChunkOfHead<T> chunk_of_block(const Problem &problem, int member) {
  unsigned chunks = problem.chunks, key_heads = problem.key_heads, number = blockIdx.x / chunks;
  return {problem, number / key_heads, number % key_heads * heads_per_key_head(problem) + member, blockIdx.x % chunks};
}

// ---- The terms in which q and k meet the state before the chunk, or the gradient of the one after it

template <class T>
struct StateMemory {
  Operands<T> operands;
  RowSums beta, log_from_start, log_to_end, carried;
};

// Writes v's gradient, and adds this lane's terms of beta's.
template <class T>
INLINE void through_values(const ChunkOfHead<T> &chunk, const Gradients &grads, const Pack<Factors, 2> &factors,
                           float (&beta)[2]) {
  for (int column = 0; column < chunk.problem.value_dim; column += kTile) {
    TileSums errors = load_sums(chunk.updates(grads.errors).from(0, column)), v = load_sums(chunk.v().from(0, column));
    errors.for_each([&](TileSums::Place place, float &error) {
      beta[place.half()] += error * v[place];
      error *= factors[place.half()].beta;
    });
    store_sums(chunk.like_v(grads.grad_v).from(0, column), errors);
  }
}

// This thread's terms of the dot product of two matrices.
template <class T>
INLINE float partial_dot(Matrix<T> a, Matrix<T> b) {
  float total = 0;
  for (int row = threadIdx.x / 8; row < a.rows; row += kThreads / 8)
    for (int column = threadIdx.x % 8 * kChunk<T>; column < a.columns; column += 8 * kChunk<T>) {
      Chunk<T> x = load_chunk<T>(a.from(row, column).data, a.columns - column);
      Chunk<T> y = load_chunk<T>(b.from(row, column).data, b.columns - column);
      for (int i = 0; i < kChunk<T>; i++) total += x[i] * y[i];
    }
  return total;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) state_gradients_kernel(Problem problem, Gradients grads) {
  auto &memory = shared_memory<StateMemory<T>>();
  for (int member = 0; member < heads_per_key_head(problem); member++) {
    ChunkOfHead<T> chunk = chunk_of_block<T>(problem, member);
    Matrix<T> state = chunk.state(problem.states), grad_state = chunk.state(grads.states);
    Pack<Factors, 2> factors = chunk.lane_factors();
    float beta[2] = {}, log_from_start[2] = {}, log_to_end[2] = {};
    through_values(chunk, grads, factors, beta);

    for (int column = 0; column < problem.key_dim; column += kTile) {
      Matrix<float> q_so_far = chunk.like_k(grads.q).from(0, column), k_so_far = chunk.like_k(grads.k).from(0, column);
      TileSums by_out;
      multiply<kDepthLast, kDepthLast>(by_out, memory.operands, chunk.like_v(grads.grad_out), state.from(column, 0));
      TileSums q = load_sums(chunk.q().from(0, column)), grad_q = member ? load_sums(q_so_far) : TileSums{};
      by_out.for_each([&](TileSums::Place place, float sum) {
        grad_q[place] += factors[place.half()].query * sum;
        log_from_start[place.half()] += factors[place.half()].query * sum * q[place];
      });
      store_sums(q_so_far, grad_q);

      TileSums by_errors, by_updates;
      multiply<kDepthLast, kDepthLast>(by_errors, memory.operands, chunk.updates(grads.errors), state.from(column, 0));
      multiply<kDepthLast, kDepthLast>(by_updates, memory.operands, chunk.updates(problem.updates),
                                       grad_state.from(column, 0));
      TileSums k = load_sums(chunk.k().from(0, column)), grad_k = member ? load_sums(k_so_far) : TileSums{};
      grad_k.for_each([&](TileSums::Place place, float &sum) {
        const Factors &own = factors[place.half()];
        float read = own.key * by_errors[place], written = own.to_end * by_updates[place];
        sum += written - own.beta * read;
        beta[place.half()] -= read * k[place];
        log_from_start[place.half()] -= own.beta * read * k[place];
        log_to_end[place.half()] += written * k[place];
      });
      store_sums(k_so_far, grad_k);
    }

    memory.beta.store(beta);
    memory.log_from_start.store(log_from_start);
    memory.log_to_end.store(log_to_end);
    memory.carried.store({partial_dot(state, grad_state) * problem.decays[chunk.entry], 0});
    __syncthreads();
    if (int t = threadIdx.x; t < chunk.count) {
      float g = 0;
      for (int i = 0; i < kTile; i++)
        g += (i < t ? memory.log_to_end[i] : memory.log_from_start[i]) + memory.carried[i];
      grads.grad_g[chunk.gate(t)] = g;
      grads.grad_beta[chunk.gate(t)] = memory.beta[t];
    }
  }
}

// ---- The terms of pairs of positions, which are added to those

template <class T>
struct PairMemory {
  Operands<T> operands;
  Tile<T> grad_qk, grad_kk;
  Gates gates;
  RowSums beta;
};

// Adds to the gates' gradients. `logs` holds those of the decays' logarithms, and is overwritten.
template <class T>
INLINE void add_gate_gradients(const ChunkOfHead<T> &chunk, const Gradients &grads, Square &logs, const RowSums &beta) {
  int t = threadIdx.x;
  float before = 0;
  for (int j = 0; t < chunk.count && j <= t; j++) {
    float own = logs[t][j];
    logs[t][j] = before;
    before += own;
  }
  __syncthreads();
  if (t >= chunk.count) return;
  float g = 0;
  for (int i = t; i < chunk.count; i++) g += logs[i][t];
  grads.grad_g[chunk.gate(t)] += g;
  grads.grad_beta[chunk.gate(t)] += beta[t];
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) pair_gradients_kernel(Problem problem, Gradients grads) {
  auto &memory = shared_memory<PairMemory<T>>();
  Gates &gates = memory.gates;
  const ChunkOfHead<T> keys = chunk_of_block<T>(problem, 0);
  TileSums qk, kk, grad_qk, grad_kk;
  multiply<kDepthLast, kDepthLast>(qk, memory.operands, keys.q(), keys.k());
  multiply<kDepthLast, kDepthLast>(kk, memory.operands, keys.k(), keys.k());

  for (int member = 0; member < heads_per_key_head(problem); member++) {
    ChunkOfHead<T> chunk = chunk_of_block<T>(problem, member);
    gates.read(chunk);
    TileSums by_out, by_errors;
    Matrix<T> updates = chunk.updates(problem.updates);
    multiply<kDepthLast, kDepthLast>(by_out, memory.operands, chunk.like_v(grads.grad_out), updates);
    multiply<kDepthLast, kDepthLast>(by_errors, memory.operands, chunk.updates(grads.errors), updates);
    float beta[2] = {};
    for_elements([&](int half, int i, int j, TileSums::Place place) {
      float weight = gates.decay[i][j] * gates.k_factor[j];
      float by_score = by_out[place] * weight * gates.q_factor[i];
      float by_overlap = j < i ? -by_errors[place] * weight * gates.k_factor[i] : 0;
      grad_qk[place] += by_score;
      grad_kk[place] += by_overlap * gates.beta[i];
      beta[half] += by_overlap * kk[place];
      gates.decay[i][j] = by_score * qk[place] + by_overlap * gates.beta[i] * kk[place];
    });
    memory.beta.store(beta);
    __syncthreads();
    add_gate_gradients(chunk, grads, gates.decay, memory.beta);
  }

  store_sums(memory.grad_qk, grad_qk);
  store_sums(memory.grad_kk, grad_kk);
  Resident<T> of_qk{memory.grad_qk, keys.count, keys.count}, of_kk{memory.grad_kk, keys.count, keys.count};
  for (int column = 0; column < problem.key_dim; column += kTile) {
    Matrix<float> q_so_far = keys.like_k(grads.q).from(0, column), k_so_far = keys.like_k(grads.k).from(0, column);
    Matrix<T> k = keys.k().from(0, column);
    TileSums grad_q = load_sums(q_so_far), grad_k = load_sums(k_so_far);
    multiply<kDepthLast, kDepthFirst>(grad_q, memory.operands, of_qk, k);
    Resident<T> fetched_k{memory.operands.b, k.rows, k.columns};
    multiply<kDepthLast, kDepthFirst>(grad_k, memory.operands, of_kk, fetched_k);
    multiply<kDepthFirst, kDepthFirst>(grad_k, memory.operands, of_kk, fetched_k);
    multiply<kDepthFirst, kDepthFirst>(grad_k, memory.operands, of_qk, keys.q().from(0, column));
    store_sums(q_so_far, grad_q);
    store_sums(k_so_far, grad_k);
  }
}

// ---- The norms

// The first half of the rows are q's, and the second k's.
template <class T>
__global__ void norm_gradients_kernel(Gradients grads, Teams teams) {
  const moe_delta_rule_args &rule = grads.forward;
  Team team(teams);
  bool is_k = team.row >= teams.rows / 2;
  if (is_k) team.row -= teams.rows / 2;
  moe_heads heads = is_k ? rule.k : rule.q;
  int64_t token = team.row / rule.key_heads, batch = token / rule.positions;
  const T *x = static_cast<const T *>(heads.data) + batch * heads.batch_stride +
               (token - batch * rule.positions) * heads.position_stride +
               (team.row - token * rule.key_heads) * heads.head_stride;
  const float *grad = team.row_of<float>(is_k ? grads.k : grads.q);

  float squares = 0, along = 0;
  if (rule.normalize)
    team.for_chunks<T>([&](int64_t at, int64_t left) {
      Chunk<T> own = load_chunk(x + at, left), own_grad = load_pack<kChunk<T>>(grad + at, left, 0.f);
      for (int i = 0; i < kChunk<T>; i++) squares += own[i] * own[i], along += own[i] * own_grad[i];
    });
  along = team.sum(along) / (team.sum(squares) + MOE_DELTA_NORM_EPS);
  team.for_chunks<T>([&](int64_t at, int64_t left) {
    Chunk<T> own = load_chunk(x + at, left), own_grad = load_pack<kChunk<T>>(grad + at, left, 0.f);
    for (int i = 0; i < kChunk<T>; i++) own_grad[i] -= along * own[i];
    store_pack(team.row_of<T>(is_k ? grads.grad_k : grads.grad_q) + at, left, own_grad);
  });
}

template <class T>
void launch_gradients(Call &call, const Problem &problem, const Gradients &grads) {
  static_assert(sizeof(PairMemory<T>) <= kPortableSharedBytes);
  int64_t blocks = problem.entries() / heads_per_key_head(problem);
  call.launch(state_gradients_kernel<T>, {blocks, sizeof(StateMemory<T>)}, problem, grads);
  call.launch(pair_gradients_kernel<T>, {blocks, sizeof(PairMemory<T>)}, problem, grads);
  Teams teams(2 * problem.batch * problem.positions * problem.key_heads, problem.key_dim, problem.dtype);
  call.launch(norm_gradients_kernel<T>, teams.grid(), grads, teams);
}

}  // namespace

void write_gradients(Call &call, const Problem &problem, const Gradients &grads) {
  FOR_FLOAT_TYPE(problem.dtype, launch_gradients)(call, problem, grads);
}

}  // namespace deltanet
