// Dense matmuls, by cuBLAS.
#include "common/elements.cuh"
#include "kernels.cuh"

namespace {

cudaDataType blas_type(moe_dtype dtype) { return by_float_type(dtype, CUDA_R_32F, CUDA_R_16BF); }
cublasOperation_t blas_operation(moe_matrix matrix) { return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

cublasComputeType_t compute_type(const Call &call, moe_dtype dtype) {
  return dtype == MOE_FLOAT32 && call.settings().allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

// Leaves in `out` all of the result but the product.
__global__ void start_output_kernel(moe_gemm_args args, int64_t count) {
  int64_t at = global_thread();
  if (at >= count) return;
  float old = args.accumulate ? load_float(args.out, args.out_dtype, at) : 0;
  store_float(args.out, args.out_dtype, at, old + (args.bias ? load_float(args.bias, args.dtype, at % args.n) : 0));
}

// Some of cuBLAS's kernels lay the batch along a side of the grid that ends at 65,535, and releases have failed beyond
// it. Parts of a power of two keep the matrices' alignment.
template <class Multiply>
void in_parts(Call &call, int64_t batch, Multiply multiply) {
  constexpr int64_t kMaxInPart = 1 << 15;
  for (int64_t first = 0; first < batch && !call.result(); first += kMaxInPart)
    call.check(multiply(first, lesser(kMaxInPart, batch - first)));
}

}  // namespace

// With a workspace of its own, cuBLAS allocates nothing later and its bits repeat. The sizes are NVIDIA's advice.
void open_blas(Call &call) {
  Device &device = call.device();
  size_t bytes = device.capability >= 90 ? 32 << 20 : 4 << 20;
  void *workspace = nullptr;
  cublasHandle_t blas = nullptr;
  if (!call.check(cudaMalloc(&workspace, bytes))) return;
  device.blas_workspace = workspace;
  if (!call.check(cublasCreate(&blas))) return;
  device.blas = blas;
  call.check(cublasSetStream(device.blas, device.stream));  // This resets the workspace, so it comes first.
  call.check(cublasSetWorkspace(device.blas, workspace, bytes));
  call.check(cublasSetMathMode(device.blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

// cuBLAS is column-major, so it is asked for the transpose: out^T = b^T a^T.
void multiply_strided(Call &call, const moe_gemm_args &args, int64_t out_ld, int64_t out_stride) {
  const moe_matrix &a = args.a, &b = args.b;
  float alpha = 1, beta = args.accumulate;
  cudaDataType type = blas_type(args.dtype);
  int64_t size = moe_dtype_size(args.dtype), out_size = moe_dtype_size(args.out_dtype);
  in_parts(call, args.batch, [&](int64_t first, int64_t count) {
    return cublasGemmStridedBatchedEx_64(
        call.device().blas, blas_operation(b), blas_operation(a), args.n, args.m, args.k, &alpha,
        static_cast<const char *>(b.data) + first * b.batch_stride * size, type, b.ld, b.batch_stride,
        static_cast<const char *>(a.data) + first * a.batch_stride * size, type, a.ld, a.batch_stride, &beta,
        static_cast<char *>(args.out) + first * out_stride * out_size, blas_type(args.out_dtype), out_ld, out_stride,
        count, compute_type(call, args.dtype), CUBLAS_GEMM_DEFAULT);
  });
}

void multiply_listed(Call &call, const moe_gemm_args &args, int64_t out_ld, void *const *pointers) {
  float alpha = 1, beta = args.accumulate;
  cudaDataType type = blas_type(args.dtype);
  in_parts(call, args.batch, [&](int64_t first, int64_t count) {
    int64_t stride = round_up(args.batch, kListAlignment);
    void *const *a = pointers + first, *const *b = a + stride, *const *out = b + stride;
    return cublasGemmBatchedEx_64(call.device().blas, blas_operation(args.b), blas_operation(args.a), args.n, args.m,
                                  args.k, &alpha, b, type, args.b.ld, a, type, args.a.ld, &beta, out,
                                  blas_type(args.out_dtype), out_ld, count, compute_type(call, args.dtype),
                                  CUBLAS_GEMM_DEFAULT);
  });
}

void gemm(Call &call, const moe_gemm_args &args) {
  int64_t count = args.batch * args.m * args.n;
  if (args.bias || (args.k == 0 && !args.accumulate))
    call.launch(start_output_kernel, one_thread_each(count), args, count);
  moe_gemm_args product = args;
  product.accumulate |= args.bias != nullptr;
  if (count > 0 && args.k > 0) multiply_strided(call, product, args.n, args.m * args.n);
}
