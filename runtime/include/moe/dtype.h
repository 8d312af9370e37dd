// Element types. Code that handles each type in its own way is a switch with no `default`, so the compiler lists what a
// new type still needs.
#pragma once
#include <assert.h>
#include <stdbool.h>
#include <stddef.h>

// In order of promotion: an operation on two types computes in the later one.
typedef enum {
  MOE_BOOL,  // One byte, 0 or 1.
  MOE_UINT8,
  MOE_INT32,
  MOE_INT64,
  MOE_BFLOAT16,
  MOE_FLOAT32,
} moe_dtype;

enum { MOE_DTYPES = MOE_FLOAT32 + 1, MOE_MAX_DIMS = 8 };

// Labels for a switch, as in `case MOE_ANY_FLOAT:`.
// clang-format off
#define MOE_ANY_FLOAT MOE_BFLOAT16: case MOE_FLOAT32
#define MOE_ANY_NON_FLOAT MOE_BOOL: case MOE_UINT8: case MOE_INT32: case MOE_INT64
// clang-format on

typedef enum { MOE_KIND_BOOL, MOE_KIND_INTEGER, MOE_KIND_FLOAT } moe_dtype_kind;

typedef struct {
  const char *name, *safetensors_name;
  size_t size;
  moe_dtype_kind kind;
  bool is_signed;
  int digits;          // Binary digits without the sign. A float's include the leading 1.
  moe_dtype sum_type;  // The narrowest type that kernels and transports add it up in.
} moe_dtype_traits;

static inline const moe_dtype_traits *moe_traits(moe_dtype dtype) {
  static const moe_dtype_traits traits[] = {
      {"bool", "BOOL", 1, MOE_KIND_BOOL, false, 1, MOE_INT32},
      {"uint8", "U8", 1, MOE_KIND_INTEGER, false, 8, MOE_INT32},
      {"int32", "I32", 4, MOE_KIND_INTEGER, true, 31, MOE_INT32},
      {"int64", "I64", 8, MOE_KIND_INTEGER, true, 63, MOE_INT64},
      {"bfloat16", "BF16", 2, MOE_KIND_FLOAT, true, 8, MOE_FLOAT32},
      {"float32", "F32", 4, MOE_KIND_FLOAT, true, 24, MOE_FLOAT32},
  };
  static_assert(sizeof traits / sizeof *traits == MOE_DTYPES, "each type needs a row, in the order of moe_dtype");
  return &traits[dtype];
}

static inline size_t moe_dtype_size(moe_dtype dtype) { return moe_traits(dtype)->size; }
static inline bool moe_dtype_is_float(moe_dtype dtype) { return moe_traits(dtype)->kind == MOE_KIND_FLOAT; }
static inline const char *moe_dtype_name(moe_dtype dtype) { return moe_traits(dtype)->name; }
static inline moe_dtype moe_promote_types(moe_dtype a, moe_dtype b) { return a > b ? a : b; }

// For code that tells the float types apart without a switch, to assert. They follow the integers.
enum { MOE_FLOAT_DTYPES = MOE_DTYPES - MOE_INT64 - 1 };
