// The kernels of an embedding bag.
#include <string.h>

#include "reference.h"

// The least good id above `previous`, or -1.
static int64_t next_id(const moe_distinct_args *args, int64_t previous) {
  int64_t least = args->limit;
  for (int64_t p = 0; p < args->count; p++)
    if (args->ids[p] > previous && args->ids[p] < least) least = args->ids[p];
  return least < args->limit ? least : -1;
}

moe_result reference_distinct(moe_stream *stream, const moe_distinct_args *args) {
  for (int64_t p = 0; p < args->count; p++) {
    args->members[p] = args->order[p] = -1;
    if (args->ids[p] < 0 || args->ids[p] >= args->limit) raise_fault(stream, args->fault, args->ids[p], args->limit);
  }
  int32_t listed = args->starts[0] = 0;
  *args->found = 0;
  for (int32_t u = 0; u < args->count; u++) {
    int64_t id = args->distinct[u] = *args->found < u ? -1 : next_id(args, u ? args->distinct[u - 1] : -1);
    *args->found += id >= 0;
    for (int32_t p = 0; id >= 0 && p < args->count; p++)
      if (args->ids[p] == id) args->members[args->order[listed++] = p] = u;
    args->starts[u + 1] = listed;
  }
  return NULL;
}

moe_result reference_bag_bounds(moe_stream *stream, const moe_bag_bounds_args *args) {
  bool well = true;
  for (int64_t b = 0; well && args->offsets && b < args->bags + args->has_end_marker; b++) {
    int64_t offset = args->offsets[b];
    well = (b ? offset >= args->offsets[b - 1] : offset == 0) &&
           (b < args->bags ? offset <= args->count : offset == args->count);
    if (!well) raise_fault(stream, MOE_FAULT_OFFSETS, offset, args->count);
  }
  for (int64_t b = 0; b < args->bags; b++)
    args->bounds[b] = (int32_t)(!well ? 0 : args->offsets ? args->offsets[b] : b * (args->count / args->bags));
  args->bounds[args->bags] = (int32_t)args->count;
  return NULL;
}

static int64_t row_of(const moe_bag_args *args, int32_t p) {
  return args->members[p] < 0 ? -1 : args->rows[args->members[p]];
}

static int32_t place_of(const moe_bag_args *args, int32_t bag) { return args->places ? args->places[bag] : bag; }

static void reduce_column(const moe_bag_args *args, int32_t bag, int64_t column) {
  double total = 0;
  int32_t winner = -1;
  for (int32_t p = args->bounds[bag]; p < args->bounds[bag + 1]; p++) {
    if (row_of(args, p) < 0) continue;
    double value = load(args->table, args->dtype, row_of(args, p) * args->width + column);
    if (args->mode != MOE_BAG_MAX)
      total += args->shares[p] * value;
    else if (winner < 0 || value > total || (isnan(value) && !isnan(total)))
      total = value, winner = p;
  }
  store(args->out, args->dtype, place_of(args, bag) * args->width + column, total);
  if (args->mode == MOE_BAG_MAX) args->winners[place_of(args, bag) * args->width + column] = winner;
}

moe_result reference_bag(moe_stream *stream, const moe_bag_args *args) {
  for (int32_t bag = 0; bag < args->bags; bag++) {
    double size = 0;
    for (int32_t p = args->bounds[bag]; p < args->bounds[bag + 1]; p++) size += row_of(args, p) >= 0;
    for (int32_t p = args->bounds[bag]; p < args->bounds[bag + 1]; p++) {
      args->bag_of_entry[p] = row_of(args, p) < 0 ? -1 : place_of(args, bag);
      args->shares[p] = args->weights ? args->weights[p] : args->mode == MOE_BAG_MEAN ? (float)(1 / fmax(size, 1)) : 1;
    }
    for (int64_t column = 0; column < args->width; column++) reduce_column(args, bag, column);
  }
  return NULL;
}

moe_result reference_bag_backward(moe_stream *stream, const moe_bag_backward_args *args) {
  for (int64_t at = 0; at < args->distinct * args->width; at++) {
    int32_t first = args->starts[at / args->width], end = args->starts[at / args->width + 1];
    double total = 0;
    for (int32_t j = first; j < end; j++) {
      int32_t p = args->order[j], bag = args->bag_of_entry ? args->bag_of_entry[p] : p;
      int64_t from = bag * args->width + at % args->width;
      if (bag < 0 || (args->winners && args->winners[from] != p)) continue;
      total += (args->shares ? args->shares[p] : 1) * load(args->grad_out, args->dtype, from);
    }
    args->grad_rows[at] = (float)(args->by_frequency && end > first ? total / (end - first) : total);
  }
  return NULL;
}

moe_result reference_move_rows(moe_stream *stream, const moe_move_rows_args *args) {
  for (int64_t i = 0; i < args->count; i++) {
    int64_t to = args->to_rows ? args->to_rows[i] : i, from = args->from_rows ? args->from_rows[i] : i;
    if (to < 0 || from < 0) continue;
    memcpy((char *)args->to + to * args->row_bytes, (const char *)args->from + from * args->row_bytes,
           (size_t)args->row_bytes);
  }
  return NULL;
}
