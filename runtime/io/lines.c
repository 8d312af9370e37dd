// Reading a text file line by line, whatever its compression, encoding and line endings.
#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "io/blocks.h"
#include "io/encoding.h"
#include "io/unpack.h"
#include "io/utf8.h"
#include "moe/status.h"
#include "moe/text.h"

enum { CHUNK = 1 << 16, MAX_NAME_BYTES = 64 };

typedef struct {
  char *bytes;
  size_t length, room;
} buffer;

struct moe_lines {
  moe_object object;
  moe_unpacker *file;  // NULL once it has been read, since the object may wait long to be collected.
  size_t max_line_bytes;
  bool started, ended;
  char encoding[MAX_NAME_BYTES];  // Empty while none is given and all has been ASCII.
  iconv_t converter;              // NULL for ASCII and UTF-8.
  bool refuses_utf8;              // Set if Windows-1252 is only assumed, since it would garble a line of UTF-8.
  bool is_invalid;                // Whether `text` stops before bytes that are not in the encoding.
  char raw[CHUNK];
  size_t raw_length;  // Bytes that have been read and not yet converted.
  buffer text;        // In UTF-8. Its first `taken` bytes have been returned.
  size_t taken;
  bool after_return;  // Whether the last line ended with a carriage return, so that a newline now belongs to it.
  bool inside_line;   // Whether only a part of the latest line has been returned.
  buffer whole;
  int64_t number;
  char path[];
};

static void close_file(moe_lines *lines) {
  moe_unpacker_close(lines->file);
  lines->file = NULL;
}

static void destroy_lines(void *object) {
  moe_lines *lines = object;
  close_file(lines);
  if (lines->converter) iconv_close(lines->converter);
  free(lines->text.bytes);
  free(lines->whole.bytes);
}

static void set_encoding(moe_lines *lines, const char *encoding) {
  if (!encoding) return;
  snprintf(lines->encoding, sizeof lines->encoding, "%s", encoding);
  if (strcmp(encoding, "UTF-8") == 0) return;
  iconv_t opened = iconv_open("UTF-8", encoding);
  if ((intptr_t)opened != -1) lines->converter = opened;
  if (!lines->converter || !*encoding)
    moe_fail(MOE_INVALID, "this system has no encoding '%s'; `iconv -l` lists those that it has", lines->encoding);
}

moe_lines *moe_lines_open(const char *path) { return moe_lines_open_as(path, NULL); }

moe_lines *moe_lines_open_as(const char *path, const char *encoding) {
  moe_lines *lines = moe_object_new(sizeof *lines + strlen(path) + 1, destroy_lines);
  if (!lines) return NULL;
  memcpy(lines->path, path, strlen(path) + 1);
  lines->max_line_bytes = MOE_MAX_LINE_BYTES;
  lines->file = moe_unpacker_open(path);
  set_encoding(lines, encoding);
  return moe_failed() ? NULL : lines;
}

int64_t moe_line_number(const moe_lines *lines) { return lines ? lines->number : 0; }

void moe_blame_line(const moe_lines *lines) {
  char place[1024];
  snprintf(place, sizeof place, "%.1000s:%lld", lines->path, (long long)lines->number);
  moe_blame(place);
}

static bool reserve(buffer *b, size_t more) {
  if (b->room - b->length > more) return true;
  char *larger = realloc(b->bytes, 2 * (b->length + more) + 1);
  if (!larger) return moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
  *b = (buffer){larger, b->length, 2 * (b->length + more) + 1};
  return true;
}

static void convert(moe_lines *lines, char **from, size_t *length) {
  enum { SPARE_BYTES = 64 };
  buffer *text = &lines->text;
  int error = E2BIG;
  while (error == E2BIG && reserve(text, 2 * (length ? *length : 0) + SPARE_BYTES)) {
    char *out = text->bytes + text->length;
    size_t room = text->room - text->length - 1;
    error = iconv(lines->converter, from, length, &out, &room) == (size_t)-1 ? errno : 0;
    text->length = (size_t)(out - text->bytes);
  }
  if (error == EILSEQ) lines->is_invalid = true;
}

// Settles the encoding of a file for which none was given, once `raw` shows it. Returns how many bytes can be taken.
static size_t choose_encoding(moe_lines *lines) {
  size_t ascii = 0;
  while (ascii < lines->raw_length && (unsigned char)lines->raw[ascii] < 0x80) ascii++;
  if (ascii == lines->raw_length || ascii > CHUNK / 2) return ascii;  // The next chunk makes a better sample.
  set_encoding(lines, moe_narrow_encoding(lines->raw, lines->raw_length, lines->path));
  lines->refuses_utf8 = lines->converter != NULL;
  return lines->raw_length;
}

// Appends the first bytes of `raw` to `text`. A character that is cut off at the end stays in `raw`.
static void take_raw(moe_lines *lines, size_t length) {
  char *rest = lines->raw;
  if (lines->converter) {
    size_t usable = lines->refuses_utf8 ? moe_find_utf8_line(lines->raw, length) : length;
    lines->is_invalid = usable < length;
    convert(lines, &rest, &usable);
    if (lines->ended) convert(lines, NULL, NULL);  // Some encodings hold a character back for a combining mark.
    if (lines->ended && usable > 0) lines->is_invalid = true;
  } else if (reserve(&lines->text, length)) {
    memcpy(lines->text.bytes + lines->text.length, rest, length);
    lines->text.length += length;
    rest += length;
  }
  lines->raw_length -= (size_t)(rest - lines->raw);
  memmove(lines->raw, rest, lines->raw_length);
}

static bool read_chunk(moe_lines *lines) {
  size_t got = moe_unpack(lines->file, lines->raw + lines->raw_length, CHUNK - lines->raw_length);
  if (moe_failed()) return false;
  lines->ended = got == 0;
  if (lines->ended) close_file(lines);
  lines->raw_length += got;
  // No text in UTF-8 starts with one of these signatures, so it holds even if UTF-8 was given.
  if (!lines->started && !lines->converter) set_encoding(lines, moe_wide_encoding(lines->raw, lines->raw_length));
  size_t length = *lines->encoding ? lines->raw_length : choose_encoding(lines);
  lines->started = true;
  if (!moe_failed()) take_raw(lines, length);
  return !moe_failed();
}

static bool fail_encoding(const moe_lines *lines) {
  if (lines->refuses_utf8)
    return moe_fail(MOE_FILE_ERROR, "the text is neither UTF-8 nor Windows-1252 throughout; " MOE_ENCODING_ADVICE);
  return moe_fail(MOE_FILE_ERROR, "the %s text is damaged or cut short; " MOE_ENCODING_ADVICE, lines->encoding);
}

// Reads on until the text that is not yet taken holds a whole line, or over `enough` of one, and returns that length.
static size_t find_line(moe_lines *lines, size_t enough) {
  buffer *text = &lines->text;
  for (size_t length = 0;;) {
    if (lines->after_return && lines->taken < text->length) {
      lines->taken += text->bytes[lines->taken] == '\n';
      lines->after_return = false;
    }
    if (text->bytes) {
      text->bytes[text->length] = 0;
      length += strcspn(text->bytes + lines->taken + length, "\r\n");
    }
    if (length > enough) return length;
    if (length > lines->max_line_bytes)
      return moe_fail(MOE_FILE_ERROR, "the line is over %zu MiB", lines->max_line_bytes >> 20);
    if (lines->taken + length < text->length) return length;
    if (lines->is_invalid) return fail_encoding(lines);
    if (lines->ended) return length;
    if (text->bytes && lines->taken) memmove(text->bytes, text->bytes + lines->taken, length);
    text->length = length;
    lines->taken = 0;
    if (!read_chunk(lines)) return 0;
  }
}

// The rest of a line, or as many whole characters of it as fit `max_bytes`.
static const char *next_part(moe_lines *lines, size_t max_bytes, size_t *length) {
  if (moe_failed()) return NULL;
  *length = find_line(lines, max_bytes);
  if (!moe_failed() && lines->taken == lines->text.length) return NULL;
  bool starts_line = !lines->inside_line;
  lines->number += starts_line;
  const char *line = NULL;
  if (!moe_failed()) {
    char *start = lines->text.bytes + lines->taken;
    lines->inside_line = *length > max_bytes;
    if (lines->inside_line)
      for (*length = max_bytes; *length + 3 > max_bytes && (start[*length] & 0xc0) == 0x80;) --*length;
    bool has_ending = !lines->inside_line && lines->taken + *length < lines->text.length;
    if (has_ending && !start[*length]) moe_fail(MOE_FILE_ERROR, "the line holds a zero byte, so this is no text file");
    lines->after_return = start[*length] == '\r';
    lines->taken += *length + has_ending;
    if (moe_utf8_prefix(start, *length) < *length) fail_encoding(lines);
    // Byte order marks also turn up inside a file that was joined from several.
    for (; starts_line && *length >= 3 && memcmp(start, "\xef\xbb\xbf", 3) == 0; start += 3) *length -= 3;
    line = moe_failed() ? NULL : start;
  }
  if (moe_failed()) moe_blame_line(lines);
  return line;
}

const char *moe_next_line(moe_lines *lines, size_t *length) { return next_part(lines, SIZE_MAX, length); }

moe_text_block moe_next_block(moe_lines *lines, size_t bytes) {
  if (!MOE_CHECK(bytes >= 4 && bytes <= MOE_MAX_LINE_BYTES, "a block has from 4 bytes to 16 MiB"))
    return (moe_text_block){0};
  int64_t first_line = lines->number + !lines->inside_line;
  buffer *whole = &lines->whole;
  whole->length = 0;
  size_t length = 0;
  for (const char *part;
       whole->length < bytes && (part = next_part(lines, bytes, &length)) && reserve(whole, length + 1);) {
    memcpy(whole->bytes + whole->length, part, length);
    whole->length += length;
    if (!lines->inside_line) whole->bytes[whole->length++] = '\n';
  }
  if (moe_failed() || whole->length == 0) return (moe_text_block){0};
  return (moe_text_block){whole->bytes, whole->length, first_line, lines->file ? moe_unpacker_offset(lines->file) : -1};
}

const char *moe_read_text(const char *path, size_t most_bytes, size_t *length) {
  return moe_read_text_as(path, NULL, most_bytes, length);
}

const char *moe_read_text_as(const char *path, const char *encoding, size_t max_bytes, size_t *length) {
  moe_lines *lines = moe_lines_open_as(path, encoding);
  if (!lines) return NULL;
  struct stat info;
  bool fits = stat(path, &info) != 0 || (size_t)info.st_size <= max_bytes;
  buffer *whole = &lines->whole;
  lines->max_line_bytes = max_bytes;
  for (const char *line; fits && (line = moe_next_line(lines, length));) {
    fits = whole->length + *length <= max_bytes;
    if (!fits || !reserve(whole, *length + 1)) break;
    memcpy(whole->bytes + whole->length, line, *length);
    whole->length += *length;
    whole->bytes[whole->length++] = '\n';
  }
  if (!fits) moe_fail(MOE_FILE_ERROR, "%s is larger than the limit of %zu MiB", path, max_bytes >> 20);
  *length = moe_failed() ? 0 : whole->length;
  return moe_failed() ? NULL : whole->length ? whole->bytes : "";
}
