// The outputs, from the states and the updates, and the adjoint of that. A block takes a tile of one chunk's columns.
#include "deltanet/problem.cuh"

namespace deltanet {
namespace {

INLINE void scale_by_query_factors(TileSums &sums, const Pack<Factors, 2> &factors) {
  sums.for_each([&](TileSums::Place place, float &sum) { sum *= factors[place.half()].query; });
}

template <class T>
__global__ void __launch_bounds__(kThreads) outputs_kernel(Problem problem, unsigned tiles) {
  auto &operands = shared_memory<Operands<T>>();
  ChunkOfHead<T> chunk(problem, blockIdx.x / tiles);
  int column = blockIdx.x % tiles * kTile;
  TileSums out;
  multiply<kDepthLast, kDepthFirst>(out, operands, chunk.q(), chunk.state(problem.states).from(0, column));
  scale_by_query_factors(out, chunk.lane_factors());
  multiply<kDepthLast, kDepthFirst>(out, operands, chunk.square(problem.scores),
                                    chunk.updates(problem.updates).from(0, column));
  store_sums(chunk.like_v(problem.out).from(0, column), out);
}

template <class T>
__global__ void __launch_bounds__(kThreads) outputs_backward_kernel(Problem problem, Gradients grads, unsigned tiles) {
  auto &operands = shared_memory<Operands<T>>();
  ChunkOfHead<T> chunk(problem, blockIdx.x / tiles);
  int column = blockIdx.x % tiles * kTile;
  Matrix<T> grad_out = chunk.like_v(grads.grad_out).from(0, column);
  TileSums grad_updates, scaled = load_sums(grad_out);
  multiply<kDepthFirst, kDepthFirst>(grad_updates, operands, chunk.square(problem.scores), grad_out);
  store_sums(chunk.updates(grads.errors).from(0, column), grad_updates);

  scale_by_query_factors(scaled, chunk.lane_factors());
  store_sums(operands.b, scaled);
  for (int row = 0; row < problem.key_dim; row += kTile) {
    TileSums grad_state;
    multiply<kDepthFirst, kDepthFirst>(grad_state, operands, chunk.q().from(0, row),
                                       Resident<T>{operands.b, grad_out.rows, grad_out.columns});
    store_sums(chunk.state(grads.states).from(row, column), grad_state);
  }
}

unsigned value_tiles(const Problem &problem) { return ceil_div(problem.value_dim, kTile); }

Grid grid_for(const Problem &problem) {
  return {problem.entries() * value_tiles(problem),
          by_float_type(problem.dtype, sizeof(Operands<float>), sizeof(Operands<bf16>))};
}

}  // namespace

void write_outputs(Call &call, const Problem &problem) {
  call.launch(FOR_FLOAT_TYPE(problem.dtype, outputs_kernel), grid_for(problem), problem, value_tiles(problem));
}

void outputs_backward(Call &call, const Problem &problem, const Gradients &grads) {
  call.launch(FOR_FLOAT_TYPE(problem.dtype, outputs_backward_kernel), grid_for(problem), problem, grads,
              value_tiles(problem));
}

}  // namespace deltanet
