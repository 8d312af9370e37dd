// A text file in blocks, for a reader that must hold neither the file nor one of its lines whole.
#pragma once
#include "moe/text.h"

typedef struct {
  const char *text;  // Valid until the next call. NULL after the last block.
  size_t length;
  int64_t first_line;
  int64_t offset;  // How much of the file has been read, or -1 once all has.
} moe_text_block;

// Lines, each with a newline, until there are `bytes`. A line of more than that comes in parts, which are cut between
// two characters. The blocks depend on the text alone.
moe_text_block moe_next_block(moe_lines *lines, size_t bytes);
