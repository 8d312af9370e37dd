// The work on a chunk that needs no state. A block takes one chunk of one head.
#include "deltanet/gates.cuh"

namespace deltanet {
namespace {

template <class T>
struct PrepareMemory {
  Operands<T> operands;
  Gates gates;
  Square lower;
};

// The inverse of 1 + lower, by forward substitution in float32. Four neighbouring lanes share a column, and each has
// every fourth row of it.
template <class T>
INLINE void invert(const Square &lower, Matrix<T> out) {
  int column = threadIdx.x / 4, part = threadIdx.x % 4, first_column = warp_index() * (kWarp / 4);
  if (first_column >= out.columns) return;
  float x[kTile / 4];
#pragma unroll
  for (int r = 0; r < kTile / 4; r++) x[r] = 4 * r + part == column;
#pragma unroll
  for (int solved = 0; solved < kTile - 1; solved++) {
    if (solved < first_column || solved >= out.rows - 1) continue;
    float value = __shfl_sync(kAllLanes, x[solved / 4], lane_index() / 4 * 4 + solved % 4);
#pragma unroll
    for (int r = solved / 4; r < kTile / 4; r++) x[r] -= lower[4 * r + part][solved] * value;
  }
#pragma unroll
  for (int r = 0; r < kTile / 4; r++)
    if (4 * r + part < out.rows && column < out.columns) *out.from(4 * r + part, column).data = T(x[r]);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) prepare_kernel(Problem problem) {
  auto &memory = shared_memory<PrepareMemory<T>>();
  Gates &gates = memory.gates;
  ChunkOfHead<T> chunk(problem, blockIdx.x);
  gates.read(chunk);
  TileSums scores, overlaps;
  multiply<kDepthLast, kDepthLast>(scores, memory.operands, chunk.q(), chunk.k());
  multiply<kDepthLast, kDepthLast>(overlaps, memory.operands, chunk.k(), chunk.k());
  for_elements([&](int, int i, int j, TileSums::Place place) {
    float weight = gates.decay[i][j] * gates.k_factor[j];
    scores[place] *= weight * gates.q_factor[i];
    memory.lower[i][j] = j < i ? overlaps[place] * weight * gates.k_factor[i] * gates.beta[i] : 0;
  });
  store_sums(chunk.square(problem.scores), scores);

  if (int i = threadIdx.x; i < kTile) {
    float from_start = gates.from_start[i], k_factor = gates.k_factor[i];
    store_whole(problem.factors + chunk.entry * kTile + i, {from_start * gates.q_factor[i], from_start * k_factor,
                                                            gates.decay[kTile - 1][i] * k_factor, gates.beta[i]});
    if (i == kTile - 1) problem.decays[chunk.entry] = from_start;
  }
  __syncthreads();
  invert(memory.lower, chunk.square(problem.inverses));
}

template <class T>
void launch_prepare(Call &call, const Problem &problem) {
  call.launch(prepare_kernel<T>, {problem.entries(), sizeof(PrepareMemory<T>)}, problem);
}

}  // namespace

void prepare(Call &call, const Problem &problem) { FOR_FLOAT_TYPE(problem.dtype, launch_prepare)(call, problem); }

}  // namespace deltanet
