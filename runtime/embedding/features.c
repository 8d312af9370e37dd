// Dealing out the ids of keyed, ragged features to the tables, or parts of tables, that hold their rows. It is the
// host's work, since the host must know how many go to each rank.
#include "embedding/internal.h"

static moe_tensor *host_integers(moe_tensor *x, const char *what) {
  return moe_check_integer(x, what) ? moe_plain(moe_to_device(x, moe_device_named("cpu")), MOE_INT64) : NULL;
}

moe_tensor *moe_offsets_of(moe_tensor *lengths) {
  if (!(lengths = host_integers(lengths, "the lengths"))) return NULL;
  int64_t count = moe_count(lengths);
  moe_tensor *offsets = moe_empty(MOE_SHAPE(count + 1), MOE_INT64, lengths->device);
  const uint64_t *from = moe_data(lengths);  // Unsigned sums may wrap. Whoever uses the offsets checks them.
  uint64_t *to = moe_data(offsets), sum = 0;
  if (moe_failed()) return NULL;
  to[0] = 0;
  for (int64_t i = 0; i < count; i++) to[i + 1] = sum += from[i];
  return offsets;
}

// Returns how many ids the feature has.
static int64_t check_feature(moe_features features, const moe_feature_slice *slice) {
  int64_t examples = features.examples, count = moe_count(features.ids);
  if (!MOE_CHECK(slice->key >= 0 && (examples == 0 || slice->key < (moe_count(features.offsets) - 1) / examples),
                 "feature '%s' has no offsets", slice->name))
    return 0;
  const int64_t *offsets = (const int64_t *)moe_data(features.offsets) + slice->key * examples;
  const int64_t *ids = moe_data(features.ids);
  for (int64_t b = 0; b < examples; b++)
    if (offsets[b] < 0 || offsets[b + 1] < offsets[b] || offsets[b + 1] > count)
      return moe_fail(MOE_INVALID, "feature '%s' has a bag from offset %lld to %lld, and there are %lld ids",
                      slice->name, (long long)offsets[b], (long long)offsets[b + 1], (long long)count);
  for (int64_t p = offsets[0]; p < offsets[examples]; p++)
    if ((uint64_t)ids[p] >= (uint64_t)slice->limit)
      return moe_fail(MOE_INVALID, "feature '%s' has id %lld, but its table has ids 0 to %lld", slice->name,
                      (long long)ids[p], (long long)slice->limit - 1);
  return offsets[examples] - offsets[0];
}

typedef struct {
  int64_t *rows, *positions;
  float *shares;
} entry_lists;

// Adds a bag's entries to the `kept` that are listed, and returns the new count. Whether an id is kept is a coin toss,
// so each is written, and only the count depends on it.
static int64_t list_bag(const int64_t *ids, int64_t start, int64_t end, moe_feature_slice slice, entry_lists to,
                        int64_t kept) {
  int64_t before = kept, size = 0;
  for (int64_t p = start; p < end; p++) {
    int64_t id = ids[p];
    to.rows[kept] = id - slice.first + slice.first_row;
    if (to.positions) to.positions[kept] = p;
    kept += ((uint64_t)(id - slice.first) < (uint64_t)slice.count) & (id != slice.padding);
    size += id != slice.padding;
  }
  for (int64_t i = before; to.shares && i < kept; i++) to.shares[i] = slice.mean ? 1 / (float)size : 1;
  return kept;
}

static int64_t list_slice(const int64_t *ids, const int64_t *offsets, int64_t examples, moe_feature_slice slice,
                          entry_lists to, int64_t *lengths, int64_t kept) {
  if (slice.count == slice.limit && slice.padding < 0 && !to.positions && !to.shares) {  // Only the ids change.
    for (int64_t b = 0; b < examples; b++) lengths[b] = offsets[b + 1] - offsets[b];
    for (int64_t p = offsets[0], end = offsets[examples]; p < end; p++) to.rows[kept++] = ids[p] + slice.first_row;
    return kept;
  }
  for (int64_t b = 0; b < examples; b++) {
    int64_t before = kept;
    kept = list_bag(ids, offsets[b], offsets[b + 1], slice, to, kept);
    lengths[b] = kept - before;
  }
  return kept;
}

static moe_tensor *shortened(moe_tensor *list, int64_t count) { return list ? moe_narrow(list, 0, 0, count) : NULL; }

moe_sliced_features moe_slice_features(moe_features features, const moe_feature_slice *slices, int count,
                                       bool with_positions) {
  features.ids = host_integers(features.ids, "the ids");
  features.offsets = host_integers(features.offsets, "the offsets");
  if (!MOE_CHECK(features.examples >= 0 && moe_count(features.offsets) > features.examples,
                 "there are too few offsets for %lld examples", (long long)features.examples))
    return (moe_sliced_features){0};
  int64_t room = 0, kept = 0;
  bool has_mean = false;
  for (int s = 0; s < count; s++) {
    room += check_feature(features, &slices[s]);
    has_mean = has_mean || slices[s].mean;
  }
  moe_device *cpu = moe_device_named("cpu");
  moe_sliced_features out = {
      .rows = moe_empty(MOE_SHAPE(room), MOE_INT64, cpu),
      .lengths = moe_empty(MOE_SHAPE(features.examples * count), MOE_INT64, cpu),
      .positions = with_positions ? moe_empty(MOE_SHAPE(room), MOE_INT64, cpu) : NULL,
      .shares = has_mean ? moe_empty(MOE_SHAPE(room), MOE_FLOAT32, cpu) : NULL,
  };
  if (moe_failed()) return (moe_sliced_features){0};
  const int64_t *ids = moe_data(features.ids), *offsets = moe_data(features.offsets);
  int64_t *lengths = moe_data(out.lengths);
  entry_lists lists = {moe_data(out.rows), moe_data(out.positions), moe_data(out.shares)};
  for (int s = 0; s < count; s++, lengths += features.examples)
    kept = list_slice(ids, offsets + slices[s].key * features.examples, features.examples, slices[s], lists, lengths,
                      kept);
  return (moe_sliced_features){shortened(out.rows, kept), out.lengths, shortened(out.positions, kept),
                               shortened(out.shares, kept)};
}
