// The interface of libmoe_cudnn.so. It alone links cuDNN, so that the back end loads and works without it.
#pragma once
#include <stdint.h>

extern "C" {

enum { MOE_CUDNN_PLUGIN_VERSION = 1 };

// The first eight are bfloat16 [batch, heads, positions, head_dim]. The last two are contiguous float32.
enum {
  MOE_CUDNN_Q,
  MOE_CUDNN_K,
  MOE_CUDNN_V,
  MOE_CUDNN_OUT,
  MOE_CUDNN_GRAD_Q,
  MOE_CUDNN_GRAD_K,
  MOE_CUDNN_GRAD_V,
  MOE_CUDNN_GRAD_OUT,
  MOE_CUDNN_LOGSUMEXP,
  MOE_CUDNN_SINKS,
  MOE_CUDNN_TENSORS,
};

// All that a graph depends on, with the meanings of moe_attention_args. It has no padding, so its bytes are a key.
typedef struct {
  int64_t batch, heads, kv_heads, queries, keys, head_dim, value_dim, window;
  int64_t strides[MOE_CUDNN_LOGSUMEXP][3];  // Along the batch, the heads and the positions.
  float scale;
  bool causal;
  bool has_sinks;  // Forward only: the backward pass finds them in the logsumexp.
  bool is_backward, is_deterministic;
} moe_cudnn_spec;

// A function that returns text returns null on success. The text lasts until the next call.
typedef struct {
  int64_t (*library_version)(void);  // As 91900 for 9.19.0.

  // Makes a handle for a stream of the current device. It lasts as long as the process.
  const char *(*open)(void *stream, void **handle);

  // Whether the front end accepts the graph for a compute capability. It needs no GPU.
  const char *(*validate)(const moe_cudnn_spec *spec, int capability);

  // Chooses and compiles the kernels, which is slow. Not during a capture.
  const char *(*build)(void *handle, const moe_cudnn_spec *spec, void **graph, int64_t *workspace_bytes);

  // The same for a GPU that is only described, in cuDNN's JSON. It keeps no graph. Null in the emulator's stand-in.
  const char *(*build_for)(const char *device, int capability, const moe_cudnn_spec *spec, int64_t *workspace_bytes);

  // Queues the graph. The tensors that it has and the workspace are aligned to 16 bytes.
  const char *(*execute)(void *handle, void *graph, void *const tensors[MOE_CUDNN_TENSORS], void *workspace);

  void (*destroy)(void *graph);  // Once no queued or captured work uses it.
} moe_cudnn_plugin;

// Null for another version of this interface.
const moe_cudnn_plugin *moe_cudnn_entry(int version) __attribute__((visibility("default")));
}
