// The fields of delimited records. libcsv reads those in quotes. Any other runs up to the next delimiter, and is taken
// in place, which makes a click log three times as fast to read.
#include <csv.h>
#include <string.h>

#include "moe/status.h"
#include "moe/text.h"

enum { BUFFER_STEP = 1 << 12 };

static bool is_blank(char c, char delimiter) { return (c == ' ' || c == '\t') && c != delimiter; }

static int is_newline(unsigned char c) { return c == '\n'; }

static const char *next_separator(const char *at, const char *end, char delimiter) {
  while (at < end && *at != delimiter && *at != '\n') at++;
  return at;
}

// libcsv gives a copy of the value, in which a doubled quote has become one. The field keeps both.
static void end_field(void *value, size_t length, void *context) {
  moe_field *field = context;
  field->quoted = true;
  field->length = length;
  for (size_t i = 0; i < length; i++) field->length += ((const char *)value)[i] == '"';
}

// Reads the field whose opening quote is at `*at`, and moves to the separator after it. Returns what is wrong, or NULL.
static const char *read_quoted(const char **at, const char *end, char delimiter, moe_field *field) {
  struct csv_parser parser;
  csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI);
  csv_set_delim(&parser, (unsigned char)delimiter);
  csv_set_term_func(&parser, is_newline);
  csv_set_blk_size(&parser, BUFFER_STEP);
  *field = (moe_field){.start = *at + 1};
  const char *problem = NULL;
  // libcsv cannot be stopped, so it gets the text up to each place where the field may end.
  for (const char *from = *at; !field->quoted && !problem; from = *at + (*at < end)) {
    *at = next_separator(from, end, delimiter);
    size_t length = (size_t)(*at - from) + (*at < end);
    if (csv_parse(&parser, from, length, end_field, NULL, field) != length)
      problem = csv_error(&parser) == CSV_EPARSE ? "text follows a closing quote; double each quote within a field"
                                                 : "out of host memory";
    else if (*at == end && csv_fini(&parser, end_field, NULL, field) != 0)
      problem = "a quote is never closed";
  }
  csv_free(&parser);
  return problem;
}

moe_field moe_next_field(const char **at, const char *end, char delimiter) {
  const char *start = *at;
  while (start < end && is_blank(*start, delimiter)) start++;
  moe_field field = {0};
  const char *after = start;
  if (start < end && *start == '"') {
    const char *problem = read_quoted(&after, end, delimiter, &field);
    if (problem && delimiter != '\t') {
      moe_fail(MOE_FILE_ERROR, "%s", problem);
      *at = end;
      return (moe_field){.start = start, .last = true};
    }
    // With both a tab and a newline between them, two quotes are stray ones in different records.
    if (delimiter == '\t' && memchr(field.start, '\t', field.length) && memchr(field.start, '\n', field.length))
      field.quoted = false;
  }
  if (!field.quoted) {
    after = next_separator(start, end, delimiter);
    field = (moe_field){.start = start, .length = (size_t)(after - start)};
    while (field.length > 0 && is_blank(start[field.length - 1], delimiter)) field.length--;
  }
  field.last = after == end || *after == '\n';
  *at = after + (after < end);
  return field;
}
