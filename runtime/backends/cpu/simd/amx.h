// The instructions of AMX, on eight registers of 16 rows by 16 floats or pairs of bfloat16. Each takes the registers of
// an imitation, so that any processor can test the code above it, or NULL for the real ones.
#pragma once
#include "pairs.h"

enum { AMX_SIDE = 16 };

typedef struct {
  float at[AMX_SIDE][AMX_SIDE];
} amx_tile;

static inline void imitate_copy(float *to, int64_t to_ld, const float *from, int64_t from_ld) {
  for (int64_t r = 0; r < AMX_SIDE; r++) memcpy(to + r * to_ld, from + r * from_ld, AMX_SIDE * sizeof(float));
}

// sums += a * b, where row k of b holds the pairs that meet column k of a.
static inline void imitate_multiply(amx_tile *sums, const amx_tile *a, const amx_tile *b) {
  for (int r = 0; r < AMX_SIDE; r++)
    for (int k = 0; k < AMX_SIDE; k++)
      for (int c = 0; c < AMX_SIDE; c += LANES) {
        const uvec left = (uvec)in_every_lane(&a->at[r][k]), right = (uvec)vec_load(&b->at[k][c]);
        vec_store(&sums->at[r][c], vec_dot_pairs(vec_load(&sums->at[r][c]), left, right));
      }
}

#ifdef __x86_64__
#define AMX_ASSEMBLY(...) __asm__ volatile(__VA_ARGS__ : "memory")
#else
#define AMX_ASSEMBLY(...) __builtin_trap()
#endif

// These are macros because a register's number is part of the instruction.
#define AMX_EITHER(imitation, imitated, ...) \
  do {                                       \
    if (imitation)                           \
      imitated;                              \
    else                                     \
      AMX_ASSEMBLY(__VA_ARGS__);             \
  } while (0)

#define AMX_LOAD(imitation, tile, from, ld)                                                                           \
  AMX_EITHER(imitation, imitate_copy((imitation)[tile].at[0], AMX_SIDE, from, ld), "tileloadd (%0,%1,4), %%tmm" #tile \
             :                                                                                                        \
             : "r"(from), "r"((int64_t)(ld)))

#define AMX_STORE(imitation, tile, to, ld)                                       \
  AMX_EITHER(imitation, imitate_copy(to, ld, (imitation)[tile].at[0], AMX_SIDE), \
             "tilestored %%tmm" #tile ", (%0,%1,4)"                              \
             :                                                                   \
             : "r"(to), "r"((int64_t)(ld)))

#define AMX_MULTIPLY(imitation, sums, a, b)                                                     \
  AMX_EITHER(imitation, imitate_multiply(&(imitation)[sums], &(imitation)[a], &(imitation)[b]), \
             "tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sums                                  \
             :                                                                                  \
             :)

// Gives all eight registers their full size, for the calling thread.
CPU_INLINE void amx_begin(const amx_tile *imitation) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _Static_assert(sizeof shapes == 64, "ldtilecfg reads 64 bytes");
  AMX_EITHER(imitation, (void)shapes, "ldtilecfg %0" : : "m"(shapes));
}

CPU_INLINE void amx_end(const amx_tile *imitation) { AMX_EITHER(imitation, (void)0, "tilerelease" : :); }
