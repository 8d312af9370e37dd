// Which problems go to cuDNN, and how they are described to it.
#include "attention/cudnn/pass.cuh"
#include "common/team.cuh"

namespace {

// cuDNN builds a graph for each shape. Fewer queries than this against more keys is decoding, where every call has a
// new one.
constexpr int64_t kMinQueries = 64;

constexpr int64_t kMaxHeadDim = 256, kMaxGridSide = 65535;

// The deterministic backward pass keeps all the scores' gradients, in bfloat16.
constexpr int64_t kMaxScoreBytes = int64_t{1} << 30;

// Its dropout draws other numbers than ours, and it can be told of padding and documents only as lengths.
bool has_suitable_options(const moe_attention_args &args) {
  return args.dtype == MOE_BFLOAT16 && !args.mask && !args.key_starts && !args.dropout.key && args.scale > 0;
}

bool has_suitable_sizes(const moe_attention_args &args) {
  bool is_decoding = args.queries < kMinQueries && args.queries < args.keys;
  return args.batch > 0 && args.queries > 1 && args.keys > 1 && !is_decoding &&
         (!args.causal || args.queries <= args.keys) && greater(args.batch, args.heads) <= kMaxGridSide &&
         greater(args.head_dim, args.value_dim) <= kMaxHeadDim;
}

__global__ void __launch_bounds__(kThreads)
    deltas_kernel(const __grid_constant__ moe_attention_backward_args args, Teams teams) {
  Team team(teams);
  int64_t queries = args.forward.queries, heads = args.forward.heads;
  int sequence = team.row / queries / heads, head = team.row / queries % heads, query = team.row % queries;
  float delta = team.dot(row_address<const bf16>(args.forward.out, sequence, head, query),
                         row_address<const bf16>(args.grad_out, sequence, head, query));
  if (team.leads()) args.deltas[team.row] = delta;
}

void write_deltas(Call &call, const moe_attention_backward_args &args) {
  Teams teams(args.forward.batch * args.forward.heads * args.forward.queries, args.forward.value_dim, MOE_BFLOAT16);
  call.launch(deltas_kernel, teams.grid(), args, teams);
}

}  // namespace

CudnnPass::CudnnPass(const moe_attention_args &args)
    : is_suitable_(has_suitable_options(args) && has_suitable_sizes(args)) {
  args_.forward = args;
  spec_.batch = args.batch, spec_.heads = args.heads, spec_.kv_heads = args.kv_heads;
  spec_.queries = args.queries, spec_.keys = args.keys;
  spec_.head_dim = args.head_dim, spec_.value_dim = args.value_dim;
  spec_.scale = args.scale, spec_.causal = args.causal, spec_.window = args.window;
  spec_.has_sinks = args.sinks != nullptr;
  spec_.is_deterministic = true;
  add(MOE_CUDNN_Q, args.q, args.heads, args.queries, args.head_dim);
  add(MOE_CUDNN_K, args.k, args.kv_heads, args.keys, args.head_dim);
  add(MOE_CUDNN_V, args.v, args.kv_heads, args.keys, args.value_dim);
  add(MOE_CUDNN_OUT, args.out, args.heads, args.queries, args.value_dim);
  is_suitable_ &= is_aligned(args.logsumexp, 16) && is_aligned(args.sinks, 16);
}

CudnnPass::CudnnPass(const moe_attention_backward_args &args, bool is_deterministic) : CudnnPass(args.forward) {
  args_ = args;
  spec_.has_sinks = false;
  spec_.is_backward = true;
  spec_.is_deterministic = is_deterministic;
  add(MOE_CUDNN_GRAD_Q, args.grad_q, spec_.heads, spec_.queries, spec_.head_dim);
  add(MOE_CUDNN_GRAD_K, args.grad_k, spec_.kv_heads, spec_.keys, spec_.head_dim);
  add(MOE_CUDNN_GRAD_V, args.grad_v, spec_.kv_heads, spec_.keys, spec_.value_dim);
  add(MOE_CUDNN_GRAD_OUT, args.grad_out, spec_.heads, spec_.queries, spec_.value_dim);
  // On Hopper cuDNN leaves the empty half of its last 128 keys unmasked. That makes NaN of a query whose logsumexp is
  // below -88, unless the causal mask hides them.
  is_suitable_ &= spec_.causal || spec_.keys % 128 != 64;
  if (is_deterministic && is_suitable_) bound_workspace();
}

// cuDNN checks no pointer's alignment. It gets no broadcast tensor, and none with offsets past 32 bits.
void CudnnPass::add(int tensor, const moe_heads &array, int64_t heads, int64_t positions, int64_t dim) {
  const int64_t sizes[] = {spec_.batch, heads, positions};
  const int64_t strides[] = {array.batch_stride, array.head_stride, array.position_stride};
  int64_t span = dim;
  for (int d = 0; d < 3; d++) span += (sizes[d] - 1) * strides[d];
  for (int d = 0; d < 3; d++) {
    int64_t stride = spec_.strides[tensor][d] = sizes[d] == 1 ? span : strides[d];
    is_suitable_ &= stride >= dim && stride % kChunk<bf16> == 0;
  }
  is_suitable_ &= dim % kChunk<bf16> == 0 && is_aligned(array.data, 16) && span <= INT32_MAX;
  tensors_[tensor] = array.data;
}

// Takes as many sequences in each run as the workspace allows. With a window most of the workspace would be hidden
// scores, which our own kernel skips.
void CudnnPass::bound_workspace() {
  int64_t batch = spec_.batch, rows = spec_.heads * spec_.queries;
  int64_t max_batch =
      kMaxScoreBytes / sizeof(bf16) / spec_.heads / round_up(spec_.queries, 64) / round_up(spec_.keys, 128);
  auto suits = [&](int64_t part) { return part == batch || (batch % part == 0 && part * rows % kChunk<float> == 0); };
  spec_.batch = lesser(batch, max_batch);
  while (spec_.batch > 0 && !suits(spec_.batch)) spec_.batch--;
  is_suitable_ = spec_.batch > 0 && !spec_.window;
}

const char *CudnnPass::run(Call &call) const {
  const CudnnGraph *graph = find_cudnn_graph(call, spec_);
  if (!graph) return call.result() ? nullptr : "a graph cannot be built during a capture";
  if (!graph->built) return graph->refusal.c_str();

  char *workspace = call.scratch<char>(graph->workspace_bytes);
  for (int64_t first = 0; first < args_.forward.batch; first += spec_.batch) {
    void *tensors[MOE_CUDNN_TENSORS];
    for (int i = 0; i < MOE_CUDNN_LOGSUMEXP; i++)
      tensors[i] = static_cast<bf16 *>(tensors_[i]) + first * spec_.strides[i][0];
    tensors[MOE_CUDNN_LOGSUMEXP] = args_.forward.logsumexp + first * spec_.heads * spec_.queries;
    tensors[MOE_CUDNN_SINKS] = const_cast<float *>(args_.forward.sinks);
    execute_cudnn_graph(call, *graph, tensors, workspace);
  }
  if (args_.deltas) write_deltas(call, args_);
  return nullptr;
}
