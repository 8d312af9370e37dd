// The blocks under the runtime's pool.
#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>  // Its macros do nothing in an ordinary build.
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)0)
#endif

enum { HUGE_PAGE = 2 << 20, SLAB_BYTES = 8 * HUGE_PAGE, SMALLEST_IN_SLAB = 64 << 10 };

static void *allocate_aligned(size_t bytes) {
  void *block = NULL;
  if (posix_memalign(&block, bytes >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, bytes)) return NULL;
#ifdef MADV_HUGEPAGE
  // Only the pages that the block fills, so that the resident size never exceeds what was asked for.
  if (bytes >= HUGE_PAGE) madvise(block, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
  return block;
}

// Blocks too small for a huge page of their own share those of a slab, which starts with this record. They are cut
// off in order and never cut again, since it is the runtime's pool that reuses blocks.
typedef struct slab {
  struct slab *older;
  size_t used;
  int blocks;
} slab;

static slab *newest_slab;

// A line before each block records its size, and guards its neighbour under AddressSanitizer.
static size_t *size_record(void *block) { return (size_t *)block - 1; }

static void *cut_from_slab(size_t bytes) {
  size_t room = CACHE_LINE + (size_t)round_up((int64_t)bytes, CACHE_LINE);
  if (!newest_slab || newest_slab->used + room > SLAB_BYTES) {
    slab *fresh = allocate_aligned(SLAB_BYTES);
    if (!fresh) return NULL;
    *fresh = (slab){.older = newest_slab, .used = CACHE_LINE};
    newest_slab = fresh;
  }
  char *block = (char *)newest_slab + newest_slab->used + CACHE_LINE;
  newest_slab->used += room;
  newest_slab->blocks++;
  *size_record(block) = bytes;
  ASAN_POISON_MEMORY_REGION(block - CACHE_LINE, CACHE_LINE);
  return block;
}

// Gives the system a block's whole pages.
static void discard_pages(char *block, size_t bytes) {
  const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), lead = -(uintptr_t)block % page;
  madvise(block + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}

// glibc comes to serve blocks of up to 32 MiB from its heap, where they would stay resident after `free`.
static void release_aligned(void *block) {
  size_t bytes = malloc_usable_size(block);
  if (bytes >= HUGE_PAGE) discard_pages(block, bytes);
  free(block);
}

void *cpu_allocate(moe_stream *stream, size_t bytes) {
  return bytes >= SMALLEST_IN_SLAB && bytes < HUGE_PAGE ? cut_from_slab(bytes) : allocate_aligned(bytes);
}

void cpu_release(moe_stream *stream, void *block) {
  slab **link = &newest_slab;
  while (*link && (uintptr_t)block - (uintptr_t)*link >= SLAB_BYTES) link = &(*link)->older;
  slab *home = *link;
  if (!home) {
    release_aligned(block);
  } else if (--home->blocks > 0) {
    ASAN_UNPOISON_MEMORY_REGION(size_record(block), sizeof(size_t));
    discard_pages(block, *size_record(block));
  } else {
    *link = home->older;
    release_aligned(home);
  }
}

void cpu_poison_block(moe_stream *stream, void *block, size_t used, size_t capacity) {
  const cpu_device *device = stream->state;
  ASAN_POISON_MEMORY_REGION(block, capacity);
  ASAN_UNPOISON_MEMORY_REGION(block, used);
  if (device->poison) memset(block, 0xff, used);  // NaN in both float types.
}

bool cpu_workspace_reserve(cpu_workspace *workspace, moe_stream *stream, int64_t count, size_t size) {
  workspace->stride = round_up(count * (int64_t)size, CACHE_LINE);
  workspace->memory = cpu_scratch(stream, workspace->stride, (size_t)cpu_pool_threads());
  return workspace->memory != NULL;
}
