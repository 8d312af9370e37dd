#include <math.h>

#include "core/capture.h"
#include "moe/optimizer.h"
#include "ops/internal.h"
#include "optim/rowwise.h"

static moe_update_item gradient_item(moe_tensor *leaf) {
  if (!moe_merge_grad_rows(leaf)) return (moe_update_item){0};
  return (moe_update_item){.count = moe_count(leaf->grad), .grad = moe_data(leaf->grad)};
}

static moe_tensor *sum_squares(const moe_update_item *items, int64_t count, moe_device *device) {
  moe_tensor *sum = moe_empty(MOE_SCALAR_SHAPE, MOE_FLOAT32, device);
  moe_sum_squares_args args = {items, count, moe_data(sum)};
  return MOE_LAUNCH(device, sum_squares, args) ? sum : NULL;
}

// Of the replicas that hold a whole gradient, the first one speaks for all.
static bool counts_here(const moe_tensor *leaf) {
  return moe_grad_bounds(leaf) || (moe_replicas(leaf) && moe_replicas(leaf)->rank == 0);
}

static moe_tensor *over_all_ranks(moe_tensor *sum) {
  moe_group *world = moe_world();
  return world && world->size > 1 ? moe_all_reduce(world, sum, MOE_REDUCE_SUM, "the gradients' norm") : sum;
}

// A fault is known only on its device. A trial decision there turns it into a NaN, which then stops every rank.
static moe_tensor *poisoned_by_fault(moe_tensor *sum) {
  if (moe_failed() || sum->device->backend->is_host || moe_world()->size == 1) return sum;
  moe_tensor *scale = moe_empty_like(sum);
  int64_t *counters = moe_data(moe_zeros(MOE_SHAPE(2), MOE_INT64, sum->device));
  if (moe_failed()) return NULL;
  moe_begin_step_args trial = {moe_data(sum),   INFINITY, MOE_FAULT_NONE, moe_data(moe_empty_like(sum)),
                               moe_data(scale), counters, counters + 1};
  (void)MOE_LAUNCH(sum->device, begin_step, trial);
  return moe_where(moe_binary(MOE_MAP_LT, scale, moe_number(0)), moe_number(NAN), sum);
}

moe_tensor *moe_grad_norm(moe_tensor *const *leaves, int count) {
  if (!MOE_CHECK(count > 0, "there are no parameters") || !moe_check_same_working_device(leaves, count)) return NULL;
  moe_update_item *items = moe_temporary((size_t)count, sizeof *items);
  int listed = 0;
  for (int i = 0; items && i < count; i++)
    if (leaves[i]->grad && counts_here(leaves[i])) items[listed++] = gradient_item(leaves[i]);
  return moe_unary(MOE_MAP_SQRT, over_all_ranks(sum_squares(items, listed, moe_working_device(leaves[0]))));
}

bool moe_scale_grad(moe_tensor *leaf, moe_tensor *factor) {
  return !moe_failed() && (!leaf->grad || moe_update(MOE_MAP_MUL, leaf->grad, factor));
}

static bool check_state(moe_tensor *state, moe_shape shape, moe_dtype dtype, const moe_device *device) {
  return MOE_CHECK(!state || (moe_same_shape(state->shape, shape) && state->dtype == dtype &&
                              moe_working_device(state) == device && moe_is_contiguous(state)),
                   "the optimizer's state no longer matches its parameters; move a model before making its optimizer");
}

static_assert(MOE_FLOAT_DTYPES == 2, "the kernels round a master copy to bfloat16");

static bool check_parameter(moe_optimized m, const moe_parameter_group *group, const moe_device *device) {
  moe_shape shape = m.parameter->shape;
  moe_update_rule rule = group->settings.rule;
  return MOE_CHECK(!group->rowwise || (shape.ndim == 2 && m.second), "only a matrix with its sums can be row-wise") &&
         MOE_CHECK((m.first || rule != MOE_ADAMW) && (m.second || rule == MOE_SGD), "a moment is missing") &&
         check_state(m.master, shape, MOE_FLOAT32, device) && check_state(m.first, shape, MOE_FLOAT32, device) &&
         check_state(m.second, group->rowwise ? moe_shape_with(shape, 1, 1) : shape, MOE_FLOAT32, device) &&
         check_state(m.parameter, shape, m.master ? MOE_BFLOAT16 : MOE_FLOAT32, device);
}

static moe_update_item update_item(moe_update_target target) {
  if (moe_failed()) return (moe_update_item){0};
  moe_optimized m = target.tensors;
  moe_update_item item = gradient_item(target.leaf);
  item.rows = moe_data(target.rows);
  item.width = target.rows ? moe_last_size(m.parameter) : 1;
  item.master = moe_data(m.master ? m.master : m.parameter);
  item.rounded = m.master ? moe_data(m.parameter) : NULL;
  item.exp_avg = moe_data(m.first);
  item.exp_avg_sq = moe_data(m.second);
  return item;
}

// The parameters that have a gradient.
typedef struct {
  moe_update_item *items;  // Group g's are items[starts[g]] to items[starts[g + 1] - 1].
  int64_t *starts;
  moe_update_item *counted;  // Those that this rank adds to the norm.
  int64_t counted_count;
  moe_update_target *targets;  // One for each item.
} item_list;

static item_list list_items(moe_step_request request) {
  size_t room = 0;
  for (int g = 0; g < request.group_count; g++) room += (size_t)request.groups[g].count;
  item_list list = {moe_temporary(room, sizeof *list.items),
                    moe_temporary((size_t)request.group_count + 1, sizeof *list.starts),
                    moe_temporary(room, sizeof *list.counted), 0, moe_temporary(room, sizeof *list.targets)};
  for (int g = 0; g < request.group_count; g++) {
    const moe_parameter_group *group = &request.groups[g];
    if (!check_state(group->lr, MOE_SCALAR_SHAPE, MOE_FLOAT32, request.step->device)) break;
    list.starts[g + 1] = list.starts[g];
    for (const moe_optimized *m = group->members; m < group->members + group->count; m++) {
      if (m->parameter->grad_state) m->parameter->grad_state->assigned_scale = 0;
      if (m->parameter->grad && group->is_updated_by_caller) {
        if (counts_here(m->parameter)) list.counted[list.counted_count++] = gradient_item(m->parameter);
        continue;
      }
      if (!m->parameter->grad) continue;
      moe_optimized own = *m;
      if (m->bounds) own.parameter = moe_own_shard((moe_sharded_leaf){m->parameter, m->bounds});
      if (moe_failed() || !check_parameter(own, group, request.step->device)) continue;
      if (!m->bounds || moe_count(own.parameter) > 0) {
        int64_t i = list.starts[g + 1]++;
        list.targets[i] = moe_begin_update(own);
        list.items[i] = update_item(list.targets[i]);
      }
      if (counts_here(m->parameter)) list.counted[list.counted_count++] = gradient_item(m->parameter);
    }
  }
  return list;
}

// Returns the new sums of the items that are row-wise.
static moe_tensor **divide_rowwise(moe_step_request request, item_list list, moe_tensor *scale) {
  int64_t count = list.starts[request.group_count];
  moe_tensor **sums = moe_temporary((size_t)count, sizeof(moe_tensor *));
  for (int g = 0; sums && g < request.group_count; g++)
    for (int64_t i = list.starts[g]; request.groups[g].rowwise && i < list.starts[g + 1]; i++)
      sums[i] = moe_rowwise_squares(list.targets[i]);
  moe_join_rowwise_squares(list.targets, sums, count);
  for (int g = 0; sums && g < request.group_count && !moe_failed(); g++)
    for (int64_t i = list.starts[g]; request.groups[g].rowwise && i < list.starts[g + 1]; i++) {
      sums[i] = moe_rowwise_sums(list.targets[i], sums[i], scale);
      list.items[i].grad = moe_data(moe_rowwise_gradient(list.targets[i], sums[i], request.groups[g].settings.eps));
      list.items[i].exp_avg_sq = NULL;
    }
  return sums;
}

static moe_tensor *steps_taken(moe_tensor *step, int64_t missed) {
  return missed ? moe_binary(MOE_MAP_MAXIMUM, moe_sub(step, moe_integer(missed)), moe_number(1)) : step;
}

// All memory is taken before anything changes.
static bool update(moe_step_request request, item_list list, moe_tensor *scale) {
  moe_tensor **sums = divide_rowwise(request, list, scale);
  moe_update_group *groups = moe_temporary((size_t)request.group_count, sizeof *groups);
  for (int g = 0; groups && g < request.group_count; g++)
    groups[g] = (moe_update_group){
        .items = list.items + list.starts[g],
        .item_count = list.starts[g + 1] - list.starts[g],
        .settings = request.groups[g].settings,
        .lr = moe_data(request.groups[g].lr),
        .scale = moe_data(scale),
        .step = moe_data(steps_taken(request.step, request.groups[g].missed)),
    };
  moe_update_args args = {groups, request.group_count};
  if (!MOE_LAUNCH(scale->device, update, args)) return false;
  for (int64_t i = 0; sums && i < list.starts[request.group_count]; i++)
    if (sums[i]) moe_store_rowwise_sums(list.targets[i], sums[i]);
  return !moe_failed();
}

// After a failure, when only the back end itself still answers.
static void take_back_count(moe_device *device, moe_begin_step_args decision) {
  float scale;
  int64_t count;
  if (device->backend->download(&device->stream, &scale, decision.scale, sizeof scale)) return;
  int64_t *counter = scale < 0 ? decision.skipped : decision.step;
  if (device->backend->download(&device->stream, &count, counter, sizeof count)) return;
  count--;
  device->backend->upload(&device->stream, counter, &count, sizeof count);
}

moe_step_result moe_optimizer_step(moe_step_request request) {
  if (moe_failed()) return (moe_step_result){0};
  moe_device *device = request.step->device;
  moe_check_fault(device);
  check_state(request.step, MOE_SCALAR_SHAPE, MOE_INT64, device);
  check_state(request.skipped, MOE_SCALAR_SHAPE, MOE_INT64, device);
  moe_gather_stacked_rows(request.groups, request.group_count);
  item_list list = list_items(request);
  if (moe_failed()) return (moe_step_result){0};

  moe_tensor *norm = moe_empty(MOE_SCALAR_SHAPE, MOE_FLOAT32, device), *scale = moe_empty_like(norm);
  moe_begin_step_args decision = {
      .sum_squares = moe_data(over_all_ranks(poisoned_by_fault(sum_squares(list.counted, list.counted_count, device)))),
      .max_norm = request.max_norm,
      .fault = request.tolerate_nonfinite ? MOE_FAULT_NONE : MOE_FAULT_GRADIENT,
      .norm = moe_data(norm),
      .scale = moe_data(scale),
      .step = moe_data(request.step),
      .skipped = moe_data(request.skipped),
  };
  if (!MOE_LAUNCH(device, begin_step, decision)) return (moe_step_result){0};
  if (update(request, list, scale)) return (moe_step_result){norm, scale};
  if (!moe_running_capture) take_back_count(device, decision);
  return (moe_step_result){0};
}
