#include "moe/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static moe_status current;
static char text[MOE_MESSAGE_BYTES];
static void (*warning_handler)(const char *message);

bool moe_failed(void) { return current != MOE_OK; }

bool moe_fail(moe_status status, const char *format, ...) {
  if (moe_failed()) return false;
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  current = status;
  return false;
}

void moe_blame(const char *context) {
  if (!moe_failed()) return;
  char cause[sizeof text];
  memcpy(cause, text, sizeof text);
  moe_status status = moe_take_status(NULL);
  moe_fail(status, "%s: %s", context, cause);
}

moe_status moe_take_status(const char **message) {
  moe_status status = current;
  if (message) *message = status == MOE_OK ? "" : text;
  current = MOE_OK;
  return status;
}

void moe_set_warning_handler(void (*handler)(const char *message)) { warning_handler = handler; }

void moe_warn(const char *message) {
  if (warning_handler) warning_handler(message);
}
