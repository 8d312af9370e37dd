// Tensors over the pages of a file, for reading only.
#include "io/mapped.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "moe/files.h"
#include "ops/internal.h"

typedef struct {
  moe_object object;
  void *start;
  size_t bytes;
} mapping;

static bool fail_with(const char *path, int error) { return moe_fail(MOE_FILE_ERROR, "%s: %s", path, strerror(error)); }

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }
static size_t bytes_of(const moe_tensor *tensor) { return (size_t)moe_count(tensor) * moe_dtype_size(tensor->dtype); }

static int advise(const char *start, size_t bytes, int advice) {
  size_t lead = (uintptr_t)start % page_bytes();
  return madvise((char *)start - lead, lead + bytes, advice);
}

// The flag for core dumps serves only to split the mapping into regions.
void moe_open_window(const char *start, size_t bytes) {
  advise(start, bytes, MADV_DODUMP);
  advise(start, bytes, MADV_WILLNEED);
}

void moe_close_window(const char *start, size_t bytes, bool shares_first, bool shares_last) {
  const char *end = start + bytes;
  if (shares_first) start += -(uintptr_t)start % page_bytes();
  if (shares_last) end -= (uintptr_t)end % page_bytes();
  if (start >= end) return;
  advise(start, (size_t)(end - start), MADV_DONTNEED);
  advise(start, (size_t)(end - start), MADV_DONTDUMP);
}

// A system from before Linux 5.14 does not know the advice, and reads each page when it is used.
bool moe_populate_bytes(const char *start, size_t bytes) {
#ifdef MADV_POPULATE_READ
  if (advise(start, bytes, MADV_POPULATE_READ) != 0 && errno != EINVAL && errno != EINTR)
    return moe_fail(MOE_FILE_ERROR, "a mapped file of weights cannot be read: %s",
                    errno == EFAULT ? "it has been cut short, or its disk has failed" : strerror(errno));
#endif
  return !moe_failed();
}

static void unmap(void *object) {
  mapping *map = object;
  if (map->start) munmap(map->start, map->bytes);
}

moe_tensor *moe_map_file(int file, const char *path, int64_t offset, moe_shape shape, moe_dtype dtype) {
  if (!moe_check_shape(shape) ||
      !MOE_CHECK(moe_shape_count(shape) > 0 && offset >= 0 && (size_t)offset % moe_dtype_size(dtype) == 0,
                 "%s: a tensor that is empty or not aligned cannot be mapped", path))
    return NULL;
  const size_t lead = (size_t)offset % page_bytes(), bytes = (size_t)moe_shape_count(shape) * moe_dtype_size(dtype);
  struct stat info;
  if (fstat(file, &info) != 0)
    fail_with(path, errno);
  else if ((size_t)offset + bytes > (size_t)info.st_size)
    moe_fail(MOE_FILE_ERROR, "%s: the file is truncated", path);
  mapping *map = moe_object_new(sizeof *map, unmap);
  if (!map) return NULL;
  void *start = mmap(NULL, lead + bytes, PROT_READ, MAP_SHARED, file, (off_t)((size_t)offset - lead));
  if (start == MAP_FAILED) {
    fail_with(path, errno);
    return NULL;
  }
  *map = (mapping){map->object, start, lead + bytes};
  moe_storage *storage = moe_storage_borrow(moe_device_named("cpu"), (char *)start + lead, map);
  if (!storage) return NULL;
  storage->bytes = bytes;
  storage->is_mapped = true;
  return moe_view_of_storage(storage, shape, dtype);
}

// Passing the limit on a file's size would be a signal.
static bool write_all(int file, const char *folder, const char *data, size_t bytes) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) return fail_with(folder, EFBIG);
  for (size_t done = 0; done < bytes;) {
    ssize_t written = write(file, data + done, bytes - done);
    if (written < 0 && errno != EINTR) return fail_with(folder, errno);
    if (written > 0) done += (size_t)written;
  }
  return true;
}

moe_tensor *moe_map_copy(moe_tensor *tensor, const char *folder) {
  const char *data = moe_data(moe_to_device(moe_packed(tensor), moe_device_named("cpu")));
  char path[PATH_MAX];
  if (!MOE_CHECK(moe_count(tensor) > 0, "an empty tensor cannot be mapped")) return NULL;
  errno = ENAMETOOLONG;
  int file =
      snprintf(path, sizeof path, "%s/.moe-experts-XXXXXX", folder) < (int)sizeof path ? mkostemp(path, O_CLOEXEC) : -1;
  if (file < 0) {
    fail_with(folder, errno);
    return NULL;
  }
  unlink(path);
  bool is_written = write_all(file, folder, data, bytes_of(tensor));
  moe_tensor *copy = is_written ? moe_map_file(file, folder, 0, tensor->shape, tensor->dtype) : NULL;
  close(file);
  return copy;
}

bool moe_is_mapped(const moe_tensor *tensor) { return tensor->storage && tensor->storage->is_mapped; }

// Reading a page also maps its neighbours, up to a huge page's worth, so those before the run go too.
static void drop_behind(const moe_tensor *tensor, const char *start, size_t bytes) {
  const size_t huge_page = 2 << 20, before = (size_t)(start - (const char *)tensor->storage->data);
  const size_t margin = before < huge_page ? before : huge_page;
  if (moe_is_mapped(tensor)) advise(start - margin, margin + bytes, MADV_DONTNEED);
}

void moe_drop_pages(const moe_tensor *view) {
  if (!moe_failed() && moe_is_mapped(view) && moe_is_contiguous(view))
    drop_behind(view, moe_data(view), bytes_of(view));
}

uint32_t moe_checksum(moe_tensor *tensor) {
  const size_t piece = 8 << 20;
  const char *data = moe_data(tensor);
  if (!MOE_CHECK(tensor->device->backend->is_host && moe_is_contiguous(tensor), "expected a contiguous CPU tensor"))
    return 0;
  uLong checksum = 0;
  for (size_t done = 0, bytes = bytes_of(tensor); done < bytes; done += piece) {
    size_t length = bytes - done < piece ? bytes - done : piece;
    if (moe_is_mapped(tensor) && !moe_populate_bytes(data + done, length)) return 0;
    checksum = crc32(checksum, (const Bytef *)data + done, (uInt)length);
    drop_behind(tensor, data + done, length);
  }
  return (uint32_t)checksum;
}
