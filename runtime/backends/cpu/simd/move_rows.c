// Moving rows that lie anywhere, as between a table and its cache.
#include "kernels.h"

CPU_INLINE int64_t listed(const int64_t *rows, int64_t i) { return rows ? rows[i] : i; }

// A call to memcpy would cost as much as a short row.
CPU_INLINE void copy_row(char *to, const char *from, int64_t bytes) {
  const int64_t step = sizeof(vec);
  if (bytes == sizeof(float)) {
    memcpy(to, from, sizeof(float));
  } else if (bytes < step) {
    memcpy(to, from, (size_t)bytes);
  } else {
    for (int64_t at = 0; at + step < bytes; at += step) memcpy(to + at, from + at, sizeof(vec));
    memcpy(to + bytes - step, from + bytes - step, sizeof(vec));
  }
}

static void move_range(void *context, int64_t first, int64_t last, int thread) {
  const moe_move_rows_args args = *(const moe_move_rows_args *)context;
  const int64_t bytes = args.row_bytes, ahead = bytes < CACHE_LINE ? 4 * PREFETCHED_ROWS : PREFETCHED_ROWS;
  for (int64_t i = first; i < last; i++) {
    if (i + ahead < args.count) {
      prefetch_row(args.from, listed(args.from_rows, i + ahead), bytes);
      prefetch_row(args.to, listed(args.to_rows, i + ahead), bytes);
    }
    int64_t to = listed(args.to_rows, i), from = listed(args.from_rows, i);
    if (to >= 0 && from >= 0) copy_row((char *)args.to + to * bytes, (const char *)args.from + from * bytes, bytes);
  }
}

moe_result cpu_move_rows(moe_stream *stream, const moe_move_rows_args *args) {
  cpu_parallel(args->count, 4 * cpu_grain(max64(args->row_bytes / 4, 32)), move_range, (void *)args);
  return NULL;
}
