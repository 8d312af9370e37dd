// The integer side of an embedding bag: grouping a call's entries by id, and cutting them into bags.
#include "kernels.cuh"

namespace {

// ---- Distinct ids. A bad id sorts as `limit`, after all others, and starts no run.

__global__ void screen_kernel(moe_distinct_args args, Faults faults, int64_t *keys) {
  int64_t p = global_thread();
  if (p < args.count) keys[p] = faults.admits(args.fault, args.ids[p], args.limit) ? args.ids[p] : args.limit;
}

INLINE bool starts_run(const moe_distinct_args &args, const int64_t *sorted, int64_t j) {
  return sorted[j] < args.limit && (j == 0 || sorted[j] != sorted[j - 1]);
}

__global__ void mark_kernel(moe_distinct_args args, const int64_t *sorted, int64_t *marks) {
  int64_t j = global_thread();
  if (j < args.count) marks[j] = starts_run(args, sorted, j);
}

// Thread j writes for the j-th entry in sorted order, and the padding at place j. runs[j] counts the runs so far.
__global__ void list_kernel(moe_distinct_args args, const int64_t *sorted, const int64_t *entries,
                            const int64_t *runs) {
  int64_t j = global_thread();
  if (j > args.count) return;
  int64_t found = args.count ? runs[args.count - 1] : 0;
  if (j >= found)
    args.starts[j] =
        last_at_most(args.count + 1, args.limit - 1, [&](int good) { return good ? sorted[good - 1] : 0; });
  if (j == args.count) {
    *args.found = found;
    return;
  }
  if (j >= found) args.distinct[j] = -1;
  args.order[j] = entries[j];
  args.members[entries[j]] = sorted[j] < args.limit ? runs[j] - 1 : -1;
  if (!starts_run(args, sorted, j)) return;
  args.distinct[runs[j] - 1] = sorted[j];
  args.starts[runs[j] - 1] = j;
}

// ---- Bounds

__global__ void check_offsets_kernel(moe_bag_bounds_args args, Faults faults, int *is_invalid) {
  int64_t b = global_thread();
  if (b >= args.bags + args.has_end_marker) return;
  int64_t offset = args.offsets[b];
  bool rises = b ? offset >= args.offsets[b - 1] : offset == 0;
  if (rises && (b < args.bags ? offset <= args.count : offset == args.count)) return;
  faults.raise(MOE_FAULT_OFFSETS, offset, args.count);
  atomicCAS(is_invalid, 0, 1);
}

__global__ void bounds_kernel(moe_bag_bounds_args args, const int *is_invalid) {
  int64_t b = global_thread();
  if (b == args.bags) args.bounds[b] = args.count;
  if (b < args.bags) args.bounds[b] = !args.offsets ? b * (args.count / args.bags) : *is_invalid ? 0 : args.offsets[b];
}

}  // namespace

void distinct(Call &call, const moe_distinct_args &args) {
  int64_t count = args.count;
  int64_t *keys = call.scratch<int64_t>(count), *sorted = call.scratch<int64_t>(count);
  int64_t *entries = call.scratch<int64_t>(count), *runs = call.scratch<int64_t>(count), *marks = keys;
  call.launch(screen_kernel, one_thread_each(count), args, call.faults(), keys);
  sort(call, {1, count, count, MOE_INT64, false, keys, sorted, entries});
  call.launch(mark_kernel, one_thread_each(count), args, sorted, marks);
  cumsum(call, {{1, count, 1}, MOE_INT64, marks, runs});
  call.launch(list_kernel, one_thread_each(count + 1), args, sorted, entries, runs);
}

void bag_bounds(Call &call, const moe_bag_bounds_args &args) {
  int *is_invalid = call.scratch<int>(1);
  if (args.offsets && !call.result()) {
    call.check(cudaMemsetAsync(is_invalid, 0, sizeof *is_invalid, call.device().stream));
    call.launch(check_offsets_kernel, one_thread_each(args.bags + args.has_end_marker), args, call.faults(),
                is_invalid);
  }
  call.launch(bounds_kernel, one_thread_each(args.bags + 1), args, is_invalid);
}
