// Experts, fused and step by step.
#include "binding.h"

static int new_experts(lua_State *L) {
  static const char *const names[MOE_EXPERT_TENSORS] = {"w_gate", "b_gate", "w_up", "b_up", "w_down", "b_down"};
  static const char *const choices[] = {"identity", "relu",      "gelu",           "silu", "swiglu",
                                        "relu2",    "gelu_tanh", "clamped_swiglu", NULL};
  static const moe_experts_settings meanings[] = {
      {.activation = MOE_IDENTITY},
      {.activation = MOE_RELU},
      {.activation = MOE_GELU},
      {.activation = MOE_SILU},
      {.activation = MOE_SILU, .halves = true},
      {.activation = MOE_RELU2},
      {.activation = MOE_GELU_TANH},
      {.activation = MOE_SILU, .clamping = {1, 1}},
  };
  static_assert(sizeof choices / sizeof *choices == sizeof meanings / sizeof *meanings + 1, "one for each choice");
  moe_tensor *tensors[MOE_EXPERT_TENSORS];
  for (int i = 0; i < MOE_EXPERT_TENSORS; i++) {
    int index = field(L, 1, names[i]);
    tensors[i] = names[i][0] == 'w' && !lua_isnil(L, index) ? arg_weight(L, index) : opt_tensor(L, index);
  }
  moe_experts_settings settings = meanings[arg_choice(L, field(L, 1, "activation"), choices)];
  if (settings.clamping.limit > 0)
    settings.clamping = (moe_clamping){(float)arg_number(L, field(L, 1, "swiglu_limit")),
                                       (float)arg_number(L, field(L, 1, "swiglu_alpha"))};
  settings.hidden_dropout = arg_number(L, field(L, 1, "dropout"));
  settings.output_dropout = arg_number(L, field(L, 1, "output_dropout"));
  return push_object(L, EXPERTS, moe_experts_new(tensors, settings));
}

// (experts, x, plan, training, without_b_down?, output_key?, deferred?)
static int apply(lua_State *L) {
  const moe_experts *experts = arg_object(L, 1, EXPERTS);
  moe_tensor *x = arg_tensor(L, 2);
  moe_experts_call how = {opt_flag(L, 4, true), opt_flag(L, 5, false), opt_tensor(L, 6), opt_tensor(L, 7)};
  return push_tensor(L, moe_experts_apply(experts, x, arg_object(L, 3, PLAN), how));
}

static int defer(lua_State *L) { return push_tensor(L, moe_experts_defer(arg_object(L, 1, EXPERTS))); }

static int dispatch(lua_State *L) { return push_tensor(L, moe_dispatch(arg_tensor(L, 1), arg_object(L, 2, PLAN))); }
static int combine(lua_State *L) { return push_tensor(L, moe_combine(arg_tensor(L, 1), arg_object(L, 2, PLAN))); }

// (rows, weight, plan, bias?)
static int grouped_linear(lua_State *L) {
  return push_tensor(L,
                     moe_grouped_linear(arg_tensor(L, 1), arg_weight(L, 2), opt_tensor(L, 4), arg_object(L, 3, PLAN)));
}

void open_experts(lua_State *L) {
  static const binding methods[] = {{0}};
  static const binding functions[] = {
      {"new_experts", new_experts, 0},
      {"experts", apply, 0},
      {"defer_gradient", defer, 0},
      {"dispatch", dispatch, 0},
      {"combine", combine, 0},
      {"grouped_linear", grouped_linear, 0},
      {0},
  };
  define_type(L, EXPERTS, "Experts", methods);
  set_bindings(L, functions);
}
