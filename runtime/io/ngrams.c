// Hashed n-grams of words and of characters, after fastText (Bojanowski, Grave, Joulin and Mikolov, 2017).
#include "io/hash.h"
#include "moe/text.h"
#include "ops/internal.h"

enum { WORDS, CHARACTERS };
enum { MAX_RUN = 16 };

typedef struct {
  moe_ngram_settings settings;
  int64_t *ids;  // NULL while they are only counted.
  int64_t count;
} collector;

static void collect(collector *c, uint64_t hash) {
  if (c->ids) c->ids[c->count] = moe_bucket(hash, c->settings.buckets);
  c->count++;
}

// The length of the space at `at`, which may be a no-break one, or 0.
static int space_at(const char *at, const char *end) {
  return (unsigned char)*at <= ' ' ? 1 : *at == '\xc2' && at + 1 < end && at[1] == '\xa0' ? 2 : 0;
}

static bool letter_at(const char *at, const char *end) {
  unsigned byte = (unsigned char)*at, lower = byte | ('a' - 'A');
  return byte >= 0x80 ? !space_at(at, end) : (byte >= '0' && byte <= '9') || (lower >= 'a' && lower <= 'z');
}

// Positions -1 and `length` stand for the marks at a word's two ends, like fastText's < and >.
static int64_t next_character(const char *word, int64_t length, int64_t at) {
  for (at++; at > 0 && at < length && ((unsigned char)word[at] & 0xc0) == 0x80;) at++;
  return at;
}

static void collect_characters(collector *c, const char *word, int64_t length) {
  for (int64_t first = -1; first < length; first = next_character(word, length, first)) {
    uint64_t hash = moe_hash_start(CHARACTERS);
    int64_t at = first;
    for (int characters = 1; characters <= c->settings.most_characters && at <= length; characters++) {
      int64_t next = next_character(word, length, at);
      hash = at < 0 || at == length ? moe_hash_more(hash, ' ') : moe_hash_text(hash, word + at, (size_t)(next - at));
      if (characters >= c->settings.least_characters && next > 0) collect(c, hash);
      at = next;
    }
  }
}

static void collect_text(collector *c, const char *at, const char *end) {
  uint64_t runs[MAX_RUN];  // runs[n] is the hash of the last n + 1 words.
  int seen = 0;
  while (at < end) {
    if (space_at(at, end)) {
      at += space_at(at, end);
      continue;
    }
    const char *word = at++;
    while (at < end && letter_at(word, end) && letter_at(at, end)) at++;
    if (seen < c->settings.words) seen++;
    for (int n = seen - 1; n >= 0; n--) {
      runs[n] = moe_hash_text(n ? moe_hash_more(runs[n - 1], ' ') : moe_hash_start(WORDS), word, (size_t)(at - word));
      collect(c, runs[n]);
    }
    if (letter_at(word, end)) collect_characters(c, word, at - word);
  }
}

static bool check_settings(moe_ngram_settings s) {
  return MOE_CHECK(s.buckets >= 1, "there must be at least one bucket") &&
         MOE_CHECK(s.words >= 0 && s.words <= MAX_RUN && s.most_characters <= MAX_RUN,
                   "an n-gram has at most %d words or characters", MAX_RUN) &&
         MOE_CHECK(s.least_characters >= 0 && s.least_characters <= s.most_characters,
                   "the least number of characters, %d, is above the most, %d", s.least_characters, s.most_characters);
}

static const void *host_data(moe_tensor *x, moe_dtype dtype) {
  return moe_data(moe_plain(moe_to_device(x, moe_device_named("cpu")), dtype));
}

moe_ngrams moe_hash_ngrams(moe_tensor *bytes, moe_tensor *bounds, moe_tensor *chosen, moe_ngram_settings settings) {
  if (!check_settings(settings) || !moe_check_dtype(bytes, MOE_UINT8, "the texts") ||
      !moe_check_integer(bounds, "the bounds") || !moe_check_integer(chosen, "the chosen texts"))
    return (moe_ngrams){0};
  const char *text = host_data(bytes, MOE_UINT8);
  const int64_t *starts = host_data(bounds, MOE_INT64), *texts = host_data(chosen, MOE_INT64);
  moe_ngrams ngrams = {.offsets = moe_empty(MOE_SHAPE(moe_count(chosen)), MOE_INT64, moe_device_named("cpu"))};
  int64_t *offsets = moe_data(ngrams.offsets);
  for (int pass = 0; pass < 2 && !moe_failed(); pass++) {
    collector c = {settings, moe_data(ngrams.ids), 0};
    for (int64_t i = 0; i < moe_count(chosen); i++) {
      int64_t t = texts[i];
      if (!MOE_CHECK(t >= 0 && t < moe_count(bounds) - 1, "text %lld is out of range; there are %lld", (long long)t,
                     (long long)moe_count(bounds) - 1) ||
          !MOE_CHECK(starts[t] >= 0 && starts[t] <= starts[t + 1] && starts[t + 1] <= moe_count(bytes),
                     "the bounds of text %lld do not lie within the bytes", (long long)t))
        return (moe_ngrams){0};
      offsets[i] = c.count;
      collect_text(&c, text + starts[t], text + starts[t + 1]);
    }
    if (!ngrams.ids) ngrams.ids = moe_empty(MOE_SHAPE(c.count), MOE_INT64, ngrams.offsets->device);
  }
  return moe_failed() ? (moe_ngrams){0} : ngrams;
}
