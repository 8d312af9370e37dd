#include "io/encoding.h"

#include <iconv.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <uchardet.h>

#include "io/utf8.h"
#include "moe/object.h"
#include "moe/status.h"

const char *moe_wide_encoding(const char *head, size_t length) {
  // A question mark matches any byte but zero.
  static const struct {
    const char *bytes, *name;
    size_t length;
  } signatures[] = {
      {"\0\0\xfe\xff", "UTF-32BE", 4}, {"\0\0\0?", "UTF-32BE", 4},  {"\xff\xfe\0\0", "UTF-32LE", 4},
      {"?\0\0\0", "UTF-32LE", 4},      {"\xfe\xff", "UTF-16BE", 2}, {"\0?", "UTF-16BE", 2},
      {"\xff\xfe", "UTF-16LE", 2},     {"?\0", "UTF-16LE", 2},
  };
  for (size_t i = 0; i < sizeof signatures / sizeof *signatures; i++) {
    const char *bytes = signatures[i].bytes;
    size_t at = 0;
    while (at < length && at < signatures[i].length && (bytes[at] == '?' ? head[at] != 0 : head[at] == bytes[at])) at++;
    if (at == signatures[i].length) return signatures[i].name;
  }
  return NULL;
}

// The characters beyond ASCII that are valid UTF-8, less the bytes that are not.
static long utf8_margin(const char *text, size_t length) {
  long margin = 0;
  for (size_t at = 0; at < length;) {
    size_t size = moe_character_size(text + at, length - at);
    margin += (size > 1) - (size == 0);
    at += size ? size : 1;
  }
  return margin;
}

size_t moe_find_utf8_line(const char *text, size_t length) {
  for (size_t start = 0, end = 0; start < length; start = ++end) {
    while (end < length && text[end] != '\n' && text[end] != '\r') end++;
    if (utf8_margin(text + start, end - start) > 0) return start;
  }
  return length;
}

// The sample in UTF-8, as far as it is valid in the encoding. The scope owns the result.
static const char *decoded(const char *sample, size_t length, const char *encoding) {
  size_t room = 4 * length;
  char *text = moe_temporary(room + 1, 1), *out = text, *in = (char *)sample;
  iconv_t converter = text ? iconv_open("UTF-8", encoding) : NULL;
  if (!converter || (intptr_t)converter == -1) return "";
  (void)iconv(converter, &in, &length, &out, &room);
  iconv_close(converter);
  return text;
}

static bool is_among(const char *name, const char *const *names) {
  while (*names && strcmp(name, *names) != 0) names++;
  return *names != NULL;
}

const char *moe_narrow_encoding(const char *sample, size_t length, const char *path) {
  // uchardet gives an empty name if it cannot tell.
  static const char *const western[] = {"", "ASCII", "UTF-8", "ISO-8859-1", "ISO-8859-15", NULL};
  static const char *const other_latin[] = {
      "ISO-8859-2",   "ISO-8859-3",   "ISO-8859-4",   "ISO-8859-9", "ISO-8859-10", "ISO-8859-13",       "ISO-8859-16",
      "WINDOWS-1250", "WINDOWS-1257", "WINDOWS-1258", "IBM852",     "VISCII",      "MAC-CENTRALEUROPE", NULL};
  // uchardet rules UTF-8 out at the first stray byte, and any other encoding would garble the rest.
  if (utf8_margin(sample, length) >= 0) return "UTF-8";
  uchardet_t detector = uchardet_new();
  uchardet_handle_data(detector, sample, length);
  uchardet_data_end(detector);
  char guess[64], warning[MOE_MESSAGE_BYTES];
  snprintf(guess, sizeof guess, "%s", uchardet_get_charset(detector));
  uchardet_delete(detector);

  if (is_among(guess, western) || strcmp(decoded(sample, length, guess), decoded(sample, length, "WINDOWS-1252")) == 0)
    return "WINDOWS-1252";
  if (!is_among(guess, other_latin)) {
    moe_fail(MOE_FILE_ERROR, "the text is not UTF-8, and may be %s; " MOE_ENCODING_ADVICE, guess);
    return NULL;
  }
  // uchardet often takes a short Western text for one of these, so the text is not refused.
  snprintf(warning, sizeof warning, "%.1000s is read as Windows-1252, but may be %s; " MOE_ENCODING_ADVICE, path,
           guess);
  moe_warn(warning);
  return "WINDOWS-1252";
}
