// The best few of short rows of floats, as a router picks them: a row in each lane, and no branch on the data.
#include "kernels.h"
#include "lanes.h"

enum { MAX_KEPT = 16, LONGEST_ROW = 512 };

// Keys rise in the order wanted and stay below INT32_MAX. NaN is above every number, and -0 equals 0.
CPU_INLINE ivec keys_of(vec values, bool descending) {
  ivec bits = (ivec)(values + 0.0f), keys = bits ^ (bits >> 31 & INT32_MAX);
  keys = (ivec)vec_select(vec_is_nan(values), (vec)((ivec){0} + (INT32_MAX - 1)), (vec)keys);
  return descending ? ~keys : keys;
}

typedef struct {
  ivec key, place;
} entries;

CPU_INLINE entries choose(ivec mask, entries yes, entries no) {
  return (entries){(mask & yes.key) | (~mask & no.key), (mask & yes.place) | (~mask & no.place)};
}

// The newcomer goes after its equals, and those that it beats move down.
CPU_INLINE void insert(entries *best, int64_t keep, entries newcomer) {
  entries moving = newcomer;
  for (int64_t rank = 0; rank < keep; rank++) {
    entries holder = best[rank];
    ivec beaten = newcomer.key < holder.key;
    best[rank] = choose(beaten, moving, holder);
    moving = choose(beaten, holder, newcomer);
  }
}

static void pick_rows(void *context, int64_t first, int64_t last, int thread) {
  const moe_sort_args args = *(const moe_sort_args *)context;
  vec values[LONGEST_ROW];
  entries best[MAX_KEPT];
  for (int64_t row = first; row < last; row += LANES) {
    lane_rows rows = lanes_from(row, last, args.size);
    cpu_load_lanes(values, args.in, args.dtype, &rows, args.size);
    for (int64_t rank = 0; rank < args.keep; rank++) best[rank] = (entries){(ivec){0} + INT32_MAX, {0}};
    for (int32_t place = 0; place < args.size; place++)
      insert(best, args.keep, (entries){keys_of(values[place], args.descending), (ivec){0} + place});
    for (int64_t lane = 0; lane < min64(LANES, last - row); lane++)
      for (int64_t rank = 0, at = (row + lane) * args.keep; rank < args.keep; rank++, at++) {
        args.indices[at] = best[rank].place[lane];
        copy_element(args.values, at, args.in, rows.starts[lane] + args.indices[at], args.dtype);
      }
  }
}

moe_result cpu_sort(moe_stream *stream, const moe_sort_args *args) {
  if (!moe_dtype_is_float(args->dtype) || args->keep > MAX_KEPT || args->size > LONGEST_ROW)
    return cpu_sort_general(stream, args);
  cpu_parallel(args->rows, round_up(cpu_grain((args->size + 8) * (args->keep + 2)), LANES), pick_rows, (void *)args);
  return NULL;
}
