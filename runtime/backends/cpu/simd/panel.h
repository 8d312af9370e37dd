// The innermost matmul, which vector registers and AMX each have a way to run.
#pragma once
#include "matmul.h"

enum {
  DEPTH = PANEL >= 16 ? 4096 / PANEL : 256,  // Rows of b in a panel, which takes up to half the first-level cache.
  // Memory is slow beside the arithmetic, and takes few requests at once. So what will soon be needed is asked for a
  // piece at a time.
  PIECE = 4 * CACHE_LINE,
};

// A matmul whose b is a panel: float32 rows of n <= PANEL, readable to a whole number of vectors, as is the bias.
typedef struct {
  int64_t m, n, k;
  const float *a, *b, *bias;
  int64_t a_row_stride, a_step, b_ld;
  float *out;
  int64_t out_ld;
  bool accumulate;
  bool is_first_pass;                 // Over these columns of `out`, which are then in no cache yet.
  const char **wanted, **wanted_end;  // Pieces of the next panel that have not been asked for.
} panel_matmul;

// For a and b in pairs of bfloat16. It does as many of the first rows as suit AMX, and returns how many (matmul_amx.c).
int64_t cpu_multiply_with_amx(const panel_matmul *panel) PER_ISA(cpu_multiply_with_amx);
