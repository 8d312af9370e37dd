// One thread's matmul by quantized weights. For a few rows it decodes them in registers, straight into dot products.
// For more it decodes a tile at a time, which stays in the cache while cpu_multiply passes the rows over it.
#include "weights.h"

enum {
  BLOCK_VECTORS = MOE_WEIGHT_BLOCK / LANES,
  SPAN = 32,  // Blocks of a row whose scales are decoded together.
};

// Runs `statement` with the constant CODES, so that it is compiled once for each kind of code.
#define WITH_CODES(encoding, statement)              \
  do {                                               \
    switch (encoding) {                              \
      case MOE_INT8: {                               \
        const moe_weight_encoding CODES = MOE_INT8;  \
        statement;                                   \
      } break;                                       \
      case MOE_INT4: {                               \
        const moe_weight_encoding CODES = MOE_INT4;  \
        statement;                                   \
      } break;                                       \
      case MOE_MXFP4: {                              \
        const moe_weight_encoding CODES = MOE_MXFP4; \
        statement;                                   \
      } break;                                       \
      case MOE_FP8:                                  \
      case MOE_FP8_32: {                             \
        const moe_weight_encoding CODES = MOE_FP8;   \
        statement;                                   \
      } break;                                       \
      case MOE_UNQUANTIZED: __builtin_unreachable(); \
    }                                                \
  } while (0)

// ---- Decoding

// Up to SPAN blocks of one row. A weight is its block's scale times its code, plus the block's offset.
typedef struct {
  float scales[SPAN], offsets[SPAN];
} span;

CPU_INLINE void read_span(span *to, const uint8_t *row, const moe_row_layout *layout, moe_weight_encoding encoding,
                          moe_weight_encoding codes, int64_t first, int64_t count) {
  const uint8_t *scales = row + layout->scales;
  for (int64_t i = 0; codes == MOE_FP8 && i < count; i++)
    memcpy(&to->scales[i], scales + (encoding == MOE_FP8 ? (first + i) / 4 : first + i) * 4, sizeof(float));
  for (int64_t i = 0; codes != MOE_FP8 && i < count; i += LANES) {
    if (codes == MOE_MXFP4) {
      ivec exponent = read_bytes(scales + first + i, count - i);
      vec_store(to->scales + i, (vec)(exponent << 23 | (((exponent == 0) | (exponent == 255)) & 1 << 22)));
      continue;
    }
    vec scale = vec_read(scales, MOE_BFLOAT16, first + i, count - i);
    vec_store(to->scales + i, scale);
    if (codes == MOE_INT4)
      vec_store(to->offsets + i,
                scale * (to_floats(read_bytes(row + layout->zero_points + first + i, count - i)) * -0.0625f));
  }
}

// A sign, exponent bits with that bias, and `fraction` more bits. No step makes a subnormal float, which would be slow.
CPU_INLINE vec small_floats(ivec bits, int width, int fraction, int bias) {
  ivec size = bits & ((1 << (width - 1)) - 1);
  vec normal = (vec)((size << (23 - fraction)) + ((127 - bias) << 23));
  vec subnormal = to_floats(size) * (1.f / (float)(1 << (bias + fraction - 1)));
  return (vec)((uvec)vec_select(size < 1 << fraction, subnormal, normal) | (uvec)bits >> (width - 1) << 31);
}

CPU_INLINE vec nibble_values(ivec nibbles, moe_weight_encoding codes, float scale, float offset) {
  return codes == MOE_INT4 ? to_floats(nibbles) * scale + offset : small_floats(nibbles, 4, 1, 1) * scale;
}

// Weights `v * LANES` on of block `b` of a span, whose codes start at `start`. Integer codes decode exactly.
CPU_INLINE vec decode(const uint8_t *start, const span *s, moe_weight_encoding codes, int64_t b, int64_t v) {
  enum { HALF = MOE_WEIGHT_BLOCK / 2 };
  if (codes == MOE_INT8)
    return to_floats(ivec_load_signed_bytes(start + b * MOE_WEIGHT_BLOCK + v * LANES)) * s->scales[b];
  if (codes == MOE_FP8) {
    ivec bytes = ivec_load_bytes(start + b * MOE_WEIGHT_BLOCK + v * LANES);
    return vec_select((bytes & 127) == 127, vec_of(NAN), small_floats(bytes, 8, 3, 7)) * s->scales[b];
  }
  const ivec bytes = ivec_load_bytes(start + b * HALF + v * LANES % HALF),
             shifted = v * LANES < HALF ? bytes : bytes >> 4;
  const float offset = codes == MOE_INT4 ? s->offsets[b] : 0;
#ifdef HAS_16_LANES
  return vec_permute(nibble_values(lane_numbers(), codes, s->scales[b], offset), shifted);
#else
  return nibble_values(shifted & 15, codes, s->scales[b], offset);
#endif
}

// Rows are decoded a group at a time, so that no block waits for the scales that have just been stored.
CPU_INLINE void widen(float *to, int64_t to_ld, cpu_weights w, moe_weight_encoding codes, int64_t rows,
                      int64_t blocks) {
  enum { GROUP = 16 };
  const moe_row_layout layout = moe_layout_of_row(w.format.encoding, w.inputs);
  span spans[GROUP];
  for (int64_t top = 0; top < rows; top += GROUP)
    for (int64_t done = 0; done < blocks; done += SPAN) {
      const int64_t first = w.first_input / MOE_WEIGHT_BLOCK + done, count = min64(SPAN, blocks - done);
      const int64_t height = min64(GROUP, rows - top),
                    readable = min64(round_up(count, LANES), layout.scales / block_bytes(codes) - first);
      const uint8_t *corner = (const uint8_t *)w.data + top * layout.bytes;
      for (int64_t r = 0; r < height; r++)
        read_span(&spans[r], corner + r * layout.bytes, &layout, w.format.encoding, codes, first,
                  codes == MOE_FP8 ? count : readable);
      for (int64_t r = 0; r < height; r++) {
        const uint8_t *start = corner + r * layout.bytes + first * block_bytes(codes);
        float *out = to + (top + r) * to_ld + done * MOE_WEIGHT_BLOCK;
        prefetch(start + CACHE_LINE, CACHE_LINE);
        for (int64_t b = 0; b < count; b++, out += MOE_WEIGHT_BLOCK) {
          vec values[BLOCK_VECTORS];
          UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) values[v] = decode(start, &spans[r], codes, b, v);
          UNROLL for (int64_t v = 0; v < BLOCK_VECTORS; v++) vec_store(out + v * LANES, values[v]);
        }
      }
    }
}

void cpu_widen_weights(float *to, int64_t to_ld, cpu_weights w, int64_t rows, int64_t columns) {
  WITH_CODES(w.format.encoding, widen(to, to_ld, w, CODES, rows, ceil_div(columns, MOE_WEIGHT_BLOCK)));
}

// ---- Many rows

enum {
  TILE_COLUMNS = 64,
  TILE_DEPTH = PANEL >= 64 ? 64 : 256,
  TILE_LD = PANEL >= 64 ? 64 : 80,
  // Pairs take half the room, and so a tile of them is twice as deep.
  PAIRED_DEPTH = 2 * TILE_DEPTH,
  PAIRED_LD = PAIRED_DEPTH + 16,
};

// to [depth, columns] from weights [columns, depth].
static void widen_transposed(float *to, cpu_weights w, int64_t depth, int64_t columns) {
  enum { STRIP = 16, STRIP_LD = TILE_DEPTH + 16 };
  _Alignas(CACHE_LINE) float strip[STRIP * STRIP_LD];
  for (int64_t c = 0; c < columns; c += STRIP) {
    cpu_widen_weights(strip, STRIP_LD, weights_from(w, c, 0), min64(STRIP, columns - c), depth);
    cpu_pack(to + c, TILE_LD, matrix_transposed(matrix_of(strip, STRIP_LD)), depth, min64(STRIP, columns - c));
  }
}

// Decodes the right side of `step`, from weights that start at its corner. Pairs are transposed after they are made.
static cpu_matrix decode_tile(float *tile, const cpu_matmul *step, cpu_weights w, bool transposed) {
  if (transposed && step->in_pairs) {
    cpu_widen_weights(tile, PAIRED_LD, w, step->n, step->k);
    return matrix_transposed(matrix_of(tile, PAIRED_LD));
  }
  if (transposed)
    widen_transposed(tile, w, step->k, step->n);
  else
    cpu_widen_weights(tile, TILE_LD, w, step->k, step->n);
  return matrix_of(tile, TILE_LD);
}

static void multiply_by_tiles(const cpu_matmul *matmul, cpu_weights w, bool transposed) {
  _Alignas(CACHE_LINE) float tile[PAIRED_LD * TILE_LD], bias[TILE_COLUMNS];
  const int64_t tile_depth = matmul->in_pairs ? PAIRED_DEPTH : TILE_DEPTH;
  for (int64_t column = 0; column < matmul->n; column += TILE_COLUMNS) {
    cpu_matmul step = {.m = matmul->m, .out_ld = matmul->out_ld, .in_pairs = matmul->in_pairs};
    step.n = min64(TILE_COLUMNS, matmul->n - column);
    step.out = matmul->out + column;
    if (matmul->bias)
      cpu_pack(bias, 0, matrix_from((cpu_matrix){matmul->bias, w.format.dtype, 0, false}, 0, column), 1, step.n);
    for (int64_t depth = 0; depth < matmul->k; depth += tile_depth) {
      step.k = min64(tile_depth, matmul->k - depth);
      step.a = matrix_from(matmul->a, 0, depth);
      step.b = decode_tile(tile, &step, transposed ? weights_from(w, column, depth) : weights_from(w, depth, column),
                           transposed);
      step.bias = matmul->bias && depth == 0 ? bias : NULL;
      step.accumulate = matmul->accumulate || depth > 0;
      cpu_multiply(&step);
    }
  }
}

// ---- A few rows. Memory gives most to several long streams, so a tile takes one column from each band of them.

enum { STREAMS = 4, STREAM_ROWS = REGISTERS / 8, STREAMED_AHEAD = 1024 };

typedef struct {
  const uint8_t *codes[STREAMS];
  span spans[STREAMS];
} streams;

CPU_INLINE void add_block(vec sums[][STREAMS], const streams *from, moe_weight_encoding codes, int64_t b,
                          const float *a, int64_t ld, int height) {
  UNROLL for (int s = 0; s < STREAMS; s++) {
    __builtin_prefetch(from->codes[s] + b * block_bytes(codes) + STREAMED_AHEAD);
    UNROLL for (int64_t v = 0; v < BLOCK_VECTORS; v++) {
      vec weights = decode(from->codes[s], &from->spans[s], codes, b, v);
      UNROLL for (int r = 0; r < height; r++) sums[r][s] +=
          weights * vec_load(a + r * ld + b * MOE_WEIGHT_BLOCK + v * LANES);
    }
  }
}

CPU_INLINE void stream_tile(const cpu_matmul *p, const cpu_weights *w, const moe_row_layout *layout,
                            moe_weight_encoding codes, int64_t row, int64_t column, int64_t band, int height) {
  const int64_t blocks = p->k / MOE_WEIGHT_BLOCK;
  vec sums[STREAM_ROWS][STREAMS];
  UNROLL for (int r = 0; r < height; r++) { UNROLL for (int s = 0; s < STREAMS; s++) sums[r][s] = vec_of(0); }
  streams from;
  for (int64_t done = 0; done < blocks; done += SPAN) {
    const int64_t first = w->first_input / MOE_WEIGHT_BLOCK + done, count = min64(SPAN, blocks - done);
    for (int s = 0; s < STREAMS; s++) {
      const uint8_t *start = (const uint8_t *)w->data + min64(column + s * band, p->n - 1) * layout->bytes;
      prefetch(start + layout->scales + STREAMED_AHEAD, CACHE_LINE);
      read_span(&from.spans[s], start, layout, w->format.encoding, codes, first, count);
      from.codes[s] = start + first * block_bytes(codes);
    }
    const float *a = matrix_from(p->a, row, done * MOE_WEIGHT_BLOCK).data;
    for (int64_t b = 0; b < count; b++) add_block(sums, &from, codes, b, a, p->a.ld, height);
  }
  UNROLL for (int s = 0; s < STREAMS; s++, column += band) {
    if (column >= p->n) break;
    float bias = p->bias ? read_real(p->bias, w->format.dtype, column) : 0;
    UNROLL for (int r = 0; r < height; r++) {
      float *out = p->out + (row + r) * p->out_ld + column;
      *out = vec_sum(sums[r][s]) + bias + (p->accumulate ? *out : 0);
    }
  }
}

CPU_INLINE void stream_weights(const cpu_matmul *p, cpu_weights w, moe_weight_encoding codes) {
  const moe_row_layout layout = moe_layout_of_row(w.format.encoding, w.inputs);
  for (int64_t column = 0, band = ceil_div(p->n, STREAMS); column < band; column++) {
    int64_t row = 0;
    for (; STREAM_ROWS > 2 && row + STREAM_ROWS <= p->m; row += STREAM_ROWS)
      stream_tile(p, &w, &layout, codes, row, column, band, STREAM_ROWS);
    for (; row + 2 <= p->m; row += 2) stream_tile(p, &w, &layout, codes, row, column, band, 2);
    if (row < p->m) stream_tile(p, &w, &layout, codes, row, column, band, 1);
  }
}

// Returns false if there is no faster way for these transposed weights than decoding them to tiles.
static bool multiply_whole_blocks(const cpu_matmul *matmul, cpu_weights w) {
  if (matmul->m > MAX_STREAMED_QUANTIZED) return cpu_multiply_integer_tiles(matmul, w);
  if (multiplies_integers(w.format))
    cpu_stream_integers(matmul, w);
  else
    WITH_CODES(w.format.encoding, stream_weights(matmul, w, CODES));
  return true;
}

void cpu_multiply_quantized(const cpu_matmul *matmul, cpu_weights w, bool transposed) {
  cpu_matmul rest = *matmul;
  if (transposed && matmul->k >= MOE_WEIGHT_BLOCK && multiply_whole_blocks(matmul, w)) {
    rest.k %= MOE_WEIGHT_BLOCK;
    rest.a = matrix_from(rest.a, 0, matmul->k - rest.k);
    rest.bias = NULL;
    rest.accumulate = true;
  }
  if (rest.k > 0) multiply_by_tiles(&rest, weights_from(w, 0, matmul->k - rest.k), transposed);
}
