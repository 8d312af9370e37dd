// An embedding bag. A thread has a few neighbouring columns of one result, so a warp reads whole rows at a time.
#include "common/elements.cuh"
#include "kernels.cuh"

namespace {

constexpr int kColumns = 4;
using Floats = Pack<float, kColumns>;

// A thread's part of an array [any, width].
struct Part {
  int64_t row, column, left;

  INLINE explicit Part(int64_t width) {
    int64_t parts = ceil_div(width, kColumns);
    row = global_thread() / parts;
    column = global_thread() % parts * kColumns;
    left = width - column;
  }

  static Grid grid(int64_t rows, int64_t width) { return one_thread_each(rows * ceil_div(width, kColumns)); }
};

// ---- Forward

INLINE int64_t row_of(const moe_bag_args &args, int p) { return args.members[p] < 0 ? -1 : args.rows[args.members[p]]; }

INLINE int64_t place_of(const moe_bag_args &args, int64_t bag) { return args.places ? args.places[bag] : bag; }

__global__ void share_kernel(moe_bag_args args) {
  int64_t bag = global_thread();
  if (bag >= args.bags) return;
  int first = args.bounds[bag], end = args.bounds[bag + 1], size = 0;
  for (int p = first; p < end; p++) {
    bool counts = row_of(args, p) >= 0;
    args.bag_of_entry[p] = counts ? place_of(args, bag) : -1;
    size += counts;
  }
  float share = args.mode == MOE_BAG_MEAN ? 1.0f / greater(size, 1) : 1;
  for (int p = first; p < end; p++) args.shares[p] = args.weights ? args.weights[p] : share;
}

template <class T>
__global__ void bag_kernel(moe_bag_args args) {
  Part part(args.width);
  if (part.row >= args.bags) return;
  Floats total = {};
  Pack<int, kColumns> winners;
  for (int i = 0; i < kColumns; i++) winners[i] = -1;
  for (int p = args.bounds[part.row]; p < args.bounds[part.row + 1]; p++) {
    int64_t row = row_of(args, p);
    if (row < 0) continue;
    Floats x =
        load_pack<kColumns>(static_cast<const T *>(args.table) + row * args.width + part.column, part.left, 0.0f);
    for (int i = 0; i < kColumns; i++)
      if (args.mode != MOE_BAG_MAX)
        total[i] += args.shares[p] * x[i];
      else if (winners[i] < 0 || x[i] > total[i] || (x[i] != x[i] && total[i] == total[i]))
        total[i] = x[i], winners[i] = p;
  }
  int64_t at = place_of(args, part.row) * args.width + part.column;
  store_pack(static_cast<T *>(args.out) + at, part.left, total);
  if (args.mode == MOE_BAG_MAX) store_pack(args.winners + at, part.left, winners);
}

// ---- Backward. One id may be held by most of a batch. So the sorted entries are cut into spans, and those that lie
// within one id's run are summed beforehand, as in index.cu.

struct Backward : moe_bag_backward_args {
  int span;
  float *span_sums;  // [count / span, width]

  // Adds the gradient of the j-th entry in sorted order.
  template <class T>
  INLINE void add_entry(Floats &total, Part part, int j) const {
    int p = order[j], bag = bag_of_entry ? bag_of_entry[p] : p;
    if (bag < 0) return;
    int64_t at = bag * width + part.column;
    Floats grad = load_pack<kColumns>(static_cast<const T *>(grad_out) + at, part.left, 0.0f);
    float share = shares ? shares[p] : 1;
    for (int i = 0; i < kColumns; i++)
      if (!winners || (i < part.left && winners[at + i] == p)) total[i] += share * grad[i];
  }
};

template <class T>
__global__ void sum_bag_spans_kernel(Backward args) {
  Part part(args.width);
  int64_t first = part.row * args.span, end = first + args.span;
  if (first < args.starts[0] || end > args.starts[args.distinct]) return;
  if (args.starts[last_at_most(args.distinct, first, [&](int u) { return args.starts[u]; }) + 1] < end) return;
  Floats total = {};
  for (int j = first; j < end; j++) args.add_entry<T>(total, part, j);
  store_pack(args.span_sums + part.row * args.width + part.column, part.left, total);
}

template <class T>
__global__ void bag_backward_kernel(Backward args) {
  Part part(args.width);
  if (part.row >= args.distinct) return;
  int first = args.starts[part.row], end = args.starts[part.row + 1];
  Floats total = {};
  for (int j = first; j < end;) {
    if (j % args.span == 0 && end - j >= args.span) {
      Floats sum = load_pack<kColumns>(args.span_sums + j / args.span * args.width + part.column, part.left, 0.0f);
      for (int i = 0; i < kColumns; i++) total[i] += sum[i];
      j += args.span;
    } else {
      args.add_entry<T>(total, part, j++);
    }
  }
  if (args.by_frequency)
    for (int i = 0; i < kColumns; i++) total[i] /= greater(end - first, 1);
  store_pack(args.grad_rows + part.row * args.width + part.column, part.left, total);
}

}  // namespace

void bag(Call &call, const moe_bag_args &args) {
  call.launch(share_kernel, one_thread_each(args.bags), args);
  call.launch(FOR_FLOAT_TYPE(args.dtype, bag_kernel), Part::grid(args.bags, args.width), args);
}

void bag_backward(Call &call, const moe_bag_backward_args &args) {
  constexpr int kMinSpan = 8;
  int span = greater(kMinSpan, sqrt(static_cast<double>(args.count)));
  Backward backward = {args, span, call.scratch<float>(args.count / span * args.width)};
  call.launch(FOR_FLOAT_TYPE(args.dtype, sum_bag_spans_kernel), Part::grid(args.count / span, args.width), backward);
  call.launch(FOR_FLOAT_TYPE(args.dtype, bag_backward_kernel), Part::grid(args.distinct, args.width), backward);
}
