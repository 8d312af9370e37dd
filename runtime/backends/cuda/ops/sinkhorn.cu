// Sinkhorn's scaling of a router's logits.
#include "common/team.cuh"
#include "kernels.cuh"

namespace {

// A round has two halves: each part of the rows scales itself and sums its columns, and then one block adds those up.
struct Balancer : moe_sinkhorn_args {
  int64_t parts, part_rows;
  int64_t slices;      // A part's sum of a column is shared by this many threads.
  int lanes;           // And a row's sum by this many.
  float *row_factors;  // [rows]
  float *partial;      // [parts, slices, columns]
  int *settled;        // Whether a round has changed the factors by little enough.

  INLINE float column_factor(int round, int64_t e) const { return round == 0 ? 1 : column_factors[e]; }
  INLINE bool is_done(int round) const { return round == max_rounds || (round > 0 && *settled); }

  INLINE void scale_rows(int round, int64_t part) const {
    int64_t first = part * part_rows, end = lesser(first + part_rows, rows);
    for (int64_t top = first; top < end; top += kThreads / lanes) {
      int64_t s = top + threadIdx.x / lanes;
      float sum = 0;
      for (int64_t e = threadIdx.x % lanes; s < end && e < columns; e += lanes)
        sum += column_factor(round, e) * weights[s * columns + e];
      sum = sum_lanes(sum, lanes);
      if (s < end && threadIdx.x % lanes == 0) row_factors[s] = 1 / (fmaxf(*row_count, 1) * (sum + MOE_SINKHORN_EPS));
    }
    __syncthreads();  // The row factors are known.
    for (int64_t i = threadIdx.x; i < slices * columns; i += kThreads) {
      double sum = 0;
      for (int64_t s = first + i / columns; s < end; s += slices)
        sum += row_factors[s] * weights[s * columns + i % columns];
      partial[part * slices * columns + i] = sum;
    }
  }

  INLINE void scale_columns(int round, const Teams &block) const {
    float change = 0;
    for (int64_t e = threadIdx.x; e < columns; e += kThreads) {
      double sum = MOE_SINKHORN_EPS;
      for (int64_t slice = 0; slice < parts * slices; slice++) sum += partial[slice * columns + e];
      float factor = 1 / (columns * sum);
      change += fabsf(factor - column_factor(round, e));
      column_factors[e] = factor;
    }
    change = Team(block).sum(change);
    if (threadIdx.x == 0) *settled = !(change > tolerance * columns);
  }
};

__global__ void rows_kernel(Balancer balancer, int round) {
  if (!balancer.is_done(round)) balancer.scale_rows(round, blockIdx.x);
}

__global__ void columns_kernel(Balancer balancer, int round, Teams block) {
  if (!balancer.is_done(round)) balancer.scale_columns(round, block);
}

__global__ void last_rounds_kernel(Balancer balancer, int round, Teams block) {
  for (int64_t e = threadIdx.x; balancer.max_rounds == 0 && e < balancer.columns; e += kThreads)
    balancer.column_factors[e] = 1;
  for (; !balancer.is_done(round); round++) {
    for (int64_t part = 0; part < balancer.parts; part++) balancer.scale_rows(round, part);
    __syncthreads();  // The partial sums are known.
    balancer.scale_columns(round, block);
    __syncthreads();  // The column factors are known.
  }
}

}  // namespace

// Blocks cannot wait for each other, and the host must not wait to ask when to stop. So a large problem gets a fixed
// number of rounds on the whole GPU, which do nothing once it has settled, and one block runs any that remain.
void sinkhorn(Call &call, const moe_sinkhorn_args &args) {
  constexpr int64_t kMinPart = 1 << 14, kMaxParts = 128, kWideRounds = 24;
  int64_t parts = greater(1, lesser(args.rows * args.columns / kMinPart, kMaxParts));
  int64_t slices = greater(1, kThreads / args.columns);
  Balancer balancer = {args,
                       parts,
                       ceil_div(args.rows, parts),
                       slices,
                       power_of_two(args.columns / 8, kWarp),
                       call.scratch<float>(args.rows),
                       call.scratch<float>(parts * slices * args.columns),
                       call.scratch<int>(1)};
  Teams block = Teams::whole_blocks(1);
  int round = 0;
  for (; parts > 1 && round < lesser(kWideRounds, args.max_rounds); round++) {
    call.launch(rows_kernel, {parts}, balancer, round);
    call.launch(columns_kernel, block.grid(), balancer, round, block);
  }
  call.launch(last_rounds_kernel, block.grid(), balancer, round, block);
}
