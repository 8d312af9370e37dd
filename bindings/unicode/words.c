#include "words.h"

#include <string.h>

static bool run_step(encoding *e, int index, piece p);

// ---- Splitting

// Whether a stretch joins the one before it, given which of the two are delimiters.
static bool joins(split_behavior behavior, bool before, bool this) {
  switch (behavior) {
    case ISOLATED:
    case REMOVED: return false;
    case MERGED_WITH_PREVIOUS: return this && !before;
    case MERGED_WITH_NEXT: return before && !this;
    case CONTIGUOUS: return before == this;
  }
  return false;
}

typedef struct {
  int index;
  piece whole;
  size_t start, end;  // Of the piece that is being put together.
  bool after_delimiter;
} splitting;

static bool end_piece(encoding *e, splitting *s) {
  size_t start = s->start, head = s->whole.head;
  s->start = s->end;
  if (s->end == start || (s->after_delimiter && e->steps[s->index].behavior == REMOVED)) return true;
  return run_step(e, s->index + 1, (piece){s->whole.text + start, s->end - start, head > start ? head - start : 0});
}

static bool add_stretch(encoding *e, splitting *s, size_t end, bool is_match) {
  const step *split = &e->steps[s->index];
  bool is_delimiter = is_match != split->invert;
  if (!joins(split->behavior, s->after_delimiter, is_delimiter) && !end_piece(e, s)) return false;
  s->end = end;
  s->after_delimiter = is_delimiter;
  return true;
}

// An empty match splits too.
static bool split(encoding *e, int index, piece p) {
  splitting s = {.index = index, .whole = p};
  search found = search_begin(e->steps[index].pattern, p.text, p.length);
  while (search_next(&found)) {
    size_t first = (size_t)(found.first < found.end ? found.first : found.end);
    if (first > s.end && !add_stretch(e, &s, first, false)) return false;
    if (!add_stretch(e, &s, (size_t)found.end, true)) return false;
  }
  if (found.error) {
    e->failed_step = index + 1;
    e->pattern_error = found.error;
    return false;
  }
  return (s.end == p.length || add_stretch(e, &s, p.length, false)) && end_piece(e, &s);
}

// ---- Changing a piece

// Room for a step's result of at most `bytes`, or NULL.
static char *room_for(encoding *e, int index, size_t bytes) {
  step *s = &e->steps[index];
  if (s->bytes + bytes > e->max_bytes) e->failed_step = index + 1;
  return !e->failed_step && array_reserve(&s->changed, bytes, 1) ? s->changed.items : NULL;
}

static bool pass_on(encoding *e, int index, piece changed) {
  e->steps[index].bytes += changed.length;
  return run_step(e, index + 1, changed);
}

static bool prefix_space(encoding *e, int index, piece p) {
  if (*p.text == ' ') return run_step(e, index + 1, p);
  char *out = room_for(e, index, p.length + 1);
  if (!out) return false;
  *out = ' ';
  memcpy(out + 1, p.text, p.length);
  return pass_on(e, index, (piece){out, p.length + 1, p.head ? p.head + 1 : 0});
}

// GPT-2's alphabet, as in lua/moe/tokenizer/byte_level.lua.
static unsigned character_of(unsigned byte) {
  if (byte <= 32) return 256 + byte;
  if (byte >= 127 && byte <= 160) return 289 + (byte - 127);
  return byte == 173 ? 323 : byte;
}

static bool byte_level(encoding *e, int index, piece p) {
  char *out = room_for(e, index, 2 * p.length);
  if (!out) return false;
  piece changed = {.text = out};
  for (size_t i = 0; i < p.length; i++) {
    unsigned point = character_of((unsigned char)p.text[i]);
    if (point >= 0x80) out[changed.length++] = (char)(0xc0 | point >> 6);
    out[changed.length++] = (char)(point >= 0x80 ? 0x80 | (point & 0x3f) : point);
    if (i < p.head) changed.head = changed.length;
  }
  return pass_on(e, index, changed);
}

static bool metaspace(encoding *e, int index, piece p) {
  const step *s = &e->steps[index];
  size_t mark = s->mark_length, bytes = mark;
  for (size_t i = 0; i < p.length; i++) bytes += p.text[i] == ' ' ? mark : 1;
  char *out = room_for(e, index, bytes);
  if (!out) return false;
  piece changed = {.text = out, .length = mark};
  memcpy(out, s->mark, mark);
  for (size_t i = 0; i < p.length; i++) {
    if (p.text[i] == ' ')
      memcpy(out + changed.length, s->mark, mark);
    else
      out[changed.length] = p.text[i];
    changed.length += p.text[i] == ' ' ? mark : 1;
    if (i < p.head) changed.head = changed.length;
  }
  bool wants_mark = s->scheme == PREPEND_ALWAYS || (s->scheme == PREPEND_FIRST && p.head);
  if (!wants_mark || (changed.length >= 2 * mark && memcmp(out + mark, s->mark, mark) == 0))
    changed = (piece){out + mark, changed.length - mark, changed.head ? changed.head - mark : 0};
  return pass_on(e, index, changed);
}

static bool run_step(encoding *e, int index, piece p) {
  if (p.length == 0) return true;
  if (index == e->step_count) return bpe_encode(e->model, p.text, p.length, &e->out);
  switch (e->steps[index].kind) {
    case SPLIT: return split(e, index, p);
    case PREFIX_SPACE: return prefix_space(e, index, p);
    case BYTE_LEVEL: return byte_level(e, index, p);
    case METASPACE: return metaspace(e, index, p);
  }
  return false;
}

bool encode_words(encoding *e, piece text) {
  bool is_done = run_step(e, 0, text);
  for (step *s = e->steps; s < e->steps + e->step_count; s++) {
    free(s->changed.items);
    s->changed = (array){0};
    s->bytes = 0;
  }
  return is_done;
}
