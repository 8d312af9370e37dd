// Running sums. A thread takes a stretch of a line, and starts from the running sum of the stretches' totals, which
// is the same problem made shorter.
#include "common/elements.cuh"
#include "kernels.cuh"

namespace {

constexpr int kStretch = 32;

// Threads are numbered as [outer, stretches, inner].
struct Stretch {
  int64_t number, first, length;

  INLINE explicit Stretch(moe_axis axis) {
    int64_t stretches = ceil_div(axis.size, kStretch), row = global_thread() / axis.inner, o = row / stretches;
    number = row % stretches;
    first = (o * axis.size + number * kStretch) * axis.inner + global_thread() % axis.inner;
    length = o < axis.outer ? lesser(kStretch, axis.size - number * kStretch) : 0;
  }
};

template <class T, class Sum>
__global__ void total_kernel(moe_axis axis, const T *in, Sum *totals) {
  Stretch stretch(axis);
  if (stretch.length == 0) return;
  Sum total = 0;
  for (int j = 0; j < stretch.length; j++) total += static_cast<Sum>(in[stretch.first + j * axis.inner]);
  totals[global_thread()] = total;
}

template <class T, class Sum>
__global__ void scan_kernel(moe_axis axis, const T *in, const Sum *running_totals, T *out) {
  Stretch stretch(axis);
  if (stretch.length == 0) return;
  Sum total = stretch.number ? running_totals[global_thread() - axis.inner] : 0;
  for (int j = 0; j < stretch.length; j++) {
    int64_t at = stretch.first + j * axis.inner;
    total += static_cast<Sum>(in[at]);
    out[at] = static_cast<T>(total);
  }
}

// `out` may be `in`.
template <class T, class Sum>
void scan(Call &call, moe_axis axis, const void *in, void *out) {
  moe_axis stretches = {axis.outer, ceil_div(axis.size, kStretch), axis.inner};
  int64_t threads = stretches.outer * stretches.size * stretches.inner;
  Sum *totals = nullptr;
  if (stretches.size > 1) {
    totals = call.scratch<Sum>(threads);
    call.launch(total_kernel<T, Sum>, one_thread_each(threads), axis, static_cast<const T *>(in), totals);
    scan<Sum, Sum>(call, stretches, totals, totals);
  }
  call.launch(scan_kernel<T, Sum>, one_thread_each(threads), axis, static_cast<const T *>(in), totals,
              static_cast<T *>(out));
}

}  // namespace

void cumsum(Call &call, const moe_cumsum_args &args) {
  switch (args.dtype) {
    case MOE_FLOAT32: return scan<float, float>(call, args.axis, args.in, args.out);
    case MOE_BFLOAT16: return scan<bf16, float>(call, args.axis, args.in, args.out);
    case MOE_ANY_NON_FLOAT: return scan<uint64_t, uint64_t>(call, args.axis, args.in, args.out);
  }
}
