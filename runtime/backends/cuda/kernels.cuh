// What each file offers to the table and to the others. The kernels headers in moe/ say what they compute.
#pragma once
#include "runtime/call.cuh"

int device_count();
moe_result last_refusal();
moe_result open_device(moe_stream *);
void *allocate(moe_stream *, size_t bytes);
void release(moe_stream *, void *block);
size_t free_bytes(moe_stream *);
moe_result download(moe_stream *, void *host, const void *from, size_t bytes);
moe_result synchronize(moe_stream *);
moe_fault take_fault(moe_stream *);

void upload(Call &, void *to, const void *host, size_t bytes);
void upload_on_each_replay(Call &, void *to, const void *host, size_t bytes);
void open_blas(Call &);

moe_result wait_for(moe_stream *, moe_stream *other);
moe_result pin(moe_stream *, void *host, size_t bytes, void **address);
void unpin(moe_stream *, void *host);

moe_result begin_capture(moe_stream *);
moe_result end_capture(moe_stream *, void **made);
moe_result replay(moe_stream *, void *executable);
void discard(moe_stream *, void *executable);

#define DECLARE_KERNEL(name, Arguments) void name(Call &, const Arguments &);
MOE_KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL

// As `gemm` without the bias, for sizes above 0 and an output with gaps.
void multiply_strided(Call &, const moe_gemm_args &, int64_t out_ld, int64_t out_stride);

// The same for matrices that lie anywhere. `pointers` is three lists on the device: each a, each b and each out.
// Releases of cuBLAS have refused lists that are not aligned, so each takes `batch` places rounded up to
// kListAlignment.
constexpr int64_t kListAlignment = 32;
void multiply_listed(Call &, const moe_gemm_args &, int64_t out_ld, void *const *pointers);

// Element j of row r is at r / inner * outer + j * along + r % inner * across.
struct RowStrides {
  int64_t inner, outer, along, across;
};

// As `sort`, of rows that need not be contiguous.
void sort_strided(Call &, const moe_sort_args &, RowStrides);

// As `sort`, of floats, in a time that grows with size * keep.
void select_few(Call &, const moe_sort_args &);
