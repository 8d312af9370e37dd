// The experts' forward pass for a few rows, as in decoding. Its time is that of reading the chosen experts' weights, so
// every warp of the GPU streams rows of them, with no tiles and no tensor cores.
#include "common/quantized.cuh"
#include "common/team.cuh"
#include "experts/cached.cuh"
#include "experts/epilogues.cuh"
#include "experts/passes.cuh"

namespace {

constexpr int kMaxRows = 4;  // Of one expert, that share a read of its weights.

// A block makes one chunk of outputs, with a warp for each, for up to kMaxRows rows. kIsUp says which matmul it is.
template <class T, bool kIsUp, bool kIsQuantized>
struct Gemv {
  static constexpr int kProjections = kIsUp ? MOE_MAX_PROJECTIONS : 1;
  using Access = ChunkAccess<T, true>;
  using Weights = Pack<std::conditional_t<kIsQuantized, float, T>, kChunk<T>>;
  using Shared = Chunk<T>[kMaxRows][kProjections];

  Epilogues<T, true, false> epilogues;
  StackedWeights weights;
  const T *input;             // [tokens, d_model] for up, and [rows, d_ff] for down.
  T *out;                     // [rows, weights.height]
  int depth = weights.width;  // The inputs of a row, whose stored width differs if it is quantized.
  QuantizedLayout layout = {};

  // A block for each row and chunk, since only the device knows which rows start a run. Neighbouring blocks take the
  // same chunk, so those of one expert meet in L2.
  Grid grid() const {
    return {epilogues.args.routes.max_rows * (weights.height / kChunk<T>), sizeof(Shared), kChunk<T> * kWarp};
  }

  INLINE void run() const {
    const moe_routes &routes = epilogues.args.routes;
    int first = blockIdx.x % unsigned(routes.max_rows), column = blockIdx.x / unsigned(routes.max_rows) * kChunk<T>;
    if (first < routes.offsets[0] || first >= routes.offsets[routes.experts]) return;
    int expert = expert_of_row(routes, first);
    Extent all = rows_of_expert(routes, expert), rows = all.part(first - all.first, kMaxRows);
    if ((first - all.first) % kMaxRows != 0) return;

    Shared &products = shared_memory<Shared>();
    for (int f = 0; f < weights.projections; f++) {
      Pack<float, kMaxRows> dots = multiply(weights.row<T>(expert, f, column + warp_index()), rows);
#pragma unroll
      for (int r = 0; r < kMaxRows; r++)
        if (lane_index() == r) products[r][f][warp_index()] = dots[r];
    }
    __syncthreads();

    int r = threadIdx.x;
    if (r >= rows.count) return;
    Coordinate at = {expert, first + r, column};
    Chunk<T> result =
        kIsUp ? epilogues.hidden(at, [&](int f) { return products[r][f]; }) : epilogues.output(at, products[r][0]);
    Access::store(out + int64_t{at.row} * weights.height + column, kChunk<T>, result);
  }

  // The dot products of a row of weights with each of the rows' inputs. Every lane gets them.
  INLINE Pack<float, kMaxRows> multiply(const T *line, Extent rows) const {
    constexpr int kInFlight = 4, kStep = kWarp * kChunk<T>;
    RoutedRows<T> inputs = {input, depth, kIsUp, epilogues.args.routes};
    const T *x[kMaxRows];
#pragma unroll
    for (int r = 0; r < kMaxRows; r++) x[r] = r < rows.count ? inputs.line(inputs.key(rows.first + r)) : nullptr;

    Pack<float, kMaxRows> dots = {};
    for (int start = lane_index() * kChunk<T>; start < depth; start += kInFlight * kStep) {
      Weights w[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; i++)
        if (start + i * kStep < depth) w[i] = load_weights(line, start + i * kStep);
#pragma unroll
      for (int r = 0; r < kMaxRows; r++) {
        if (r >= rows.count) break;
#pragma unroll
        for (int i = 0; i < kInFlight; i++)
          if (start + i * kStep < depth) dots[r] += dot(w[i], Access::load(x[r] + start + i * kStep, kChunk<T>));
      }
    }
#pragma unroll
    for (int r = 0; r < kMaxRows; r++)
      if (r < rows.count) dots[r] = sum_lanes(dots[r]);
    return dots;
  }

  INLINE Weights load_weights(const T *line, int column) const {
    if constexpr (kIsQuantized)
      return layout.read<kChunk<T>>(line, column);
    else
      return Access::load(line + column, kChunk<T>);
  }

  static INLINE float dot(const Weights &a, const Pack<T, kChunk<T>> &b) {
    float total = 0;
    for (int i = 0; i < kChunk<T>; i++) total += float(a[i]) * float(b[i]);
    return total;
  }
};

template <class Job>
__global__ void gemv_kernel(const __grid_constant__ Job job) {
  job.run();
}

template <class Job>
void launch(Call &call, Job job) {
  launch_by_expert(call, job.epilogues.args.routes, job.weights,
                   [&] { call.launch(gemv_kernel<Job>, job.grid(), job); });
}

template <bool kIsUp, class T>
void multiply(Call &call, const moe_experts_args &args, const T *input, T *out) {
  StackedWeights weights = kIsUp ? StackedWeights::up(args) : StackedWeights::down(args);
  if (args.weight_format.encoding == MOE_UNQUANTIZED)
    return launch(call, Gemv<T, kIsUp, false>{{args}, weights, input, out});
  QuantizedLayout layout = QuantizedLayout::of(args.weight_format.encoding, weights.width);
  launch(call,
         Gemv<T, kIsUp, true>{{args}, weights.with_row_bytes<T>(layout.bytes), input, out, weights.width, layout});
}

template <class T>
void forward(Call &call, const moe_experts_args &args) {
  T *hidden = call.scratch<T>(args.routes.max_rows * args.d_ff);
  T *out = call.scratch<T>(args.routes.max_rows * args.d_model);
  multiply<true>(call, args, static_cast<const T *>(args.x), hidden);
  multiply<false>(call, args, hidden, out);
  sum_outputs(call, args, out, args.routes.row_of_route);
}

template <class T>
void linear(Call &call, const moe_grouped_linear_args &args) {
  multiply<false>(call, as_down_projection(args), static_cast<const T *>(args.in), static_cast<T *>(args.out));
}

}  // namespace

// The thresholds are estimates.
bool suits_gemv(const moe_routes &routes) {
  constexpr int64_t kMaxTotalRows = 64, kMaxMeanRows = 2;
  return routes.max_rows <= lesser(kMaxTotalRows, kMaxMeanRows * routes.experts);
}

void linear_gemv(Call &call, const moe_grouped_linear_args &args) { FOR_FLOAT_TYPE(args.dtype, linear)(call, args); }

void forward_gemv(Call &call, const moe_experts_args &args) { FOR_FLOAT_TYPE(args.dtype, forward)(call, args); }
