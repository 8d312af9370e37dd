// What tests may ask of the emulator. LuaJIT reaches these through its FFI.
#pragma once

#pragma GCC visibility push(default)
extern "C" {

// Calls so far that would make the host wait for a real device.
long cuda_emu_host_syncs(void);

// Kernels, cuBLAS matmuls and graphs queued or captured so far.
long cuda_emu_launches(void);

// The blocks of those kernels.
long cuda_emu_blocks(void);

// The launches that are cuBLAS matmuls.
long cuda_emu_blas_calls(void);

// Calls so far that allocate device or pinned memory.
long cuda_emu_allocations(void);

// The blocks of device and pinned memory, the streams and the cuBLAS handles that exist now.
long cuda_emu_resources(void);

// The call that is this many from now, among those that make a resource or an event, finds no memory. Returns how many
// the last such setting still had to go.
long cuda_emu_run_out_at(long call);

// Another process takes all of the devices' memory but this many bytes.
void cuda_emu_leave_free(long bytes);

// The next kernel to run meets an illegal address, after which the devices refuse all work.
void cuda_emu_crash(void);

// From now on no message of NCCL's arrives.
void cuda_emu_cut_network(void);

// While this is on, a grid of more than 2^16 blocks runs only its last 128, and a cuBLAS call of more than 1,024
// matrices none. So a test can look at the end of work that would take hours.
void cuda_emu_skip_bulk(bool on);

// What kernels have done between the two calls below. Only the plain build sees every access.
typedef struct {
  long reads[17], writes[17];  // Of device memory by one thread, by their width in bytes.
  long shared_accesses;        // By a warp, or by as much of one as the banks serve at once.
  long bank_conflicts;         // The further turns that those took.
  long tensor_core_matmuls;
} cuda_emu_traffic;

void cuda_emu_watch_traffic(void);
cuda_emu_traffic cuda_emu_take_traffic(void);

// Events measure a clock on which each barrier takes 1 ms, each cuBLAS call this many, and all else nothing.
void cuda_emu_set_blas_time(long ms);

// The order of lanes, warps, blocks and streams: "forward", "reverse", or a positive seed for a random one.
// It starts as CUDA_EMU_ORDER says, or forward.
void cuda_emu_set_order(const char *order);

// Injects a bug in a real kernel: the barrier or cp.async wait on this line of the file whose path ends so does
// nothing, until the next call. No statement is on line 0.
void cuda_emu_omit(const char *file, int line);
}
#pragma GCC visibility pop
