// The tables of a stack, and their optimizers' state, as views of the stack's planes.
#include <stdlib.h>

#include "embedding/internal.h"
#include "ops/random.h"

moe_member *moe_member_of(const moe_tensor *table) {
  const moe_plane *plane = moe_plane_of(table);
  moe_member *members = plane->cache->members;
  int low = 0, high = plane->cache->member_count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    *(members[middle].first * plane->width <= table->offset ? &low : &high) = middle;
  }
  return &members[low];
}

bool moe_check_stacked(const moe_tensor *table, const moe_tensor *stack) {
  return MOE_CHECK(table->is_stacked && table->storage == stack->storage && moe_cache_of(stack),
                   "the table is not in this stack");
}

static moe_tensor *rows_of(const moe_plane *plane, int64_t first, int64_t count) {
  moe_tensor *all = moe_view_of_storage(plane->storage, MOE_SHAPE(plane->cache->rows, plane->width), plane->dtype);
  moe_tensor *rows = moe_parameter_from(moe_narrow(all, 0, first, count));
  if (rows) rows->is_stacked = true;
  return rows;
}

static bool add_member(moe_cache *cache, int64_t first) {
  if (first == 0) return true;  // Every cache starts with that one.
  moe_member *members = realloc(cache->members, ((size_t)cache->member_count + 1) * sizeof *members);
  if (!members) return moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  members[cache->member_count++] = (moe_member){.first = first};
  cache->members = members;
  return true;
}

moe_tensor *moe_stacked_table_new(moe_tensor *stack, int64_t first_row, moe_placement placement, int64_t length,
                                  float bound) {
  moe_cache *cache = moe_cache_of(stack);
  if (!MOE_CHECK(cache && !stack->is_stacked && !cache->planes->next, "expected a cached table with no state") ||
      !MOE_CHECK(
          placement.whole.ndim == 2 && placement.blocks == 1 && !placement.ids && !placement.rows.length && length >= 1,
          "a table is one run of a matrix's rows or columns") ||
      !MOE_CHECK(first_row > cache->members[cache->member_count - 1].first || (!first_row && cache->member_count == 1),
                 "the tables of a stack are made in the order of their rows"))
    return NULL;
  moe_tensor *table = rows_of(moe_plane_of(stack), first_row, placement.dim == 0 ? length : placement.whole.size[0]);
  if (!moe_place(table, placement) || !add_member(cache, first_row)) return NULL;
  moe_grad_state_of(table)->gets_sparse_grad = true;
  moe_draw_rows(table, bound, moe_advance_stream(MOE_STREAM_INITIAL));
  return moe_failed() ? NULL : table;
}

// A plane takes a row of every slot, so the tables' states share one wherever they can.
moe_tensor *moe_stacked_state_new(moe_tensor *table, int64_t width) {
  moe_cache *cache = moe_cache_of(table);
  if (!moe_hold_planes(cache)) return NULL;
  const moe_member *member = moe_member_of(table);
  moe_plane *plane = cache->planes;
  while (plane && !(plane->taken && !plane->taken[member - cache->members] && plane->width == width))
    plane = plane->next;
  if (!plane) {
    moe_table_layout layout = {MOE_FLOAT32, cache->rows, width, 0, width};
    if (!(plane = moe_plane_of(moe_plane_new(cache, layout, cache->folder, false)))) return NULL;
    if (!(plane->taken = calloc((size_t)cache->member_count, sizeof *plane->taken))) {
      moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
      return NULL;
    }
  }
  moe_tensor *state = rows_of(plane, member->first, table->shape.size[0]);
  plane->taken[member - cache->members] = state != NULL;
  return state;
}

moe_lookup *moe_lookup_in_table(moe_tensor *stack, moe_tensor *table, moe_lookup *lookup) {
  if (!moe_check_stacked(table, stack) || !moe_rows_for(stack, lookup)) return NULL;
  int64_t first = moe_member_of(table)->first;
  return moe_lookup_between(lookup, first, first + table->shape.size[0]);
}
