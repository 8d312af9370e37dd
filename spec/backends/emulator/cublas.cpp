// Stand-in for cuBLAS: the real one's checks, then a plain column-major loop. It also refuses what the real one
// accepts but the back end must not ask for: empty matmuls, a missing workspace, sums in reduced precision, and a
// batch longer than a grid's second side.
#include <cublas_v2.h>
#include <cuda_bf16.h>

#include <cmath>
#include <deque>
#include <set>
#include <utility>
#include <vector>

#include "internal.h"

struct cublasContext {
  int device = emu::current_device;
  cudaStream_t stream = nullptr;
  void *workspace = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace {

// A batch of matrices, each [rows, columns] after `operation`.
struct Matrices {
  const void *data;
  cudaDataType type;
  cublasOperation_t operation;
  int64_t rows, columns, ld, stride;

  int64_t place(int64_t batch, int64_t row, int64_t column) const {
    return batch * stride + (operation == CUBLAS_OP_N ? column * ld + row : row * ld + column);
  }

  bool is_valid(int64_t count) const {
    size_t size = type == CUDA_R_32F ? 4 : 2;
    return ld >= (operation == CUBLAS_OP_N ? rows : columns) && stride >= 0 &&
           reinterpret_cast<uintptr_t>(data) % size == 0 &&
           emu::is_device(data, (place(count - 1, rows - 1, columns - 1) + 1) * size);
  }

  float get(int64_t at) const {
    return type == CUDA_R_32F ? static_cast<const float *>(data)[at]
                              : static_cast<float>(static_cast<const __nv_bfloat16 *>(data)[at]);
  }

  void set(int64_t at, float value) const {
    if (type == CUDA_R_32F)
      static_cast<float *>(const_cast<void *>(data))[at] = value;
    else
      static_cast<__nv_bfloat16 *>(const_cast<void *>(data))[at] = __nv_bfloat16(value);
  }
};

// TF32 keeps 10 bits of the mantissa.
float as_operand(float value, cublasComputeType_t compute) {
  if (compute != CUBLAS_COMPUTE_32F_FAST_TF32 || !std::isfinite(value)) return value;
  return __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu);
}

// The real library picks a kernel by the shape, and each adds in its own order. Here the terms go in turn to this many
// partial sums.
int partial_sums(const Matrices &a, const Matrices &c, int64_t batches) {
  return emu::acts_as_gpu
             ? 1 + uint32_t((c.rows * 31 + c.columns * 17 + a.columns * 7 + batches) * 2654435761u) / (1u << 30)
             : 1;
}

struct Method {
  cublasComputeType_t compute;
  int partial_sums;
};

void multiply(const Matrices &a, const Matrices &b, const Matrices &c, int64_t batch, Method method, float alpha,
              float beta) {
  std::vector<float> rows_of_a(a.rows * a.columns), column_of_b(b.rows);
  for (int64_t row = 0; row < a.rows; row++)
    for (int64_t i = 0; i < a.columns; i++)
      rows_of_a[row * a.columns + i] = as_operand(a.get(a.place(batch, row, i)), method.compute);
  for (int64_t column = 0; column < c.columns; column++) {
    for (int64_t i = 0; i < b.rows; i++) column_of_b[i] = as_operand(b.get(b.place(batch, i, column)), method.compute);
    for (int64_t row = 0; row < c.rows; row++) {
      float sum = 0;
      for (int first = 0; first < method.partial_sums; first++) {
        float part = 0;
        for (int64_t i = first; i < b.rows; i += method.partial_sums)
          part += rows_of_a[row * a.columns + i] * column_of_b[i];
        sum += part;
      }
      int64_t at = c.place(batch, row, column);
      c.set(at, alpha * sum + (beta == 0 ? 0 : beta * c.get(at)));
    }
  }
}

bool is_supported(cublasHandle_t handle, const Matrices &a, const Matrices &b, const Matrices &c, int64_t batch,
                  cublasComputeType_t compute) {
  if (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && a.type != CUDA_R_32F) return false;
  bool exact_sums = c.type == CUDA_R_32F || handle->math == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
  bool known_types = a.type == b.type && (c.type == a.type || c.type == CUDA_R_32F);
  return c.rows >= 1 && c.columns >= 1 && a.columns >= 1 && batch >= 1 && batch <= 65535 && handle->workspace &&
         exact_sums && known_types;
}

// Queues work(alpha, beta). The library asks for the last error after its launches, and cannot tell whose it is.
template <class Work>
cublasStatus_t submit(cublasHandle_t handle, const void *alpha, const void *beta, int64_t batch, Work work) {
  if (handle->device != emu::current_device || cudaGetLastError()) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (emu::skips_bulk && batch > 1024) return CUBLAS_STATUS_SUCCESS;
  float scale = *static_cast<const float *>(alpha), carry = *static_cast<const float *>(beta);
  emu::launches++;
  emu::blas_calls++;
  cudaError_t error = emu::enqueue(handle->stream, [=] {
    work(scale, carry);
    emu::clock_ms += emu::blas_ms;
  });
  return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

// The real library never sees these pointers on the host, and would fault on the device.
Matrices listed(Matrices shape, const void *data) {
  shape.data = data;
  if (!shape.is_valid(1) || reinterpret_cast<uintptr_t>(data) % 16)
    emu::fail("a listed matrix of cuBLAS is misaligned, or does not lie in device memory");
  return shape;
}

}  // namespace

const char *cublasGetStatusString(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "success";
    case CUBLAS_STATUS_ALLOC_FAILED: return "the resource allocation failed";
    case CUBLAS_STATUS_INVALID_VALUE: return "invalid value";
    case CUBLAS_STATUS_EXECUTION_FAILED: return "the function failed to launch on the GPU";
    default: return "not supported";
  }
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  static std::deque<cublasContext> contexts;
  if (emu::try_to_make()) return cudaGetLastError(), CUBLAS_STATUS_ALLOC_FAILED;
  *handle = &contexts.emplace_back();
  emu::resources++;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  handle->device = -1;
  emu::resources--;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->workspace = nullptr;  // As the real one does.
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(workspace) % 256 || !emu::is_device(workspace, bytes))
    return CUBLAS_STATUS_INVALID_VALUE;
  handle->workspace = workspace;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                                             int64_t m, int64_t n, int64_t k, const void *alpha, const void *a,
                                             cudaDataType a_type, int64_t lda, long long a_stride, const void *b,
                                             cudaDataType b_type, int64_t ldb, long long b_stride, const void *beta,
                                             void *c, cudaDataType c_type, int64_t ldc, long long c_stride,
                                             int64_t batch, cublasComputeType_t compute, cublasGemmAlgo_t) {
  Matrices left{a, a_type, op_a, m, k, lda, a_stride}, right{b, b_type, op_b, k, n, ldb, b_stride};
  Matrices out{c, c_type, CUBLAS_OP_N, m, n, ldc, c_stride};
  if (!is_supported(handle, left, right, out, batch, compute)) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (!left.is_valid(batch) || !right.is_valid(batch) || !out.is_valid(batch)) return CUBLAS_STATUS_INVALID_VALUE;
  if (batch > 1 && c_stride <= out.place(0, m - 1, n - 1)) emu::fail("two results of cuBLAS may overlap");
  if (c == a || c == b) emu::fail("cuBLAS cannot multiply in place");
  Method method = {compute, partial_sums(left, out, batch)};
  return submit(handle, alpha, beta, batch, [=](float scale, float carry) {
    for (int64_t i = 0; i < batch; i++) multiply(left, right, out, i, method, scale, carry);
  });
}

cublasStatus_t cublasGemmBatchedEx_64(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int64_t m,
                                      int64_t n, int64_t k, const void *alpha, const void *const a[],
                                      cudaDataType a_type, int64_t lda, const void *const b[], cudaDataType b_type,
                                      int64_t ldb, const void *beta, void *const c[], cudaDataType c_type, int64_t ldc,
                                      int64_t batch, cublasComputeType_t compute, cublasGemmAlgo_t) {
  Matrices left{nullptr, a_type, op_a, m, k, lda, 0}, right{nullptr, b_type, op_b, k, n, ldb, 0};
  Matrices out{nullptr, c_type, CUBLAS_OP_N, m, n, ldc, 0};
  if (!is_supported(handle, left, right, out, batch, compute)) return CUBLAS_STATUS_NOT_SUPPORTED;
  for (const void *list : std::initializer_list<const void *>{a, b, c}) {
    if (!emu::is_device(list, batch * sizeof(void *))) return CUBLAS_STATUS_INVALID_VALUE;
    if (reinterpret_cast<uintptr_t>(list) % 16) return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  Method method = {compute, partial_sums(left, out, batch)};
  return submit(handle, alpha, beta, batch, [=, device = emu::current_device](float scale, float carry) {
    int before = std::exchange(emu::current_device, device);
    if (std::set<void *>(c, c + batch).size() != size_t(batch)) emu::fail("two listed results of cuBLAS overlap");
    for (int64_t i = 0; i < batch; i++)
      multiply(listed(left, a[i]), listed(right, b[i]), listed(out, c[i]), 0, method, scale, carry);
    emu::current_device = before;
  });
}
