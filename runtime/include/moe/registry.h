// Operations that describe their own arguments, so that a language can bind them all in one loop. An operation's file
// registers it:
//
//   static moe_tensor *call_matmul(const moe_argument *a) { return moe_matmul(a[0].tensor, a[1].tensor); }
//   MOE_REGISTER(matmul, MOE_ARG_TENSOR, MOE_ARG_TENSOR)
#pragma once
#include "moe/ops.h"

enum { MOE_MAX_ARGUMENTS = 16 };

typedef enum {
  MOE_ARG_TENSOR,
  MOE_ARG_OPTIONAL_TENSOR,  // NULL if absent.
  MOE_ARG_WEIGHT,           // A tensor that may be quantized.
  MOE_ARG_NUMBER,
  MOE_ARG_OPTIONAL_NUMBER,  // NaN if absent.
  MOE_ARG_INTEGER,
  MOE_ARG_OPTIONAL_INTEGER,  // 0 if absent.
  MOE_ARG_FLAG,              // False if absent.
} moe_argument_kind;

typedef union {
  moe_tensor *tensor;
  double number;
  int64_t integer;
  bool flag;
} moe_argument;

typedef struct moe_operation {
  const char *name;
  // One of these two is set.
  moe_tensor *(*call)(const moe_argument *arguments);
  moe_output_and_state (*call_with_state)(const moe_argument *arguments);
  int argument_count;
  moe_argument_kind kinds[MOE_MAX_ARGUMENTS];
  const struct moe_operation *next;
} moe_operation;

// The head of the list, which is complete once the runtime is loaded.
const moe_operation *moe_operations(void);

void moe_register_operation(moe_operation *operation);

// Each registers the function call_NAME under NAME.
#define MOE_REGISTER(NAME, ...) MOE_REGISTER_CALLS(NAME, call_##NAME, NULL, __VA_ARGS__)
#define MOE_REGISTER_WITH_STATE(NAME, ...) MOE_REGISTER_CALLS(NAME, NULL, call_##NAME, __VA_ARGS__)

#define MOE_REGISTER_CALLS(NAME, call, call_with_state, ...)                                     \
  __attribute__((constructor)) static void register_##NAME(void) {                               \
    enum { COUNT = sizeof((moe_argument_kind[]){__VA_ARGS__}) / sizeof(moe_argument_kind) };     \
    static moe_operation operation = {#NAME, call, call_with_state, COUNT, {__VA_ARGS__}, NULL}; \
    moe_register_operation(&operation);                                                          \
  }
