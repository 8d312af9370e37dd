// far_experts LIBRARY: both passes of the experts, on parts of their matrices that lie 2^31 elements or more from the
// start, must give the bits that they give at the start. A real plan would take hours to get there, so these are
// written out here, with one busy expert. It needs CUDA_EMU_POISON=0, a Hopper GPU and MOE_FAST_PATHS=all=on.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "moe/backend.h"
#include "moe/bfloat16.h"

enum {
  WIDTH = 64,
  MATRIX = WIDTH * WIDTH,
  PROJECTIONS = 2,
  FAR_LINE = (1u << 31) / WIDTH,
  MAX_ROWS = 300,
  MAX_ROUTES = 1100
};

// Route r takes token first_token + r to the last expert, as its row first_row + r. Routes from `rows` on are dropped.
typedef struct {
  int64_t rows, routes, experts, capacity, first_row, first_token, weight_stride;
  bool has_extras;  // Biases, the routes' gradients and dropout, which are lost among skipped blocks or depend on ids.
} layout;

typedef struct {
  uint16_t y[MAX_ROWS * WIDTH], grad_x[MAX_ROWS * WIDTH];
  float grad_matrices[PROJECTIONS + 1][MATRIX], grad_biases[PROJECTIONS + 1][WIDTH], grad_routes[MAX_ROWS];
} results;

static const char *const WAY_NAMES[] = {[MOE_EXPERT_GEMM_GROUPED] = "the grouped GEMM",
                                        [MOE_EXPERT_GEMM_CUBLAS] = "cuBLAS",
                                        [MOE_EXPERT_GEMM_WGMMA] = "wgmma",
                                        [MOE_EXPERT_GEMM_CUTLASS] = "CUTLASS"};

static const moe_backend *backend;
static moe_stream stream;
static void *blocks[256];
static int block_count;

static void require(const char *failure) {
  if (!failure) return;
  fprintf(stderr, "%s\n", failure);
  exit(1);
}

static void *scratch(moe_stream *unused, size_t bytes) {
  void *block = block_count < (int)(sizeof blocks / sizeof *blocks) ? backend->allocate(&stream, bytes) : NULL;
  require(block ? NULL : "out of memory");
  return blocks[block_count++] = block;
}

// An array of zeros that ends with `count` values, from element `first` on.
static void *ending_with(const void *values, int64_t first, int64_t count, size_t size) {
  char *array = scratch(&stream, (size_t)(first + count) * size);
  if (values) require(backend->upload(&stream, array + (size_t)first * size, values, (size_t)count * size));
  return array;
}

static void *numbers(int64_t first, int64_t count, int seed) {
  static uint16_t values[MAX_ROWS * WIDTH];
  for (int i = 0; i < count; i++) values[i] = moe_bfloat16_from_float((float)((i * 37 + seed * 11) % 61 - 30) / 61);
  return ending_with(values, first, count, sizeof *values);
}

// `count` entries from `first` on, which start at `start`. The first `rising` rise by one, and the rest are -1.
static const int32_t *ids(int64_t first, int64_t count, int64_t start, int64_t rising) {
  static int32_t values[MAX_ROUTES];
  for (int i = 0; i < count; i++) values[i] = i < rising ? (int32_t)(start + i) : -1;
  return ending_with(values, first, count, sizeof *values);
}

static moe_routes plan(layout at) {
  static float weights[MAX_ROUTES];
  for (int r = 0; r < at.routes; r++) weights[r] = 1 / (float)(1 + r % 5);
  int64_t spare_rows = at.first_row ? 512 : 0;  // So that the blocks that run hold no slot ahead of the first row.
  int32_t ends[] = {(int32_t)at.first_row, (int32_t)(at.first_row + at.rows)};
  return (moe_routes){
      .tokens = at.first_token + at.rows,
      .experts = at.experts,
      .routes = at.routes,
      .max_rows = at.capacity < at.routes ? at.capacity * at.experts : at.first_row + at.rows + spare_rows,
      .capacity = at.capacity,
      .offsets = ending_with(ends, at.experts - 1, 2, sizeof *ends),
      .row_of_route = ids(0, at.routes, at.first_row, at.rows),
      .route_of_row = ids(at.first_row, at.rows, 0, at.rows),
      .token_of_route = ids(0, at.routes, at.first_token, at.rows),
      .token_offsets = ids(at.first_token, at.rows + 1, 0, at.rows + 1),
      .token_routes = ids(0, at.rows, 0, at.rows),
      .weights = ending_with(weights, 0, at.routes, sizeof *weights),
  };
}

static void fetch(void *to, const void *array, int64_t first, int64_t count, size_t size) {
  if (!array) return;
  require(backend->download(&stream, to, (const char *)array + (size_t)first * size, (size_t)count * size));
  static const results zeros;
  require(memcmp(to, &zeros, (size_t)count * size) ? NULL : "a result is all zeros");
}

// The weights' gradients are added to, so that idle experts take no work and no memory.
static void run(layout at, results *out) {
  int64_t matrix = (at.experts - 1) * at.weight_stride, bias = (at.experts - 1) * WIDTH;
  int64_t token = at.first_token * WIDTH, elements = at.rows * WIDTH;
  moe_routes routes = plan(at);
  moe_dropout_mask dropout = {.key = at.has_extras ? ending_with(NULL, 0, 1, sizeof(uint64_t)) : NULL, .rate = 0.25f};
  moe_experts_backward_args args = {
      .forward = {.routes = routes,
                  .d_model = WIDTH,
                  .d_ff = WIDTH,
                  .dtype = MOE_BFLOAT16,
                  .weight_format = {MOE_UNQUANTIZED, MOE_BFLOAT16},
                  .activation = MOE_SILU,
                  .projections = PROJECTIONS,
                  .hidden_dropout = dropout,
                  .output_dropout = dropout,
                  .x = numbers(token, elements, 1),
                  .y = ending_with(NULL, token, elements, 2),
                  .preactivation = ending_with(NULL, 0, routes.max_rows * PROJECTIONS * WIDTH, 2)},
      .grad_y = numbers(token, elements, 2),
      .grad_x = ending_with(NULL, token, elements, 2),
      .grad_weights = at.has_extras ? ending_with(NULL, 0, at.routes, 4) : NULL,
      .accumulate = true,
  };
  moe_projection *maps[] = {&args.forward.up[0], &args.forward.up[1], &args.forward.down};
  moe_projection *grads[] = {&args.grad_up[0], &args.grad_up[1], &args.grad_down};
  for (int i = 0; i <= PROJECTIONS; i++) {
    *maps[i] = (moe_projection){numbers(matrix, MATRIX, 3 + i),
                                at.has_extras ? numbers(bias, WIDTH, 6 + i) : NULL,
                                at.weight_stride,
                                WIDTH,
                                0,
                                0};
    *grads[i] = (moe_projection){ending_with(NULL, matrix, MATRIX, 4),
                                 at.has_extras ? ending_with(NULL, bias, WIDTH, 4) : NULL,
                                 at.weight_stride,
                                 WIDTH,
                                 0,
                                 0};
  }
  require(backend->experts(&stream, &args.forward));
  require(backend->experts_backward(&stream, &args));

  memset(out, 0, sizeof *out);
  fetch(out->y, args.forward.y, token, elements, 2);
  fetch(out->grad_x, args.grad_x, token, elements, 2);
  fetch(out->grad_routes, args.grad_weights, 0, at.rows, 4);
  for (int i = 0; i <= PROJECTIONS; i++) {
    fetch(out->grad_matrices[i], grads[i]->weight, matrix, MATRIX, 4);
    fetch(out->grad_biases[i], grads[i]->bias, bias, WIDTH, 4);
  }
  while (block_count) backend->release(&stream, blocks[--block_count]);
}

static void compare(const char *name, moe_expert_gemm gemm, layout near, layout far) {
  static results wanted, got;
  stream.settings.expert_gemm = gemm;
  run(near, &wanted);
  run(far, &got);
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-exp42-c,cert-flp37-c): the bits are what must agree.
  const char *verdict = memcmp(&wanted, &got, sizeof got) != 0 ? "different" : "same";
  printf("%s by %s: %s\n", name, WAY_NAMES[gemm], verdict);
}

int main(int argc, char **argv) {
  void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  require(library ? NULL : "usage: far_experts LIBRARY");
  backend = ((const moe_backend *(*)(int))dlsym(library, "moe_backend_entry"))(MOE_BACKEND_VERSION);
  ((void (*)(bool))dlsym(library, "cuda_emu_skip_bulk"))(true);
  stream.scratch = scratch;
  require(backend->open(&stream));

  const layout plain = {.rows = 40, .routes = 40, .experts = 1, .capacity = 40, .weight_stride = MATRIX};
  for (moe_expert_gemm gemm = MOE_EXPERT_GEMM_GROUPED; gemm <= MOE_EXPERT_GEMM_CUTLASS; gemm++) {
    if (!WAY_NAMES[gemm]) continue;
    layout near = plain, far = plain;
    far.first_token = FAR_LINE;
    compare("tokens", gemm, near, far);

    near.has_extras = true;
    far = near;
    far.first_row = FAR_LINE;
    compare("rows", gemm, near, far);

    near.experts = 3;
    near.rows = near.routes = near.capacity = MAX_ROWS;  // Enough to be cut into pieces.
    far = near;
    far.weight_stride = 1 << 30;
    compare("weights", gemm, near, far);
  }

  layout near = {.rows = 40, .routes = MAX_ROUTES, .experts = 2, .capacity = 1024, .weight_stride = MATRIX}, far = near;
  far.experts = FAR_LINE / far.capacity + 1;
  far.weight_stride = 1 << 16;
  compare("slots and weights under a capacity", MOE_EXPERT_GEMM_CUBLAS, near, far);
  return 0;
}
