// The devices, and the limits that they put on a launch.
//
// CUDA_EMU_DEVICES lists the devices' compute capabilities, and is "80 80" by default, or "90" with CUDA_EMU_AS_GPU. An
// empty list is a machine with no driver. CUDA_EMU_DRIVER is the driver's version, as 12040 for CUDA 12.4.
#include <algorithm>
#include <cstdio>
#include <map>
#include <utility>
#include <vector>

#include "internal.h"

namespace emu {
namespace {

const std::vector<int> capabilities = [] {
  const char *text = getenv("CUDA_EMU_DEVICES");
  if (!text) text = acts_as_gpu ? "90" : "80 80";
  std::vector<int> list;
  for (char *end; int capability = strtol(text, &end, 10); text = end) list.push_back(capability);
  return list;
}();

bool exists(int device) { return device >= 0 && static_cast<size_t>(device) < capabilities.size(); }

// Capabilities 9.0 and 10.0 have the most. Any other gets the least of any GPU from sm_80 on.
size_t max_block_shared_bytes(int device) {
  return capabilities[device] == 90 || capabilities[device] == 100 ? kMaxSharedBytes : 99 << 10;
}

std::map<std::pair<int, const void *>, size_t> shared_opt_ins;  // By device and kernel.

// Reads what __launch_bounds__ left before the kernel. Bounds are whole warps, which discounts any padding.
unsigned thread_limit(const void *kernel) {
  constexpr uint8_t kNoOperation = 0x90;
  unsigned count = 0;
  for (auto code = static_cast<const uint8_t *>(kernel); *--code == kNoOperation;) count++;
  return count < 32 ? kMaxThreads : count / 32 * 32;
}

}  // namespace

int capability_of(int device) { return capabilities[device]; }

size_t shared_limit(const void *kernel) {
  auto opt_in = shared_opt_ins.find({current_device, kernel});
  return opt_in == shared_opt_ins.end() ? 48 << 10 : opt_in->second;
}

cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, size_t parameter_bytes,
                   std::function<void()> thread) {
  constexpr size_t kMaxParameterBytes = 4096;  // Before CUDA 12.1.
  std::vector<const void *> pinned = std::exchange(pinned_arguments, {});
  dim3 grid = config.gridDim, block = config.blockDim;
  uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (!threads || threads > kMaxThreads || block.z > 64) return refuse(cudaErrorInvalidConfiguration);
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || std::max(grid.y, grid.z) > 65535)
    return refuse(cudaErrorInvalidConfiguration);
  if (threads > thread_limit(kernel) || config.dynamicSmemBytes > shared_limit(kernel))
    return refuse(cudaErrorInvalidValue);
  if (parameter_bytes > kMaxParameterBytes) return refuse(cudaErrorInvalidValue);
  launches++;
  launched_blocks += long{grid.x} * grid.y * grid.z;
  capture_kernel(kernel, config.dynamicSmemBytes);
  return enqueue(config.stream, [config, pinned, body = std::move(thread)] {
    if (!std::all_of(pinned.begin(), pinned.end(), is_pinned)) fail("a kernel uses host memory that is pinned no more");
    if (crashes) lasting_error = cudaErrorIllegalAddress;
    if (!lasting_error) run_grid(config, body);
  });
}

}  // namespace emu

using namespace emu;

cudaError_t cudaDriverGetVersion(int *version) {
  const char *chosen = getenv("CUDA_EMU_DRIVER");
  *version = chosen ? atoi(chosen) : capabilities.empty() ? 0 : CUDART_VERSION;
  return cudaSuccess;
}

// As the real one, it leaves the count unwritten if it fails. Any driver of the same major version will do.
cudaError_t cudaGetDeviceCount(int *count) {
  int driver;
  cudaDriverGetVersion(&driver);
  if (driver / 1000 < CUDART_VERSION / 1000) return refuse(cudaErrorInsufficientDriver);
  if (capabilities.empty()) return refuse(cudaErrorNoDevice);
  *count = static_cast<int>(capabilities.size());
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return refuse(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
  if (!exists(device)) return refuse(cudaErrorInvalidDevice);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = capabilities[device] / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = capabilities[device] % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = 3; break;  // So few that a persistent block takes several tiles.
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = max_block_shared_bytes(device) + (1 << 10); break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = max_block_shared_bytes(device); break;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *name, int length, int device) {
  snprintf(name, length, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute, int value) {
  if (static_cast<size_t>(value) > max_block_shared_bytes(current_device)) return refuse(cudaErrorInvalidValue);
  shared_opt_ins[{current_device, kernel}] = value;
  return cudaSuccess;
}
