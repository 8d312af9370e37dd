// Oniguruma's patterns, with the syntax and the order of matches of the `tokenizers` package.
#pragma once
#include <oniguruma.h>
#include <stdbool.h>
#include <stddef.h>

#define PATTERN "moe.Pattern"

enum { MAX_TEXT_BYTES = 1 << 30 };

typedef struct {
  OnigRegex regex;
  OnigRegion *match;
  OnigMatchParam *limits;
} pattern;

typedef struct {
  const pattern *pattern;
  const char *text;
  int length;
  int first, end;  // Of the latest match.
  int error;       // Oniguruma's, or 0.
} search;

// The text is valid UTF-8 of at most MAX_TEXT_BYTES.
search search_begin(const pattern *p, const char *text, size_t length);

// False after the last match, or on an error. A match may be empty, except at the end of the previous match or in an
// empty text.
bool search_next(search *s);
