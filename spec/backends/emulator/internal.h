// Shared by the emulator's own files.
#pragma once
#include <cuda_runtime.h>

#include <vector>

#include "emulator/control.h"

namespace emu {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 227 << 10;  // For one block, on Hopper.

struct Range {
  char *start;
  size_t bytes;

  bool contains(const void *pointer) const {
    return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(start) < bytes;
  }
};

// control.cpp
[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
inline long host_syncs, launches, launched_blocks, blas_calls, allocations;
inline long clock_ms, blas_ms, resources;
inline bool skips_bulk;
enum class Order { kForward, kReverse, kRandom };
Order order();
void arrange(unsigned *items, unsigned count);  // Writes 0 to count - 1, in that order.
bool is_omitted(SourceLine where);

// errors.cpp
inline cudaError_t last_error, lasting_error;
inline bool crashes;                    // Whether the next kernel does.
cudaError_t refuse(cudaError_t error);  // Returns it, and leaves it for cudaGetLastError.
cudaError_t try_to_make();              // Refuses a new resource once memory has run out, or the devices are lost.

// device.cpp
inline int current_device;
int capability_of(int device);
size_t shared_limit(const void *kernel);

// memory.cpp
extern Range arena_range;  // All device memory there has ever been.
void fill_unwritten(void *start, size_t bytes);
void set_guarded(const void *start, size_t bytes, bool guarded);  // By AddressSanitizer, where it is present.
bool is_device(const void *pointer, size_t bytes);                // Inside one live block of the current device.
bool is_pinned(const void *pointer);
inline std::vector<const void *> pinned_arguments;  // Of the launch that is being checked.

// While one of these exists, device memory can be touched.
struct DeviceAccess {
  DeviceAccess();
  ~DeviceAccess();
};

// stream.cpp
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
inline bool is_polling;  // Whether work runs for a host that is not waiting for it.

// graph.cpp
bool capture(cudaStream_t stream, std::function<void()> &work);  // Takes the work if the stream is being captured.
void capture_pointer(const void *pointer);
void capture_kernel(const void *kernel, size_t shared_bytes);
bool invalidates_capture(cudaStream_t stream);  // If that stream, or for null any, is being captured.

// block.cpp
extern Range shared_range;  // The running block's.
inline bool is_running;     // Whether this is kernel code.
void run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &thread);

// races.cpp
void note_launch();
void note_block();
void note_barrier();
void note_warp_barrier();
void check_for_race(const void *pointer, size_t bytes, bool writes);

// traffic.cpp
inline bool watches_traffic;
inline cuda_emu_traffic traffic;
void note_traffic(const void *pointer, size_t bytes, bool writes, const void *instruction);
void note_warp_meeting();

// ptx.cpp
void forget_copies();  // Those that the running thread has left unfinished.

// wgmma.cpp
void note_copy_issued(const void *shared);
void note_copy_landed(const void *shared);
void end_thread_matmuls();

// Whether CUDA_EMU_BREAK names this fault, for a self-check to find.
inline bool is_broken(const char *part) {
  static const char *const broken = getenv("CUDA_EMU_BREAK");
  return broken && !strcmp(broken, part);
}

}  // namespace emu
