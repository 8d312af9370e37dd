// What the files of the CPU back end share. Those in this folder are compiled once, and those in simd/ once for each
// instruction set.
#pragma once
#include <math.h>

#include "moe/backend.h"
#include "moe/bfloat16.h"
#include "pool.h"

// For a function that must melt into its caller, so that constant arguments select its code.
#define CPU_INLINE static inline __attribute__((always_inline))

#define CPU_NO_MEMORY "out of memory"
#define CPU_NO_WEIGHTS "the cached experts cannot be read"

enum { CACHE_LINE = 64 };

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t clamp64(int64_t value, int64_t low, int64_t high) { return max64(low, min64(value, high)); }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t step) { return ceil_div(a, step) * step; }

// The size of the pieces that cut `total` >= 1 most evenly, in multiples of `step` and of about `limit` at most.
static inline int64_t even_piece(int64_t total, int64_t limit, int64_t step) {
  return round_up(ceil_div(total, ceil_div(total, limit)), step);
}

// ---- Elements

static inline void *element_at(const void *array, moe_dtype dtype, int64_t index) {
  return (char *)array + index * (int64_t)moe_dtype_size(dtype);
}

static inline float read_real(const void *array, moe_dtype dtype, int64_t index) {
  switch (dtype) {
    case MOE_FLOAT32: return ((const float *)array)[index];
    case MOE_BFLOAT16: return moe_bfloat16_to_float(((const uint16_t *)array)[index]);
    case MOE_ANY_NON_FLOAT: break;
  }
  __builtin_unreachable();
}

static inline void write_real(void *array, moe_dtype dtype, int64_t index, float value) {
  switch (dtype) {
    case MOE_FLOAT32: ((float *)array)[index] = value; return;
    case MOE_BFLOAT16: ((uint16_t *)array)[index] = moe_bfloat16_from_float(value); return;
    case MOE_ANY_NON_FLOAT: break;
  }
  __builtin_unreachable();
}

static inline int64_t read_integer(const void *array, moe_dtype dtype, int64_t index) {
  switch (dtype) {
    case MOE_INT64: return ((const int64_t *)array)[index];
    case MOE_INT32: return ((const int32_t *)array)[index];
    case MOE_UINT8:
    case MOE_BOOL: return ((const uint8_t *)array)[index];
    case MOE_ANY_FLOAT: break;
  }
  __builtin_unreachable();
}

// Runs `statement` with the constant FLOAT_TYPE equal to `dtype`, so that it is compiled once for each float type.
#define WITH_FLOAT_TYPE(dtype, statement)              \
  do {                                                 \
    switch (dtype) {                                   \
      case MOE_FLOAT32: {                              \
        const moe_dtype FLOAT_TYPE = MOE_FLOAT32;      \
        statement;                                     \
      } break;                                         \
      case MOE_BFLOAT16: {                             \
        const moe_dtype FLOAT_TYPE = MOE_BFLOAT16;     \
        statement;                                     \
      } break;                                         \
      case MOE_ANY_NON_FLOAT: __builtin_unreachable(); \
    }                                                  \
  } while (0)

static inline void copy_element(void *to, int64_t to_index, const void *from, int64_t from_index, moe_dtype dtype) {
  switch (moe_dtype_size(dtype)) {
    case 1: memcpy((char *)to + to_index, (const char *)from + from_index, 1); break;
    case 2: memcpy((char *)to + 2 * to_index, (const char *)from + 2 * from_index, 2); break;
    case 4: memcpy((char *)to + 4 * to_index, (const char *)from + 4 * from_index, 4); break;
    default: memcpy((char *)to + 8 * to_index, (const char *)from + 8 * from_index, 8); break;
  }
}

// ---- Memory (memory.c)

void *cpu_allocate(moe_stream *stream, size_t bytes);
void cpu_release(moe_stream *stream, void *block);
void cpu_poison_block(moe_stream *stream, void *block, size_t used, size_t capacity);

static inline void *cpu_scratch(moe_stream *stream, int64_t count, size_t size) {
  return stream->scratch(stream, (size_t)max64(count, 1) * size);
}

// Scratch memory with a private part for each thread.
typedef struct {
  char *memory;
  int64_t stride;
} cpu_workspace;

bool cpu_workspace_reserve(cpu_workspace *workspace, moe_stream *stream, int64_t count, size_t size);

static inline void *cpu_workspace_of(cpu_workspace workspace, int thread) {
  return workspace.memory + thread * workspace.stride;
}

// ---- Files (read_file.c)

moe_result cpu_read_file(moe_stream *stream, void *to, int file, int64_t offset, size_t bytes);

// ---- The processor (features.c)

bool cpu_has_bfloat16(void);  // AVX-512 BF16, or Arm's BFDOT.
bool cpu_has_byte_dot(void);  // AVX-512 VNNI, or Arm's SDOT.
bool cpu_request_amx(void);   // Whether it has AMX for bfloat16, and Linux now lets this process use it.

// ---- The device (backend.c)

typedef struct {
  moe_fault fault;
  bool poison;  // MOE_POISON
} cpu_device;

// Whether matmuls of bfloat16 use the instructions for that type, in place of widening it.
extern bool cpu_uses_bfloat16;

// Whether products of bytes use the instruction for them.
extern bool cpu_uses_byte_dot;

// How bfloat16 matmuls of many rows use AMX.
typedef enum { CPU_AMX_OFF, CPU_AMX_NATIVE, CPU_AMX_IMITATED } cpu_amx_mode;
extern cpu_amx_mode cpu_amx;

// Whether AMX gives what its imitation does, on a small matmul. The processor must have it (simd/matmul_amx.c).
bool cpu_amx_agrees(void);

// For the calling thread only, so that the first fault is the same in every run.
static inline void cpu_raise(moe_stream *stream, moe_fault_kind kind, int64_t id, int64_t limit) {
  cpu_device *device = stream->state;
  if (device->fault.kind == MOE_FAULT_NONE) device->fault = (moe_fault){kind, id, limit};
}

// Each fills in the kernels of simd/, as compiled for one instruction set.
void cpu_install_portable(moe_backend *backend);
void cpu_install_avx2(moe_backend *backend);
void cpu_install_avx512(moe_backend *backend);

// ---- Kernels that gain little from wide vectors

#define DECLARE_KERNEL(name, arguments) moe_result cpu_##name(moe_stream *, const arguments *);
MOE_SCALAR_KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL

// The cases that the vector kernels of these names leave.
moe_result cpu_sum_integers(moe_stream *, const moe_sum_args *);
moe_result cpu_sort_general(moe_stream *, const moe_sort_args *);
