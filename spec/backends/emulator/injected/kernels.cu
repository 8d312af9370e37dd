// Mistakes inside a kernel.
#include "common/tile.cuh"
#include "harness.cuh"

namespace {

struct alignas(16) Four {
  float at[4];
};

__global__ void at_least_one(float *to, const float *from) { to[threadIdx.x] = fmaxf(from[threadIdx.x], 1); }
__global__ void fill_shared(int shift) { (&shared_memory<float>())[threadIdx.x + shift] = 1; }

__global__ void store_four(float *x, bool to_shared) {
  if (threadIdx.x == 0) store_pack(to_shared ? shared_memory<Floats>() : x, 4, Chunk<float>{});
}

__global__ void count_threads(unsigned *count, bool atomic) {
  if (atomic)
    atomicAdd(count, 1u);
  else
    *count += 1;
}

// Each lane reads the place of its neighbour, which writes the value that it holds already.
__global__ void swap_in_warp(float *x, bool barrier) {
  float value = x[threadIdx.x ^ 1];
  if (barrier) __syncwarp();
  x[threadIdx.x] = value;
}

__global__ void move_four(float *x, int from, int to) {
  if (threadIdx.x == 0) *reinterpret_cast<Four *>(x + to) = *reinterpret_cast<Four *>(x + from);
}

__global__ void broadcast_zero(float *x, bool write, bool barrier) {
  float &value = shared_memory<float>();
  if (threadIdx.x == 0 && write) value = 0;
  if (barrier) __syncthreads();
  x[threadIdx.x] = value;
}

__global__ void copy_through_shared(float *to, const float *from, bool wait) {
  Floats &tile = shared_memory<Floats>();
  if (threadIdx.x % 4 == 0) cp_async_16(&tile[threadIdx.x], from + threadIdx.x, 16);
  cp_async_commit();
  if (wait) cp_async_wait<0>();
  __syncthreads();
  to[threadIdx.x] = tile[threadIdx.x];
}

// Rows of 128 bytes put a whole column of chunks in the same banks, unless they are swizzled.
template <class Tile>
__global__ void load_matrices() {
  uint32_t fragment[4];
  load_fragment<kDepthLast, kLeft>(fragment, shared_memory<Tile>(), 0, 0);
}

struct UnswizzledTile {
  bf16 at[16][64];
  const bf16 *address(int row, int column) const { return &at[row][column]; }
};

__global__ void fetch_spread(const float *from, int gap) {
  cp_async_16(&shared_memory<float>() + threadIdx.x * (4 + gap), from, 16);
}

__global__ void store_spread(int gap) { store_whole(&shared_memory<float>() + threadIdx.x * (1 + gap), 1.0f); }

__global__ void barrier_below(unsigned count) {
  if (threadIdx.x < count) __syncthreads();
}

__global__ void shuffle_below(unsigned count) {
  if (threadIdx.x < count) __shfl_sync(~0u, 0, 0);
}

void count(dim3 blocks, dim3 threads) {
  float *counter = unwritten();
  ok(cudaMemsetAsync(counter, 0, sizeof(unsigned), stream));
  launch({blocks, threads, 0, stream}, count_threads, reinterpret_cast<unsigned *>(counter), !bug);
  expect_all(counter, __uint_as_float(blocks.x * threads.x), 1);
}

template <class Kernel, class... Arguments>
void expect_no_conflict(Kernel kernel, Arguments... arguments) {
  cuda_emu_watch_traffic();
  launch({1, kWarp, 2 << 10, stream}, kernel, arguments...);
  ok(cudaStreamSynchronize(stream));
  cuda_emu_traffic traffic = cuda_emu_take_traffic();
  expect(traffic.shared_accesses > 0, "nothing was counted");
  expect(traffic.bank_conflicts == 0, "bank conflict");
}

const Injected injected = {
    {"global-overrun", [] { run(add_one, ones, bug); }},
    {"shared-overrun", [] { run(fill_shared, bug); }},
    {"pooled-block-overrun",
     [] {
       emu::recycle(stream, ones, sizeof(Floats) - bug * sizeof(float), sizeof(Floats));
       run(add_one, ones, 0);
     }},
    {"misaligned-load", [] { run(move_four, ones, bug, 8); }},
    {"misaligned-store", [] { run(move_four, ones, 8, bug); }},
    {"global-store-to-shared", [] { run(store_four, ones, bug); }},
    {"missing-barrier", [] { run(broadcast_zero, ones, true, !bug), expect_all(ones, 0); }},
    {"plain-add-by-threads", [] { count(1, kCount); }},
    {"plain-add-by-blocks", [] { count(kCount, 1); }},
    {"missing-warp-barrier", [] { run(swap_in_warp, ones, !bug), expect_all(ones, 1); }},
    {"divergent-barrier", [] { run(barrier_below, bug ? 32 : kCount); }},
    {"divergent-shuffle", [] { run(shuffle_below, bug ? 16 : 32); }},
    {"missing-copy-wait", [] { run(copy_through_shared, ones, ones, !bug), expect_all(ones, 1); }},
    {"unwritten-global", [] { run(copy, ones, bug ? unwritten() : ones), expect_all(ones, 1); }},
    {"unwritten-shared",
     [] { run(broadcast_zero, ones, true, true), run(broadcast_zero, ones, !bug, true), expect_all(ones, 0); }},
    {"unwritten-through-fmaxf", [] { run(at_least_one, ones, bug ? unwritten() : ones), expect_all(ones, 1); }},
    {"stale-pooled-block",
     [] {
       emu::recycle(stream, bug ? ones : unwritten(), sizeof(Floats), sizeof(Floats));
       expect_all(ones, 1);
     }},
    {"conflict-in-ldmatrix",
     [] { expect_no_conflict(bug ? load_matrices<UnswizzledTile> : load_matrices<SwizzledTile<bf16, 16, 64>>); }},
    {"conflict-in-copy", [] { expect_no_conflict(fetch_spread, ones, bug ? 4 : 8); }},
    {"conflict-in-store", [] { expect_no_conflict(store_spread, bug ? 1 : 2); }},
};

}  // namespace
