// A linear layer and its cross-entropy, a chunk of tokens at a time, so that the logits of all never exist together.
#include "ops/internal.h"
#include "ops/quantized.h"

// What a node saves. The first INPUTS of them get gradients.
enum { X, WEIGHT, BIAS, LABELS, LOGSUMEXP, SAVED, INPUTS = LABELS };

// float32, and NULL where none is wanted.
typedef struct {
  moe_object object;
  moe_tensor *of[INPUTS];
} gradients;

// One pass over the tokens. All its tensors are contiguous.
typedef struct {
  moe_tensor *x, *weight, *bias;   // [tokens, features], [classes, features], [classes]
  moe_tensor *labels, *logsumexp;  // [tokens], and [tokens, 2] as moe_logsumexp_parts.
  moe_linear_cross_entropy_options options;
  moe_tensor *losses;       // [tokens]: written together with `logsumexp`. NULL if that is known already.
  moe_tensor *grad_losses;  // [tokens]: read to fill `grads`.
  gradients *grads;         // May be NULL.
} pass;

static pass new_pass(moe_tensor *const t[SAVED], moe_linear_cross_entropy_options options) {
  return (pass){.x = moe_as_rows(moe_packed(t[X])),
                .weight = moe_packed(t[WEIGHT]),
                .bias = moe_packed(t[BIAS]),
                .labels = moe_plain(t[LABELS], MOE_INT64),
                .logsumexp = t[LOGSUMEXP],
                .options = options};
}

static void destroy_gradients(void *object) {
  for (int i = 0; i < INPUTS; i++) moe_release(((gradients *)object)->of[i]);
}

static gradients *empty_gradients(moe_tensor *const t[SAVED], const bool wanted[INPUTS]) {
  gradients *grads = moe_object_new(sizeof *grads, destroy_gradients);
  for (int i = 0; i < INPUTS && !moe_failed(); i++)
    if (wanted[i]) grads->of[i] = moe_retain(moe_empty(t[i]->shape, MOE_FLOAT32, t[i]->device));
  return grads;
}

// ---- The chunks

// An eighth of the tokens, within limits. Each chunk reads the weight twice and adds to its gradient, which a small
// chunk has too little arithmetic to hide.
static int64_t chunk_rows(int64_t tokens) {
  enum { CHUNKS = 8, ROW_STEP = 128, MIN_ROWS = 256, MAX_ROWS = 2048 };
  int64_t rows = (tokens / CHUNKS + ROW_STEP - 1) / ROW_STEP * ROW_STEP;
  rows = rows < MIN_ROWS ? MIN_ROWS : rows > MAX_ROWS ? MAX_ROWS : rows;
  return rows < tokens ? rows : tokens;
}

// Element `index` of a contiguous tensor.
static void *data_at(const moe_tensor *tensor, int64_t index) {
  return (char *)moe_data(tensor) + index * (int64_t)moe_dtype_size(tensor->dtype);
}

static moe_matrix rows_from(const moe_tensor *matrix, int64_t first, bool transposed) {
  int64_t columns = moe_last_size(matrix);
  return (moe_matrix){data_at(matrix, first * columns), 0, columns ? columns : 1, transposed};
}

static void multiply(const pass *p, moe_gemm_args args) {
  args.batch = 1;
  args.dtype = p->x->dtype;
  (void)MOE_LAUNCH(p->x->device, gemm, args);
}

// `grad_logits` [rows, classes] is that of the tokens from `first` on.
static void add_gradients(const pass *p, int64_t first, moe_tensor *grad_logits) {
  const int64_t rows = grad_logits->shape.size[0], classes = moe_last_size(grad_logits), features = moe_last_size(p->x);
  moe_tensor *const *grads = p->grads->of;
  if (grads[X] && moe_encoding_of(p->weight) != MOE_UNQUANTIZED) {
    moe_tensor *grad_x = moe_empty(MOE_SHAPE(rows, features), p->x->dtype, p->x->device);
    moe_multiply_quantized(grad_x, grad_logits, p->weight, NULL, true);
    moe_map(MOE_MAP_COPY, moe_narrow(moe_as_rows(grads[X]), 0, first, rows), &grad_x, 1);
  } else if (grads[X])
    multiply(p, (moe_gemm_args){.m = rows,
                                .n = features,
                                .k = classes,
                                .a = rows_from(grad_logits, 0, false),
                                .b = rows_from(p->weight, 0, false),
                                .out = data_at(grads[X], first * features),
                                .out_dtype = MOE_FLOAT32});
  if (grads[WEIGHT])
    multiply(p, (moe_gemm_args){.m = classes,
                                .n = features,
                                .k = rows,
                                .a = rows_from(grad_logits, 0, true),
                                .b = rows_from(p->x, first, false),
                                .out = moe_data(grads[WEIGHT]),
                                .out_dtype = MOE_FLOAT32,
                                .accumulate = first > 0});
  if (!grads[BIAS]) return;
  moe_tensor *sums = moe_sum_to_shape(grad_logits, MOE_SHAPE(classes), MOE_FLOAT32);
  if (first > 0)
    moe_map(MOE_MAP_ADD, grads[BIAS], MOE_LIST(grads[BIAS], sums));
  else
    moe_map(MOE_MAP_COPY, grads[BIAS], &sums, 1);
}

// `logits` [rows, classes] is room for those of the tokens from `first` on, and then for their gradient.
static void run_chunk(const pass *p, int64_t first, moe_tensor *logits) {
  if (moe_failed()) return;
  moe_cross_entropy_args loss = {
      .rows = logits->shape.size[0],
      .classes = moe_last_size(logits),
      .dtype = logits->dtype,
      .logits = moe_data(logits),
      .labels = data_at(p->labels, first),
      .ignored = p->options.ignore_index,
      .smoothing = p->options.label_smoothing,
      .losses = p->losses ? data_at(p->losses, first) : NULL,
      .logsumexp = data_at(p->logsumexp, 2 * first),
  };
  if (moe_encoding_of(p->weight) != MOE_UNQUANTIZED)
    moe_multiply_quantized(logits, moe_narrow(p->x, 0, first, loss.rows), p->weight, p->bias, false);
  else
    multiply(p, (moe_gemm_args){.m = loss.rows,
                                .n = loss.classes,
                                .k = moe_last_size(p->x),
                                .a = rows_from(p->x, first, false),
                                .b = rows_from(p->weight, 0, true),
                                .bias = moe_data(p->bias),
                                .out = moe_data(logits),
                                .out_dtype = logits->dtype});
  if (p->losses && !MOE_LAUNCH(logits->device, cross_entropy, loss)) return;
  if (!p->grads) return;
  moe_cross_entropy_backward_args backward = {loss, data_at(p->grad_losses, first), moe_data(logits)};
  if (MOE_LAUNCH(logits->device, cross_entropy_backward, backward)) add_gradients(p, first, logits);
}

// Without tokens there is one empty chunk, which makes the gradients zeros.
static void run_pass(const pass *p) {
  if (moe_failed()) return;
  const int64_t tokens = moe_count(p->labels), rows = chunk_rows(tokens);
  moe_tensor *buffer = moe_empty(MOE_SHAPE(rows, p->weight->shape.size[0]), p->x->dtype, p->x->device);
  int64_t first = 0;
  do {
    moe_scope scope = moe_scope_open();
    run_chunk(p, first, moe_narrow(buffer, 0, 0, tokens - first < rows ? tokens - first : rows));
    moe_scope_close(scope);
    first += rows;
  } while (first < tokens);
}

// ---- The operation

// A sum's gradients were made in the forward pass, and lack only a factor. They are given away, so a second backward
// pass computes the logits again, as one for separate losses must.
static void linear_cross_entropy_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *t[SAVED];
  for (int i = 0; i < SAVED; i++) t[i] = moe_saved(node, i);
  if (moe_failed()) return;
  gradients *grads = moe_kept(node);
  if (grads) {
    for (int i = 0; i < INPUTS; i++)
      if (grads->of[i]) moe_update(MOE_MAP_MUL, grads->of[i], grad);
  } else {
    pass p = new_pass(t, *(const moe_linear_cross_entropy_options *)moe_remembered(node));
    p.grad_losses = moe_packed(moe_expand(grad, t[LABELS]->shape));
    p.grads = grads = empty_gradients(t, (bool[]){moe_wants(node, X), moe_wants(node, WEIGHT), moe_wants(node, BIAS)});
    run_pass(&p);
  }
  for (int i = 0; i < INPUTS && !moe_failed(); i++) moe_send(node, i, grads->of[i]);
  moe_keep(node, NULL);
}

static bool check_arguments(moe_tensor *x, moe_tensor *weight, moe_tensor *bias, moe_tensor *labels, float smoothing) {
  return moe_check_float(x, "the input") && moe_check_dtype(weight, x->dtype, "the weight") &&
         moe_check_dtype(bias, x->dtype, "the bias") && moe_check_integer(labels, "the labels") &&
         MOE_CHECK(weight->shape.ndim == 2 && weight->shape.size[0] > 0,
                   "the weight must have shape [classes, features], with at least one class, not %s",
                   moe_shape_text(weight->shape)) &&
         MOE_CHECK(x->shape.ndim > 0 && moe_last_size(x) == moe_last_size(weight),
                   "the input has shape %s, but a weight of shape %s needs a last dimension of %lld",
                   moe_shape_text(x->shape), moe_shape_text(weight->shape), (long long)moe_last_size(weight)) &&
         moe_check_shape_is(bias, MOE_SHAPE(weight->shape.size[0]), "the bias") &&
         moe_check_shape_is(labels, moe_shape_without(x->shape, x->shape.ndim - 1), "the labels") &&
         MOE_CHECK(smoothing >= 0 && smoothing <= 1, "label smoothing must be from 0 to 1, not %g", smoothing) &&
         moe_check_same_device(MOE_LIST(x, weight, bias, labels));
}

moe_tensor *moe_linear_cross_entropy(moe_tensor *x, moe_tensor *weight, moe_tensor *bias, moe_tensor *labels,
                                     moe_linear_cross_entropy_options options) {
  if (!check_arguments(x, weight, bias, labels, options.label_smoothing)) return NULL;
  moe_tensor *t[SAVED] = {x, weight, bias, labels, moe_empty(MOE_SHAPE(moe_count(labels), 2), MOE_FLOAT32, x->device)};
  pass p = new_pass(t, options);
  p.losses = moe_empty(labels->shape, MOE_FLOAT32, x->device);
  bool wanted[INPUTS] = {x->requires_grad, weight->requires_grad, bias && bias->requires_grad};
  if (options.sum && moe_grad_enabled() && (wanted[X] || wanted[WEIGHT] || wanted[BIAS])) {
    p.grad_losses = moe_full(labels->shape, moe_number(1), MOE_FLOAT32, x->device);
    p.grads = empty_gradients(t, wanted);
  }
  run_pass(&p);
  moe_tensor *out = options.sum ? moe_sum(p.losses, MOE_ALL_DIMS, false) : p.losses;
  moe_node *node = moe_record("linear_cross_entropy", linear_cross_entropy_backward, out, t, INPUTS);
  moe_save(node, t, SAVED);
  moe_remember(node, &options, sizeof options);
  moe_keep(node, p.grads);
  return moe_failed() ? NULL : out;
}

static moe_tensor *call_linear_cross_entropy(const moe_argument *a) {
  moe_linear_cross_entropy_options options = {
      .label_smoothing = (float)a[4].number, .ignore_index = a[5].integer, .sum = a[6].flag};
  return moe_linear_cross_entropy(a[0].tensor, a[1].tensor, a[2].tensor, a[3].tensor, options);
}
MOE_REGISTER(linear_cross_entropy, MOE_ARG_TENSOR, MOE_ARG_WEIGHT, MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_TENSOR,
             MOE_ARG_NUMBER, MOE_ARG_INTEGER, MOE_ARG_FLAG)
