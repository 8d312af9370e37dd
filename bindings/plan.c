// Plan, and what leads up to one.
#include "binding.h"

static int new_plan(lua_State *L) {
  int capacity = field(L, 1, "capacity"), max_routes = field(L, 1, "max_routes");
  moe_plan_request request = {
      .tokens = arg_integer(L, field(L, 1, "num_tokens")),
      .experts = arg_integer(L, field(L, 1, "num_experts")),
      .chosen = arg_tensor(L, field(L, 1, "experts")),
      .weights = arg_tensor(L, field(L, 1, "weights")),
      .token_ids = opt_tensor(L, field(L, 1, "tokens")),
      .capacity = lua_isnil(L, capacity) ? MOE_DROPLESS : arg_integer(L, capacity),
      .by_choice = opt_flag(L, field(L, 1, "by_choice"), false),
      .priority = opt_tensor(L, field(L, 1, "priority")),
      .max_routes = lua_isnil(L, max_routes) ? 0 : arg_integer(L, max_routes),
  };
  return push_object(L, PLAN, moe_plan_new(request));
}

static int check_logits(lua_State *L) {
  moe_check_logits(arg_tensor(L, 1), arg_string(L, 2));
  return 0;
}

// (logits, k, normalize, policy?) -> weights, experts
static int softmax_topk(lua_State *L) {
  const char *policy = lua_isnoneornil(L, 4) ? NULL : arg_string(L, 4);
  moe_selection best = moe_softmax_topk(arg_tensor(L, 1), arg_integer(L, 2), opt_flag(L, 3, false), policy);
  return push_pair(L, best.values, best.indices);
}

static int sinkhorn(lua_State *L) {
  return push_tensor(L,
                     moe_sinkhorn(arg_tensor(L, 1), arg_tensor(L, 2), (float)arg_number(L, 3), (int)arg_integer(L, 4)));
}

static moe_plan *self(lua_State *L) { return arg_object(L, 1, PLAN); }

static int drop(lua_State *L) { return push_object(L, PLAN, moe_plan_drop(self(L), arg_tensor(L, 2))); }
static int with_weights(lua_State *L) { return push_object(L, PLAN, moe_plan_with_weights(self(L), arg_tensor(L, 2))); }
static int widen(lua_State *L) { return push_object(L, PLAN, moe_plan_widen(self(L), arg_integer(L, 2))); }
static int measure(lua_State *L) { return push_object(L, PLAN, moe_plan_measure(self(L))); }
static int bound(lua_State *L) { return push_object(L, PLAN, moe_plan_bound(self(L), arg_integer(L, 2))); }

enum { KEPT, SLOTS, DEMAND, COUNTS, WEIGHTS, CAPACITY, TOKENS, NUM_TOKENS, NUM_EXPERTS, NUM_ROWS, LIMIT };

// Copies, since a plan never changes.
static int part(lua_State *L) {
  const moe_plan *plan = self(L);
  if (!plan) return 0;
  switch (call_variant()) {
    case KEPT: return push_tensor(L, moe_clone(plan->kept));
    case SLOTS: return push_tensor(L, moe_clone(plan->slots));
    case DEMAND: return push_tensor(L, moe_clone(plan->demand));
    case COUNTS: return push_tensor(L, moe_clone(plan->counts));
    case WEIGHTS: return push_tensor(L, moe_plan_weights(plan));
    case CAPACITY: return push_tensor(L, moe_plan_capacity(plan));
    case TOKENS: return push_tensor(L, plan->token_of_route ? moe_to_dtype(plan->token_of_route, MOE_INT64) : NULL);
    case NUM_ROWS: lua_pushnumber(L, (double)plan->max_rows); return 1;
    case LIMIT: lua_pushnumber(L, (double)plan->capacity); return plan->capacity != MOE_DROPLESS;
    default: lua_pushnumber(L, (double)(call_variant() == NUM_TOKENS ? plan->tokens : plan->experts)); return 1;
  }
}

void open_plan(lua_State *L) {
  static const binding parts[] = {
      {"experts", part, KEPT},
      {"slots", part, SLOTS},
      {"demand", part, DEMAND},
      {"counts", part, COUNTS},
      {"weights", part, WEIGHTS},
      {"capacity", part, CAPACITY},
      {"tokens", part, TOKENS},
      {"num_tokens", part, NUM_TOKENS},
      {"num_experts", part, NUM_EXPERTS},
      {"num_rows", part, NUM_ROWS},
      {0},
  };
  static const binding functions[] = {{"plan", new_plan, 0},
                                      {"drop", drop, 0},
                                      {"with_weights", with_weights, 0},
                                      {"widen", widen, 0},
                                      {"measure", measure, 0},
                                      {"bound", bound, 0},
                                      {"capacity_limit", part, LIMIT},
                                      {"check_logits", check_logits, 0},
                                      {"softmax_topk", softmax_topk, 0},
                                      {"sinkhorn", sinkhorn, 0},
                                      {0}};
  define_type(L, PLAN, "Plan", parts);
  set_bindings(L, functions);
}
