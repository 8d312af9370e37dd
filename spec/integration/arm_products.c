// Runs the CPU back end's products of bfloat16 and of bytes against plain loops, without the rest of the runtime.
// It prints which instructions were chosen.
#include <stdio.h>
#include <stdlib.h>

#include "../../runtime/backends/cpu/cpu.h"
#include "moe/quantized_kernels.h"

enum { MAX_ROWS = 21, INPUTS = 9 * MOE_WEIGHT_BLOCK, OUTPUTS = 37 };

static uint16_t x[MAX_ROWS * INPUTS], weights[OUTPUTS * INPUTS], y[MAX_ROWS * OUTPUTS];

static void *scratch(moe_stream *stream, size_t bytes) {
  static _Alignas(CACHE_LINE) char memory[64 << 20];
  static size_t used;
  used += (size_t)round_up((int64_t)bytes, CACHE_LINE);
  return used <= sizeof memory ? memory + sizeof memory - used : NULL;
}

static void check(const char *name, int rows, moe_result failure) {
  double worst = 0, largest = 0;
  for (int at = 0; at < rows * OUTPUTS; at++) {
    double sum = 0;
    for (int i = 0; i < INPUTS; i++)
      sum += read_real(x, MOE_BFLOAT16, at / OUTPUTS * INPUTS + i) *
             read_real(weights, MOE_BFLOAT16, at % OUTPUTS * INPUTS + i);
    const double error = fabs(read_real(y, MOE_BFLOAT16, at) - sum);
    worst = error <= worst ? worst : error;
    largest = fmax(largest, fabs(sum));
  }
  if (!failure && worst < 0.02 * largest) return;
  printf("%s of %d rows is off by %g of %g: %s\n", name, rows, worst, largest, failure ? failure : "no error");
  exit(1);
}

static void fill(uint16_t *values, int count, uint32_t seed) {
  for (int i = 0; i < count; i++) {
    seed = seed * 1664525 + 1013904223;
    write_real(values, MOE_BFLOAT16, i, (float)(seed >> 16) / 32768 - 1);
  }
}

int main(void) {
  const moe_backend *cpu = moe_cpu_backend();
  moe_stream stream = {.scratch = scratch};
  if (cpu->open(&stream)) return 1;
  fill(x, MAX_ROWS * INPUTS, 1);
  for (int rows = 1; rows <= MAX_ROWS; rows += 5) {
    fill(weights, OUTPUTS * INPUTS, 2);
    moe_gemm_args gemm = {1, rows, OUTPUTS, INPUTS, MOE_BFLOAT16, MOE_BFLOAT16, .out = y};
    gemm.a = (moe_matrix){.data = x, .ld = INPUTS};
    gemm.b = (moe_matrix){.data = weights, .ld = INPUTS, .transposed = true};
    check("gemm", rows, cpu->gemm(&stream, &gemm));

    for (int bits = 8; bits >= 4; bits -= 4) {
      static _Alignas(16) uint8_t codes[sizeof weights];
      const moe_weight_format format = {bits == 8 ? MOE_INT8 : MOE_INT4, MOE_BFLOAT16};
      const moe_dequantize_args both_ways = {OUTPUTS, INPUTS, format, codes, weights};
      if (cpu->quantize(&stream, &both_ways) || cpu->dequantize(&stream, &both_ways)) return 1;
      const moe_quantized_linear_args linear = {rows, INPUTS, OUTPUTS, format, .weight = codes, .in = x, .out = y};
      check(bits == 8 ? "int8" : "int4", rows, cpu->quantized_linear(&stream, &linear));
    }
  }
  printf("bfloat16 %d, bytes %d\n", cpu_uses_bfloat16, cpu_uses_byte_dot);
  return 0;
}
