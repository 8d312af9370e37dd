// A pre-tokenizer: steps that cut a text into words, or change its pieces. Each word goes straight to the model.
#pragma once
#include "bpe.h"
#include "pattern.h"

typedef enum { SPLIT, PREFIX_SPACE, BYTE_LEVEL, METASPACE } step_kind;
typedef enum { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS } split_behavior;
typedef enum { PREPEND_ALWAYS, PREPEND_FIRST, PREPEND_NEVER } prepend_scheme;

typedef struct {
  step_kind kind;
  const pattern *pattern;  // These three are for SPLIT.
  split_behavior behavior;
  bool invert;
  const char *mark;  // These three are for METASPACE.
  size_t mark_length;
  prepend_scheme scheme;
  array changed;  // The piece that it has made last.
  size_t bytes;   // Of all that it has made of this text.
} step;

// Metaspace can mark only the pieces that come from the input's first character. `head` is the number of bytes at the
// start of a piece that do.
typedef struct {
  const char *text;
  size_t length, head;
} piece;

typedef struct {
  step *steps;
  int step_count;
  size_t max_bytes;  // That a step may make of the text.
  bpe *model;
  bpe_output out;
  int failed_step, pattern_error;  // Counted from 1, or 0. With no error of its pattern, it has passed `max_bytes`.
} encoding;

// Appends the ids of a piece of valid UTF-8 to `out`. False on any failure.
bool encode_words(encoding *e, piece text);
