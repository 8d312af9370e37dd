// Sorting, top-k and extremes. Elements of every type become unsigned keys whose order is the one wanted.
#include "cpu.h"

// Insertion costs up to `keep` moves for each element; past this, a radix sort is faster.
enum { MAX_INSERTED = 48, RADIX_BITS = 8, RADIX = 1 << RADIX_BITS };

// NaN is above every number, and -0 equals 0.
static uint32_t real_key(float value) {
  uint32_t bits;
  value += 0.0f;  // Turns -0 into 0.
  memcpy(&bits, &value, sizeof bits);
  return isnan(value) ? UINT32_MAX : bits ^ (0x80000000u | (0 - (bits >> 31)));
}

CPU_INLINE uint64_t key_at(const void *array, moe_dtype dtype, int64_t index, bool descending) {
  uint64_t key = moe_dtype_is_float(dtype) ? real_key(read_real(array, dtype, index))
                                           : (uint64_t)read_integer(array, dtype, index) ^ (uint64_t)1 << 63;
  return descending ? ~key : key;
}

// ---- Sorting

typedef struct {
  uint64_t key;
  int64_t place;
} entry;

typedef struct {
  const moe_sort_args *args;
  cpu_workspace workspace;  // For the radix sort: entry [2, size].
} sort_job;

static const entry *insert_best(const moe_sort_args *args, const void *row, entry *best) {
  int64_t held = 0;
  for (int64_t place = 0; place < args->size; place++) {
    uint64_t key = key_at(row, args->dtype, place, args->descending);
    if (held == args->keep && key >= best[held - 1].key) continue;
    if (held < args->keep) held++;
    int64_t at = held - 1;
    for (; at > 0 && key < best[at - 1].key; at--) best[at] = best[at - 1];
    best[at] = (entry){key, place};
  }
  return best;
}

// Least significant digit first, which is stable. Digits that all keys share are skipped.
static const entry *radix_sort(const moe_sort_args *args, const void *row, entry *entries) {
  entry *spare = entries + args->size;
  uint64_t varying = 0;
  for (int64_t place = 0; place < args->size; place++) {
    entries[place] = (entry){key_at(row, args->dtype, place, args->descending), place};
    varying |= entries[place].key ^ entries[0].key;
  }
  for (int shift = 0; shift < 64; shift += RADIX_BITS) {
    if ((varying >> shift) % RADIX == 0) continue;
    int64_t starts[RADIX + 1] = {0};
    for (int64_t i = 0; i < args->size; i++) starts[(entries[i].key >> shift) % RADIX + 1]++;
    for (int digit = 1; digit < RADIX; digit++) starts[digit] += starts[digit - 1];
    for (int64_t i = 0; i < args->size; i++) spare[starts[(entries[i].key >> shift) % RADIX]++] = entries[i];
    entry *sorted = spare;
    spare = entries;
    entries = sorted;
  }
  return entries;
}

static void sort_rows(void *context, int64_t first, int64_t last, int thread) {
  const sort_job *job = context;
  const moe_sort_args args = *job->args;
  entry best[MAX_INSERTED] = {0};
  for (int64_t r = first; r < last; r++) {
    const void *row = element_at(args.in, args.dtype, r * args.size);
    const entry *sorted = args.keep <= MAX_INSERTED ? insert_best(&args, row, best)
                                                    : radix_sort(&args, row, cpu_workspace_of(job->workspace, thread));
    for (int64_t j = 0; j < args.keep; j++) {
      copy_element(args.values, r * args.keep + j, row, sorted[j].place, args.dtype);
      args.indices[r * args.keep + j] = sorted[j].place;
    }
  }
}

moe_result cpu_sort_general(moe_stream *stream, const moe_sort_args *args) {
  if (args->keep == 0) return NULL;
  sort_job job = {.args = args};
  if (args->keep > MAX_INSERTED && !cpu_workspace_reserve(&job.workspace, stream, 2 * args->size, sizeof(entry)))
    return CPU_NO_MEMORY;
  cpu_parallel(args->rows, cpu_grain(16 * args->size), sort_rows, &job);
  return NULL;
}

// ---- Extremes

static void find_min_max(void *context, int64_t first, int64_t last, int thread) {
  const moe_min_max_args args = *(const moe_min_max_args *)context;
  for (int64_t line = first; line < last; line++) {
    int64_t start = line / args.axis.inner * args.axis.size * args.axis.inner + line % args.axis.inner;
    entry best = {UINT64_MAX, 0};
    for (int64_t j = 0; j < args.axis.size; j++) {
      int64_t at = start + j * args.axis.inner;
      bool is_nan = moe_dtype_is_float(args.dtype) && isnan(read_real(args.in, args.dtype, at));
      uint64_t key = is_nan ? 0 : key_at(args.in, args.dtype, at, args.largest);
      if (key < best.key) best = (entry){key, j};
    }
    copy_element(args.values, line, args.in, start + best.place * args.axis.inner, args.dtype);
    args.indices[line] = best.place;
  }
}

moe_result cpu_min_max(moe_stream *stream, const moe_min_max_args *args) {
  cpu_parallel(args->axis.outer * args->axis.inner, cpu_grain(8 * args->axis.size), find_min_max, (void *)args);
  return NULL;
}
