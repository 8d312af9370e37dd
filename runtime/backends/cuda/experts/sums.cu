// The sums that end the experts' passes, each in a fixed order. Those of the backward pass do not depend on each other,
// so they share one launch, in which each has a run of blocks.
#include "common/team.cuh"
#include "experts/passes.cuh"
#include "kernels.cuh"

namespace {

// out [tokens, width] = the sum of each token's slots, in the order of its routes. A thread for each chunk.
template <class T>
struct TokenSums {
  moe_routes routes;
  int64_t width;
  const void *slots;
  const int32_t *slot_of_route;
  const float *weights;  // May be null.
  void *out;

  PORTABLE int64_t chunks() const { return ceil_div(width, kChunk<T>); }
  int64_t blocks() const { return out ? ceil_div(routes.tokens * chunks(), kThreads) : 0; }

  INLINE void run(int64_t block) const {
    int64_t thread = block * kThreads + threadIdx.x, token = thread / chunks();
    int64_t column = thread % chunks() * kChunk<T>, left = width - column;
    if (token >= routes.tokens) return;

    bool listed = routes.token_of_route;
    int64_t first = listed ? routes.token_offsets[token] : token * routes.top_k;
    int64_t end = listed ? routes.token_offsets[token + 1] : first + routes.top_k;
    Chunk<T> total = {};
    for (int64_t at = first; at < end; at++) {
      int64_t route = listed ? routes.token_routes[at] : at, slot = slot_of_route[route];
      if (slot < 0) continue;
      float weight = weights ? weights[route] : 1;
      Chunk<T> term = load_chunk(static_cast<const T *>(slots) + slot * width + column, left);
      for (int i = 0; i < kChunk<T>; i++) total[i] += weight * term[i];
    }
    store_pack(static_cast<T *>(out) + token * width + column, left, total);
  }
};

// The routing weights' gradient. A thread for each route, or a warp if there is a bias to multiply.
template <class T>
struct RouteSums {
  moe_routes routes;
  RowGradients<T> rows;
  moe_projection down;
  float *out;

  PORTABLE int lanes() const { return down.bias ? kWarp : 1; }
  int64_t blocks() const { return out ? ceil_div(routes.routes * lanes(), kThreads) : 0; }

  INLINE void run(int64_t block) const {
    int64_t route = (block * kThreads + threadIdx.x) / lanes();
    if (route >= routes.routes) return;
    int64_t row = routes.row_of_route[route];
    float total = row >= 0 && down.bias ? bias_term(row) : 0;
    if (threadIdx.x % lanes() != 0) return;
    for (int i = 0; row >= 0 && i < rows.terms; i++) total += rows.dots[row * rows.terms + i];
    out[route] = total;
  }

  INLINE float bias_term(int row) const {
    const T *bias = bias_of<const T>(down, expert_of_row(routes, row)), *g = rows.g.line(rows.g.key(row));
    float total = 0;
    for (int at = lane_index() * kChunk<T>; at < rows.g.width; at += kWarp * kChunk<T>) {
      Chunk<T> a = load_chunk(bias + at, rows.g.width - at), b = load_chunk(g + at, rows.g.width - at);
      for (int i = 0; i < kChunk<T>; i++) total += a[i] * b[i];
    }
    return sum_lanes(total);
  }
};

// Adds a busy expert's later pieces to its first. Each partial has blocks, which work if it is a second piece.
template <class T>
struct PieceSums {
  static constexpr int kElementsPerBlock = 4 * kThreads * kChunk<float>;

  moe_routes routes;
  WeightGradient<T> gradient;
  Pieces pieces;

  PORTABLE int64_t blocks_per_partial() const { return ceil_div(gradient.size(), kElementsPerBlock); }
  int64_t blocks() const { return gradient.partials ? pieces.partial_count * blocks_per_partial() : 0; }

  INLINE void run(int64_t block) const {
    int first_partial = block / blocks_per_partial(), expert = expert_of_row(routes, (first_partial + 1) * pieces.span);
    Extent rows = rows_of_expert(routes, expert);
    if (rows.count <= pieces.span || pieces.partial_of(rows.first + pieces.span) != first_partial) return;
    int64_t size = gradient.size(), first = block % blocks_per_partial() * kElementsPerBlock;
    int64_t end = lesser(first + kElementsPerBlock, size);
    for (int64_t at = first + threadIdx.x * kChunk<float>; at < end; at += kThreads * kChunk<float>) {
      Chunk<float> total = load_chunk(gradient.of(expert) + at, size - at);
      for (int piece = 0; piece < pieces.count(rows.count) - 1; piece++) {
        Chunk<float> term = load_chunk(gradient.partials + (first_partial + piece) * size + at, size - at);
        for (int i = 0; i < kChunk<float>; i++) total[i] += term[i];
      }
      store_pack(gradient.of(expert) + at, size - at, total);
    }
  }
};

// A bias's gradient is the sum of its expert's `outputs`. A block takes kAcross chunks, and its threads share the rows.
template <class T>
struct BiasSums {
  static constexpr int kAcross = 8, kDown = kThreads / kAcross, kWidth = kAcross * kChunk<T>;
  using Shared = Chunk<T>[kDown][kAcross];

  moe_routes routes;
  WeightGradient<T> gradient;
  bool weighted;  // Whether the routing weight is in `inputs`, and so missing from `outputs`.
  bool accumulate;

  PORTABLE int64_t blocks_per_expert() const { return ceil_div(gradient.height, kWidth); }
  int64_t blocks() const { return gradient.grad.bias ? routes.experts * blocks_per_expert() : 0; }

  INLINE void run(int64_t block) const {
    int expert = block / blocks_per_expert(), first = block % blocks_per_expert() * kWidth;
    Shared &totals = shared_memory<Shared>();
    totals[threadIdx.x / kAcross][threadIdx.x % kAcross] = sum_rows(expert, first + threadIdx.x % kAcross * kChunk<T>);
    __syncthreads();

    int output = first + threadIdx.x;
    if (threadIdx.x >= kWidth || output >= gradient.height) return;
    float total = 0, &grad = bias_of<float>(gradient.grad, expert)[output];
    for (int i = 0; i < kDown; i++) total += totals[i][threadIdx.x / kChunk<T>][threadIdx.x % kChunk<T>];
    grad = accumulate ? grad + total : total;
  }

  INLINE Chunk<T> sum_rows(int expert, int column) const {
    const IndexedRows<T> &outputs = gradient.outputs;
    Extent rows = rows_of_expert(routes, expert);
    Chunk<T> total = {};
    for (int i = threadIdx.x / kAcross; column < gradient.height && i < rows.count; i += kDown) {
      float weight = weighted ? weight_of_row(routes, rows.first + i) : 1;
      Chunk<T> term = load_chunk(outputs.line(outputs.key(rows.first + i)) + column, gradient.height - column);
      for (int j = 0; j < kChunk<T>; j++) total[j] += weight * term[j];
    }
    return total;
  }
};

// A job for each projection, as one.
template <class Job>
struct ForEachProjection {
  Job jobs[kMaxProjections];
  int64_t ends[kMaxProjections];  // Of their blocks.

  template <class Make>
  explicit ForEachProjection(Make make) {
    for (int i = 0; i < kMaxProjections; i++) {
      jobs[i] = make(i);
      ends[i] = (i ? ends[i - 1] : 0) + jobs[i].blocks();
    }
  }

  int64_t blocks() const { return ends[kMaxProjections - 1]; }

  INLINE void run(int64_t block) const {
    int i = 0;
    while (block >= ends[i]) i++;
    jobs[i].run(block - (i ? ends[i - 1] : 0));
  }
};

// Jobs in a row, each with as many blocks as it asks for.
template <class... Each>
struct Jobs {
  int64_t blocks() const { return 0; }
  INLINE void run(int64_t) const {}
};

template <class First, class... Rest>
struct Jobs<First, Rest...> {
  First first;
  int64_t first_blocks;
  Jobs<Rest...> rest;

  explicit Jobs(const First &job, const Rest &...others) : first(job), first_blocks(job.blocks()), rest{others...} {}

  int64_t blocks() const { return first_blocks + rest.blocks(); }
  INLINE void run(int64_t block) const { block < first_blocks ? first.run(block) : rest.run(block - first_blocks); }
};

template <class Job>
__global__ void job_kernel(const __grid_constant__ Job job) {
  job.run(blockIdx.x);
}

template <class... Each>
void launch_jobs(Call &call, size_t shared_bytes, const Each &...each) {
  Jobs<Each...> jobs(each...);
  call.launch(job_kernel<Jobs<Each...>>, {jobs.blocks(), shared_bytes}, jobs);
}

template <class T>
void forward(Call &call, const moe_experts_args &args, const void *outputs, const int32_t *slot_of_route) {
  launch_jobs(call, 0, TokenSums<T>{args.routes, args.d_model, outputs, slot_of_route, args.routes.weights, args.y});
}

template <class T>
void sum_by_token(Call &call, const moe_combine_args &args) {
  const float *weights = args.weighted ? args.routes.weights : nullptr;
  launch_jobs(call, 0,
              TokenSums<T>{args.routes, args.width, args.rows, args.routes.row_of_route, weights, args.tokens});
}

template <class T>
ForEachProjection<BiasSums<T>> bias_sums(const WeightGradients<T> &weights) {
  return ForEachProjection<BiasSums<T>>([&](int i) {
    return BiasSums<T>{weights.routes, weights.of[i], i == 0, weights.accumulate};
  });
}

template <class T>
ForEachProjection<PieceSums<T>> piece_sums(const WeightGradients<T> &weights) {
  return ForEachProjection<PieceSums<T>>([&](int i) {
    return PieceSums<T>{weights.routes, weights.of[i], weights.pieces};
  });
}

}  // namespace

void combine(Call &call, const moe_combine_args &args) { FOR_FLOAT_TYPE(args.dtype, sum_by_token)(call, args); }

template <class T>
void sum_weight_gradients(Call &call, const WeightGradients<T> &weights) {
  launch_jobs(call, sizeof(typename BiasSums<T>::Shared), bias_sums(weights), piece_sums(weights));
}
template void sum_weight_gradients(Call &, const WeightGradients<float> &);
template void sum_weight_gradients(Call &, const WeightGradients<bf16> &);

void sum_outputs(Call &call, const moe_experts_args &args, const void *outputs, const int32_t *slot_of_route) {
  FOR_FLOAT_TYPE(args.dtype, forward)(call, args, outputs, slot_of_route);
}

// The long loops of the biases start first.
template <class T>
void sum_gradients(Call &call, const moe_experts_backward_args &wanted, const RowGradients<T> &rows,
                   const WeightGradients<T> &weights) {
  const moe_experts_args &args = wanted.forward;
  launch_jobs(call, sizeof(typename BiasSums<T>::Shared), bias_sums(weights), piece_sums(weights),
              RouteSums<T>{args.routes, rows, args.down, wanted.grad_weights},
              TokenSums<T>{args.routes, args.d_model, rows.grad_x, rows.slot_of_route, nullptr, wanted.grad_x});
}
template void sum_gradients(Call &, const moe_experts_backward_args &, const RowGradients<float> &,
                            const WeightGradients<float> &);
template void sum_gradients(Call &, const moe_experts_backward_args &, const RowGradients<bf16> &,
                            const WeightGradients<bf16> &);
