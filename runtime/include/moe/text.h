// Text files, delimited records, JSON, and hashing text into the ids of an embedding table.
#pragma once
#include "moe/tensor.h"

// ---- Lines

// Reads a file that may be compressed (gzip, zstd, xz, bzip2) and have any line ending. A file has one encoding.
// Unless it is given, that is UTF-8, UTF-16, UTF-32 or Windows-1252, with or without a byte order mark, and bytes that
// do not fit it are an error.
typedef struct moe_lines moe_lines;

enum { MOE_MAX_LINE_BYTES = 16 << 20 };

moe_lines *moe_lines_open(const char *path);
moe_lines *moe_lines_open_as(const char *path, const char *encoding);  // A name that iconv knows, or NULL.

// The next line in UTF-8, without its ending and valid until the next call. NULL after the last.
const char *moe_next_line(moe_lines *lines, size_t *length);

// Puts the path and the number of the latest line before the message of the current failure.
void moe_blame_line(const moe_lines *lines);

// How many lines have been read.
int64_t moe_line_number(const moe_lines *lines);

// All the lines of a file, each with a newline. They may be of any length, but neither the file nor the text may have
// over `most_bytes`. The scope owns the result.
const char *moe_read_text(const char *path, size_t most_bytes, size_t *length);
const char *moe_read_text_as(const char *path, const char *encoding, size_t max_bytes, size_t *length);

// ---- JSON

// Fails unless the text is one value, in UTF-8, that nests at most 200 deep. It may have byte order marks, comments,
// and a comma before a closing bracket.
bool moe_check_json(const char *text, size_t length);

// ---- Records, as in RFC 4180

typedef struct {
  const char *start;
  size_t length;  // Without the quotes, or if there are none the spaces, around it.
  bool quoted;    // Then two quotes in it stand for one.
  bool last;      // Of its record.
} moe_field;

// Reads the field at `*at`, and moves past the delimiter or the newline after it. Files with tabs are often written
// with no quoting at all, so there a quote that does not enclose a field is a character like any other.
moe_field moe_next_field(const char **at, const char *end, char delimiter);

// ---- N-grams

typedef struct {
  int64_t buckets;
  int words;                              // The longest run of words.
  int least_characters, most_characters;  // Of the runs within a word, with a mark at each end. 0 for none.
} moe_ngram_settings;

typedef struct {
  moe_tensor *ids, *offsets;  // int64: a bag for each text.
} moe_ngrams;

// Text t is bytes bounds[t] to bounds[t + 1] - 1, and `chosen` lists texts. A word is a run of letters and digits, or
// one other character. ASCII letters count as lower case, and all else beyond ASCII as a letter.
moe_ngrams moe_hash_ngrams(moe_tensor *bytes, moe_tensor *bounds, moe_tensor *chosen, moe_ngram_settings settings);

// ---- Click logs in Criteo's format: a line has a label, 13 counts and 26 categories, of which any may be empty.

enum { MOE_CLICK_COUNTS = 13, MOE_CLICK_CATEGORIES = 26 };

typedef struct {
  moe_tensor *labels;  // float32 [n]
  moe_tensor *counts;  // float32 [n, 13]: log(1 + count), or 0 for one that is empty or negative.
  moe_tensor *ids;     // int64 [n, 26]: a hash of each category and its column.
} moe_clicks;

// The next `most` lines, or those that are left. Blank lines, a header and a title above it are skipped.
moe_clicks moe_read_clicks(moe_lines *lines, int64_t most, int64_t buckets);
