// Many rows of bfloat16 times int4 or int8 weights, in AVX2's integers. Each block of a row is rounded with a scale of
// its own, and a block's sum is then exact. A lane is a column of the result, and holds one 32-bit word of its weights:
// four int4 codes as bytes, which meet 8-bit inputs, or two int8 codes as int16, which meet 16-bit inputs.
#include "weights.h"

#ifdef HAS_INTEGER_TILES

enum {
  HEIGHT = 4,  // A tile of the result is HEIGHT rows of VECTORS vectors.
  VECTORS = 2,
  WIDTH = VECTORS * LANES,
  MAX_ROWS = 160,   // Rounded at a time, so that they fit the second-level cache.
  MAX_BLOCKS = 16,  // In a panel of weights, so that it fits the first.
  MAX_BLOCK_WORDS = MOE_WEIGHT_BLOCK / 2 + 2,
};

// On both sides, a block is its codes, then its scale, and then what the zero points need.
CPU_INLINE int64_t code_words(bool is_int4) { return MOE_WEIGHT_BLOCK / (is_int4 ? 4 : 2); }
CPU_INLINE int64_t block_words(bool is_int4) { return code_words(is_int4) + 2; }
CPU_INLINE int64_t stored_bytes(bool is_int4) { return block_bytes(is_int4 ? MOE_INT4 : MOE_INT8); }

// ---- The left side

// The last word is the sum of the rounded values.
CPU_INLINE void round_block(float *to, const float *values, bool is_int4) {
  enum { COUNT = MOE_WEIGHT_BLOCK / LANES };
  const float scale = scale_of_block(values, is_int4 ? INT8_MAX : INT16_MAX), inverse = 1 / scale;
  __m256i whole[COUNT];
  vec sum = vec_of(0);
  UNROLL for (int64_t v = 0; v < COUNT; v++) {
    const vec rounded = _mm256_round_ps(vec_load(values + v * LANES) * inverse, _MM_FROUND_NINT);
    whole[v] = _mm256_cvtps_epi32(rounded);
    sum += rounded;
  }
  // Packing works within each half of a vector, so the words are put back in order.
  const __m256i first = _mm256_packs_epi32(whole[0], whole[1]), second = _mm256_packs_epi32(whole[2], whole[3]);
  if (is_int4) {
    vec_store(to, vec_permute((vec)_mm256_packs_epi16(first, second), (ivec){0, 4, 1, 5, 2, 6, 3, 7}));
  } else {
    vec_store(to, vec_permute((vec)first, (ivec){0, 1, 4, 5, 2, 3, 6, 7}));
    vec_store(to + LANES, vec_permute((vec)second, (ivec){0, 1, 4, 5, 2, 3, 6, 7}));
  }
  const float total = scale * vec_sum(sum);
  to[code_words(is_int4)] = isnan(total) ? total : scale;  // The codes cannot hold a NaN.
  to[code_words(is_int4) + 1] = total;
}

// ---- The right side. A panel is [blocks, block_words, VECTORS] vectors.

// Bytes `first` and `first` + 1 of each word, as int16.
CPU_INLINE vec widen_pair(vec words, int first) {
  const ivec order = ((lane_numbers() & 3) * 4 + first) * 0x01000100 + 0x01000000;
  return (vec)_mm256_srai_epi16(_mm256_shuffle_epi8((__m256i)words, (__m256i)order), 8);
}

// One vector of codes from each of LANES rows. That is two blocks of int4, and the second may be the row's scales.
CPU_INLINE void pack_codes(vec (*to)[VECTORS], int v, const uint8_t *const *rows, int64_t at, bool is_int4) {
  vec words[LANES];
  UNROLL for (int c = 0; c < LANES; c++) words[c] = vec_load((const float *)(rows[c] + at));
  vec_transpose(words);
  UNROLL for (int64_t i = 0; i < LANES; i++) {
    if (is_int4) {
      const int64_t word = i / 4 * block_words(true) + i % 4;
      to[word][v] = (vec)((uvec)words[i] & 0x0f0f0f0f);
      to[word + 4][v] = (vec)((uvec)words[i] >> 4 & 0x0f0f0f0f);
    } else {
      to[2 * i][v] = widen_pair(words[i], 0);
      to[2 * i + 1][v] = widen_pair(words[i], 2);
    }
  }
}

// The last word of a block is the value of code 0. Columns past the last repeat it.
CPU_INLINE void pack_panel(vec (*panel)[VECTORS], cpu_weights w, int64_t columns, int64_t blocks, bool is_int4) {
  const moe_row_layout layout = moe_layout_of_row(w.format.encoding, w.inputs);
  const int64_t first = w.first_input / MOE_WEIGHT_BLOCK;
  for (int v = 0; v < VECTORS; v++) {
    const uint8_t *rows[LANES];
    for (int c = 0; c < LANES; c++)
      rows[c] = (const uint8_t *)w.data + min64(v * LANES + c, columns - 1) * layout.bytes;
    for (int64_t b = 0; b < blocks; b += is_int4 ? 2 : 1)
      pack_codes(panel + b * block_words(is_int4), v, rows, (first + b) * stored_bytes(is_int4), is_int4);
    for (int64_t b = 0; b < blocks; b += LANES) {
      vec scales[LANES], offsets[LANES];
      UNROLL for (int c = 0; c < LANES; c++) {
        scales[c] = vec_read(rows[c] + layout.scales, MOE_BFLOAT16, first + b, blocks - b);
        if (is_int4)
          offsets[c] = scales[c] * to_floats(read_bytes(rows[c] + layout.zero_points + first + b, blocks - b)) / -16;
      }
      vec_transpose(scales);
      if (is_int4) vec_transpose(offsets);
      UNROLL for (int i = 0; i < LANES; i++) {
        vec(*end)[VECTORS] = panel + (b + i) * block_words(is_int4) + code_words(is_int4);
        end[0][v] = scales[i];
        if (is_int4) end[1][v] = offsets[i];
      }
    }
  }
}

// ---- The product

// A block of int4 is summed in int16: each sum gets 16 products of at most 15 * 127.
CPU_INLINE __m256i add_products(__m256i sums, vec codes, __m256i inputs, bool is_int4) {
  sums = is_int4 ? _mm256_add_epi16(sums, _mm256_maddubs_epi16((__m256i)codes, inputs))
                 : _mm256_add_epi32(sums, _mm256_madd_epi16((__m256i)codes, inputs));
  __asm__("" : "+x"(sums));  // Integer sums may be reordered, and the compiler would do so until registers run out.
  return sums;
}

CPU_INLINE void add_block(vec totals[][VECTORS], const float *a, int64_t ld, vec (*b)[VECTORS], int height,
                          bool is_int4) {
  const int64_t words = code_words(is_int4);
  __m256i sums[HEIGHT][VECTORS] = {0};
  UNROLL for (int64_t i = 0; i < words; i++) {
    UNROLL for (int r = 0; r < height; r++) {
      const __m256i inputs = (__m256i)_mm256_broadcast_ss(a + r * ld + i);
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = add_products(sums[r][v], b[i][v], inputs, is_int4);
    }
  }
  UNROLL for (int r = 0; r < height; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const __m256i dots = is_int4 ? _mm256_madd_epi16(sums[r][v], _mm256_set1_epi16(1)) : sums[r][v];
      totals[r][v] += to_floats((ivec)dots) * (b[words][v] * a[r * ld + words]);
      if (is_int4) totals[r][v] += b[words + 1][v] * a[r * ld + words + 1];
    }
  }
}

// `p` has the panel's columns. `left` is [p->m, MAX_BLOCKS, block_words].
CPU_INLINE void multiply_tile(const cpu_matmul *p, const float *left, vec (*panel)[VECTORS], int64_t row, int height,
                              bool is_int4) {
  const int64_t ld = MAX_BLOCKS * block_words(is_int4);
  vec totals[HEIGHT][VECTORS] = {0};
  for (int64_t at = 0; at < p->k / MOE_WEIGHT_BLOCK * block_words(is_int4); at += block_words(is_int4))
    add_block(totals, left + row * ld + at, ld, panel + at, height, is_int4);
  UNROLL for (int64_t v = 0; v < VECTORS; v++) {
    const int64_t column = v * LANES, columns = p->n - column;
    if (columns <= 0) break;
    const vec bias = p->bias ? vec_read(p->bias, MOE_BFLOAT16, column, columns) : vec_of(0);
    UNROLL for (int r = 0; r < height; r++) {
      const int64_t at = (row + r) * p->out_ld + column;
      const vec old = p->accumulate ? vec_read(p->out, MOE_FLOAT32, at, columns) : vec_of(0);
      vec_write(p->out, MOE_FLOAT32, at, columns, totals[r][v] + bias + old);
    }
  }
}

// Asks for the codes and scales that `pack_panel` will read from one row.
CPU_INLINE void prefetch_weights(cpu_weights w, bool is_int4) {
  const moe_row_layout layout = moe_layout_of_row(w.format.encoding, w.inputs);
  const int64_t first = w.first_input / MOE_WEIGHT_BLOCK;
  const int bytes = (int)stored_bytes(is_int4);
  prefetch_far((const char *)w.data + first * bytes, MAX_BLOCKS * bytes + CACHE_LINE);
  prefetch_far((const char *)w.data + layout.scales + 2 * first, 2 * CACHE_LINE);
}

// For up to MAX_ROWS rows and MAX_BLOCKS blocks.
CPU_INLINE void multiply_part(const cpu_matmul *p, cpu_weights w, bool is_int4) {
  _Alignas(CACHE_LINE) float left[MAX_ROWS * MAX_BLOCKS * MAX_BLOCK_WORDS];
  vec panel[MAX_BLOCKS * MAX_BLOCK_WORDS][VECTORS];
  const int64_t blocks = p->k / MOE_WEIGHT_BLOCK;
  for (int64_t r = 0; r < p->m; r++)
    for (int64_t b = 0; b < blocks; b++)
      round_block(left + (r * MAX_BLOCKS + b) * block_words(is_int4),
                  (const float *)p->a.data + r * p->a.ld + b * MOE_WEIGHT_BLOCK, is_int4);
  for (int64_t column = 0; column < p->n; column += WIDTH) {
    cpu_matmul step = *p;
    step.n = min64(WIDTH, p->n - column);
    step.out += column;
    step.bias = p->bias ? element_at(p->bias, MOE_BFLOAT16, column) : NULL;
    pack_panel(panel, weights_from(w, column, 0), step.n, blocks, is_int4);
    int64_t row = 0, asked = 0;
    for (; row + HEIGHT <= p->m; row += HEIGHT) {
      // The next panel's prefetches are spread evenly over this one's tiles.
      for (; asked < WIDTH && asked * p->m <= (row + HEIGHT) * WIDTH; asked++)
        prefetch_weights(weights_from(w, column + WIDTH + asked, 0), is_int4);
      multiply_tile(&step, left, panel, row, HEIGHT, is_int4);
    }
    for (; row < p->m; row++) multiply_tile(&step, left, panel, row, 1, is_int4);
  }
}

static void multiply_int4(const cpu_matmul *p, cpu_weights w) { multiply_part(p, w, true); }
static void multiply_int8(const cpu_matmul *p, cpu_weights w) { multiply_part(p, w, false); }

bool cpu_multiply_integer_tiles(const cpu_matmul *matmul, cpu_weights w) {
  enum { MAX_DEPTH = MAX_BLOCKS * MOE_WEIGHT_BLOCK };
  if (!has_integer_tiles(w.format)) return false;
  const int64_t rows = even_piece(matmul->m, MAX_ROWS, HEIGHT);
  for (int64_t row = 0; row < matmul->m; row += rows)
    for (int64_t done = 0; done + MOE_WEIGHT_BLOCK <= matmul->k; done += MAX_DEPTH) {
      cpu_matmul part = *matmul;
      part.m = min64(rows, matmul->m - row);
      part.k = min64(MAX_DEPTH, matmul->k - done);
      part.a = matrix_from(matmul->a, row, done);
      part.out += row * matmul->out_ld;
      part.bias = done == 0 ? matmul->bias : NULL;
      part.accumulate = matmul->accumulate || done > 0;
      (w.format.encoding == MOE_INT4 ? multiply_int4 : multiply_int8)(&part, weights_from(w, 0, done));
    }
  return true;
}

#else

bool cpu_multiply_integer_tiles(const cpu_matmul *matmul, cpu_weights w) { return false; }

#endif
