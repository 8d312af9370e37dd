// zlib reads gzip and plain files, and libarchive the rest. That is loaded when a file first needs it, since it brings
// an XML parser and ICU with it.
#include "io/unpack.h"

#include <archive.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "moe/status.h"

struct moe_unpacker {
  gzFile file;
  bool started;
  const char *compression;  // With `archive`, for those that libarchive reads.
  struct archive *archive;
  char input[1 << 16];
  size_t taken, length;  // Of `input`.
};

// clang-format off
#define ARCHIVE_FUNCTIONS(X)                                                                            \
  X(read_new) X(read_support_filter_zstd) X(read_support_filter_xz) X(read_support_filter_bzip2)        \
  X(read_support_format_raw) X(read_support_format_empty) X(read_open) X(read_next_header) X(read_data) \
  X(read_free) X(error_string)
// clang-format on

#define DECLARE(name) __typeof__(archive_##name) *(name);
static struct { ARCHIVE_FUNCTIONS(DECLARE) } library;

static bool load_library(const char *compression) {
  void *handle = dlopen("libarchive.so.13", RTLD_NOW | RTLD_LOCAL);
#define LOAD(name) &&(library.name = (__typeof__(library.name))dlsym(handle, "archive_" #name))
  if (handle ARCHIVE_FUNCTIONS(LOAD)) return true;
  return moe_fail(MOE_FILE_ERROR, "reading %s needs libarchive: %s", compression, dlerror());
}

static const char *compression_of(const char *head, size_t length) {
  if (length < 10) return NULL;
  // A stream of zstd may start with a frame to be skipped, as those of pzstd do.
  if (memcmp(head, "\x28\xb5\x2f\xfd", 4) == 0 || ((*head & 0xf0) == 0x50 && memcmp(head + 1, "\x2a\x4d\x18", 3) == 0))
    return "zstd";
  if (memcmp(head, "\3757zXZ", 6) == 0) return "xz";
  bool has_block = memcmp(head + 4, "1AY&SY", 6) == 0 || memcmp(head + 4, "\x17rE8P\x90", 6) == 0;
  return memcmp(head, "BZh", 3) == 0 && has_block ? "bzip2" : NULL;
}

// Whether `input` has bytes that are not yet taken, after reading on if need be.
static bool fill_input(moe_unpacker *u) {
  if (u->taken < u->length) return true;
  int got = gzread(u->file, u->input, sizeof u->input), code = Z_OK;
  if (got <= 0) gzerror(u->file, &code);
  if (code != Z_OK)
    return moe_fail(MOE_FILE_ERROR, "%s", code == Z_ERRNO ? strerror(errno) : "the gzip data is damaged or cut short");
  u->taken = 0;
  u->length = (size_t)got;
  return got > 0;
}

static la_ssize_t give_input(struct archive *archive, void *unpacker, const void **bytes) {
  moe_unpacker *u = unpacker;
  if (!fill_input(u)) return moe_failed() ? -1 : 0;
  *bytes = u->input;
  u->taken = u->length;
  return (la_ssize_t)u->length;
}

static void fail_archive(const moe_unpacker *u) {
  const char *cause = library.error_string(u->archive);
  moe_fail(MOE_FILE_ERROR, "the %s data is damaged or cut short (%s)", u->compression,
           cause ? cause : "no cause given");
}

static void start(moe_unpacker *u) {
  u->started = true;
  u->compression = fill_input(u) ? compression_of(u->input, u->length) : NULL;
  if (!u->compression || !load_library(u->compression)) return;
  if (!(u->archive = library.read_new())) {
    moe_fail(MOE_OUT_OF_MEMORY, "out of host memory");
    return;
  }
  // A libarchive that was built without the compression answers with a warning, and would start a program for it.
  int result = *u->compression == 'z'   ? library.read_support_filter_zstd(u->archive)
               : *u->compression == 'x' ? library.read_support_filter_xz(u->archive)
                                        : library.read_support_filter_bzip2(u->archive);
  if (result != ARCHIVE_OK) {
    moe_fail(MOE_FILE_ERROR, "this system's libarchive cannot read %s", u->compression);
    return;
  }
  library.read_support_format_raw(u->archive);
  library.read_support_format_empty(u->archive);
  struct archive_entry *entry;
  result = library.read_open(u->archive, u, NULL, give_input, NULL);
  if (result == ARCHIVE_OK) result = library.read_next_header(u->archive, &entry);
  if (result != ARCHIVE_OK && result != ARCHIVE_EOF) fail_archive(u);
  if (result == ARCHIVE_EOF) {
    library.read_free(u->archive);
    u->archive = NULL;
  }
}

static size_t read_some(moe_unpacker *u, char *bytes, size_t room) {
  if (u->archive) {
    la_ssize_t got = library.read_data(u->archive, bytes, room);
    if (got < 0) fail_archive(u);
    return got < 0 ? 0 : (size_t)got;
  }
  if (u->compression || !fill_input(u)) return 0;
  size_t count = u->length - u->taken < room ? u->length - u->taken : room;
  memcpy(bytes, u->input + u->taken, count);
  u->taken += count;
  return count;
}

size_t moe_unpack(moe_unpacker *unpacker, char *bytes, size_t room) {
  if (!unpacker->started) start(unpacker);
  size_t length = 0;
  for (size_t got; length < room && !moe_failed() && (got = read_some(unpacker, bytes + length, room - length));)
    length += got;
  return length;
}

moe_unpacker *moe_unpacker_open(const char *path) {
  moe_unpacker *u = calloc(1, sizeof *u);
  if (u && (u->file = gzopen(path, "rbe"))) return u;
  moe_fail(MOE_FILE_ERROR, "%s: %s", path, strerror(errno));
  free(u);
  return NULL;
}

void moe_unpacker_close(moe_unpacker *unpacker) {
  if (!unpacker) return;
  if (unpacker->archive) library.read_free(unpacker->archive);
  gzclose(unpacker->file);
  free(unpacker);
}

int64_t moe_unpacker_offset(const moe_unpacker *unpacker) { return gzoffset(unpacker->file); }
