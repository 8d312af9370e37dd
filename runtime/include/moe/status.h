// Errors. The first failure is kept with its message, and until it is taken every call does nothing and returns NULL
// or false. So calls can be nested like arithmetic, and checked once at the end.
//
// The runtime is used from one thread. It never prints, exits or jumps.
#pragma once
#include <stdbool.h>

typedef enum {
  MOE_OK,
  MOE_INVALID,  // The caller's mistake: a shape, a type, an id.
  MOE_OUT_OF_MEMORY,
  MOE_DEVICE_ERROR,
  MOE_FILE_ERROR,
  MOE_LATE_FAULT,  // A mistake in an earlier call, which only a device could find.
  MOE_RANK_ERROR,  // Another rank has failed, disagrees or does not answer.
} moe_status;

enum { MOE_MESSAGE_BYTES = 2048 };

bool moe_failed(void);

// Records a failure unless there is one already. Always returns false.
bool moe_fail(moe_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));

// Puts "context: " before the message of the current failure, if there is one.
void moe_blame(const char *context);

// Returns and clears the status. The message stays valid until the next failure.
moe_status moe_take_status(const char **message);

// A warning goes to the handler. There is none by default.
void moe_set_warning_handler(void (*handler)(const char *message));
void moe_warn(const char *message);

// Whether all is well and `condition` holds. After a failure it is not evaluated, so it may follow pointers that a
// failed call left NULL.
#define MOE_CHECK(condition, ...) (!moe_failed() && ((condition) || (moe_fail(MOE_INVALID, __VA_ARGS__), false)))
