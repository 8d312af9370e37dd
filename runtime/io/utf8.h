#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <utf8proc.h>

// The bytes of the character that a text starts with, or 0 if it is not valid UTF-8. The text is not empty.
static inline size_t moe_character_size(const char *text, size_t length) {
  if ((unsigned char)*text < 0x80) return 1;
  utf8proc_int32_t point;
  utf8proc_ssize_t size = utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)length, &point);
  return size > 0 ? (size_t)size : 0;
}

// How many bytes at the start of a text are valid UTF-8.
static inline size_t moe_utf8_prefix(const char *text, size_t length) {
  size_t at = 0;
  for (size_t size; at < length && (size = moe_character_size(text + at, length - at));) at += size;
  return at;
}
