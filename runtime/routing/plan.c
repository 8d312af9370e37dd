// Plans: from the choices of any policy to routes sorted by expert, without a wait for the device.
#include "moe/routing.h"
#include "ops/internal.h"

static void each_tensor(moe_plan *plan, void (*act)(void *tensor)) {
  moe_tensor *tensors[] = {plan->kept,         plan->slots,          plan->weights,      plan->demand,
                           plan->counts,       plan->offsets,        plan->row_of_route, plan->route_of_row,
                           plan->token_routes, plan->token_of_route, plan->token_offsets};
  for (size_t i = 0; i < sizeof tensors / sizeof(moe_tensor *); i++) act(tensors[i]);
}

static void retain(void *tensor) { moe_retain(tensor); }
static void destroy_plan(void *plan) { each_tensor(plan, moe_release); }

// Plans are put together on the stack, from tensors that the scope owns.
static moe_plan *finish(moe_plan fields) {
  if (!moe_failed() && fields.offsets->device->backend->is_host && !fields.offsets->device->captured_launches)
    fields.max_rows = ((const int32_t *)moe_data(fields.offsets))[fields.experts];
  moe_plan *plan = moe_object_new(sizeof *plan, destroy_plan);
  if (!plan) return NULL;
  fields.object = plan->object;
  *plan = fields;
  each_tensor(plan, retain);
  return plan;
}

static void sort_routes(moe_plan *plan, moe_tensor *chosen, int64_t capacity, moe_tensor *queue) {
  if (!chosen) return;
  moe_device *device = chosen->device;
  int64_t routes = moe_count(chosen);
  plan->kept = moe_empty(chosen->shape, MOE_INT64, device);
  plan->slots = moe_empty_like(plan->kept);
  plan->demand = moe_empty(MOE_SHAPE(plan->experts), MOE_INT64, device);
  plan->counts = moe_empty_like(plan->demand);
  plan->offsets = moe_empty(MOE_SHAPE(plan->experts + 1), MOE_INT32, device);
  plan->row_of_route = moe_empty(MOE_SHAPE(routes), MOE_INT32, device);
  plan->route_of_row = moe_empty_like(plan->row_of_route);
  moe_plan_args args = {
      .routes = routes,
      .experts = plan->experts,
      .capacity = capacity == MOE_DROPLESS || capacity > routes ? routes : capacity,
      .columns = plan->by_choice && routes > 0 ? moe_last_size(chosen) : 1,
      .chosen = moe_data(moe_plain(chosen, MOE_INT64)),
      .queue = moe_data(queue),
      .kept = moe_data(plan->kept),
      .slots = moe_data(plan->slots),
      .demand = moe_data(plan->demand),
      .counts = moe_data(plan->counts),
      .offsets = moe_data(plan->offsets),
      .row_of_route = moe_data(plan->row_of_route),
      .route_of_row = moe_data(plan->route_of_row),
  };
  (void)MOE_LAUNCH(device, plan, args);
}

// Cuts off the rows past max_rows, so that no kernel writes outside its matrices before a GPU has reported them.
static void cut_rows(moe_plan *plan) {
  moe_tensor *bound = moe_integer(plan->max_rows);
  plan->offsets = moe_binary(MOE_MAP_MINIMUM, plan->offsets, bound);
  plan->row_of_route =
      moe_where(moe_binary(MOE_MAP_LT, plan->row_of_route, bound), plan->row_of_route, moe_integer(-1));
}

// Looking the number of rows up in a table with one more element than the bound raises a fault if it is too large.
static void bound_rows(moe_plan *plan, int64_t max_routes) {
  if (moe_failed() || max_routes >= plan->max_rows) return;
  moe_tensor *table = moe_zeros(MOE_SHAPE(max_routes + 1), MOE_UINT8, plan->offsets->device);
  moe_take_rows(table, 0, moe_narrow(plan->offsets, 0, plan->experts, 1), MOE_FAULT_MAX_ROUTES);
  plan->max_rows = max_routes;
  plan->is_bounded = true;
  cut_rows(plan);
}

// Gives slots to routes that have all been admitted, and leaves the demand as it was.
static void close_up(moe_plan *plan, moe_tensor *survivors) {
  moe_tensor *demand = plan->demand;
  sort_routes(plan, survivors, MOE_DROPLESS, NULL);
  plan->demand = demand;
  if (plan->is_bounded) cut_rows(plan);
}

// The routes from the highest priority down; equal ones stay in queue order.
static moe_tensor *queue_by_priority(const moe_plan *plan, moe_shape shape, moe_tensor *priority) {
  priority = moe_detach(priority);
  if (!moe_failed() && !moe_same_shape(priority->shape, shape))
    priority = plan->token_of_route ? moe_index_select(priority, 0, plan->token_of_route)
                                    : moe_expand(moe_unsqueeze(priority, 1), shape);
  int64_t routes = moe_shape_count(shape);
  if (plan->by_choice) priority = moe_transpose(priority, 0, 1);
  moe_tensor *places = moe_topk(moe_reshape(priority, MOE_SHAPE(routes)), routes, 0, true).indices;
  if (!plan->by_choice) return places;
  moe_tensor *tokens = moe_integer(plan->tokens);
  return moe_add(moe_mul(moe_binary(MOE_MAP_REMAINDER, places, tokens), moe_integer(shape.size[1])),
                 moe_binary(MOE_MAP_FLOOR_DIVIDE, places, tokens));
}

// Finds each token's routes in a flat list. Looking the ids up in 0, 1, 2... turns a bad one into a fault and token 0.
static void group_by_token(moe_plan *plan, moe_tensor *token_ids) {
  moe_device *device = token_ids->device;
  moe_tensor *ids = moe_take_rows(moe_arange(plan->tokens, device), 0, token_ids, MOE_FAULT_TOKEN);
  moe_tensor *zero = moe_zeros(MOE_SHAPE(1), MOE_INT64, device),
             *ends = moe_cumsum(moe_count_ids(ids, plan->tokens), 0);
  plan->token_of_route = moe_plain(ids, MOE_INT32);
  plan->token_offsets = moe_plain(moe_cat(MOE_LIST(zero, ends), 0), MOE_INT32);
  plan->token_routes = moe_plain(moe_topk(ids, moe_count(token_ids), 0, false).indices, MOE_INT32);
}

static bool check_expert_count(int64_t experts) {
  return MOE_CHECK(experts >= 1 && experts <= MOE_MAX_EXPERTS, "there are %lld experts; allowed are 1 to %d",
                   (long long)experts, MOE_MAX_EXPERTS);
}

static bool check_layout(moe_plan_request r) {
  moe_shape shape = r.chosen->shape;
  if (!r.token_ids)
    return MOE_CHECK(shape.ndim == 2 && shape.size[0] == r.tokens, "experts must have shape [%lld, k], not %s",
                     (long long)r.tokens, moe_shape_text(shape));
  return MOE_CHECK(shape.ndim == 1, "with tokens, experts must be a flat list, not of shape %s",
                   moe_shape_text(shape)) &&
         moe_check_shape_is(r.token_ids, shape, "tokens") && moe_check_integer(r.token_ids, "tokens") &&
         MOE_CHECK(r.tokens > 0 || shape.size[0] == 0, "there are routes, but no tokens") &&
         MOE_CHECK(!r.by_choice, "a flat list of routes queues as it is listed, so it cannot have order 'choice'");
}

static bool check_request(moe_plan_request r) {
  return moe_check_integer(r.chosen, "experts") && check_layout(r) && moe_check_float(r.weights, "weights") &&
         moe_check_shape_is(r.weights, r.chosen->shape, "weights") && check_expert_count(r.experts) &&
         MOE_CHECK(r.tokens >= 0 && r.tokens < INT32_MAX && moe_count(r.chosen) < INT32_MAX,
                   "a plan holds fewer than 2^31 tokens and routes") &&
         MOE_CHECK(r.capacity >= MOE_DROPLESS, "the capacity must be at least 0, not %lld", (long long)r.capacity) &&
         MOE_CHECK(r.max_routes >= 0, "max_routes must be at least 0, not %lld", (long long)r.max_routes) &&
         MOE_CHECK(!r.priority || moe_same_shape(r.priority->shape, r.chosen->shape) ||
                       moe_same_shape(r.priority->shape, MOE_SHAPE(r.tokens)),
                   "priority must have shape [%lld] or %s, not %s", (long long)r.tokens,
                   moe_shape_text(r.chosen->shape), moe_shape_text(r.priority->shape)) &&
         moe_check_same_device(MOE_LIST(r.chosen, r.weights, r.token_ids, r.priority));
}

moe_plan *moe_plan_new(moe_plan_request r) {
  if (!check_request(r)) return NULL;
  moe_plan plan = {.tokens = r.tokens, .experts = r.experts, .capacity = r.capacity, .by_choice = r.by_choice};
  plan.max_rows = moe_count(r.chosen);
  if (r.capacity != MOE_DROPLESS && r.capacity <= plan.max_rows / r.experts) plan.max_rows = r.capacity * r.experts;
  plan.weights = moe_to_dtype(r.weights, MOE_FLOAT32);
  if (r.token_ids) group_by_token(&plan, r.token_ids);
  // Priority decides who stays but not in which slot, so it takes a sort of its own.
  bool by_priority = r.priority && r.capacity != MOE_DROPLESS;
  sort_routes(&plan, r.chosen, r.capacity, by_priority ? queue_by_priority(&plan, r.chosen->shape, r.priority) : NULL);
  if (by_priority) close_up(&plan, plan.kept);
  if (r.max_routes > 0) bound_rows(&plan, r.max_routes);
  return finish(plan);
}

moe_plan *moe_plan_drop(const moe_plan *plan, moe_tensor *mask) {
  if (!moe_check_dtype(mask, MOE_BOOL, "the mask")) return NULL;
  moe_plan changed = *plan;
  if (!plan->token_of_route && moe_same_shape(mask->shape, MOE_SHAPE(plan->tokens))) mask = moe_unsqueeze(mask, 1);
  close_up(&changed, moe_where(moe_expand(mask, plan->kept->shape), moe_number(-1), plan->kept));
  return finish(changed);
}

moe_plan *moe_plan_with_weights(const moe_plan *plan, moe_tensor *weights) {
  if (!moe_check_float(weights, "weights") || !moe_check_shape_is(weights, plan->kept->shape, "weights") ||
      !moe_check_same_device(MOE_LIST(plan->kept, weights)))
    return NULL;
  moe_plan changed = *plan;
  changed.weights = moe_to_dtype(weights, MOE_FLOAT32);
  return finish(changed);
}

moe_plan *moe_plan_widen(const moe_plan *plan, int64_t experts) {
  if (!check_expert_count(experts) ||
      !MOE_CHECK(experts >= plan->experts, "the plan names expert %lld, but the last is %lld",
                 (long long)plan->experts - 1, (long long)experts - 1))
    return NULL;
  moe_plan changed = *plan;
  changed.experts = experts;
  moe_tensor *idle = moe_zeros(MOE_SHAPE(experts - plan->experts), MOE_INT64, plan->demand->device);
  changed.demand = moe_cat(MOE_LIST(plan->demand, idle), 0);
  close_up(&changed, plan->kept);
  return finish(changed);
}

moe_plan *moe_plan_measure(const moe_plan *plan) {
  int32_t rows;
  if (moe_failed() || !moe_to_host(moe_select(plan->offsets, 0, plan->experts), &rows)) return NULL;
  moe_plan changed = *plan;
  changed.max_rows = rows;
  return finish(changed);
}

moe_plan *moe_plan_bound(const moe_plan *plan, int64_t rows) {
  if (!MOE_CHECK(rows >= 0, "the bound must be at least 0, not %lld", (long long)rows)) return NULL;
  moe_plan changed = *plan;
  bound_rows(&changed, rows);
  return finish(changed);
}

moe_tensor *moe_plan_weights(const moe_plan *plan) {
  if (moe_failed()) return NULL;
  return moe_where(moe_binary(MOE_MAP_LT, plan->kept, moe_number(0)), moe_number(0), plan->weights);
}

moe_tensor *moe_plan_capacity(const moe_plan *plan) {
  if (moe_failed()) return NULL;
  if (plan->capacity == MOE_DROPLESS) return moe_select(moe_extreme(plan->demand, 0, true).values, 0, 0);
  return moe_full(MOE_SCALAR_SHAPE, moe_integer(plan->capacity), MOE_INT64, plan->demand->device);
}
