// Device memory: one arena that the host cannot touch. Addresses are never reused, so a stale pointer stays bad.
#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cwchar>
#include <map>
#include <string>
#include <utility>

#include "internal.h"

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region

namespace emu {
namespace {

constexpr size_t kPage = 4096;

// With CUDA_EMU_POISON=0, device memory starts as zeros and takes no room until it is written, so there can be more.
const bool poisons = !getenv("CUDA_EMU_POISON") || strcmp(getenv("CUDA_EMU_POISON"), "0") != 0;
size_t total_bytes = size_t{poisons ? 4u : 128u} << 30;  // Of all the devices together.
const size_t arena_bytes = size_t{poisons ? 256u : 2048u} << 30;

struct Block {
  size_t bytes;
  int device;
};
using Blocks = std::map<const char *, Block>;
Blocks device_blocks, pinned_blocks;
size_t live_bytes;
bool locked = true;

const Block *find(const Blocks &blocks, const void *pointer, size_t bytes) {
  auto start = static_cast<const char *>(pointer);
  auto block = blocks.upper_bound(start);
  if (block == blocks.begin()) return nullptr;
  --block;
  size_t offset = reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(block->first);
  return offset <= block->second.bytes && bytes <= block->second.bytes - offset ? &block->second : nullptr;
}

struct sigaction previous_handler;

// Names the mistake, then lets the fault recur under the previous handler, for a stack trace.
void explain_fault(int, siginfo_t *info, void *) {
  static const char message[] = "cuda-emu: host code touched device memory\n";
  if (locked && arena_range.contains(info->si_addr)) (void)!write(STDERR_FILENO, message, sizeof message - 1);
  sigaction(SIGSEGV, &previous_handler, nullptr);
}

char *reserve_arena() {
  void *start = mmap(nullptr, arena_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail("cannot reserve addresses for device memory");
  struct sigaction handler = {};
  handler.sa_sigaction = explain_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &previous_handler);
  return static_cast<char *>(start);
}

// Linux puts a program, its heap, its libraries and its stack in this range, where few numbers fall by chance.
bool is_host_address(uintptr_t word) {
  unsigned char resident;
  return word >= 0x5000'0000'0000 && word < 0x8000'0000'0000 &&
         mincore(reinterpret_cast<void *>(word / kPage * kPage), 1, &resident) == 0;
}

}  // namespace

Range arena_range = {reserve_arena(), 0};

void fill_unwritten(void *start, size_t bytes) {
  const wchar_t pattern = kUnwritten << 16 | kUnwritten;
  wmemset(static_cast<wchar_t *>(start), pattern, bytes / 4);
  memcpy(static_cast<char *>(start) + bytes / 4 * 4, &pattern, bytes % 4);
}

float require_written(float value) {
  if ((__float_as_uint(value) >> 16 & 0x7fff) == kUnwritten) fail("fmaxf or fminf hides an unwritten value");
  return value;
}

void set_guarded(const void *start, size_t bytes, bool guarded) {
  if (__asan_poison_memory_region)
    (guarded ? __asan_poison_memory_region : __asan_unpoison_memory_region)(start, bytes);
}

bool is_device(const void *pointer, size_t bytes) {
  const Block *block = find(device_blocks, pointer, bytes);
  return block && block->device == current_device;
}

bool is_pinned(const void *pointer) { return find(pinned_blocks, pointer, 0); }

DeviceAccess::DeviceAccess() {
  if (std::exchange(locked, false)) mprotect(arena_range.start, arena_range.bytes, PROT_READ | PROT_WRITE);
}

// Locking takes time in proportion to the memory in use. To keep the mean cost of a wait flat, it is done every time
// under 1 MiB, every second time under 2 MiB, and so on.
DeviceAccess::~DeviceAccess() {
  static size_t skipped;
  if (acts_as_gpu || skipped++ < live_bytes >> 20) return;
  skipped = 0;
  locked = true;
  mprotect(arena_range.start, arena_range.bytes, PROT_NONE);
}

// The argument's type is unknown here, so any aligned word may be a pointer.
void check_pointers(const void *argument, size_t bytes) {
  for (size_t at = 0; at + sizeof(void *) <= bytes; at += sizeof(void *)) {
    const void *word;
    memcpy(&word, static_cast<const char *>(argument) + at, sizeof word);
    if (arena_range.contains(word)
            ? !is_device(word, 0)
            : !find(pinned_blocks, word, 0) && is_host_address(reinterpret_cast<uintptr_t>(word)))
      fail("a kernel's argument points to something other than live memory of its device");
    if (arena_range.contains(word)) capture_pointer(word);
    if (find(pinned_blocks, word, 1)) pinned_arguments.push_back(word);
  }
}

void recycle(cudaStream_t stream, void *block, size_t used, size_t capacity) {
  constexpr size_t kPoisonedSlack = 256;
  if (used > capacity || !is_device(block, capacity)) fail("a recycled block is not live memory of its device");
  if (acts_as_gpu) return;  // A block keeps what it held.
  cudaError_t error = enqueue(stream, [=] {
    size_t poisoned = std::min(capacity, used + kPoisonedSlack);
    set_guarded(block, poisoned, false);
    if (poisons) fill_unwritten(block, poisoned);
    set_guarded(static_cast<char *>(block) + used, capacity - used, true);
  });
  if (error && !lasting_error) fail("a block is recycled on the stream of another device");
}

}  // namespace emu

using namespace emu;

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  if (cudaError_t error = try_to_make()) return error;
  if (bytes > total_bytes - live_bytes) return refuse(cudaErrorMemoryAllocation);
  size_t span = kPage + (bytes + kPage - 1) / kPage * kPage + kPage;  // With a gap on each side.
  if (span > arena_bytes - arena_range.bytes) return refuse(cudaErrorMemoryAllocation);

  DeviceAccess access;
  char *start = arena_range.start + arena_range.bytes + kPage;
  if (mprotect(start - kPage, span, PROT_READ | PROT_WRITE)) return refuse(cudaErrorMemoryAllocation);
  allocations++, resources++;
  arena_range.bytes += span;
  live_bytes += bytes;
  device_blocks[start] = {bytes, current_device};
  set_guarded(start - kPage, span, true);
  set_guarded(start, bytes, false);
  if (poisons) fill_unwritten(start, bytes);
  *pointer = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
  auto block = device_blocks.find(static_cast<char *>(pointer));
  if (block == device_blocks.end()) return refuse(pointer ? cudaErrorInvalidValue : cudaSuccess);
  if (cudaError_t error = cudaDeviceSynchronize()) return error;
  size_t bytes = block->second.bytes;
  device_blocks.erase(block);
  resources--;
  live_bytes -= bytes;
  set_guarded(pointer, bytes, true);
  madvise(pointer, bytes, MADV_DONTNEED);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = total_bytes - live_bytes;
  *total = total_bytes;
  return refuse(lasting_error);
}

void cuda_emu_leave_free(long bytes) { total_bytes = live_bytes + bytes; }

cudaError_t cudaMallocHost(void **pointer, size_t bytes) {
  if (cudaError_t error = try_to_make()) return error;
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*pointer == MAP_FAILED) return refuse(cudaErrorMemoryAllocation);
  allocations++, resources++;
  fill_unwritten(*pointer, bytes);
  pinned_blocks[static_cast<char *>(*pointer)] = {bytes, current_device};
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
  auto block = pinned_blocks.find(static_cast<char *>(pointer));
  if (block == pinned_blocks.end()) return refuse(cudaErrorInvalidValue);
  if (cudaError_t error = cudaDeviceSynchronize()) return error;
  munmap(pointer, block->second.bytes);
  pinned_blocks.erase(block);
  resources--;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void *host, size_t bytes, unsigned) {
  if (cudaError_t error = try_to_make()) return error;
  char *start = static_cast<char *>(host);
  if (bytes == 0) return refuse(cudaErrorInvalidValue);
  auto after = pinned_blocks.lower_bound(start);
  if (find(pinned_blocks, start, 1) || (after != pinned_blocks.end() && after->first < start + bytes))
    return refuse(cudaErrorHostMemoryAlreadyRegistered);
  pinned_blocks[start] = {bytes, current_device};
  resources++;
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **address, void *host, unsigned) {
  *address = host;
  return refuse(find(pinned_blocks, host, 1) ? cudaSuccess : cudaErrorInvalidValue);
}

// Nothing promises that it waits for the device.
cudaError_t cudaHostUnregister(void *host) {
  if (!pinned_blocks.erase(static_cast<char *>(host))) return refuse(cudaErrorHostMemoryNotRegistered);
  resources--;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (!bytes) return cudaSuccess;
  bool upload = kind == cudaMemcpyHostToDevice;
  const void *device = upload ? to : from, *host = upload ? from : to;
  if (!is_device(device, bytes) || arena_range.contains(host)) return refuse(cudaErrorInvalidValue);

  // A copy with pageable memory may block, though nothing may count on that. An upload has read it by its return.
  bool pageable = !find(pinned_blocks, host, bytes);
  if (pageable && invalidates_capture(stream)) return refuse(cudaErrorStreamCaptureUnsupported);
  capture_pointer(device);
  capture_pointer(host);
  host_syncs += pageable;
  if (upload && pageable)
    return enqueue(stream, [to, staged = std::string(static_cast<const char *>(from), bytes)] {
      memcpy(to, staged.data(), staged.size());
    });
  return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  if (!is_device(to, bytes)) return refuse(cudaErrorInvalidValue);
  return enqueue(stream, [=] { memset(to, value, bytes); });
}
