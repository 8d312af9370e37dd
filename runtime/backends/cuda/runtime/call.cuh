// A device's state, and one call into the back end.
#pragma once
#include <cublas_v2.h>
#include <stdio.h>

#include <new>

#include "moe/backend.h"
#include "runtime/fault.cuh"

// Pinned buffers that uploads pass through, so that the host need not wait for them.
struct Staging {
  static constexpr int64_t kBufferBytes = 4 << 20;
  static constexpr int kMaxBuffers = 64;

  struct Buffer {
    char *bytes;
    cudaEvent_t drained;
  } ring[kMaxBuffers];  // The one after `current` is the oldest.
  int count, current;
  int64_t room;  // Bytes left at the end of the current buffer.
};

struct CapturedGraph;  // A graph; see graph.cu.

struct Device {
  cudaStream_t stream;
  cublasHandle_t blas;
  void *blas_workspace;
  Faults faults;
  Staging staging;
  CapturedGraph *capturing, *discarded;
  cudaEvent_t awaited;       // A point in another stream.
  cudaEvent_t stopwatch[2];  // Made when first needed.
  int capability, multiprocessors;
  int shared_bytes, max_block_shared_bytes;  // Of one multiprocessor, and the most that one block can ask for.
};

// After one of these, every call for the device fails until the process ends.
inline bool is_lasting(cudaError_t error) {
  switch (error) {
    case cudaErrorECCUncorrectable:
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure: return true;
    default: return false;
  }
}

// The first failure sticks: later launches do nothing, so a sequence of them needs no checks in between.
class Call {
 public:
  explicit Call(moe_stream *stream) : stream_(stream) { check(cudaSetDevice(stream->index)); }

  Device &device() const { return *static_cast<Device *>(stream_->state); }
  int device_index() const { return stream_->index; }
  moe_stream *stream() const { return stream_; }
  const moe_kernel_settings &settings() const { return stream_->settings; }
  const Faults &faults() const { return device().faults; }
  moe_result result() const { return failure_; }

  // For a persistent grid, whose blocks have equal shares: one that had to wait for a transfer would end late.
  int free_multiprocessors() const {
    int all = device().multiprocessors;
    return all - lesser(stream_->reserved_multiprocessors, all / 3);
  }

  // Whether the failure is one that no other kernel could avoid: the runtime has recorded it, or the device is lost.
  bool is_fatal() const { return is_fatal_; }

  template <class... Values>
  void fail(const char *format, Values... values) {
    static char message[512];
    if (failure_) return;
    snprintf(message, sizeof message, format, values...);
    failure_ = message;
  }

  // Each returns whether all is well so far.
  bool check(cudaError_t error) {
    if (error == cudaSuccess) return !failure_;
    is_fatal_ |= is_lasting(error);
    fail("CUDA: %s%s", cudaGetErrorString(error),
         is_lasting(error) ? "; only a new process can use the GPU again" : "");
    cudaGetLastError();  // Or a library that shares our CUDA runtime would take it for its own.
    return false;
  }
  bool check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS: %s", cublasGetStatusString(status));
    return !failure_;
  }

  template <class T>
  T *scratch(int64_t count) {
    if (failure_) return nullptr;
    void *block = stream_->scratch(stream_, greater(count, 1) * sizeof(T));
    if (!block) fail_fatally("out of memory");
    return static_cast<T *>(block);
  }

  // Waits for the stream, and returns whether all is well. Only a self-check or a timing may.
  bool wait() {
    if (!failure_ && !stream_->prepare_wait(stream_)) fail_fatally("the device cannot be waited for");
    return !failure_ && check(cudaStreamSynchronize(device().stream));
  }

  // Steps to the next cached expert, and returns whether there is one.
  bool next_experts(const moe_projection *maps, int count, moe_expert_run &run) {
    if (!failure_ && !stream_->next_experts(stream_, maps, count, &run))
      fail_fatally("the cached experts cannot be read");
    return !failure_ && run.first < run.end;
  }

  // Runs host code that uses the standard containers. An exception must not reach the runtime, which is C.
  template <class Work>
  moe_result guard(Work work) {
    try {
      work();
    } catch (const std::bad_alloc &) {
      fail_fatally("out of host memory");
    }
    return failure_;
  }

  // An empty grid is no error.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, const Arguments &...arguments) {
    constexpr size_t kSharedWithoutAsking = 48 << 10;
    if (grid.blocks > INT32_MAX) fail("%lld blocks are too many for one launch", static_cast<long long>(grid.blocks));
    if (failure_ || grid.blocks == 0) return;
    // Always the most: the limit is the kernel's, and a lower one could fail a launch that a graph holds.
    if (grid.shared_bytes > kSharedWithoutAsking)
      check(cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 device().max_block_shared_bytes));
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(grid.blocks);
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = device().stream;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  void fail_fatally(const char *message) {
    is_fatal_ = true;
    fail("%s", message);
  }

  moe_stream *stream_;
  moe_result failure_ = nullptr;
  bool is_fatal_ = false;
};
