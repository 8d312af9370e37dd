// What the routing kernels compute. The rules at the top of kernels.h hold here too.
//
// A route is one choice of an expert by a token; a row is a route that was kept, in expert order.
#pragma once
#include "moe/kernels.h"

// Raises `fault` if a value is NaN or infinite.
typedef struct {
  int64_t count;
  const float *values;
  moe_fault_kind fault;
} moe_check_finite_args;

// chosen = the places of each row's `keep` largest logits, as moe_sort_args ranks them, and weights = the row's softmax
// at those places; with `normalize`, the softmax of the chosen logits alone. 1 <= keep <= size < 2^31.
typedef struct {
  int64_t rows, size, keep;
  bool normalize;
  const float *logits;   // [rows, size]
  moe_fault_kind fault;  // Raised by the forward kernel if a logit is NaN or infinite.
  int64_t *chosen;       // [rows, keep]; written forward, read backward.
  float *weights;        // The same.
} moe_softmax_topk_args;

typedef struct {
  moe_softmax_topk_args forward;  // With `normalize`, without `logits`.
  const float *grad_weights;
  float *grad_logits;
} moe_softmax_topk_backward_args;

// From b = 1, repeats these two steps until a round changes b by `tolerance` or less on average:
//   a[s] = 1 / (max(*row_count, 1) * (eps + the sum over e of b[e] * weights[s, e]))
//   b[e] = 1 / (columns * (eps + the sum over s of a[s] * weights[s, e]))
typedef struct {
  int64_t rows, columns;   // columns >= 1
  const float *weights;    // [rows, columns]
  const float *row_count;  // The rows that are not all zeros.
  float tolerance;
  int max_rounds;
  float *column_factors;  // b
} moe_sinkhorn_args;

#define MOE_SINKHORN_EPS 1e-8f

// A stable sort of the routes by expert, in which each expert keeps the first `capacity` of its queue.
// Place p of the queue holds route queue[p]; without `queue`, route p % (routes / columns) * columns +
// p / (routes / columns), which is p itself for one column. Expert -1 is no route, and any other bad id is treated
// the same but raises MOE_FAULT_EXPERT. routes < 2^31 and 1 <= experts <= MOE_MAX_EXPERTS.
typedef struct {
  int64_t routes, experts, capacity, columns;
  const int64_t *chosen;  // [routes]
  const int64_t *queue;   // [routes], or NULL.
  int64_t *kept;          // [routes]: the expert, or -1.
  int64_t *slots;         // [routes]: the number of kept routes ahead in the expert's queue, or -1.
  int64_t *demand;        // [experts]: routes before dropping.
  int64_t *counts;        // [experts]: routes kept.
  int32_t *offsets;       // [experts + 1]: expert e has rows offsets[e] to offsets[e + 1] - 1.
  int32_t *row_of_route;  // [routes]: -1 if dropped.
  int32_t *route_of_row;  // [routes]: only the first offsets[experts] are written.
} moe_plan_args;

enum { MOE_MAX_EXPERTS = 65536 };

// A finished plan. With `token_of_route` NULL, token t has routes t * top_k to t * top_k + top_k - 1. Otherwise it
// has routes token_routes[token_offsets[t]] to token_routes[token_offsets[t + 1] - 1].
typedef struct {
  int64_t tokens, experts, routes, top_k;
  int64_t max_rows;  // The host's bound on offsets[experts].
  int64_t capacity;  // Its bound on one expert's rows: `routes` if there is no other.
  const int32_t *offsets, *row_of_route, *route_of_row;
  const int32_t *token_of_route, *token_offsets, *token_routes;
  const float *weights;  // [routes]; a dropped route's may hold anything.
} moe_routes;
