// Quantizing to int8 and int4. Each lane works on a block of its own, so nothing is summed across lanes.
#include <stdatomic.h>

#include "kernels.h"
#include "matmul.h"

enum { SIZE = MOE_WEIGHT_BLOCK, TOP_CODE = 15 };

#define NEGLIGIBLE 1e-30f  // A block that spans less than this is zeros.

// LANES blocks: element i of each is in vector i.
typedef struct {
  vec values[SIZE], scale, zero_point;
} blocks;

typedef struct {
  moe_dequantize_args args;
  atomic_bool is_not_finite;
} quantize_job;

// To the nearest whole number, for sizes below 2^22.
CPU_INLINE vec nearest(vec v) { return v + 0x1.8p23f - 0x1.8p23f; }
CPU_INLINE vec code_of(vec v, float low, float high) { return nearest(vec_min(vec_max(v, vec_of(low)), vec_of(high))); }
CPU_INLINE vec as_bfloat16(vec v) { return (vec)(round_to_bfloat16(v) << 16); }
CPU_INLINE vec inverse_of(vec v) { return vec_select(v > NEGLIGIBLE, 1 / vec_max(v, vec_of(NEGLIGIBLE)), vec_of(0)); }

// The scale is rounded up, so that the largest weight is not clipped.
static void to_int8(blocks *b, vec low, vec high) {
  b->scale = as_bfloat16(vec_max(high, -low) * (1.004f / 127));
  const vec inverse = inverse_of(b->scale);
  for (int i = 0; i < SIZE; i++) b->values[i] = code_of(b->values[i] * inverse, -127, 127);
}

// The line that turns codes into values, for values that have been mapped to [0, 1].
typedef struct {
  vec step, start, error;
} grid;

// Gives the values codes on a grid that has `steps` between 0 and 1, and fits the line to those by least squares.
static grid fit(const vec *values, vec sum, vec spread, float steps) {
  vec codes = vec_of(0), squares = vec_of(0), products = vec_of(0);
  for (int i = 0; i < SIZE; i++) {
    vec code = code_of(values[i] * steps + (TOP_CODE - steps) / 2, 0, TOP_CODE);
    codes += code;
    squares += code * code;
    products += code * values[i];
  }
  vec covariance = products - codes * sum / SIZE, step = covariance * inverse_of(squares - codes * codes / SIZE);
  return (grid){step, (sum - step * codes) / SIZE, spread - covariance * step};
}

// Starts from the grid that spans the block and 0, and takes the best of some finer and coarser ones whose zero point
// can be stored.
static void to_int4(blocks *b, vec low, vec high) {
  static const float tried_steps[] = {14.4f, 14.7f, 15, 15.25f, 15.5f, 15.75f, 16, 16.4f};
  const vec range = high - low, to_unit = inverse_of(range), zero = -low * to_unit;
  vec units[SIZE], sum = vec_of(0), squares = vec_of(0);
  grid best = {vec_of(1.f / TOP_CODE), vec_of(0), vec_of(0)};
  for (int i = 0; i < SIZE; i++) {
    units[i] = (b->values[i] - low) * to_unit;
    vec miss = units[i] - nearest(units[i] * TOP_CODE) * best.step;
    sum += units[i];
    squares += units[i] * units[i];
    best.error += miss * miss;
  }
  for (size_t i = 0; i < sizeof tried_steps / sizeof *tried_steps; i++) {
    grid tried = fit(units, sum, squares - sum * sum / SIZE, tried_steps[i]);
    ivec wins = (tried.error < best.error) & (tried.step > 0) & (zero >= tried.start) &
                (zero - tried.start <= tried.step * (255.f / 16));
    best = (grid){vec_select(wins, tried.step, best.step), vec_select(wins, tried.start, best.start),
                  vec_select(wins, tried.error, best.error)};
  }
  // Rounding the scale stretches the grid about its middle.
  b->scale = as_bfloat16(best.step * range);
  const vec inverse = inverse_of(b->scale), middle = low + range * (best.start + best.step * (TOP_CODE / 2.f));
  b->zero_point = code_of(16 * (TOP_CODE / 2.f - middle * inverse), 0, 255);
  b->scale = vec_select(inverse > 0, b->scale, vec_of(0));
  for (int i = 0; i < SIZE; i++) b->values[i] = code_of(b->values[i] * inverse + b->zero_point / 16, 0, TOP_CODE);
  for (int i = 0; i < SIZE / 2; i++) b->values[i] += 16 * b->values[i + SIZE / 2];
}

// `count` weights of a row, at most LANES blocks, from block `first` on. Returns whether they are finite.
static bool quantize_blocks(const moe_dequantize_args *args, const void *from, int64_t count, uint8_t *row,
                            int64_t first) {
  const moe_weight_encoding encoding = args->format.encoding;
  const moe_row_layout layout = moe_layout_of_row(encoding, args->inputs);
  const int64_t used = ceil_div(count, SIZE), block_bytes = (int64_t)SIZE / 8 * moe_code_bits(encoding);
  float flat[LANES * SIZE] = {0};
  blocks b = {0};
  cpu_pack(flat, 0, (cpu_matrix){from, args->format.dtype, 0, false}, 1, count);
  cpu_pack((float *)b.values, LANES, matrix_transposed(matrix_of(flat, SIZE)), SIZE, LANES);

  vec low = vec_of(0), high = vec_of(0), nan_unless_finite = vec_of(0);
  for (int i = 0; i < SIZE; i++) {
    low = vec_min(low, b.values[i]);
    high = vec_max(high, b.values[i]);
    nan_unless_finite += b.values[i] * 0;
  }
  if (vec_sum(nan_unless_finite + (high - low) * 0) != 0) return false;
  (encoding == MOE_INT8 ? to_int8 : to_int4)(&b, low, high);

  cpu_pack(flat, block_bytes, matrix_transposed(matrix_of((const float *)b.values, LANES)), LANES, block_bytes);
  typedef uint8_t byte_vec __attribute__((vector_size(LANES)));
  for (int64_t i = 0; i < used * block_bytes; i += LANES) {
    byte_vec bytes = __builtin_convertvector(__builtin_convertvector(vec_load(flat + i), ivec), byte_vec);
    memcpy(row + first * block_bytes + i, &bytes, sizeof bytes);
  }
  vec_write(row + layout.scales, MOE_BFLOAT16, first, used, b.scale);
  for (int64_t i = 0; encoding == MOE_INT4 && i < used; i++)
    row[layout.zero_points + first + i] = (uint8_t)b.zero_point[i];
  return true;
}

static void quantize_rows(void *context, int64_t first, int64_t last, int thread) {
  quantize_job *job = context;
  const moe_dequantize_args *args = &job->args;
  const int64_t bytes = moe_layout_of_row(args->format.encoding, args->inputs).bytes, step = (int64_t)LANES * SIZE;
  for (int64_t r = first; r < last; r++) {
    uint8_t *row = (uint8_t *)args->weight + r * bytes;
    memset(row + bytes - 16, 0, 16);
    for (int64_t column = 0; column < args->inputs; column += step)
      if (!quantize_blocks(args, element_at(args->values, args->format.dtype, r * args->inputs + column),
                           min64(step, args->inputs - column), row, column / SIZE))
        atomic_store(&job->is_not_finite, true);
  }
}

moe_result cpu_quantize(moe_stream *stream, const moe_dequantize_args *args) {
  quantize_job job = {.args = *args};
  cpu_parallel(args->rows, cpu_grain(args->inputs), quantize_rows, &job);
  return atomic_load(&job.is_not_finite) ? "weights that are NaN or infinite cannot be quantized" : NULL;
}
