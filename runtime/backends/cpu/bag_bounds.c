// Cutting an embedding bag's entries into bags.
#include "cpu.h"

moe_result cpu_bag_bounds(moe_stream *stream, const moe_bag_bounds_args *args) {
  int64_t size = args->count / max64(args->bags, 1), previous = 0;
  for (int64_t b = 0; b < args->bags + args->has_end_marker; b++) {
    int64_t offset = args->offsets ? args->offsets[b] : b * size;
    if (offset < previous || offset > (b ? args->count : 0) || (b == args->bags && offset != args->count)) {
      cpu_raise(stream, MOE_FAULT_OFFSETS, offset, args->count);
      memset(args->bounds, 0, (size_t)args->bags * sizeof *args->bounds);
      break;
    }
    args->bounds[b] = (int32_t)(previous = offset);
  }
  args->bounds[args->bags] = (int32_t)args->count;
  return NULL;
}
