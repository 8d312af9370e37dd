// The kernels of an embedding bag, under the rules of kernels.h. An entry is a position in a call's list of ids, and
// there are fewer than 2^31 of them.
#pragma once
#include "moe/kernels.h"

// Sorts the entries by id, stably. A bad id is left out, and raises `fault`.
typedef struct {
  int64_t count, limit;  // Ids 0 to limit - 1 are good. 1 <= limit < 2^31.
  const int64_t *ids;    // [count]
  moe_fault_kind fault;
  int64_t *found;     // How many ids are distinct.
  int64_t *distinct;  // [count]: those, rising, and then -1.
  int32_t *starts;    // [count + 1]: distinct[u] is held by entries order[starts[u]] to order[starts[u + 1] - 1].
  int32_t *order;     // [count]: only the first starts[count] mean anything.
  int32_t *members;   // [count]: each entry's u, or -1.
} moe_distinct_args;

// Checks offsets, and writes bounds: bag b has entries bounds[b] to bounds[b + 1] - 1. Offsets start at 0, never fall
// and never pass `count`, and an end marker equals it. Otherwise the last bag gets every entry, and MOE_FAULT_OFFSETS
// is raised with a bad offset as its id and `count` as its limit.
typedef struct {
  int64_t bags, count;
  const int64_t *offsets;  // [bags], or [bags + 1] with an end marker. NULL for bags of one size.
  bool has_end_marker;
  int32_t *bounds;  // [bags + 1]
} moe_bag_bounds_args;

typedef enum { MOE_BAG_SUM, MOE_BAG_MEAN, MOE_BAG_MAX } moe_bag_mode;

// Entry p stands for row rows[members[p]] of the table, and is left out if either number is -1. A bag with no entries
// left gives zeros. Under MOE_BAG_MAX a column's winner is the first entry with the largest value, or with NaN.
typedef struct {
  int64_t bags, count, width;  // width >= 1
  moe_bag_mode mode;
  moe_dtype dtype;
  const void *table;       // [any, width]
  const int64_t *rows;     // [distinct]
  const int32_t *members;  // [count]
  const int32_t *bounds;   // [bags + 1]
  const float *weights;    // [count], or NULL. Only for MOE_BAG_SUM.
  const int32_t *places;   // [bags]: the number that each bag has in the results. NULL: its own.
  void *out;               // [bags, width]
  int32_t *bag_of_entry;   // [count]: -1 where left out.
  float *shares;           // [count]: the derivative of a bag by an entry's row, where it wins.
  int32_t *winners;        // [bags, width], -1 for an empty bag. Only for MOE_BAG_MAX.
} moe_bag_args;

// grad_rows[u] = the sum, over the entries p of u that are in a bag, of shares[p] * grad_out[bag_of_entry[p]]. With
// `winners`, only the columns that p has won count.
typedef struct {
  int64_t distinct, count, width;
  moe_dtype dtype;
  const int32_t *starts, *order;  // See moe_distinct_args. `starts` may be a run from the middle.
  const int32_t *bag_of_entry;    // NULL: entry p is bag p.
  const float *shares;            // NULL: 1.
  const int32_t *winners;         // May be NULL.
  bool by_frequency;              // Whether each sum is divided by the number of u's entries.
  const void *grad_out;           // [bags, width]
  float *grad_rows;               // [distinct, width]
} moe_bag_backward_args;

// to[to_rows[i]] = from[from_rows[i]], unless either is -1. A NULL list stands for i itself. No row is written twice.
// `to` or `from` may be host memory that has been pinned.
typedef struct {
  int64_t count, row_bytes;  // row_bytes is even.
  void *to;
  const int64_t *to_rows;
  const void *from;
  const int64_t *from_rows;
} moe_move_rows_args;
