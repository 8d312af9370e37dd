// Stand-in for libmoe_cudnn.so: the rules of cuDNN's attention, and then a plain loop. It also refuses what the real
// one accepts but the back end must not ask for: misaligned pointers, broadcast tensors, a build during a capture, and
// destroying a graph that is still in use.
//
// CUDA_EMU_CUDNN injects a fault. CUDA_EMU_CUDNN_LOG names a file that gets the bytes of each spec that is built.
#include <cuda_bf16.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <string>
#include <vector>

#include "../../../runtime/backends/cuda/attention/cudnn/plugin.h"
#include "internal.h"

namespace {

// "old", "no-handle", "declines", "declines-sinks", "fails", "wrong-output", "wrong-window" or "wrong-gradient".
const std::string fault = getenv("CUDA_EMU_CUDNN") ? getenv("CUDA_EMU_CUDNN") : "";

struct Handle {
  int device;
  cudaStream_t stream;
};

struct Graph {
  moe_cudnn_spec spec;
  int device;
  bool exists = true;
};

std::deque<Handle> handles;
std::deque<Graph> graphs;
long nondeterministic_runs;

struct Shape {
  int64_t sizes[3], dim;
};

Shape shape_of(const moe_cudnn_spec &spec, int tensor) {
  int like = tensor % MOE_CUDNN_GRAD_Q;
  int64_t dim = like <= MOE_CUDNN_K ? spec.head_dim : spec.value_dim;
  if (like == MOE_CUDNN_K || like == MOE_CUDNN_V) return {{spec.batch, spec.kv_heads, spec.keys}, dim};
  return {{spec.batch, spec.heads, spec.queries}, dim};
}

int strided_tensors(const moe_cudnn_spec &spec) { return spec.is_backward ? MOE_CUDNN_LOGSUMEXP : MOE_CUDNN_GRAD_Q; }

// Backward it holds the gradient of q in float32, or if deterministic those of all the scores in bfloat16.
int64_t workspace_of(const moe_cudnn_spec &spec) {
  int64_t rows = spec.batch * spec.heads * spec.queries;
  return !spec.is_backward ? 0 : spec.is_deterministic ? 2 * rows * spec.keys : 4 * rows * spec.head_dim;
}

// One execution, in float32, with the probabilities rounded to bfloat16 before they are multiplied.
class Attention {
 public:
  Attention(const moe_cudnn_spec &spec, void *const tensors[]) : spec_(spec) {
    std::copy_n(tensors, MOE_CUDNN_TENSORS, tensors_);
  }

  void run() const {
    int64_t group = spec_.heads / spec_.kv_heads;
    for (int64_t b = 0; b < spec_.batch; b++)
      for (int64_t kv_head = 0; kv_head < spec_.kv_heads; kv_head++) {
        Sums grad_k(spec_.keys * spec_.head_dim), grad_v(spec_.keys * spec_.value_dim);
        for (int64_t h = kv_head * group; h < (kv_head + 1) * group; h++)
          for (int64_t i = 0; i < spec_.queries; i++)
            spec_.is_backward ? backward({b, h, kv_head, i}, grad_k, grad_v) : forward({b, h, kv_head, i});
        if (fault == "wrong-gradient") grad_v.back() += 1;
        for (int64_t j = 0; spec_.is_backward && j < spec_.keys; j++) {
          store(row(MOE_CUDNN_GRAD_K, b, kv_head, j), &grad_k[j * spec_.head_dim], spec_.head_dim);
          store(row(MOE_CUDNN_GRAD_V, b, kv_head, j), &grad_v[j * spec_.value_dim], spec_.value_dim);
        }
      }
  }

 private:
  using Sums = std::vector<float>;
  using Row = __nv_bfloat16 *;

  struct Query {
    int64_t batch, head, kv_head, position;
  };

  Row row(int tensor, int64_t batch, int64_t head, int64_t position) const {
    const int64_t *strides = spec_.strides[tensor];
    return static_cast<Row>(tensors_[tensor]) + batch * strides[0] + head * strides[1] + position * strides[2];
  }
  Row row(int tensor, Query query) const { return row(tensor, query.batch, query.head, query.position); }
  Row row(int tensor, Query query, int64_t key) const { return row(tensor, query.batch, query.kv_head, key); }

  float &logsumexp(Query query) const {
    auto all = static_cast<float *>(tensors_[MOE_CUDNN_LOGSUMEXP]);
    return all[(query.batch * spec_.heads + query.head) * spec_.queries + query.position];
  }

  static float dot(Row a, Row b, int64_t dim) {
    float sum = 0;
    for (int64_t c = 0; c < dim; c++) sum += float(a[c]) * float(b[c]);
    return sum;
  }
  static void add(float *sums, float weight, Row values, int64_t dim) {
    for (int64_t c = 0; c < dim; c++) sums[c] += float(__nv_bfloat16(weight)) * float(values[c]);
  }
  static void store(Row to, const float *sums, int64_t dim) {
    for (int64_t c = 0; c < dim; c++) to[c] = __nv_bfloat16(sums[c]);
  }

  float score(Query query, int64_t key) const {
    int64_t distance = query.position + spec_.keys - spec_.queries - key;
    if (spec_.causal && distance < 0) return -INFINITY;
    if (spec_.window && distance >= spec_.window + (fault == "wrong-window")) return -INFINITY;
    return spec_.scale * dot(row(MOE_CUDNN_Q, query), row(MOE_CUDNN_K, query, key), spec_.head_dim);
  }

  void forward(Query query) const {
    Sums scores(spec_.keys), out(spec_.value_dim);
    for (int64_t j = 0; j < spec_.keys; j++) scores[j] = score(query, j);
    if (spec_.has_sinks) scores.push_back(static_cast<float *>(tensors_[MOE_CUDNN_SINKS])[query.head]);
    float max = *std::max_element(scores.begin(), scores.end()), total = 0;
    for (float &value : scores) total += value = expf(value - max);
    for (int64_t j = 0; j < spec_.keys; j++) add(out.data(), scores[j], row(MOE_CUDNN_V, query, j), spec_.value_dim);
    for (float &sum : out) sum /= total;
    if (fault == "wrong-output" && query.position == spec_.queries - 1) out.back() += 0.25f;
    store(row(MOE_CUDNN_OUT, query), out.data(), spec_.value_dim);
    logsumexp(query) = max + logf(total);
  }

  // Unless it is deterministic, the keys add to the gradient of q in the emulator's order.
  void backward(Query query, Sums &grad_k, Sums &grad_v) const {
    Row grad_out = row(MOE_CUDNN_GRAD_OUT, query);
    float delta = dot(grad_out, row(MOE_CUDNN_OUT, query), spec_.value_dim);
    Sums grad_q(spec_.head_dim);
    std::vector<unsigned> order(spec_.keys);
    emu::arrange(order.data(), order.size());
    if (spec_.is_deterministic) std::sort(order.begin(), order.end());
    for (int64_t j : order) {
      float p = expf(score(query, j) - logsumexp(query));
      float grad_score = spec_.scale * p * (dot(grad_out, row(MOE_CUDNN_V, query, j), spec_.value_dim) - delta);
      add(grad_q.data(), grad_score, row(MOE_CUDNN_K, query, j), spec_.head_dim);
      add(&grad_k[j * spec_.head_dim], grad_score, row(MOE_CUDNN_Q, query), spec_.head_dim);
      add(&grad_v[j * spec_.value_dim], p, grad_out, spec_.value_dim);
    }
    store(row(MOE_CUDNN_GRAD_Q, query), grad_q.data(), spec_.head_dim);
  }

  moe_cudnn_spec spec_;
  void *tensors_[MOE_CUDNN_TENSORS];
};

int64_t library_version() { return fault == "old" ? 91400 : 91900; }

const char *open_handle(void *stream, void **handle) {
  if (emu::invalidates_capture(nullptr)) emu::fail("a handle of cuDNN is made during a capture");
  if (fault == "no-handle") return "CUDNN_STATUS_NOT_INITIALIZED";
  *handle = &handles.emplace_back(Handle{emu::current_device, static_cast<cudaStream_t>(stream)});
  return nullptr;
}

// CI holds this to the verdicts of the real front end.
const char *validate(const moe_cudnn_spec *spec, int capability) {
  int64_t widest = std::max(spec->head_dim, spec->value_dim);
  bool is_latent = capability == 100 && spec->head_dim == 192 && spec->value_dim == 128;
  if (spec->heads % spec->kv_heads) return "the KV heads must divide the heads";
  if (spec->head_dim % 8 || spec->value_dim % 8) return "a head_dim must be a multiple of 8";
  if (spec->causal && spec->queries > spec->keys) return "a bottom-right diagonal takes no more queries than keys";
  if (spec->has_sinks && spec->queries == 1) return "sinks take more than one query";
  if (spec->is_backward && spec->queries == 1 && spec->keys == 1) return "there is no backward pass for one score";
  if (spec->is_backward && widest > (capability == 90 ? 256 : 128) && !is_latent) return "a head_dim is too large";
  for (int tensor = 0; tensor < strided_tensors(*spec); tensor++)
    for (int d = 0; d < 3; d++)
      if (shape_of(*spec, tensor).sizes[d] > 1 && spec->strides[tensor][d] % 8) return "a stride is misaligned";
  return nullptr;
}

void log_spec(const moe_cudnn_spec *spec) {
  const char *path = getenv("CUDA_EMU_CUDNN_LOG");
  FILE *file = path ? fopen(path, "ab") : nullptr;
  if (path && (!file || fwrite(spec, sizeof *spec, 1, file) != 1 || fclose(file))) emu::fail("cannot write %s", path);
}

const char *build(void *handle, const moe_cudnn_spec *spec, void **graph, int64_t *workspace_bytes) {
  if (emu::invalidates_capture(nullptr)) emu::fail("a graph of cuDNN is built during a capture");
  for (int tensor = 0; tensor < strided_tensors(*spec); tensor++)
    if (std::count(spec->strides[tensor], spec->strides[tensor] + 3, 0)) emu::fail("cuDNN is given a stride of 0");
  int device = static_cast<Handle *>(handle)->device;
  if (const char *refusal = validate(spec, emu::capability_of(device))) return refusal;
  if (fault == "declines" || (fault == "declines-sinks" && spec->has_sinks)) return "no engine was found";
  log_spec(spec);
  *graph = &graphs.emplace_back(Graph{*spec, device});
  *workspace_bytes = workspace_of(*spec);
  return nullptr;
}

void require_array(const void *pointer, int64_t bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16 || !emu::is_device(pointer, bytes))
    emu::fail("a tensor of cuDNN is misaligned, or does not lie in device memory");
  emu::capture_pointer(pointer);
}

const char *execute(void *opened, void *built, void *const tensors[MOE_CUDNN_TENSORS], void *workspace) {
  const Handle &handle = *static_cast<Handle *>(opened);
  const Graph *graph = static_cast<Graph *>(built);
  const moe_cudnn_spec &spec = graph->spec;
  if (fault == "fails" || handle.device != emu::current_device || graph->device != handle.device)
    return "CUDNN_STATUS_EXECUTION_FAILED";
  for (int tensor = 0; tensor < strided_tensors(spec); tensor++) {
    Shape shape = shape_of(spec, tensor);
    int64_t span = shape.dim;
    for (int d = 0; d < 3; d++) span += (shape.sizes[d] - 1) * spec.strides[tensor][d];
    require_array(tensors[tensor], 2 * span);
  }
  require_array(tensors[MOE_CUDNN_LOGSUMEXP], 4 * spec.batch * spec.heads * spec.queries);
  if (spec.has_sinks) require_array(tensors[MOE_CUDNN_SINKS], 4 * spec.heads);
  require_array(workspace, workspace_of(spec));

  emu::launches++;
  nondeterministic_runs += spec.is_backward && !spec.is_deterministic;
  cudaError_t error = emu::enqueue(handle.stream, [graph, workspace, attention = Attention(spec, tensors)] {
    if (!graph->exists) emu::fail("a graph of cuDNN runs after it was destroyed");
    emu::fill_unwritten(workspace, workspace_of(graph->spec));
    attention.run();
  });
  return error ? "CUDNN_STATUS_EXECUTION_FAILED" : nullptr;
}

void destroy(void *graph) { static_cast<Graph *>(graph)->exists = false; }

}  // namespace

const moe_cudnn_plugin *moe_cudnn_entry(int version) {
  static const moe_cudnn_plugin plugin = {library_version, open_handle, validate, build, nullptr, execute, destroy};
  return version == MOE_CUDNN_PLUGIN_VERSION ? &plugin : nullptr;
}

// For tests, through LuaJIT's FFI.
#pragma GCC visibility push(default)
extern "C" {
long cuda_emu_cudnn_builds(void) { return graphs.size(); }
long cuda_emu_cudnn_graphs(void) {
  return std::count_if(graphs.begin(), graphs.end(), [](const Graph &graph) { return graph.exists; });
}
long cuda_emu_cudnn_nondeterministic_runs(void) { return nondeterministic_runs; }
}
#pragma GCC visibility pop
