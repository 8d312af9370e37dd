// What the experts' two passes share. A task takes a tile of rows through one block of hidden units after another, in
// buffers of its thread's own, so that only the pre-activations and each row's result go out to memory.
#pragma once
#include "../schedule.h"
#include "kernels.h"
#include "weights.h"

enum {
  BLOCK_UNITS = 256,  // In a block of a full tile. A shorter tile has wider blocks.
  BLOCK_SIZE = CPU_TILE_ROWS * (BLOCK_UNITS + 32),
};

// Rows of one expert, by hidden units.
typedef struct {
  int64_t expert, first_row, rows, first_unit, units;
} expert_block;

static inline int64_t block_units(int64_t rows) { return CPU_TILE_ROWS / rows * BLOCK_UNITS; }

static inline int64_t token_of_row(const moe_routes *routes, int64_t row) {
  int32_t route = routes->route_of_row[row];
  return routes->token_of_route ? routes->token_of_route[route] : route / (int32_t)routes->top_k;
}

static inline cpu_weights weights_of(moe_projection map, moe_weight_format format, int64_t expert, int64_t inputs) {
  return (cpu_weights){element_at(map.weight, format.dtype, expert * map.weight_stride), format, inputs, 0};
}

static inline const void *bias_of(moe_projection map, moe_weight_format format, int64_t expert, int64_t first) {
  return map.bias ? element_at(map.bias, format.dtype, expert * map.bias_stride + first) : NULL;
}

// Pre-activations are stored in the order that they are made: for each expert and each step of CPU_UNIT_STEP units,
// [rows, projections, units of the step]. This is where the block's first row starts in the step from `unit`.
static inline void *preactivations_of(const moe_experts_args *args, const expert_block *block, int64_t unit) {
  const int32_t *offsets = args->routes.offsets + block->expert;
  int64_t step = offsets[0] * args->d_ff + (offsets[1] - offsets[0]) * unit;
  int64_t row = (block->first_row - offsets[0]) * min64(CPU_UNIT_STEP, args->d_ff - unit);
  return element_at(args->preactivation, args->dtype, (step + row) * args->projections);
}

// Copies the block's tokens from an array [tokens, d_model], as float32 or in the array's own type.
cpu_matrix cpu_gather_tokens(const moe_experts_args *args, const expert_block *block, const void *from, float *to,
                             moe_dtype as) PER_ISA(cpu_gather_tokens);

// Dropout, if the mask has a key, on the block's rows of columns `first` to `first + count - 1` out of `width`.
void cpu_drop_rows(const moe_routes *routes, const expert_block *block, moe_dropout_mask mask, int64_t width,
                   int64_t first, int64_t count, float *rows, int64_t ld) PER_ISA(cpu_drop_rows);

// out [columns] (+)= the sum of the float32 rows, each times its weight if those are given.
void cpu_sum_rows(float *out, bool accumulate, cpu_matrix rows, int64_t count, int64_t columns, const float *weights)
    PER_ISA(cpu_sum_rows);

// Zeros in the rows of a matrix [max_rows, width] that no route has.
static inline void clear_unused_rows(const moe_routes *routes, void *rows, moe_dtype dtype, int64_t width) {
  int64_t used = routes->offsets[routes->experts];
  memset(element_at(rows, dtype, used * width), 0, (size_t)((routes->max_rows - used) * width) * moe_dtype_size(dtype));
}

// out [tokens, d_model] = each token's sum of its result rows, in the order of its routes, times `weights` if given.
void cpu_combine_rows(const moe_experts_args *args, const cpu_schedule *schedule, const float *results,
                      const float *weights, void *out) PER_ISA(cpu_combine_rows);
