// Sorting and top-k, as a merge sort in which each entry finds its own place by a binary search of the run beside it.
// Short runs merge in shared memory, many short rows to a block; longer ones take a launch for each doubling.
// A run holds only its first `keep` entries, so top-k discards the losers as it goes.
#include "common/elements.cuh"
#include "common/ptx.cuh"
#include "kernels.cuh"

namespace {

constexpr int kTile = 1024;
using Buffers = Ranked[2][kTile];

struct Sort : moe_sort_args {
  RowStrides strides;

  INLINE int64_t address(int64_t row, int64_t j) const {
    return row / strides.inner * strides.outer + j * strides.along + row % strides.inner * strides.across;
  }

  INLINE Ranked read(int64_t row, int64_t j) const {
    uint64_t key = order_key(in, dtype, address(row, j));
    return {descending ? ~key : key, j};
  }

  // Puts an entry in `runs` [rows, size], or without them in the result.
  INLINE void write(Ranked *runs, int64_t row, int64_t j, Ranked entry) const {
    if (runs) {
      runs[row * size + j] = entry;
    } else {
      copy_element(values, row * keep + j, in, address(row, entry.place), dtype);
      indices[row * keep + j] = entry.place;
    }
  }
};

// Where line[at] goes when runs of `width`, a power of two, merge in pairs. -1 if it is not among the first `keep`.
template <class Index>
INLINE Index merged_place(const Ranked *line, Index length, Index keep, Index width, Index at) {
  Index run = at & ~(width - 1), other_run = run ^ width, rank = at - run;
  if (rank >= keep) return -1;
  Ranked entry = line[at];
  Index ahead = 0;
  for (Index end = lesser(length - other_run, lesser(width, keep)); ahead < end;) {
    Index middle = (ahead + end) / 2;
    if (line[other_run + middle].precedes(entry))
      ahead = middle + 1;
    else
      end = middle;
  }
  return rank + ahead < keep ? (run & ~width) + rank + ahead : -1;
}

// A block sorts several whole rows, or one tile of a long row.
__global__ void sort_tiles_kernel(Sort sort, int rows_per_block, int64_t tiles_per_row, Ranked *runs) {
  int64_t first_row = blockIdx.x / tiles_per_row * rows_per_block, first = blockIdx.x % tiles_per_row * kTile;
  int length = lesser(kTile, sort.size - first), keep = lesser(length, sort.keep);
  int rows = lesser(rows_per_block, sort.rows - first_row);
  Buffers &buffers = shared_memory<Buffers>();

  int full = 0;
  for (int i = threadIdx.x; i < rows * length; i += kThreads)
    buffers[full][i] = sort.read(first_row + i / length, first + i % length);
  __syncthreads();

  for (int width = 1; width < length; width *= 2, full ^= 1) {
    for (int i = threadIdx.x; i < rows * length; i += kThreads) {
      int start = i / length * length, place = merged_place(buffers[full] + start, length, keep, width, i - start);
      if (place >= 0) buffers[full ^ 1][start + place] = buffers[full][i];
    }
    __syncthreads();
  }

  for (int i = threadIdx.x; i < rows * keep; i += kThreads)
    sort.write(runs, first_row + i / keep, first + i % keep, buffers[full][i / keep * length + i % keep]);
}

__global__ void merge_kernel(Sort sort, int64_t width, const Ranked *runs, Ranked *merged) {
  int64_t row = global_thread() / sort.size, at = global_thread() % sort.size;
  if (row >= sort.rows) return;
  const Ranked *line = runs + row * sort.size;
  int64_t place = merged_place(line, sort.size, sort.keep, width, at);
  if (place >= 0) sort.write(merged, row, place, line[at]);
}

}  // namespace

void sort_strided(Call &call, const moe_sort_args &args, RowStrides strides) {
  if (args.rows == 0 || args.keep == 0) return;
  Sort sort{args, strides};
  int rows_per_block = greater(kTile / args.size, 1);
  int64_t tiles_per_row = ceil_div(args.size, kTile), count = args.rows * args.size;

  Ranked *runs = tiles_per_row > 1 ? call.scratch<Ranked>(count) : nullptr;
  Ranked *spare = tiles_per_row > 2 ? call.scratch<Ranked>(count) : nullptr;
  Grid tiles{ceil_div(args.rows, rows_per_block) * tiles_per_row, sizeof(Buffers)};
  call.launch(sort_tiles_kernel, tiles, sort, rows_per_block, tiles_per_row, runs);
  for (int64_t width = kTile; width < args.size; width *= 2) {
    Ranked *merged = 2 * width < args.size ? spare : nullptr;
    call.launch(merge_kernel, one_thread_each(count), sort, width, runs, merged);
    spare = runs;
    runs = merged;
  }
}

void sort(Call &call, const moe_sort_args &args) {
  constexpr int64_t kFew = 16, kLongestToSelect = 8192;
  if (moe_dtype_is_float(args.dtype) && args.keep <= kFew && args.size <= kLongestToSelect)
    select_few(call, args);
  else
    sort_strided(call, args, {1, args.size, 1, 0});
}
