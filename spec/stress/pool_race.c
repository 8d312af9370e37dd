// The thread pool under ThreadSanitizer:  pool_race THREADS CORES [race]
// Tasks write plain memory that the caller reads, and the other way round, so only the pool orders them.
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "pool.h"

enum { JOBS = 1500, MAX_ITEMS = 97 };

typedef struct {
  int64_t items[MAX_ITEMS], by_thread[CPU_MAX_THREADS];
  bool races, dawdles;
} work;

static void count_items(void *context, int64_t first, int64_t last, int thread) {
  work *w = context;
  if (w->dawdles) usleep(300);  // The others get their turn on any machine, and the caller has to sleep.
  for (int64_t i = first; i < last; i++) w->items[i]++;
  w->by_thread[w->races ? 0 : thread] += last - first;
}

int main(int count, char **arguments) {
  cpu_pool_configure((int)strtol(arguments[1], NULL, 10), (int)strtol(arguments[2], NULL, 10));
  int64_t by_workers = 0;
  for (int job = 0; job < JOBS; job++) {
    work w = {.races = count > 3, .dawdles = job % 128 == 5};
    int64_t items = job * 7 % MAX_ITEMS, done = 0;
    if (job % 64 == 0) usleep(1000);  // The workers fall asleep.
    if (job % 3 == 0)
      cpu_parallel_in_order(items, count_items, &w);
    else
      cpu_parallel(items, 1 + job % 5, count_items, &w);
    for (int thread = 0; thread < cpu_pool_threads(); thread++) done += w.by_thread[thread];
    for (int64_t i = 0; i < MAX_ITEMS; i++) done += (w.items[i] != (i < items)) * MAX_ITEMS;
    if (done != items) return printf("job %d did not do each item once\n", job) > 0;
    by_workers += items - w.by_thread[0];
  }
  return by_workers == 0 && puts("no worker took a task") >= 0;
}
