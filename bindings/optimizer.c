// The optimizers' step. Their state lives in Lua, as plain tensors.
#include "binding.h"

static moe_optimized read_state(lua_State *L, int index) {
  return (moe_optimized){
      .parameter = arg_tensor(L, field(L, index, "parameter")),
      .master = opt_tensor(L, field(L, index, "master")),
      .first = opt_tensor(L, field(L, index, "exp_avg")),
      .second = opt_tensor(L, field(L, index, "exp_avg_sq")),
      .bounds = opt_tensor(L, field(L, index, "bounds")),
  };
}

static moe_parameter_group read_group(lua_State *L, int index) {
  static const char *const rules[] = {"SGD", "AdamW", "Adagrad", NULL};
  int list = field(L, index, "states"), count = arg_length(L, list);
  moe_optimized *members = moe_temporary((size_t)count, sizeof *members);
  for (int i = 0; members && i < count; i++, lua_settop(L, list)) members[i] = read_state(L, item(L, list, i + 1));
  return (moe_parameter_group){
      .members = members,
      .count = count,
      .settings =
          {
              .rule = (moe_update_rule)arg_choice(L, field(L, index, "rule"), rules),
              .beta1 = arg_number(L, field(L, index, "beta1")),
              .beta2 = arg_number(L, field(L, index, "beta2")),
              .eps = (float)arg_number(L, field(L, index, "eps")),
              .decay = (float)arg_number(L, field(L, index, "decay")),
              .nesterov = opt_flag(L, field(L, index, "nesterov"), false),
          },
      .rowwise = opt_flag(L, field(L, index, "rowwise"), false),
      .is_updated_by_caller = opt_flag(L, field(L, index, "in_lua"), false),
      .missed = arg_integer(L, field(L, index, "steps_without_grad")),
      .lr = arg_tensor(L, field(L, index, "lr")),
  };
}

// (groups, step, skipped, max_norm, tolerate_nonfinite) -> norm, scale
static int step(lua_State *L) {
  lua_settop(L, 5);
  int count = arg_length(L, 1);
  moe_parameter_group *groups = moe_temporary((size_t)count, sizeof *groups);
  for (int i = 0; groups && i < count; i++, lua_settop(L, 5)) groups[i] = read_group(L, item(L, 1, i + 1));
  moe_step_result result = moe_optimizer_step((moe_step_request){
      .groups = groups,
      .group_count = count,
      .step = arg_tensor(L, 2),
      .skipped = arg_tensor(L, 3),
      .max_norm = (float)arg_number(L, 4),
      .tolerate_nonfinite = opt_flag(L, 5, false),
  });
  return push_pair(L, result.norm, result.scale);
}

static int grad_norm(lua_State *L) {
  int count;
  moe_tensor **leaves = arg_tensors(L, 1, &count);
  return push_tensor(L, moe_grad_norm(leaves, count));
}

static int scale_grad(lua_State *L) {
  moe_scale_grad(arg_tensor(L, 1), arg_operand(L, 2));
  return 0;
}

// { parameter, bounds }
static moe_sharded_leaf read_sharded(lua_State *L, int index) {
  return (moe_sharded_leaf){arg_tensor(L, field(L, index, "parameter")), arg_tensor(L, field(L, index, "bounds"))};
}

static int own_shard(lua_State *L) { return push_tensor(L, moe_own_shard(read_sharded(L, 1))); }

// (list, bucket_bytes, after_step)
static int gather_shards(lua_State *L) {
  lua_settop(L, 3);
  int count = arg_length(L, 1);
  moe_sharded_leaf *leaves = moe_temporary((size_t)count, sizeof *leaves);
  for (int i = 0; leaves && i < count; i++, lua_settop(L, 3)) leaves[i] = read_sharded(L, item(L, 1, i + 1));
  moe_gather_shards((moe_gather_request){leaves, count, (size_t)arg_integer(L, 2), opt_flag(L, 3, false)});
  return 0;
}

static int unshard_grad(lua_State *L) {
  lua_pushboolean(L, moe_unshard_grad(arg_weight(L, 1)));
  return 1;
}

void open_optimizer(lua_State *L) {
  static const binding functions[] = {
      {"step", step, 0},
      {"grad_norm", grad_norm, 0},
      {"scale_grad", scale_grad, 0},
      {"own_shard", own_shard, 0},
      {"gather_shards", gather_shards, 0},
      {"unshard_grad", unshard_grad, 0},
      {0},
  };
  set_bindings(L, functions);
}
