// A few rows of bfloat16 times int4 or int8 weights, in integers. Each block of a row is rounded to int8 with a scale
// of its own, and a block's sum is then exact.
#include "weights.h"

enum {
  HALF = MOE_WEIGHT_BLOCK / 2,  // A byte of int4 has weight j of its block, and in its high bits weight HALF + j.
  MAX_BLOCKS = 128,
  BYTES_AHEAD = 6144,
};

// One row of the left side, laid out as the codes are. Blocks up to a multiple of LANES are zeros.
typedef struct {
  _Alignas(CACHE_LINE) int8_t values[MAX_BLOCKS * MOE_WEIGHT_BLOCK];  // For int4, all first halves and then all second.
  float scales[MAX_BLOCKS];
  float sums[MAX_BLOCKS];  // Of the rounded values, for the weights' zero points.
} rounded_row;

typedef uint8_t code_vec __attribute__((vector_size(sizeof(vec))));

static void round_block(rounded_row *to, bool is_int4, int64_t block, const float *values) {
  const float whole = 12582912;  // 1.5 * 2^23, beside which a float has no fraction.
  const float scale = scale_of_block(values, INT8_MAX), inverse = 1 / scale;
  vec sum = vec_of(0);
  UNROLL for (int i = 0; i < MOE_WEIGHT_BLOCK; i += LANES) {
    const vec rounded = vec_load(values + i) * inverse + whole - whole;
    const int64_t at =
        is_int4 ? (i / HALF * (int64_t)MAX_BLOCKS + block) * HALF + i % HALF : block * MOE_WEIGHT_BLOCK + i;
    ivec_store_signed_bytes(to->values + at, __builtin_convertvector(rounded, ivec));
    sum += rounded;
  }
  to->scales[block] = scale;
  to->sums[block] = scale * vec_sum(sum);  // A NaN or an infinity reaches the result through this.
}

static void round_row(rounded_row *to, bool is_int4, const float *values, int64_t blocks) {
  static const float zeros[MOE_WEIGHT_BLOCK];
  for (int64_t b = 0; b < round_up(blocks, LANES); b++)
    round_block(to, is_int4, b, b < blocks ? values + b * MOE_WEIGHT_BLOCK : zeros);
}

// Where one row of the weights has the first block's parts.
typedef struct {
  const uint8_t *codes, *scales, *zero_points;
  int64_t lead;  // Bytes from here to the row that is prefetched meanwhile.
} stream;

// Constants, for each of which the loops are compiled.
typedef struct {
  bool is_int4, native;
} variant;

CPU_INLINE int64_t code_bytes(variant v) { return block_bytes(v.is_int4 ? MOE_INT4 : MOE_INT8); }

// VNNI wants unsigned codes.
CPU_INLINE uint32_t int8_zero_point(variant v) { return v.native && !SIGNED_CODES ? 128 : 0; }

// Without VNNI, x86 multiplies unsigned by signed bytes and adds pairs of products in 16 bits. The codes' signs move to
// `a` there, which leaves codes of at most 128, so that no pair overflows.
CPU_INLINE ivec dot_int8(uvec codes, ivec a, variant v) {
  const ivec none = {0};
  if (v.native || SIGNED_CODES) return ivec_dot_bytes(none, codes ^ int8_zero_point(v) * 0x01010101u, a, v.native);
  const code_vec negative = (code_vec)((code_vec)codes > 127);
  return ivec_dot_bytes(none, (uvec)(((code_vec)codes ^ negative) - negative),
                        (ivec)(((code_vec)a ^ negative) - negative), false);
}

CPU_INLINE ivec dot_codes(uvec codes, const int8_t *a, variant v) {
  const ivec first = (ivec)vec_load((const float *)a), none = {0};
  if (!v.is_int4) return dot_int8(codes, first, v);
  const ivec second = (ivec)vec_load((const float *)(a + (int64_t)MAX_BLOCKS * HALF));
  return ivec_dot_bytes(ivec_dot_bytes(none, codes & 0x0f0f0f0f, first, v.native), codes >> 4 & 0x0f0f0f0f, second,
                        v.native);
}

// Adds up to LANES blocks from block `b` on, where `left` remain, and `in_row` up to the end of the weights' row.
CPU_INLINE vec add_blocks(vec sums, stream w, const rounded_row *a, int64_t b, int64_t left, int64_t in_row,
                          variant v) {
  const vec scales = vec_read(w.scales, MOE_BFLOAT16, b, left), both = scales * vec_load(a->scales + b);
  const vec zero_points =
      v.is_int4 ? to_floats(read_bytes(w.zero_points + b, in_row)) / 16 : vec_of((float)int8_zero_point(v));
  sums -= scales * vec_load(a->sums + b) * zero_points;
  const int32_t lanes_in_block = (int32_t)code_bytes(v) / 4;
  UNROLL for (int32_t lane = 0; lane < LANES * lanes_in_block; lane += LANES) {
    const int64_t at = b * code_bytes(v) + 4 * (int64_t)lane, words = left * lanes_in_block - lane;
    if (words <= 0) break;
    if (4 * lane % CACHE_LINE == 0) prefetch_far(w.codes + at + w.lead, CACHE_LINE);
    const ivec dots = dot_codes((uvec)vec_read(w.codes + at, MOE_FLOAT32, 0, words), a->values + at, v);
    sums += to_floats(dots) * vec_permute(both, (lane_numbers() + lane) / lanes_in_block);
  }
  return sums;
}

CPU_INLINE vec dot_row(stream w, const rounded_row *a, int64_t blocks, int64_t in_row, variant v) {
  vec sums = vec_of(0);
  int64_t b = 0;
  for (; b + LANES <= blocks; b += LANES) sums = add_blocks(sums, w, a, b, LANES, LANES, v);
  return b < blocks ? add_blocks(sums, w, a, b, blocks - b, in_row - b, v) : sums;
}

// The rows are short and their scales lie behind their codes, which defeats the processor's own prefetcher. So they
// are read one after another, and every line is asked for in the order of its address, well ahead.
CPU_INLINE void stream_weights(const cpu_matmul *p, cpu_weights w, const rounded_row *rows, variant v) {
  const moe_row_layout layout = moe_layout_of_row(w.format.encoding, w.inputs);
  const int64_t first = w.first_input / MOE_WEIGHT_BLOCK, blocks = p->k / MOE_WEIGHT_BLOCK;
  const int64_t in_row = w.inputs / MOE_WEIGHT_BLOCK - first;
  const int64_t lead = ceil_div(BYTES_AHEAD, blocks * code_bytes(v)) * layout.bytes;
  for (int64_t column = 0; column < p->n; column += LANES) {
    const int64_t columns = min64(LANES, p->n - column);
    for (int64_t r = 0; r < p->m; r++) {
      vec sums[LANES];
      for (int64_t c = columns; c < LANES; c++) sums[c] = vec_of(0);
      const uint8_t *start = (const uint8_t *)w.data + column * layout.bytes;
      for (int64_t c = 0; c < columns; c++, start += layout.bytes) {
        const stream from = {start + first * code_bytes(v), start + layout.scales + 2 * first,
                             start + layout.zero_points + first, lead};
        sums[c] = dot_row(from, &rows[r], blocks, in_row, v);
        for (int64_t at = layout.scales; at < layout.bytes; at += CACHE_LINE)
          prefetch_far(start + at + lead, CACHE_LINE);
      }
      vec_transpose(sums);
      vec total = p->bias ? vec_read(p->bias, MOE_BFLOAT16, column, columns) : vec_of(0);
      UNROLL for (int lane = 0; lane < LANES; lane++) total += sums[lane];
      if (p->accumulate) total += vec_read(p->out, MOE_FLOAT32, r * p->out_ld + column, columns);
      vec_write(p->out, MOE_FLOAT32, r * p->out_ld + column, columns, total);
    }
  }
}

static bool is_native(void) { return MAY_HAVE_BYTE_DOT && cpu_uses_byte_dot; }

static void stream_variant(const cpu_matmul *p, cpu_weights w, const rounded_row *rows) {
  const bool is_int4 = w.format.encoding == MOE_INT4;
  if (is_native() && is_int4)
    stream_weights(p, w, rows, (variant){.is_int4 = true, .native = true});
  else if (is_native())
    stream_weights(p, w, rows, (variant){.is_int4 = false, .native = true});
  else if (is_int4)
    stream_weights(p, w, rows, (variant){.is_int4 = true, .native = false});
  else
    stream_weights(p, w, rows, (variant){.is_int4 = false, .native = false});
}

void cpu_stream_integers(const cpu_matmul *matmul, cpu_weights w) {
  enum { MAX_DEPTH = MAX_BLOCKS * MOE_WEIGHT_BLOCK };
  rounded_row rows[MAX_STREAMED_QUANTIZED];
  cpu_matmul step = *matmul;
  prefetch_far(w.data, BYTES_AHEAD);  // These arrive while the left side is rounded.
  for (int64_t done = 0; done + MOE_WEIGHT_BLOCK <= matmul->k; done += MAX_DEPTH) {
    step.k = min64(MAX_DEPTH, matmul->k - done);
    for (int64_t r = 0; r < step.m; r++)
      round_row(&rows[r], w.format.encoding == MOE_INT4, matrix_from(matmul->a, r, done).data,
                step.k / MOE_WEIGHT_BLOCK);
    stream_variant(&step, weights_from(w, 0, done), rows);
    step.bias = NULL;
    step.accumulate = true;
  }
}
