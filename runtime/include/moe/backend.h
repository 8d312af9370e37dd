// A back end: memory, ordering and kernels for one kind of device, behind one table.
//
// "cpu" is built in. Any other device NAME is the library libmoe_NAME.so, which exports moe_backend_entry and links to
// nothing of the runtime. It is looked for in the folders of MOE_BACKEND_PATH, then beside the runtime.
#pragma once
#include "moe/attention_kernels.h"
#include "moe/embedding_kernels.h"
#include "moe/expert_kernels.h"
#include "moe/kernel_choice.h"
#include "moe/kernels.h"
#include "moe/optimizer_kernels.h"
#include "moe/quantized_kernels.h"
#include "moe/recurrent_kernels.h"
#include "moe/routing_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

// NULL for success, or a message that stays valid until the next call.
typedef const char *moe_result;

// One device's queue. Calls come from one thread and take effect in order, so a block of memory may be reused as soon
// as the last work on it is queued.
typedef struct moe_stream {
  int index;
  void *state;      // The back end's own.
  size_t capacity;  // `open` sets it where `allocate` would promise more than there is, as Linux does; or leaves it 0.
  // Device memory from the runtime's pool, aligned as `allocate` gives it, and the kernel's until it returns. On NULL
  // the runtime has recorded why, and the kernel returns any message. Call it from the calling thread only.
  void *(*scratch)(struct moe_stream *stream, size_t bytes);
  // A kernel calls this before the rare wait of its own. On false the wait might never end: the runtime has recorded
  // why, and the kernel returns any message.
  bool (*prepare_wait)(struct moe_stream *stream);
  // Steps `run`, which starts as zeros, to the next experts that have rows, and brings in their weights of the `count`
  // cached projections. Those stay until the next step. Off a host a run is one expert. After the last, `first` equals
  // `end`. On false the runtime has recorded why, and the kernel returns any message.
  bool (*next_experts)(struct moe_stream *stream, const moe_projection *maps, int count, moe_expert_run *run);
  void (*warn)(const char *message);
  moe_kernel_settings settings;
  // Those of a GPU that a transfer under way needs. A kernel whose blocks stay until its end launches none for them.
  int reserved_multiprocessors;
} moe_stream;

typedef struct {
  // Device pointers can be read by the host, and each call has finished when it returns.
  bool is_host;

  int (*device_count)(void);
  // Optional. Why `device_count` has just given 0, or `allocate` NULL. NULL if there is simply no device, or no room.
  moe_result (*last_refusal)(void);
  moe_result (*open)(moe_stream *stream);  // Once for each queue; sets `state`.

  void *(*allocate)(moe_stream *stream, size_t bytes);  // Aligned to 64 bytes or more. NULL when memory has run out.
  void (*release)(moe_stream *stream, void *block);     // May wait.
  size_t (*free_bytes)(moe_stream *stream);             // Optional: what `allocate` could still give. Never waits.
  // Optional. The pool is handing out the first `used` bytes of a block: a checking build poisons what the block held,
  // and guards the rest.
  void (*poison_block)(moe_stream *stream, void *block, size_t used, size_t capacity);

  // Not for a host. A device may be opened twice, for a second queue. `wait_for` orders the stream's later work after
  // all that `other` has now. `pin` gives the address by which kernels can reach host memory.
  moe_result (*wait_for)(moe_stream *stream, moe_stream *other);
  moe_result (*pin)(moe_stream *stream, void *host, size_t bytes, void **address);
  void (*unpin)(moe_stream *stream, void *host);  // Once no queued work uses it.

  moe_result (*upload)(moe_stream *stream, void *to, const void *host, size_t bytes);      // `host` is free on return.
  moe_result (*download)(moe_stream *stream, void *host, const void *from, size_t bytes);  // Waits.
  moe_result (*synchronize)(moe_stream *stream);
  // Returns and clears the device's fault without waiting. Straight after a wait it misses none; otherwise it sees
  // at least those of the finished work up to a begin_step.
  moe_fault (*take_fault)(moe_stream *stream);
  void *(*native_stream)(moe_stream *stream);  // Optional: its cudaStream_t, for NCCL.
  void (*mark)(const char *operation);  // Optional: names the next kernel for a profiler. NULL follows the kernel.
  // Optional. Checks the fast paths that have not been checked yet, which waits, and lists them all.
  moe_result (*fast_paths)(moe_stream *stream, moe_fast_path list[MOE_MAX_FAST_PATHS], int *count);

  // Optional. Between the first two, the stream's work is recorded instead of done, and the runtime neither waits nor
  // releases memory. An executable graph is made even on failure, and `discard` never waits.
  moe_result (*begin_capture)(moe_stream *stream);
  moe_result (*end_capture)(moe_stream *stream, void **executable);
  moe_result (*replay)(moe_stream *stream, void *executable);
  void (*discard)(moe_stream *stream, void *executable);

  // Only the CPU's, so that a model has the same weights on every device: the nearest rows in MOE_INT8 or MOE_INT4.
  moe_result (*quantize)(moe_stream *stream, const moe_dequantize_args *args);
  // Only the CPU's: fills memory from an open file, and leaves the file's position alone.
  moe_result (*read_file)(moe_stream *stream, void *to, int file, int64_t offset, size_t bytes);

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a field's name and a type.
#define MOE_KERNEL_FIELD(name, arguments) moe_result (*name)(moe_stream *, const arguments *);
  MOE_KERNELS(MOE_KERNEL_FIELD)
#undef MOE_KERNEL_FIELD
} moe_backend;

// Returns NULL unless `version` is the one that the back end was built for.
__attribute__((visibility("default"))) const moe_backend *moe_backend_entry(int version);

const moe_backend *moe_cpu_backend(void);

#ifdef __cplusplus
}
#endif
