#include "io/tokens.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "moe/status.h"

static bool lies_within(const moe_stored_integers *list) {
  return list->size > 0 && list->size <= 8 && list->offset >= 0 && list->offset <= list->file_bytes &&
         list->count >= 0 && list->count <= (list->file_bytes - list->offset) / list->size;
}

// Reads are short and scattered, so the system is told not to read ahead.
static const char *map(const moe_stored_integers *list) {
  if (moe_failed()) return NULL;
  int file = open(list->path, O_RDONLY | O_CLOEXEC);
  struct stat info;
  bool is_open = file >= 0 && fstat(file, &info) == 0;
  if (is_open && info.st_size != list->file_bytes)
    moe_fail(MOE_FILE_ERROR, "%s has been cut or replaced: it had %lld bytes, and now has %lld", list->path,
             (long long)list->file_bytes, (long long)info.st_size);
  void *start =
      is_open && !moe_failed() ? mmap(NULL, (size_t)list->file_bytes, PROT_READ, MAP_SHARED, file, 0) : MAP_FAILED;
  if (start == MAP_FAILED) moe_fail(MOE_FILE_ERROR, "%s: %s", list->path, strerror(errno));
  if (file >= 0) close(file);
  if (start == MAP_FAILED) return NULL;
  madvise(start, (size_t)list->file_bytes, MADV_RANDOM);
  return start;
}

static void unmap(const char *start, const moe_stored_integers *list) {
  if (start) munmap((void *)start, (size_t)list->file_bytes);
}

static int64_t integer_at(const char *mapped, const moe_stored_integers *list, int64_t position) {
  const unsigned char *bytes = (const unsigned char *)mapped + list->offset + position * list->size;
  uint64_t value = list->is_signed && bytes[list->size - 1] >= 0x80 ? UINT64_MAX : 0;
  for (int i = list->size - 1; i >= 0; i--) value = value << 8 | bytes[i];
  return (int64_t)value;
}

static void read_ids(const moe_token_file *file, const char *mapped, int64_t first, int64_t count, int64_t *ids) {
  size_t offset = (size_t)(file->ids.offset + first * file->ids.size), lead = offset % (size_t)sysconf(_SC_PAGESIZE);
  madvise((char *)mapped + offset - lead, lead + (size_t)(count * file->ids.size), MADV_WILLNEED);
  for (int64_t i = 0; i < count && !moe_failed(); i++) {
    ids[i] = integer_at(mapped, &file->ids, first + i);
    if (ids[i] < 0 || ids[i] >= file->vocab_size)
      moe_fail(MOE_FILE_ERROR,
               "%s is damaged or was made with another tokenizer: token %lld is %lld, and the ids go from 0 to %lld",
               file->ids.path, (long long)first + i + 1, (long long)ids[i], (long long)file->vocab_size - 1);
  }
}

static bool fail_index(const moe_token_file *file, int64_t document) {
  return moe_fail(MOE_FILE_ERROR, "%s is damaged at the start of document %lld", file->starts.path,
                  (long long)document + 1);
}

static int64_t start_of(const moe_token_file *file, const char *mapped, int64_t document) {
  int64_t sequence = file->firsts.count ? integer_at(mapped, &file->firsts, document) : document;
  if (sequence == file->starts.count) return file->ids.count;  // Empty documents at the end.
  int64_t start = sequence >= 0 && sequence < file->starts.count ? integer_at(mapped, &file->starts, sequence) : -1;
  if (start < 0 || start % file->start_unit != 0 || start / file->start_unit > file->ids.count)
    return fail_index(file, document);
  return start / file->start_unit;
}

static void mark_starts(const moe_token_file *file, const char *mapped, int64_t first, int64_t count, bool *starts) {
  int64_t documents = file->firsts.count ? file->firsts.count : file->starts.count, low = 0;
  for (int64_t high = documents; low < high;) {
    int64_t middle = low + (high - low) / 2;
    if (start_of(file, mapped, middle) < first)
      low = middle + 1;
    else
      high = middle;
  }
  memset(starts, 0, (size_t)count);
  for (int64_t previous = first; low < documents && !moe_failed(); low++) {
    int64_t start = start_of(file, mapped, low);
    if (start >= first + count) break;
    if (start < previous)
      fail_index(file, low);
    else
      starts[start - first] = true;
    previous = start;
  }
}

moe_tokens moe_read_tokens(const moe_token_file *file, int64_t first, int64_t count) {
  bool is_sound =
      lies_within(&file->ids) && lies_within(&file->starts) && file->start_unit > 0 &&
      (!file->firsts.count || (lies_within(&file->firsts) && file->firsts.file_bytes == file->starts.file_bytes));
  if (!MOE_CHECK(is_sound && first >= 0 && count > 0 && count <= file->ids.count - first,
                 "%s: the tokens or their index lie outside the file", file->ids.path))
    return (moe_tokens){0};
  moe_device *cpu = moe_device_named("cpu");
  moe_tokens tokens = {moe_empty(MOE_SHAPE(count), MOE_INT64, cpu), moe_empty(MOE_SHAPE(count), MOE_BOOL, cpu)};
  bool is_one_file = !moe_failed() && strcmp(file->ids.path, file->starts.path) == 0 &&
                     file->ids.file_bytes == file->starts.file_bytes;
  const char *ids = map(&file->ids), *index = is_one_file ? ids : map(&file->starts);
  if (ids && index) {
    read_ids(file, ids, first, count, moe_data(tokens.ids));
    mark_starts(file, index, first, count, moe_data(tokens.starts));
  }
  unmap(ids, &file->ids);
  if (!is_one_file) unmap(index, &file->starts);
  return moe_failed() ? (moe_tokens){0} : tokens;
}
