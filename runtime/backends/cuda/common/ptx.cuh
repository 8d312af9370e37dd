// All inline PTX, and the few other constructs that the emulator must replace. Needs sm_80.
#pragma once
#include <cuda_runtime.h>
#include <stdint.h>

#ifdef CUDA_EMULATED
#include <emulator/ptx.h>
#else

// The block's shared memory. The launch must have asked for sizeof(Layout) bytes.
template <class Layout>
__device__ __forceinline__ Layout &shared_memory() {
  extern __shared__ __align__(16) char shared_bytes[];
  return *reinterpret_cast<Layout *>(shared_bytes);
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An aligned aggregate that moves in one access. The emulator would otherwise see its members move one by one.
template <class T>
__device__ __forceinline__ T load_whole(const T *from) {
  return *from;
}
template <class T>
__device__ __forceinline__ void store_whole(T *to, const T &value) {
  *to = value;
}

// 2^x in one instruction, within two units in the last place. A subnormal result is 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Over a whole warp, in one instruction. The compiler knows that the result is the same in all lanes.
__device__ __forceinline__ int warp_min(int value) { return __reduce_min_sync(~0u, value); }
__device__ __forceinline__ int warp_max(int value) { return __reduce_max_sync(~0u, value); }

// Starts to copy up to 16 bytes between aligned addresses, and to fill the rest of the 16 with zeros. The whole cache
// line comes to L2, for the copies that follow.
__device__ __forceinline__ void cp_async_16(void *shared, const void *global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes)
               : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all of this thread's groups but the newest kGroupsLeft.
template <int kGroupsLeft>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kGroupsLeft) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lanes 8m to 8m + 7 name the rows of the one that lands in out[m].
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&out)[4], const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&out)[4], const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// c [16, 8] += a [16, 16] * b [16, 8], on bfloat16 fragments spread over the warp.
__device__ __forceinline__ void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
