// Mistakes in calls of cuBLAS.
#include <cublas_v2.h>

#include "harness.cuh"

namespace {

using ::ok;
void ok(cublasStatus_t status) { expect(status == CUBLAS_STATUS_SUCCESS, cublasGetStatusString(status)); }

// Matmuls [2, 3] by [3, 2] of ones.
struct Product {
  cublasHandle_t blas;
  float alpha = 1, beta = 0, *out;
  int64_t lda = 2, out_stride = 4, batch = 1;

  explicit Product(int handle_device = 0, int64_t room = 2) {
    ok(cudaSetDevice(handle_device));
    ok(cublasCreate(&blas));
    ok(cudaSetDevice(0));
    ok(cublasSetStream(blas, stream));
    ok(cublasSetWorkspace(blas, unwritten(), sizeof(Floats)));
    ok(cudaMalloc(reinterpret_cast<void **>(&out), room * 4 * sizeof(float)));
  }

  void strided() const {
    ok(cublasGemmStridedBatchedEx_64(blas, CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 3, &alpha, ones, CUDA_R_32F, lda, 0, ones,
                                     CUDA_R_32F, 3, 0, &beta, out, CUDA_R_32F, 2, out_stride, batch, CUBLAS_COMPUTE_32F,
                                     CUBLAS_GEMM_DEFAULT));
    expect_all(out, 3, 4);
  }

  void listed(int shift, int out_list = 2) const {
    void *pointers[] = {ones + shift, out, out}, **lists = reinterpret_cast<void **>(unwritten());
    ok(cudaMemcpyAsync(lists, pointers, sizeof pointers, cudaMemcpyHostToDevice, stream));
    ok(cublasGemmBatchedEx_64(blas, CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 3, &alpha, lists, CUDA_R_32F, 2, lists, CUDA_R_32F,
                              3, &beta, lists + out_list, CUDA_R_32F, 2, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    expect_all(out, 3, 4);
  }
};

void multiply_after(void (*change)(Product &), Product product = Product()) {
  change(product);
  product.strided();
}

void run_out_of_memory(Product &) {
  void *block;
  expect(cudaMalloc(&block, SIZE_MAX / 2) == cudaErrorMemoryAllocation);
  if (!bug) cudaGetLastError();
}

const Injected injected = {
    {"blas-short-leading-dimension", [] { multiply_after([](Product &p) { p.lda = bug ? 1 : 2; }); }},
    {"blas-overrun", [] { multiply_after([](Product &p) { p.lda = bug ? 32 : 31; }); }},
    {"blas-workspace-reset",
     [] {
       multiply_after([](Product &p) {
         if (bug) ok(cublasSetStream(p.blas, stream));
       });
     }},
    {"blas-long-batch", [] { multiply_after([](Product &p) { p.batch = 65535 + bug; }, Product(0, 65536)); }},
    {"blas-overlapping-results", [] { multiply_after([](Product &p) { p.batch = 2, p.out_stride = 4 - bug; }); }},
    {"blas-in-place", [] { multiply_after([](Product &p) { p.out = bug ? ones : p.out; }); }},
    {"blas-after-an-untaken-error", [] { multiply_after(run_out_of_memory); }},
    {"blas-handle-of-another-device", [] { Product(bug).strided(); }},
    {"blas-misaligned-listed-matrix", [] { Product().listed(bug ? 2 : 4); }},
    {"blas-misaligned-list", [] { Product().listed(0, bug ? 1 : 2); }},
};

}  // namespace
