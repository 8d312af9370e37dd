// Reading a file into memory. From the system's cache that is a copy, which one thread cannot do at memory speed.
#include <errno.h>
#include <stdatomic.h>
#include <unistd.h>

#include "cpu.h"

enum { TASK_BYTES = 256 << 10, TRUNCATED = -1 };

typedef struct {
  int file;
  int64_t offset;
  char *to;
  atomic_int error;  // An errno, or TRUNCATED.
} read_job;

static void read_range(void *context, int64_t first, int64_t last, int thread) {
  read_job *job = context;
  while (first < last && !atomic_load(&job->error)) {
    ssize_t count = pread(job->file, job->to + first, (size_t)(last - first), (off_t)(job->offset + first));
    if (count > 0)
      first += count;
    else if (count == 0 || errno != EINTR)
      atomic_store(&job->error, count == 0 ? TRUNCATED : errno);
  }
}

moe_result cpu_read_file(moe_stream *stream, void *to, int file, int64_t offset, size_t bytes) {
  read_job job = {.file = file, .offset = offset, .to = to};
  cpu_parallel((int64_t)bytes, TASK_BYTES, read_range, &job);
  int error = atomic_load(&job.error);
  return error == TRUNCATED ? "the file is truncated" : error ? strerror(error) : NULL;
}
