// Grouping a call's entries by id. It is compiled for each instruction set for the sake of counting bits.
#include "kernels.h"

static bool is_good(const moe_distinct_args *args, int64_t id) { return (uint64_t)id < (uint64_t)args->limit; }

static void leave_out(moe_stream *stream, const moe_distinct_args *args, int64_t p) {
  args->members[p] = -1;
  cpu_raise(stream, args->fault, args->ids[p], args->limit);
}

static void finish_lists(moe_distinct_args args, int32_t found, int32_t good) {
  for (int64_t u = found; u < args.count; u++) args.distinct[u] = -1;
  for (int64_t u = found; u <= args.count; u++) args.starts[u] = good;
  *args.found = found;
}

// ---- By sorting

enum { MAX_DIGIT_BITS = 11 };

// Keys have the id in their upper half and the entry in their lower. Least significant digit first, which is stable.
static const uint64_t *sort_by_id(uint64_t *keys, uint64_t *spare, int64_t count, int64_t limit) {
  int bits = 64 - __builtin_clzll((uint64_t)(limit - 1) | 1), digit_bits = (int)even_piece(bits, MAX_DIGIT_BITS, 1);
  uint64_t mask = ((uint64_t)1 << digit_bits) - 1;
  for (int shift = 32; shift < 32 + bits; shift += digit_bits) {
    int32_t starts[(1 << MAX_DIGIT_BITS) + 1] = {0};
    for (int64_t i = 0; i < count; i++) starts[(keys[i] >> shift & mask) + 1]++;
    for (uint64_t digit = 1; digit <= mask; digit++) starts[digit] += starts[digit - 1];
    for (int64_t i = 0; i < count; i++) spare[starts[keys[i] >> shift & mask]++] = keys[i];
    uint64_t *sorted = spare;
    spare = keys;
    keys = sorted;
  }
  return keys;
}

static moe_result group_by_sorting(moe_stream *stream, moe_distinct_args args) {
  uint64_t *keys = cpu_scratch(stream, 2 * args.count, sizeof *keys);
  if (!keys) return CPU_NO_MEMORY;
  int32_t good = 0, found = 0;
  for (int32_t p = 0; p < args.count; p++) {
    if (is_good(&args, args.ids[p]))
      keys[good++] = (uint64_t)args.ids[p] << 32 | (uint64_t)p;
    else
      leave_out(stream, &args, p);
  }
  const uint64_t *sorted = sort_by_id(keys, keys + args.count, good, args.limit);

  // Whether a run starts here is a coin toss, so each entry writes as if one did, and only `found` depends on it.
  int64_t previous = -1;
  for (int32_t j = 0; j < good; j++) {
    int64_t id = args.distinct[found] = (int64_t)(sorted[j] >> 32);
    args.starts[found] = j;
    found += id != previous;
    previous = id;
    args.members[args.order[j] = (int32_t)sorted[j]] = found - 1;
  }
  finish_lists(args, found, good);
  return NULL;
}

// ---- By a bitmap of the ids in use, in which an id's place among the distinct ones is the number of bits before it

enum { WORD_BITS = 64 };

typedef struct {
  const moe_distinct_args *args;
  const uint64_t *words;
  const int32_t *before;  // By word.
} bitmap;

static void find_members(void *context, int64_t first, int64_t last, int thread) {
  const bitmap map = *(const bitmap *)context;
  const moe_distinct_args args = *map.args;
  for (int64_t p = first; p < last; p++) {
    uint64_t id = (uint64_t)args.ids[p];
    if (!is_good(&args, args.ids[p])) continue;
    uint64_t lower = map.words[id / WORD_BITS] & (((uint64_t)1 << id % WORD_BITS) - 1);
    args.members[p] = map.before[id / WORD_BITS] + __builtin_popcountll(lower);
  }
}

// A counting sort. It leaves each start where the next run begins, so the counts are kept one place up.
static int32_t order_by_member(moe_distinct_args args, int32_t found) {
  int32_t *next = args.starts + 1, good = 0;
  memset(args.starts, 0, ((size_t)found + 1) * sizeof *args.starts);
  for (int32_t p = 0; p < args.count; p++)
    if (args.members[p] >= 0) next[args.members[p]]++;
  for (int32_t u = 0; u < found; u++) {
    int32_t size = next[u];
    next[u] = good;
    good += size;
  }
  for (int32_t p = 0; p < args.count; p++)
    if (args.members[p] >= 0) args.order[next[args.members[p]]++] = p;
  return good;
}

static void find_distinct(void *context, int64_t first, int64_t last, int thread) {
  const moe_distinct_args args = *(const moe_distinct_args *)context;
  for (int64_t u = first; u < last; u++) args.distinct[u] = args.ids[args.order[args.starts[u]]];
}

static moe_result group_by_bitmap(moe_stream *stream, moe_distinct_args args, int64_t word_count) {
  uint64_t *words = cpu_scratch(stream, word_count, sizeof *words);
  int32_t *before = cpu_scratch(stream, word_count, sizeof *before), found = 0;
  if (!words || !before) return CPU_NO_MEMORY;
  memset(words, 0, (size_t)word_count * sizeof *words);
  for (int32_t p = 0; p < args.count; p++) {
    uint64_t id = (uint64_t)args.ids[p];
    if (is_good(&args, args.ids[p]))
      words[id / WORD_BITS] |= (uint64_t)1 << id % WORD_BITS;
    else
      leave_out(stream, &args, p);
  }
  for (int64_t w = 0; w < word_count; w++) {
    before[w] = found;
    found += __builtin_popcountll(words[w]);
  }
  cpu_parallel(args.count, cpu_grain(2), find_members, &(bitmap){&args, words, before});
  int32_t good = order_by_member(args, found);
  cpu_parallel(found, cpu_grain(2), find_distinct, &args);
  finish_lists(args, found, good);
  return NULL;
}

// Either way, the work is in proportion to the call and not to the table.
moe_result cpu_distinct(moe_stream *stream, const moe_distinct_args *args) {
  enum { MAX_WORDS_PER_ENTRY = 2 };
  int64_t words = ceil_div(args->limit, WORD_BITS);
  return words <= MAX_WORDS_PER_ENTRY * args->count ? group_by_bitmap(stream, *args, words)
                                                    : group_by_sorting(stream, *args);
}
