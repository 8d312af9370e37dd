// What the attention kernels compute. The rules at the top of kernels.h hold here too.
#pragma once
#include "moe/kernels.h"

// The widest heads: those of latent attention's compressed cache, and the widest that have a backward pass.
enum { MOE_MAX_HEAD_DIM = 576, MOE_MAX_BACKWARD_HEAD_DIM = 256 };

// out = dropout(softmax(scale * q k^T + mask)) v, without ever holding queries * keys scores of a long sequence.
// Query head h reads key and value head h / (heads / kv_heads). A query that sees no key gives zeros.
// The dropout index of a score is ((b * heads + h) * queries + i) * keys + j.
//
// A query sees the keys that `causal`, `window`, its key range and a bool mask all allow. Tiles that the first three
// hide are skipped. A hidden key or value may be read all the same, so it must be finite.
typedef struct {
  int64_t batch, heads, kv_heads, queries, keys;
  int64_t head_dim, value_dim;  // The last dimension of q and k, and that of v and out. 1 to MOE_MAX_HEAD_DIM.
  moe_dtype dtype;
  moe_heads q, k, v, out;
  // [batch, heads, queries], over the visible scores and the sink; -inf if there are none. Written forward, read
  // backward.
  float *logsumexp;
  // The same shape: what rounding has taken from `logsumexp`, which under a mask of -1e9 is the whole logarithm of the
  // sum. A back end need not use it for bfloat16 without a float mask.
  float *logsumexp_error;
  float scale;
  bool causal;     // Query i sees no key past i + keys - queries: the queries are the last positions.
  int64_t window;  // 0 for none. Only with `causal`: a query sees so many keys at most, its own position included.
  // Both NULL, or [batch, queries]: query i sees only keys from key_starts[b, i] to key_ends[b, i] - 1. Neither falls
  // as i rises, and both lie in [0, keys]. They express packed documents, padding, and a KV cache whose length only the
  // device knows.
  const int32_t *key_starts, *key_ends;
  // May be NULL. [batch, heads, queries, keys] by mask_strides. One that only hides keys has strides of 0 for the heads
  // and the queries.
  const void *mask;
  moe_dtype mask_dtype;  // bool (true: may see), or float32 (added to the score).
  int64_t mask_strides[4];
  const float *sinks;  // May be NULL. [heads]: one more score in each softmax, unscaled, whose value is zeros.
  moe_dropout_mask dropout;
} moe_attention_args;

// head_dim and value_dim are at most MOE_MAX_BACKWARD_HEAD_DIM.
typedef struct {
  moe_attention_args forward;  // With `out` as the forward kernel left it.
  moe_heads grad_out, grad_q, grad_k, grad_v;
  // May be NULL. [batch, heads, queries]: each query's grad_out . out, times exp(-logsumexp_error). The sinks' gradient
  // follows from it.
  float *deltas;
} moe_attention_backward_args;
