// Click logs in Criteo's format.
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "io/hash.h"
#include "moe/ops.h"
#include "moe/status.h"
#include "moe/text.h"

enum { CLICK_FIELDS = 1 + MOE_CLICK_COUNTS + MOE_CLICK_CATEGORIES, MAX_DIGITS = 40, MAX_TITLE_LINES = 20 };

// The program may have set a locale with a decimal comma.
static double read_number(const char *text, char **end) {
  static locale_t plain;
  if (!plain) plain = newlocale(LC_ALL_MASK, "C", NULL);
  return plain ? strtod_l(text, end, plain) : strtod(text, end);
}

// NaN unless the field is a whole number. Nearly all are a few digits, which need no strtod. Data frames write 260.0
// or 260,0, but 2.000 may be two thousand.
static double number_in(moe_field field) {
  char text[MAX_DIGITS + 1], *end = NULL;
  double whole = 0;
  size_t digits = 0;
  for (; digits < field.length && field.start[digits] >= '0' && field.start[digits] <= '9'; digits++)
    whole = 10 * whole + (field.start[digits] - '0');
  if (field.length == 0 || field.length > MAX_DIGITS) return NAN;
  if (digits == field.length) return whole;
  memcpy(text, field.start, field.length);
  text[field.length] = 0;
  char *comma = strchr(text, ',');
  if (comma) *comma = '.';
  double value = read_number(text, &end);
  bool is_grouped = field.length > 4 && text[field.length - 4] == '.';
  return *end || !isfinite(value) || value != floor(value) || is_grouped ? NAN : value;
}

// Criteo's own files have tabs, and many copies have commas. A field may hold another delimiter, so the commonest wins.
static char delimiter_of(const char *line, size_t length) {
  if (length > 1 && line[1] == '\t') return '\t';
  size_t tabs = 0, semicolons = 0, commas = 0;
  for (size_t i = 0; i < length; i++) {
    tabs += line[i] == '\t';
    semicolons += line[i] == ';';
    commas += line[i] == ',';
  }
  return (char)(tabs >= semicolons && tabs >= commas ? '\t' : semicolons >= commas ? ';' : ',');
}

typedef enum { BLANK, HEADER, CLICK, OTHER } line_kind;

static line_kind split_line(const char *line, size_t length, moe_field fields[CLICK_FIELDS], int64_t *count) {
  char delimiter = delimiter_of(line, length);
  int64_t filled = *count = 0;
  for (const char *at = line, *end = line + length;;) {
    moe_field field = moe_next_field(&at, end, delimiter);
    if (*count < CLICK_FIELDS) fields[*count] = field;
    ++*count;
    if (field.length > 0) filled = *count;
    if (field.last) break;
  }
  if (filled == 0) return BLANK;
  if (fields[0].length == 5 && strncasecmp(fields[0].start, "label", 5) == 0) return HEADER;
  return *count >= CLICK_FIELDS && filled <= CLICK_FIELDS ? CLICK : OTHER;
}

static int shown(moe_field field) { return field.length < MAX_DIGITS ? (int)field.length : MAX_DIGITS; }

static void store_click(const moe_field *fields, int64_t buckets, float *label, float *counts, int64_t *ids) {
  double clicked = number_in(fields[0]);
  if (clicked != 0 && clicked != 1)
    moe_fail(MOE_FILE_ERROR, "the label must be 0 or 1, not '%.*s'; it is the first field, whatever a header says",
             shown(fields[0]), fields[0].start);
  *label = (float)clicked;
  for (int i = 0; i < MOE_CLICK_COUNTS; i++) {
    moe_field field = fields[1 + i];
    double count = field.length ? number_in(field) : 0;
    if (isnan(count))
      moe_fail(MOE_FILE_ERROR, "field %d must be empty or a whole number in plain digits, not '%.*s'", 2 + i,
               shown(field), field.start);
    counts[i] = count > 0 ? (float)log1p(count) : 0;
  }
  for (int i = 0; i < MOE_CLICK_CATEGORIES; i++) {
    moe_field field = fields[1 + MOE_CLICK_COUNTS + i];
    ids[i] = moe_bucket(moe_hash_text(moe_hash_start((uint64_t)i), field.start, field.length), buckets);
  }
}

// A spreadsheet pads a title to 40 fields, so only the label tells a click from a title.
static bool has_label(const moe_field *fields) { return !isnan(number_in(fields[0])); }

// Called after a line at the top of a file has failed. If a header follows before any click, that line was a title, and
// the failure is cleared.
static void skip_title(moe_lines *lines) {
  char failure[2048];
  const char *message = NULL, *line = NULL;
  moe_status status = moe_take_status(&message);
  snprintf(failure, sizeof failure, "%s", message);
  size_t length = 0;
  while (moe_line_number(lines) <= MAX_TITLE_LINES && (line = moe_next_line(lines, &length))) {
    moe_field fields[CLICK_FIELDS];
    int64_t count = 0;
    line_kind kind = split_line(line, length, fields, &count);
    moe_take_status(NULL);
    if (kind == HEADER) return;
    if (kind == CLICK && has_label(fields)) break;
  }
  moe_take_status(NULL);
  moe_fail(status, "%s", failure);
}

moe_clicks moe_read_clicks(moe_lines *lines, int64_t most, int64_t buckets) {
  moe_device *cpu = moe_device_named("cpu");
  moe_tensor *labels = moe_empty(MOE_SHAPE(most), MOE_FLOAT32, cpu);
  moe_tensor *counts = moe_empty(MOE_SHAPE(most, MOE_CLICK_COUNTS), MOE_FLOAT32, cpu);
  moe_tensor *ids = moe_empty(MOE_SHAPE(most, MOE_CLICK_CATEGORIES), MOE_INT64, cpu);
  if (!MOE_CHECK(buckets >= 1, "there must be at least one bucket")) return (moe_clicks){0};
  int64_t read = 0;
  size_t length = 0;
  bool at_top = moe_line_number(lines) == 0;
  for (const char *line; read < most && (line = moe_next_line(lines, &length));) {
    moe_field fields[CLICK_FIELDS];
    int64_t count = 0;
    line_kind kind = split_line(line, length, fields, &count);
    if (kind == OTHER)
      moe_fail(MOE_FILE_ERROR, "a click has %d fields (a label, %d counts and %d categories), but this line has %lld",
               CLICK_FIELDS, MOE_CLICK_COUNTS, MOE_CLICK_CATEGORIES, (long long)count);
    if (kind == CLICK && !moe_failed())
      store_click(fields, buckets, (float *)moe_data(labels) + read,
                  (float *)moe_data(counts) + read * MOE_CLICK_COUNTS,
                  (int64_t *)moe_data(ids) + read * MOE_CLICK_CATEGORIES);
    at_top = at_top && kind != HEADER && !(kind == CLICK && has_label(fields));
    if (moe_failed()) {
      moe_blame_line(lines);
      if (at_top) skip_title(lines);
      at_top = false;
    } else if (kind == CLICK) {
      read++;
    }
  }
  return (moe_clicks){moe_narrow(labels, 0, 0, read), moe_narrow(counts, 0, 0, read), moe_narrow(ids, 0, 0, read)};
}
