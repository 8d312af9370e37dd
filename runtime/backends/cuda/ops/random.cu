// Random draws and dropout.
#include "common/activation.cuh"
#include "kernels.cuh"

namespace {

static_assert(MOE_FLOAT_DTYPES == 2, "each narrow type must round a uniform draw down, to keep it below 1");

__global__ void random_kernel(moe_random_args args) {
  int64_t i = global_thread();
  if (i >= args.count) return;
  uint64_t key = *args.key, index = args.first + i / args.run * args.run_stride + i % args.run;
  if (args.kind == MOE_RANDOM_INTEGER) {
    static_cast<int64_t *>(args.out)[i] = moe_random_below(key, index, args.limit);
    return;
  }
  bool uniform = args.kind == MOE_RANDOM_UNIFORM;
  float value = args.shift + args.scale * (uniform ? moe_random_uniform(key, index) : moe_random_normal(key, index));
  if (uniform && args.dtype == MOE_BFLOAT16)  // Not by masking the float: GCC 12 at -O1 drops that mask.
    static_cast<uint16_t *>(args.out)[i] = __float_as_uint(value) >> 16;
  else
    store_float(args.out, args.dtype, i, value);
}

template <class T>
__global__ void dropout_kernel(moe_dropout_args args) {
  int64_t at = global_thread() * kChunk<T>, left = args.count - at;
  if (left <= 0) return;
  Chunk<T> values = load_chunk(static_cast<const T *>(args.in) + at, left);
  store_pack(static_cast<T *>(args.out) + at, left, Dropout(args.mask, at, kChunk<T>)(values));
}

}  // namespace

void random(Call &call, const moe_random_args &args) { call.launch(random_kernel, one_thread_each(args.count), args); }

void dropout(Call &call, const moe_dropout_args &args) {
  call.launch(FOR_FLOAT_TYPE(args.dtype, dropout_kernel), one_thread_each(chunks_in(args.count, args.dtype)), args);
}
