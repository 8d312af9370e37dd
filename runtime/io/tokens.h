// Runs of token ids from a shard of a corpus, or from Megatron's .bin and .idx.
#pragma once
#include "moe/tensor.h"

// Integers in a file, which need not be aligned.
typedef struct {
  const char *path;
  int64_t file_bytes;  // What the file had when it was opened.
  int64_t offset, count;
  int size;  // 1, 2, 4 or 8.
  bool is_signed;
} moe_stored_integers;

typedef struct {
  moe_stored_integers ids;
  moe_stored_integers starts;  // Where each sequence starts, in rising order.
  int64_t start_unit;          // What one token adds to a start.
  moe_stored_integers
      firsts;  // Each document's first sequence, in the file of `starts`. With none, each is a document.
  int64_t vocab_size;
} moe_token_file;

typedef struct {
  moe_tensor *ids;     // int64
  moe_tensor *starts;  // bool: whether a document starts at this token.
} moe_tokens;

// The files are mapped for one call. So no number of shards meets a limit on open files or mappings, none of their
// pages stay resident, and a file that has been cut since is a failure and not a bus fault.
moe_tokens moe_read_tokens(const moe_token_file *file, int64_t first, int64_t count);
