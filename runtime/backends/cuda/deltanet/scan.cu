// The only work that goes from chunk to chunk. A block keeps some columns of a head's state in float32 registers.
//
// The state's gradient follows a rule of the same form, from the last chunk to the first:
//   forward   U = inverse (beta * V - beta * key * K S)      S = decay * S + K^T (to_end * U)
//   backward  E = inverse^T (share of U + to_end * K S)      S = decay * S - K^T (beta * key * E) + share of S
#include "deltanet/problem.cuh"

namespace deltanet {
namespace {

using SliceSums = Sums<16, 16>;

// For a key_dim of at most kKeys. Where there is room, the next chunk is fetched during the work on this one.
template <class T, int kKeys>
struct ScanMemory {
  static constexpr int kSlice = kKeys <= kUsualKeyDim ? 32 : 16, kBlockThreads = kSlice / 16 * 4 * kWarp;
  static constexpr int kStages = std::is_same_v<T, bf16> ? 2 : 1;

  struct Stage {
    SwizzledTile<T, kTile, kKeys> k;
    Tile<T> inverse;
  } stages[kStages];

  struct Rows {
    SwizzledTile<T, kTile, kSlice> errors, updates;
  };
  union {
    SwizzledTile<T, kKeys, kSlice> state;
    Rows rows;
  };
};

struct ScanArrays {
  const float *first_state;  // Either may be NULL.
  float *last_state;
  void *states, *updates;
};

template <class T, int kKeys, bool kBackward>
__global__ void __launch_bounds__((ScanMemory<T, kKeys>::kBlockThreads))
    scan_kernel(Problem problem, ScanArrays arrays) {
  using Memory = ScanMemory<T, kKeys>;
  auto &memory = shared_memory<Memory>();
  const int key_dim = problem.key_dim, slices = ceil_div(problem.value_dim, Memory::kSlice);
  const unsigned number = blockIdx.x / slices, heads = problem.heads;
  const int column = blockIdx.x % slices * Memory::kSlice, columns = problem.value_dim - column;
  ChunkOfHead<T> chunk(problem, number / heads, number % heads, 0), next = chunk;

  auto whole_state = [&](auto *states, int row) {
    using Whole = Matrix<std::remove_pointer_t<decltype(states)>>;
    Whole whole{states + int64_t{number} * key_dim * problem.value_dim, problem.value_dim, key_dim,
                int(problem.value_dim)};
    return whole.from(row, column);
  };
  auto chunk_at = [&](int64_t step) { return kBackward ? problem.chunks - 1 - step : step; };
  auto fetch_step = [&](int64_t step) {
    if (step >= problem.chunks) return;
    next.move_to(chunk_at(step));
    fetch(memory.stages[step % Memory::kStages].k, next.k());
    fetch(memory.stages[step % Memory::kStages].inverse, next.square(problem.inverses));
  };

  SliceSums state[kKeys / kTile];
#pragma unroll
  for (int t = 0; t < kKeys / kTile; t++)
    if (arrays.first_state) state[t] = load_sums<SliceSums>(whole_state(arrays.first_state, t * kTile));
  fetch_step(0);

  for (int64_t step = 0; step < problem.chunks; step++) {
    chunk.move_to(chunk_at(step));
    const auto &stage = memory.stages[step % Memory::kStages];
    Matrix<T> updates = chunk.updates(arrays.updates).from(0, column);
    SliceSums given = load_sums<SliceSums>(kBackward ? updates : chunk.v().from(0, column));
    Pack<Factors, 2> factors = chunk.lane_factors();
    float decay = problem.decays[chunk.entry];
#pragma unroll
    for (int t = 0; t < kKeys / kTile; t++) {
      if (t * kTile >= key_dim) break;
      Matrix<T> kept = chunk.state(arrays.states).from(t * kTile, column);
      SliceSums share = kBackward ? load_sums<SliceSums>(kept) : SliceSums{};
      store_sums(kept, state[t]);
      store_sums(memory.state, state[t], t * kTile);
      state[t].for_each([&](SliceSums::Place place, float &sum) { sum = decay * sum + share[place]; });
    }
    wait_for_tiles();
    if (Memory::kStages == 2) fetch_step(step + 1);

    SliceSums errors, solved;
    multiply_tiles<kDepthLast, kDepthFirst>(errors, stage.k, memory.state, chunk.count, columns, key_dim);
    errors.for_each([&](SliceSums::Place place, float &sum) {
      const Factors &own = factors[place.half()];
      sum = kBackward ? given[place] + own.to_end * sum : own.beta * (given[place] - own.key * sum);
    });
    __syncthreads();  // The rows take the state's place.
    store_sums(memory.rows.errors, errors);
    __syncthreads();

    multiply_tiles<kBackward ? kDepthFirst : kDepthLast, kDepthFirst>(solved, stage.inverse, memory.rows.errors,
                                                                      chunk.count, columns, chunk.count);
    store_sums(updates, solved);
    solved.for_each([&](SliceSums::Place place, float &sum) {
      const Factors &own = factors[place.half()];
      sum *= kBackward ? -own.beta * own.key : own.to_end;
    });
    store_sums(memory.rows.updates, solved);
    __syncthreads();

#pragma unroll
    for (int t = 0; t < kKeys / kTile; t++)
      multiply_tiles<kDepthFirst, kDepthFirst>(state[t], stage.k, memory.rows.updates, key_dim - t * kTile, columns,
                                               chunk.count, t * kTile);
    __syncthreads();
    if (Memory::kStages == 1) fetch_step(step + 1);
  }

#pragma unroll
  for (int t = 0; t < kKeys / kTile; t++)
    if (arrays.last_state) store_sums(whole_state(arrays.last_state, t * kTile), state[t]);
}

template <class T, int kKeys, bool kBackward>
void launch_sized(Call &call, const Problem &problem, const ScanArrays &arrays) {
  using Memory = ScanMemory<T, kKeys>;
  static_assert(sizeof(Memory) <= kPortableSharedBytes);
  int64_t blocks = problem.batch * problem.heads * ceil_div(problem.value_dim, Memory::kSlice);
  call.launch(scan_kernel<T, kKeys, kBackward>, {blocks, sizeof(Memory), Memory::kBlockThreads}, problem, arrays);
}

template <bool kBackward>
void launch_scan(Call &call, const Problem &problem, const ScanArrays &arrays) {
  constexpr int kUsual = kUsualKeyDim, kWidest = MOE_MAX_DELTA_KEY_DIM;
  auto usual =
      by_float_type(problem.dtype, &launch_sized<float, kUsual, kBackward>, &launch_sized<bf16, kUsual, kBackward>);
  auto wide =
      by_float_type(problem.dtype, &launch_sized<float, kWidest, kBackward>, &launch_sized<bf16, kWidest, kBackward>);
  (problem.key_dim <= kUsual ? usual : wide)(call, problem, arrays);
}

}  // namespace

void scan(Call &call, const Problem &problem) {
  launch_scan<false>(call, problem, {problem.state, problem.final_state, problem.states, problem.updates});
}

void scan_backward(Call &call, const Problem &problem, const Gradients &grads) {
  launch_scan<true>(call, problem, {grads.grad_final_state, grads.grad_state, grads.states, grads.errors});
}

}  // namespace deltanet
