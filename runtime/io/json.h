// JSON through json-c. The bindings share this header; it is not installed.
#pragma once
#include <json-c/json.h>
#include <stddef.h>

#include "moe/object.h"

enum { MOE_JSON_MAX_DEPTH = 200 };

// json-c ends a key at a zero byte, so in keys and parsed strings these two bytes, which are not UTF-8, stand for one.
#define MOE_JSON_ZERO "\xc0\x80"

// json-c clamps an integer to 64 bits, so one that may not fit is parsed as a real whose text has this ending.
#define MOE_JSON_LONG_INTEGER "e-000"

typedef struct {
  moe_object object;
  json_object *root;  // NULL stands for null.
} moe_json;

// The scope owns the result of either.
moe_json *moe_json_new(void);

// Accepts what moe_check_json does, and also NaN, Infinity and -Infinity.
moe_json *moe_json_parse(const char *text, size_t length);
