#include "io/json.h"

#include <json-c/json_visit.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "io/utf8.h"
#include "moe/status.h"
#include "moe/text.h"

enum { MAX_BYTES = 1 << 30, MAX_SAFE_DIGITS = 18, ESCAPE_BYTES = 6 };

static void destroy_json(void *object) { json_object_put(((moe_json *)object)->root); }

moe_json *moe_json_new(void) { return moe_object_new(sizeof(moe_json), destroy_json); }

static void fail_at(const char *problem, const char *text, const char *place) {
  size_t line = 1;
  const char *line_start = text;
  for (const char *at = text; (at = memchr(at, '\n', (size_t)(place - at))); line++) line_start = ++at;
  size_t column = (size_t)(place - line_start) + 1;
  if (line == 1)
    moe_fail(MOE_FILE_ERROR, "%s at column %zu", problem, column);
  else
    moe_fail(MOE_FILE_ERROR, "%s at line %zu, column %zu", problem, line, column);
}

// ---- What json-c would read wrongly, with no error. These take a text that ends with a zero byte.

// The value of a \uXXXX escape, or -1.
static int code_unit(const char *at) {
  if (strncmp(at, "\\u", 2) != 0) return -1;
  char digits[5] = {0};
  memcpy(digits, at + 2, strnlen(at + 2, 4));
  return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (int)strtol(digits, NULL, 16) : -1;
}

// Copies the escape at `*at`, and moves both pointers on. False for half of a surrogate pair. Pairs are decoded here,
// because json-c before 0.19 turns some of them, such as that of U+1D800, into U+FFFD.
static bool copy_escape(const char **at, char **out) {
  enum { SURROGATE_BITS = 0xfc00, HIGH = 0xd800, LOW = 0xdc00 };
  int unit = code_unit(*at);
  if (unit == 0) {
    *out = stpcpy(*out, MOE_JSON_ZERO);
    *at += ESCAPE_BYTES;
  } else if ((unit & SURROGATE_BITS) == HIGH) {
    int low = code_unit(*at + ESCAPE_BYTES);
    if ((low & SURROGATE_BITS) != LOW) return false;
    *out += utf8proc_encode_char(0x10000 + ((unit - HIGH) << 10) + (low - LOW), (utf8proc_uint8_t *)*out);
    *at += 2 * (size_t)ESCAPE_BYTES;
  } else {
    if ((unit & SURROGATE_BITS) == LOW) return false;
    *(*out)++ = *(*at)++;
    if (**at) *(*out)++ = *(*at)++;
  }
  return true;
}

static size_t comment_length(const char *at) {
  if (strncmp(at, "//", 2) == 0) return strcspn(at, "\r\n");
  if (strncmp(at, "/*", 2) != 0) return 0;
  const char *close = strstr(at + 2, "*/");
  return close ? (size_t)(close + 2 - at) : strlen(at);
}

// Copies the text with zeros in strings and long integers marked (see json.h), and without comments and byte order
// marks. Returns the place of a fault, or else of the end.
static const char *prepare(const char *at, char *out, const char **problem) {
  for (bool in_string = false; *at && !*problem;) {
    size_t span = in_string ? strcspn(at, "\"\\") : strcspn(at, "\"'/\xef-0123456789");
    out = mempcpy(out, at, span);
    at += span;
    if (*at == '\\') {
      if (!copy_escape(&at, &out)) *problem = "half of a surrogate pair stands for no character";
    } else if (*at == '\'') {
      *problem = "a string needs double quotes";
    } else if ((span = strncmp(at, "\xef\xbb\xbf", 3) == 0 ? 3 : comment_length(at))) {
      *out++ = ' ';
      at += span;
    } else if ((span = strspn(at, "-+.eE0123456789"))) {
      out = mempcpy(out, at, span);
      if (span > MAX_SAFE_DIGITS && strspn(at, "-0123456789") == span) out = stpcpy(out, MOE_JSON_LONG_INTEGER);
      at += span;
      // json-c would read "1e-" as 1. A sign alone starts -Infinity.
      if (span > 1 && strchr("-+eE", at[-1])) *problem = "a number ends too early";
    } else if (*at) {
      in_string ^= *at == '"';
      *out++ = *at++;
    }
  }
  *out = 0;
  return at;
}

// ---- Parsing

static const char *describe(enum json_tokener_error error) {
  switch (error) {
    case json_tokener_success: return "there is more after the end";
    case json_tokener_error_depth: return "it nests more than 200 deep";
    case json_tokener_error_parse_eof: return "it ends too early";
    case json_tokener_error_parse_string: return "a backslash stands for no character";
    case json_tokener_error_parse_object_key_name: return "a name in double quotes is expected";
    case json_tokener_error_parse_object_key_sep: return "a colon is expected";
    case json_tokener_error_parse_array:
    case json_tokener_error_parse_object_value_sep: return "a comma is expected";
    default: return "a value is expected";
  }
}

static int note_depth(json_object *value, int flags, json_object *parent, const char *key, size_t *index, void *depth) {
  if (!json_object_is_type(value, json_type_array) && !json_object_is_type(value, json_type_object))
    return JSON_C_VISIT_RETURN_CONTINUE;
  *(int *)depth += flags == JSON_C_VISIT_SECOND ? -1 : 1;
  return *(int *)depth > MOE_JSON_MAX_DEPTH ? JSON_C_VISIT_RETURN_ERROR : JSON_C_VISIT_RETURN_CONTINUE;
}

// Returns what is wrong, or NULL, and leaves in `*stop` how far json-c has read. Its limit counts a number or a string
// as a level, so it is one higher than ours.
static const char *parse(const char *text, json_object **root, size_t *stop) {
  json_tokener *tokener = json_tokener_new_ex(MOE_JSON_MAX_DEPTH + 1);
  if (!tokener) return "out of host memory";
  size_t length = strlen(text);
  json_object_put(*root);
  *root = json_tokener_parse_ex(tokener, text, (int)length + 1);
  enum json_tokener_error error = json_tokener_get_error(tokener);
  *stop = json_tokener_get_parse_end(tokener);
  json_tokener_free(tokener);
  if (*stop > length) *stop = length;
  int depth = 0;
  if (error != json_tokener_success || *stop < length) return describe(error);
  return json_c_visit(*root, 0, note_depth, &depth) < 0 ? describe(json_tokener_error_depth) : NULL;
}

moe_json *moe_json_parse(const char *text, size_t length) {
  if (length > MAX_BYTES) moe_fail(MOE_FILE_ERROR, "it is larger than the limit of 1 GiB");
  moe_json *json = moe_json_new();
  char *source = moe_temporary(length + 1, 1), *prepared = moe_temporary(length + length / 3 + 1, 1);
  if (moe_failed()) return NULL;
  memcpy(source, text, length);
  size_t stop = moe_utf8_prefix(source, length);
  const char *problem = stop < length ? "a string is not UTF-8" : NULL;
  if (!problem) stop = (size_t)(prepare(source, prepared, &problem) - source);
  if (!problem && stop < length) problem = "it holds a zero byte";
  if (!problem && !prepared[strspn(prepared, " \t\r\n")]) {
    moe_fail(MOE_FILE_ERROR, "it is empty");
    return NULL;
  }
  // Preparing moves text, so the place of a fault is looked for in the source.
  if (!problem && (problem = parse(prepared, &json->root, &stop))) parse(source, &json->root, &stop);
  if (problem) fail_at(problem, source, source + stop);
  return problem ? NULL : json;
}

// json-c keeps the text of a number that is written in digits, such as 1e999.
static int refuse_nan(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
                      void *unused) {
  bool is_word = json_object_is_type(value, json_type_double) && !json_object_get_userdata(value);
  return is_word && !isfinite(json_object_get_double(value)) ? JSON_C_VISIT_RETURN_ERROR : JSON_C_VISIT_RETURN_CONTINUE;
}

bool moe_check_json(const char *text, size_t length) {
  moe_scope scope = moe_scope_open();
  moe_json *json = moe_json_parse(text, length);
  if (json && json_c_visit(json->root, 0, refuse_nan, NULL) < 0)
    moe_fail(MOE_FILE_ERROR, "JSON has no NaN or Infinity, but there is one");
  moe_scope_close(scope);
  return !moe_failed();
}
