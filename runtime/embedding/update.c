// A gradient names ids, and only here are they turned into slots. So it cannot reach another row, whatever has been
// evicted since the forward pass.
#include "embedding/update.h"

#include "embedding/internal.h"

void moe_note_gradient(moe_member *member, moe_lookup *lookup, moe_tensor *ids, int64_t padding) {
  moe_assign(&member->grad_lookup, lookup);
  moe_assign(&member->grad_ids, ids);
  member->grad_padding = padding;
}

static moe_tensor *shifted(moe_tensor *ids, int64_t by) {
  if (by == 0) return ids;
  return moe_where(moe_binary(MOE_MAP_LT, ids, moe_integer(0)), ids, moe_add(ids, moe_integer(by)));
}

bool moe_merge_grad_rows(moe_tensor *leaf) {
  if (moe_failed() || !leaf->grad_ids) return !moe_failed();
  moe_cache *cache = moe_cache_of(leaf);
  moe_member *member = cache ? moe_member_of(leaf) : NULL;
  moe_tensor *ids = leaf->grad_ids;
  if (!MOE_CHECK(leaf->shape.size[0] <= MOE_MAX_TABLE_ROWS, "a table with a sparse gradient has at most %d rows",
                 MOE_MAX_TABLE_ROWS))
    return false;
  if (moe_count(leaf) == 0 || (moe_grad_state_of(ids)->has_distinct_ids && (!member || member->grad_ids == ids)))
    return true;
  moe_lookup *lookup = member ? moe_cache_look_up(cache, shifted(ids, member->first), MOE_FAULT_NONE, false)
                              : moe_group_ids(ids, leaf->shape.size[0], MOE_FAULT_NONE, ids->device->backend->is_host);
  moe_tensor *rows = moe_view(leaf->grad, MOE_SHAPE(moe_count(ids), moe_count(leaf) / leaf->shape.size[0]));
  rows = moe_sum_by_id(lookup, rows);
  if (!rows || !(ids = moe_ids_from(lookup, member ? member->first : 0))) return false;
  moe_grad_state_of(ids)->has_distinct_ids = true;
  moe_hold_grad(leaf, moe_view(rows, moe_shape_with(leaf->shape, 0, rows->shape.size[0])), ids);
  if (member) moe_note_gradient(member, lookup, ids, -1);
  return !moe_failed();
}

bool moe_gather_stacked_rows(const moe_parameter_group *groups, int group_count) {
  size_t room = 0, count = 0;
  for (int g = 0; g < group_count; g++) room += (size_t)groups[g].count;
  moe_tensor **tables = moe_temporary(room, sizeof(moe_tensor *));
  moe_lookup **lookups = moe_temporary(room, sizeof(moe_lookup *));
  for (int g = 0; g < group_count; g++)
    for (int i = 0; i < groups[g].count; i++) {
      moe_tensor *leaf = groups[g].members[i].parameter;
      if (leaf->is_stacked && leaf->grad_ids && moe_merge_grad_rows(leaf)) tables[count++] = leaf;
    }
  // Each round takes the tables of one cache off the list.
  for (size_t left; count > 0 && !moe_failed(); count = left) {
    moe_cache *cache = moe_cache_of(tables[0]);
    int taken = 0;
    left = 0;
    for (size_t i = 0; i < count; i++)
      if (moe_cache_of(tables[i]) == cache)
        lookups[taken++] = moe_member_of(tables[i])->grad_lookup;
      else
        tables[left++] = tables[i];
    moe_cache_revisit_all(cache, lookups, taken);
  }
  return !moe_failed();
}

static moe_tensor *cached_rows(const moe_tensor *tensor, const moe_member *member) {
  bool fits = MOE_CHECK(!tensor || (moe_cache_of(tensor) && moe_member_of(tensor) == member),
                        "the optimizer's state is not that of this table");
  return fits && tensor ? moe_plane_of(tensor)->rows : NULL;
}

// A master row that does not round to the table's is out of date, or has never been filled in.
static void renew_masters(moe_optimized cached, moe_tensor *slots) {
  moe_tensor *master = moe_take_rows(cached.master, 0, slots, MOE_FAULT_NONE);
  moe_tensor *rounded = moe_take_rows(cached.parameter, 0, slots, MOE_FAULT_NONE);
  moe_tensor *agrees = moe_binary(MOE_MAP_EQ, moe_to_dtype(master, MOE_BFLOAT16), rounded);
  moe_move_rows(cached.master, slots, moe_where(agrees, master, rounded), NULL);
}

moe_update_target moe_begin_update(moe_optimized state) {
  moe_tensor *leaf = state.parameter;
  moe_cache *cache = moe_cache_of(leaf);
  if (!moe_merge_grad_rows(leaf)) return (moe_update_target){0};
  if (!cache) {
    moe_data(leaf);
    leaf->storage->version++;
    return (moe_update_target){leaf, state, leaf->grad_ids};
  }
  const moe_member *member = moe_member_of(leaf);
  if (!MOE_CHECK(leaf->grad_ids, "a cached table takes its gradient only from its bag") ||
      !moe_cache_revisit(cache, member->grad_lookup))
    return (moe_update_target){0};
  const moe_lookup *lookup = member->grad_lookup;
  moe_update_target target = {
      .leaf = leaf,
      .tensors = {.parameter = cached_rows(leaf, member),
                  .master = cached_rows(state.master, member),
                  .first = cached_rows(state.first, member),
                  .second = cached_rows(state.second, member)},
      .rows = lookup->rows,
  };
  if (member->grad_padding >= 0)
    target.rows = moe_where(moe_binary(MOE_MAP_LT, leaf->grad_ids, moe_integer(0)), leaf->grad_ids, lookup->rows);
  if (moe_failed()) return (moe_update_target){0};

  moe_begin_change(cache);
  const int64_t *ids = moe_data(lookup->host_ids), *slots = moe_data(lookup->host_slots);
  for (int64_t u = 0, count = moe_count(lookup->host_ids); u < count; u++) {
    if (u + MOE_SLOTS_AHEAD < count) moe_slots_prefetch(&cache->slots, slots[u + MOE_SLOTS_AHEAD]);
    if (ids[u] != member->grad_padding) cache->slots.slots[slots[u]].dirty = true;
  }
  cache->first_unfinished++;
  if (state.master) renew_masters(target.tensors, target.rows);
  return target;
}
