// Finding and opening devices, their memory, and waiting for them.
#include <stdlib.h>

#include <atomic>

#include "kernels.cuh"

namespace {

constexpr int kMinCapability = 80;  // For cp.async and bfloat16 tensor cores.

moe_result refusal;

// One error stands both for a driver that is too old and for none at all.
moe_result explain_absence(cudaError_t error) {
  static char text[128];
  int driver = 0;
  if (error == cudaErrorNoDevice || cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return nullptr;
  if (error != cudaErrorInsufficientDriver) return cudaGetErrorString(error);
  snprintf(text, sizeof text, "the NVIDIA driver is for CUDA %d.%d, but this build needs one for CUDA %d",
           driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  return text;
}

void open_faults(Call &call) {
  Faults &faults = call.device().faults;
  void *raised = nullptr, *mailbox = nullptr;
  if (!call.check(cudaMalloc(&raised, sizeof(int)))) return;
  faults.raised = static_cast<int *>(raised);
  if (!call.check(cudaMallocHost(&mailbox, sizeof(moe_fault)))) return;
  faults.mailbox = new (mailbox) moe_fault{};
  call.check(cudaMemsetAsync(raised, 0, sizeof(int), call.device().stream));
}

// A GPU that another process has filled can be opened later, so a failed attempt must keep none of it.
void undo_opening(Call &call) {
  Device &device = call.device();
  if (device.blas) call.check(cublasDestroy(device.blas));
  call.check(cudaFree(device.blas_workspace));
  call.check(cudaFree(device.faults.raised));
  if (device.faults.mailbox) call.check(cudaFreeHost(const_cast<moe_fault *>(device.faults.mailbox)));
  if (device.stream) call.check(cudaStreamDestroy(device.stream));
  free(&device);
}

}  // namespace

int device_count() {
  int count = 0;
  cudaError_t error = cudaGetDeviceCount(&count);
  refusal = error == cudaSuccess ? nullptr : explain_absence(error);
  return error == cudaSuccess ? count : 0;
}

moe_result last_refusal() { return refusal; }

// What it makes lasts as long as the process. At exit CUDA may have shut down before any code of ours could run.
moe_result open_device(moe_stream *stream) {
  Call call(stream);
  auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    call.check(cudaDeviceGetAttribute(&value, name, stream->index));
    return value;
  };
  int major = attribute(cudaDevAttrComputeCapabilityMajor), minor = attribute(cudaDevAttrComputeCapabilityMinor);
  int capability = 10 * major + minor;
  if (capability < kMinCapability)
    call.fail("this GPU has compute capability %d.%d, but the CUDA back end needs 8.0 (Ampere) or later", major, minor);
  if (call.result()) return call.result();

  stream->state = calloc(1, sizeof(Device));
  if (!stream->state) return "out of host memory";
  call.device().capability = capability;
  call.device().multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  call.device().shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  call.device().max_block_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  if (!call.result() && call.check(cudaStreamCreateWithFlags(&call.device().stream, cudaStreamNonBlocking)))
    open_faults(call);
  if (!call.result()) open_blas(call);
  if (call.result()) {
    undo_opening(call);
    stream->state = nullptr;
  }
  return call.result();
}

// An allocation is often the first call to hear that an earlier kernel has failed.
void *allocate(moe_stream *stream, size_t bytes) {
  Call call(stream);
  void *block = nullptr;
  cudaError_t error = call.result() ? cudaSuccess : cudaMalloc(&block, bytes ? bytes : 1);
  bool is_made = call.check(error);
  refusal = error == cudaErrorMemoryAllocation ? nullptr : call.result();
  return is_made ? block : nullptr;
}

void release(moe_stream *stream, void *block) {
  Call call(stream);
  call.check(cudaFree(block));
}

size_t free_bytes(moe_stream *stream) {
  Call call(stream);
  size_t unused = 0, total = 0;
  return call.check(cudaMemGetInfo(&unused, &total)) ? unused : 0;
}

moe_result download(moe_stream *stream, void *host, const void *from, size_t bytes) {
  Call call(stream);
  call.check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, call.device().stream));
  call.check(cudaStreamSynchronize(call.device().stream));
  return call.result();
}

moe_result synchronize(moe_stream *stream) {
  Call call(stream);
  if (call.device().capturing) return "a wait cannot be captured in a graph";  // Trying would invalidate the capture.
  call.check(cudaStreamSynchronize(call.device().stream));
  return call.result();
}

// The host's half of the exchange in fault.cuh.
moe_fault take_fault(moe_stream *stream) {
  Call call(stream);
  volatile moe_fault &mailbox = *call.faults().mailbox;
  moe_fault_kind kind = mailbox.kind;
  if (kind == MOE_FAULT_NONE) return {};
  std::atomic_thread_fence(std::memory_order_acquire);
  moe_fault fault = {kind, mailbox.id, mailbox.limit};
  mailbox.kind = MOE_FAULT_NONE;
  call.check(cudaMemsetAsync(call.faults().raised, 0, sizeof(int), call.device().stream));
  return fault;
}
