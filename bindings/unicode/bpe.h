// Byte-pair encoding: a word starts as characters, and the neighbours that rank first are merged, while any can be.
#pragma once
#include <stdint.h>

#include "array.h"

typedef struct {
  int32_t left, right, merged;
} bpe_merge;

typedef struct {
  size_t tokens, token_bytes, merges;
  bool byte_fallback, fuse_unk, ignore_merges;
  bool has_distinct_ids, has_unk;
  int32_t unk_id;  // -1 if the vocabulary lacks it, or there is none.
} bpe_settings;

typedef struct bpe bpe;

// A model lies in one block of memory, which the caller owns. All tokens are added first, then the merges by rank.
size_t bpe_size(const bpe_settings *settings);
bpe *bpe_init(void *block, const bpe_settings *settings);
void bpe_add_token(bpe *model, const char *text, size_t length, int32_t id);
void bpe_add_merge(bpe *model, bpe_merge merge);
const bpe_merge *bpe_merges(const bpe *model, size_t *count);

// The ids so far, and the space for working on a word. It starts as zeros.
typedef struct {
  array ids, symbols, heap;
  char unknown[4];  // The character that needed an `unk_token` which the vocabulary lacks.
  size_t unknown_bytes;
} bpe_output;

// Appends the ids of a word of valid UTF-8. False if there is no memory, or with `unknown` set.
bool bpe_encode(bpe *model, const char *word, size_t length, bpe_output *out);
void bpe_free_output(bpe_output *out);
