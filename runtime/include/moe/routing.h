// The three parts of a mixture of experts: a gate gives logits, a policy turns them into a plan, and the experts follow
// it. The policy is the caller's; no policy is known here.
#pragma once
#include "moe/expert_kernels.h"
#include "moe/ops.h"
#include "moe/tensor.h"

// ---- Logits

// Raises a fault if one is not finite. A GPU's fault is reported later, and then names the policies that have run.
bool moe_check_logits(moe_tensor *logits, const char *policy);

// Each token's k likeliest experts and their float32 probabilities, which with `normalize` add up to 1. With a
// `policy`, it also does the work of moe_check_logits.
moe_selection moe_softmax_topk(moe_tensor *logits, int64_t k, bool normalize, const char *policy);

// The factors [experts] that even out the columns of weights [tokens, experts]. See moe_sinkhorn_args.
moe_tensor *moe_sinkhorn(moe_tensor *weights, moe_tensor *row_count, float tolerance, int max_rounds);

// ---- Plan

// Routes come as a table [tokens, k], or with `token_ids` as a flat list [routes].
typedef struct {
  int64_t tokens, experts;
  moe_tensor *chosen;     // Expert ids; -1 is no route.
  moe_tensor *weights;    // The same shape.
  moe_tensor *token_ids;  // The same shape, or NULL.
  int64_t capacity;       // MOE_DROPLESS, or the most routes that an expert keeps.
  bool by_choice;         // Whether all first choices queue before all second ones. Otherwise: as listed.
  moe_tensor *priority;   // [tokens] or one for each route, or NULL. A full expert keeps the highest.
  // 0, or a bound on the routes that are kept, by which a GPU then sizes its memory. Passing it raises a fault.
  int64_t max_routes;
} moe_plan_request;

enum { MOE_DROPLESS = -1 };

// It never changes once made. Read its fields freely.
typedef struct {
  moe_object object;
  int64_t tokens, experts, capacity;
  int64_t max_rows;  // What the host knows: no more routes than this have been kept. On a CPU it is exact.
  bool by_choice;
  bool is_bounded;                                    // Whether max_rows rests on the request's max_routes.
  moe_tensor *kept, *slots;                           // int64, shaped like the routes; -1 where a route was dropped.
  moe_tensor *weights;                                // float32, as the policy gave them: see moe_plan_weights.
  moe_tensor *demand, *counts;                        // int64 [experts]: routes before and after dropping.
  moe_tensor *offsets, *row_of_route, *route_of_row;  // See moe_plan_args.
  moe_tensor *token_of_route, *token_offsets, *token_routes;  // See moe_routes. NULL for a table.
} moe_plan;

moe_plan *moe_plan_new(moe_plan_request request);

// Without the routes where `mask` is true. The room that they leave goes to no other route, and slots close up.
moe_plan *moe_plan_drop(const moe_plan *plan, moe_tensor *mask);
moe_plan *moe_plan_with_weights(const moe_plan *plan, moe_tensor *weights);

// The same routes among more experts.
moe_plan *moe_plan_widen(const moe_plan *plan, int64_t experts);

// The same plan with an exact `max_rows`, which saves memory where most entries are no route. It waits for the device.
moe_plan *moe_plan_measure(const moe_plan *plan);

// The same without a wait, for a caller who knows that at most `rows` routes are kept. More raise a fault.
moe_plan *moe_plan_bound(const moe_plan *plan, int64_t rows);

moe_tensor *moe_plan_weights(const moe_plan *plan);   // 0 where a route was dropped.
moe_tensor *moe_plan_capacity(const moe_plan *plan);  // For a dropless plan, the largest demand.

// ---- Gate

typedef struct {
  moe_object object;
  moe_tensor *weight, *bias;  // [experts, d_model], and [experts] or NULL.
  moe_tensor *load;           // int64 [experts]
} moe_gate;

moe_gate *moe_gate_new(moe_tensor *weight, moe_tensor *bias);

// Float32 logits [..., experts], computed in float32 whatever the type of x [..., d_model].
moe_tensor *moe_gate_logits(const moe_gate *gate, moe_tensor *x);

// Adds a plan's demand to the load.
bool moe_gate_count(moe_gate *gate, const moe_plan *plan);

// ---- Experts

typedef enum {
  MOE_W_GATE,
  MOE_B_GATE,
  MOE_W_UP,
  MOE_B_UP,
  MOE_W_DOWN,
  MOE_B_DOWN,
  MOE_EXPERT_TENSORS
} moe_expert_tensor;

// An expert gives w_down h + b_down. With u = w_up x + b_up, h is activation(u), or with a gate matrix
// activation(w_gate x + b_gate) * u. Under `halves` the activation's input is twice as wide, and it gives the first
// half times the activation of the second: SwiGLU.
typedef struct {
  moe_activation activation;
  bool halves;
  double hidden_dropout, output_dropout;
  moe_clamping clamping;  // Only with a gate matrix, and without `halves`.
} moe_experts_settings;

typedef struct {
  moe_object object;
  moe_tensor *tensors[MOE_EXPERT_TENSORS];  // Matrices [experts, out, in] and biases [experts, out].
  moe_experts_settings settings;
} moe_experts;

// The gate matrix and any bias may be NULL.
moe_experts *moe_experts_new(moe_tensor *const tensors[MOE_EXPERT_TENSORS], moe_experts_settings settings);

typedef struct {
  bool training;  // Whether dropout acts.
  // Where the experts' hidden units are split between ranks that add their results, one adds b_down and all drop the
  // same outputs.
  bool without_b_down;
  moe_tensor *output_key;  // NULL draws one.
  moe_tensor *deferred;    // NULL, or from moe_experts_defer. It serves one call.
} moe_experts_call;

// Marks the place on the tape where a later call makes the gradient of w_down, which nothing else waits for. The call's
// other gradients so come sooner, and can be sent meanwhile. NULL if w_down needs none.
moe_tensor *moe_experts_defer(const moe_experts *experts);

// For each token of x [..., d_model], the weighted sum of its experts' outputs.
moe_tensor *moe_experts_apply(const moe_experts *experts, moe_tensor *x, const moe_plan *plan, moe_experts_call how);

// ---- The experts' steps one by one. Rows are [plan->max_rows, width]: the kept routes in expert order, and then
// zeros.

moe_tensor *moe_dispatch(moe_tensor *x, const moe_plan *plan);    // x is [..., width], with the plan's tokens.
moe_tensor *moe_combine(moe_tensor *rows, const moe_plan *plan);  // [tokens, width]: the weighted sums.

// weight is [experts, outputs, inputs], and bias is [experts, outputs] or NULL.
moe_tensor *moe_grouped_linear(moe_tensor *rows, moe_tensor *weight, moe_tensor *bias, const moe_plan *plan);

// Returns the old setting. moe_device_settings has the others.
moe_expert_gemm moe_set_expert_gemm(moe_device *device, moe_expert_gemm gemm);
