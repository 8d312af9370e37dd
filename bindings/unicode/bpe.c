#include "bpe.h"

#include <string.h>

enum { NONE = -1, CACHED_BYTES = 62, CACHED_IDS = 16, MAX_CACHED_WORDS = 1 << 16 };

typedef struct {
  uint32_t start, length;  // In `texts`. A free slot has no length.
  int32_t id;
} token;

typedef struct {
  uint8_t length, count;
  char text[CACHED_BYTES];
  int32_t ids[CACHED_IDS];
} cached_word;

// The tables have a power of two of slots. Those of tokens and ranks are at most half full, and probed in a line.
struct bpe {
  bpe_settings settings;
  size_t token_slots, rank_slots, cache_slots, text_bytes, merge_count;
  token *tokens;
  int32_t *ranks;  // Places in `merges`, plus one.
  bpe_merge *merges;
  cached_word *cache;  // A word takes the place of the last one with its hash.
  char *texts;
  uint8_t byte_pairs[256][32];  // A bit for each two bytes that follow one another in some token.
};

static size_t slots_for(size_t count) {
  size_t slots = 16;
  while (slots < count) slots *= 2;
  return slots;
}

static bpe sized(const bpe_settings *s) {
  size_t cached = 8 * s->tokens < MAX_CACHED_WORDS ? 8 * s->tokens : MAX_CACHED_WORDS;
  return (bpe){.settings = *s,
               .token_slots = slots_for(2 * s->tokens),
               .rank_slots = slots_for(2 * s->merges),
               .cache_slots = slots_for(cached)};
}

size_t bpe_size(const bpe_settings *settings) {
  bpe m = sized(settings);
  return sizeof m + m.token_slots * sizeof(token) + m.rank_slots * sizeof(int32_t) +
         settings->merges * sizeof(bpe_merge) + m.cache_slots * sizeof(cached_word) + settings->token_bytes;
}

bpe *bpe_init(void *block, const bpe_settings *settings) {
  bpe *m = memset(block, 0, bpe_size(settings));
  *m = sized(settings);
  m->tokens = (token *)(m + 1);
  m->ranks = (int32_t *)(m->tokens + m->token_slots);
  m->merges = (bpe_merge *)(m->ranks + m->rank_slots);
  m->cache = (cached_word *)(m->merges + settings->merges);
  m->texts = (char *)(m->cache + m->cache_slots);
  return m;
}

static size_t spread(uint64_t key) { return (size_t)((key ^ key >> 29) * 0x9e3779b97f4a7c15u >> 32); }

static size_t hash_of(const char *text, size_t length) {
  uint64_t hash = 0xcbf29ce484222325u;
  for (size_t i = 0; i < length; i++) hash = (hash ^ (unsigned char)text[i]) * 0x100000001b3u;
  return spread(hash);
}

static token *token_slot(const bpe *m, const char *text, size_t length) {
  for (size_t at = hash_of(text, length);; at++) {
    token *slot = &m->tokens[at & (m->token_slots - 1)];
    if (!slot->length || (slot->length == length && memcmp(m->texts + slot->start, text, length) == 0)) return slot;
  }
}

static int32_t id_of(const bpe *m, const char *text, size_t length) {
  const token *slot = token_slot(m, text, length);
  return slot->length ? slot->id : NONE;
}

static int32_t *rank_slot(const bpe *m, int32_t left, int32_t right) {
  for (size_t at = spread((uint64_t)left << 32 | (uint32_t)right);; at++) {
    int32_t *slot = &m->ranks[at & (m->rank_slots - 1)];
    if (!*slot || (m->merges[*slot - 1].left == left && m->merges[*slot - 1].right == right)) return slot;
  }
}

void bpe_add_token(bpe *model, const char *text, size_t length, int32_t id) {
  *token_slot(model, text, length) = (token){(uint32_t)model->text_bytes, (uint32_t)length, id};
  memcpy(model->texts + model->text_bytes, text, length);
  model->text_bytes += length;
  const unsigned char *bytes = (const unsigned char *)text;
  for (size_t i = 1; i < length; i++) model->byte_pairs[bytes[i - 1]][bytes[i] / 8] |= 1 << bytes[i] % 8;
}

void bpe_add_merge(bpe *model, bpe_merge merge) {
  model->merges[model->merge_count++] = merge;
  *rank_slot(model, merge.left, merge.right) = (int32_t)model->merge_count;
}

const bpe_merge *bpe_merges(const bpe *model, size_t *count) {
  *count = model->merge_count;
  return model->merges;
}

// ---- A word's characters

static size_t character_size(const char *text, size_t length) {
  size_t size = 1;
  while (size < 4 && size < length && (text[size] & 0xc0) == 0x80) size++;
  return size;
}

// Writes the id of each byte, unless one has none.
static bool spell_bytes(const bpe *m, const char *character, size_t size, int32_t *ids) {
  for (size_t i = 0; i < size; i++) {
    const char *digits = "0123456789ABCDEF";
    unsigned char byte = (unsigned char)character[i];
    const char name[] = {'<', '0', 'x', digits[byte / 16], digits[byte % 16], '>'};
    ids[i] = id_of(m, name, sizeof name);
    if (ids[i] == NONE) return false;
  }
  return true;
}

// As in the tokenizers package, an unknown token is added only at the next character that needs no byte fallback, so it
// comes after the bytes of any characters between. There are never more ids than bytes.
static bool add_characters(const bpe *m, const char *word, size_t length, bpe_output *out) {
  const bpe_settings *s = &m->settings;
  int32_t *ids = out->ids.items, pending_unk = NONE;
  for (size_t at = 0, size; at < length; at += size) {
    size = character_size(word + at, length - at);
    int32_t id = id_of(m, word + at, size);
    if (id == NONE && s->byte_fallback && spell_bytes(m, word + at, size, ids + out->ids.count)) {
      out->ids.count += size;
      continue;
    }
    if (id == NONE && s->has_unk && s->unk_id == NONE) {
      memcpy(out->unknown, word + at, size);
      out->unknown_bytes = size;
      return false;
    }
    if (pending_unk != NONE && (id != NONE || !s->fuse_unk)) ids[out->ids.count++] = pending_unk;
    if (id != NONE) ids[out->ids.count++] = id;
    pending_unk = id == NONE ? s->unk_id : NONE;
  }
  if (pending_unk != NONE) ids[out->ids.count++] = pending_unk;
  return true;
}

// ---- Merging. The ids form a linked list, and a heap holds each possible merge as its rank and place. One whose
// neighbours have changed since is skipped, so a word of any length takes n log n.

typedef struct {
  int32_t before, after, rank;  // The rank is that of merging with the next, or 0.
} symbol;

static bool push(array *heap, uint64_t key) {
  if (!array_reserve(heap, 1, sizeof key)) return false;
  uint64_t *keys = heap->items;
  size_t place = heap->count++;
  for (; place > 0 && keys[(place - 1) / 2] > key; place = (place - 1) / 2) keys[place] = keys[(place - 1) / 2];
  keys[place] = key;
  return true;
}

static uint64_t pop(array *heap) {
  uint64_t *keys = heap->items, smallest = keys[0], key = keys[--heap->count];
  size_t place = 0;
  for (size_t child; (child = 2 * place + 1) < heap->count; place = child) {
    child += child + 1 < heap->count && keys[child + 1] < keys[child];
    if (keys[child] >= key) break;
    keys[place] = keys[child];
  }
  keys[place] = key;
  return smallest;
}

static bool offer(const bpe *m, const int32_t *ids, int32_t place, bpe_output *out) {
  if (place == NONE) return true;
  symbol *s = (symbol *)out->symbols.items + place;
  s->rank = s->after == NONE ? 0 : *rank_slot(m, ids[place], ids[s->after]);
  return !s->rank || push(&out->heap, (uint64_t)s->rank << 32 | (uint32_t)place);
}

// Merges the ids from `first` on.
static bool merge_ids(const bpe *m, size_t first, bpe_output *out) {
  int32_t *ids = (int32_t *)out->ids.items + first, count = (int32_t)(out->ids.count - first);
  if (count < 2 || m->merge_count == 0) return true;
  if (!array_reserve(&out->symbols, (size_t)count, sizeof(symbol))) return false;
  symbol *symbols = out->symbols.items;
  for (int32_t place = 0; place < count; place++) {
    symbols[place] = (symbol){place - 1, place + 1 < count ? place + 1 : NONE, 0};
    if (!offer(m, ids, place, out)) return false;
  }
  while (out->heap.count > 0) {
    uint64_t key = pop(&out->heap);
    int32_t rank = (int32_t)(key >> 32), place = (int32_t)(uint32_t)key;
    if (symbols[place].rank != rank) continue;
    symbol *gone = &symbols[symbols[place].after];
    ids[place] = m->merges[rank - 1].merged;
    gone->rank = 0;
    symbols[place].after = gone->after;
    if (gone->after != NONE) symbols[gone->after].before = place;
    if (!offer(m, ids, symbols[place].before, out) || !offer(m, ids, place, out)) return false;
  }
  size_t kept = 0;
  for (int32_t place = 0; place != NONE; place = symbols[place].after) ids[kept++] = ids[place];
  out->ids.count = first + kept;
  return true;
}

static bool encode_word(bpe *model, const char *word, size_t length, bpe_output *out) {
  if (length == 0) return true;
  if (!array_reserve(&out->ids, length + CACHED_IDS, sizeof(int32_t))) return false;
  size_t first = out->ids.count;
  int32_t *ids = (int32_t *)out->ids.items + first;
  cached_word *cached = length <= CACHED_BYTES ? &model->cache[hash_of(word, length) & (model->cache_slots - 1)] : NULL;
  if (cached && cached->length == length && memcmp(cached->text, word, length) == 0) {
    memcpy(ids, cached->ids, sizeof cached->ids);
    out->ids.count += cached->count;
    return true;
  }
  if (model->settings.ignore_merges && (*ids = id_of(model, word, length)) != NONE)
    out->ids.count++;
  else if (!add_characters(model, word, length, out) || !merge_ids(model, first, out))
    return false;
  size_t count = out->ids.count - first;
  if (cached && count <= CACHED_IDS) {
    cached->length = (uint8_t)length;
    cached->count = (uint8_t)count;
    memcpy(cached->text, word, length);
    memcpy(cached->ids, ids, count * sizeof *ids);
  }
  return true;
}

// No merge joins two known characters that meet in no token.
static bool is_boundary(const bpe *m, const char *word, size_t before, size_t at, size_t size) {
  unsigned char last = (unsigned char)word[at - 1], next = (unsigned char)word[at];
  return !(m->byte_pairs[last][next / 8] >> next % 8 & 1) && id_of(m, word + before, at - before) != NONE &&
         id_of(m, word + at, size) != NONE;
}

// A tokenizer in SentencePiece's style takes a whole text for one word. Its parts are merged apart, so the cache has
// them.
bool bpe_encode(bpe *model, const char *word, size_t length, bpe_output *out) {
  size_t start = 0;
  if (length > CACHED_BYTES && !model->settings.ignore_merges && model->settings.has_distinct_ids)
    for (size_t before = 0, at = character_size(word, length), size; at < length; before = at, at += size) {
      size = character_size(word + at, length - at);
      if (!is_boundary(model, word, before, at, size)) continue;
      if (!encode_word(model, word + start, at - start, out)) return false;
      start = at;
    }
  return encode_word(model, word + start, length - start, out);
}

void bpe_free_output(bpe_output *out) {
  free(out->ids.items);
  free(out->symbols.items);
  free(out->heap.items);
}
