#include "moe/routing.h"
#include "ops/internal.h"

static void destroy_gate(void *object) {
  moe_gate *gate = object;
  moe_release(gate->weight);
  moe_release(gate->bias);
  moe_release(gate->load);
}

moe_gate *moe_gate_new(moe_tensor *weight, moe_tensor *bias) {
  if (!MOE_CHECK(weight->shape.ndim == 2, "the weight must have shape [experts, d_model], not %s",
                 moe_shape_text(weight->shape)))
    return NULL;
  moe_tensor *load = moe_zeros(MOE_SHAPE(weight->shape.size[0]), MOE_INT64, weight->device);
  moe_gate *gate = moe_object_new(sizeof *gate, destroy_gate);
  if (!gate) return NULL;
  gate->weight = moe_retain(weight);
  gate->bias = moe_retain(bias);
  gate->load = moe_retain(load);
  return gate;
}

moe_tensor *moe_gate_logits(const moe_gate *gate, moe_tensor *x) {
  if (moe_failed() || !moe_check_dtype(gate->weight, MOE_FLOAT32, "a gate's weight")) return NULL;
  return moe_linear_mixed(x, gate->weight, gate->bias);
}

bool moe_gate_count(moe_gate *gate, const moe_plan *plan) {
  return MOE_CHECK(plan->experts == moe_count(gate->load), "the plan is for %lld experts, but the gate has %lld",
                   (long long)plan->experts, (long long)moe_count(gate->load)) &&
         moe_update(MOE_MAP_ADD, gate->load, plan->demand);
}
