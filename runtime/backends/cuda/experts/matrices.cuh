// The matrices of a pass of the experts: where their rows lie, and what a backward pass keeps between its launches.
#pragma once
#include "common/elements.cuh"
#include "experts/gemm/tasks.cuh"
#include "runtime/call.cuh"

INLINE int token_of_route(const moe_routes &routes, int route) {
  return routes.token_of_route ? routes.token_of_route[route] : unsigned(route) / unsigned(routes.top_k);
}

INLINE int64_t token_of_row(const moe_routes &routes, int row) {
  return token_of_route(routes, routes.route_of_row[row]);
}

INLINE float weight_of_row(const moe_routes &routes, int row) { return routes.weights[routes.route_of_row[row]]; }

INLINE int expert_of_row(const moe_routes &routes, int row) {
  return last_at_most(routes.experts, row, [&](int expert) { return routes.offsets[expert]; });
}

INLINE Extent rows_of_expert(const moe_routes &routes, int expert) {
  return {routes.offsets[expert], routes.offsets[expert + 1] - routes.offsets[expert]};
}

// Null if there is none.
template <class T>
INLINE T *bias_of(const moe_projection &map, int64_t expert) {
  return map.bias ? static_cast<T *>(map.bias) + expert * map.bias_stride : nullptr;
}

// Where a pass keeps the plan's rows in its temporary matrices. By default they are packed. cuBLAS needs batches of one
// height, so there each expert starts a new batch, and the slots that it does not fill hold zeros.
struct Slots {
  int height = 0;      // 0 if packed.
  bool tiled = false;  // Whether an expert may take several batches.

  PORTABLE int64_t batches(const moe_routes &routes) const {
    return routes.experts + (tiled ? routes.max_rows / height : 0);
  }
  PORTABLE int64_t count(const moe_routes &routes) const { return height ? batches(routes) * height : routes.max_rows; }

  // This leaves each expert enough batches, and needs no table.
  INLINE int first_batch(const moe_routes &routes, int expert) const {
    return expert + (tiled ? routes.offsets[expert] / height : 0);
  }

  // An expert's slots are its rows plus this.
  INLINE int padding(const moe_routes &routes, int expert) const {
    return height ? first_batch(routes, expert) * height - routes.offsets[expert] : 0;
  }

  INLINE int expert_of_batch(const moe_routes &routes, int batch) const {
    return tiled ? last_at_most(routes.experts, batch, [&](int e) { return first_batch(routes, e); }) : batch;
  }
};

// A matrix with a line for each row of the plan. Row r is its line index[r], or with no index its line r.
template <class T>
struct IndexedRows {
  const T *data;
  const int32_t *index;
  int width;

  // As an operand of the grouped GEMM.
  INLINE int key(int row) const { return index ? index[row] : row; }
  INLINE const T *line(int key) const { return data + int64_t{key} * width; }
  PORTABLE IndexedRows from_column(int column) const { return {data + column, index, width}; }
};

// The same, stored by token or packed. Finding a token takes a division, so this is not for a main loop.
template <class T>
struct RoutedRows {
  const T *data;
  int width;
  bool by_token;
  const moe_routes &routes;

  // As an operand of the grouped GEMM.
  INLINE int key(int row) const { return by_token ? token_of_row(routes, row) : row; }
  INLINE const T *line(int key) const { return data + int64_t{key} * width; }
};

// Up to three projections [height, width] as one matrix, the first on top: the weights, or their gradients.
struct StackedWeights {
  moe_projection maps[MOE_MAX_PROJECTIONS];
  int projections, height, width;

  StackedWeights(const moe_projection *first, int count, int64_t outputs, int64_t inputs)
      : maps{}, projections(count), height(outputs), width(inputs) {
    for (int f = 0; f < count; f++) maps[f] = first[f];
  }

  static StackedWeights up(const moe_experts_args &args) {
    return {args.up, args.projections, args.d_ff, args.d_model};
  }
  static StackedWeights down(const moe_experts_args &args) { return {&args.down, 1, args.d_model, args.d_ff}; }

  PORTABLE int outputs() const { return projections * height; }

  // The same where each row is `bytes` of quantized weights, so that `row` and the operands give where it starts.
  template <class T>
  StackedWeights with_row_bytes(int bytes) const {
    return {maps, projections, height, bytes / int64_t{sizeof(T)}};
  }

  bool has(void *moe_projection::*part) const { return maps[0].*part || maps[1].*part || maps[2].*part; }

  template <class T>
  INLINE const T *row(int expert, int projection, int output) const {
    return static_cast<const T *>(maps[projection].weight) + expert * maps[projection].weight_stride +
           int64_t{output} * width;
  }

  // One expert's matrix, as an operand of the grouped GEMM.
  template <class T>
  struct Operand {
    const T *first, *second, *third;
    int height, width;

    INLINE int key(int output) const { return output; }
    INLINE const T *line(int output) const {
      const T *projection = output < height ? first : output < 2 * height ? second : third;
      return projection + int64_t{output - (output < height ? 0 : output < 2 * height ? height : 2 * height)} * width;
    }
    INLINE Operand from_column(int c) const { return {first + c, second + c, third + c, height, width}; }
  };

  template <class T>
  INLINE Operand<T> of(int expert) const {
    static_assert(MOE_MAX_PROJECTIONS == 3);
    auto projection = [&](int f) { return row<T>(expert, f < projections ? f : 0, 0); };
    return {projection(0), projection(1), projection(2), height, width};
  }

  // The same for a single projection.
  template <class T>
  INLINE IndexedRows<T> only(int expert) const {
    return {row<T>(expert, 0, 0), nullptr, width};
  }
};

// What a backward pass works out for each row. For a row with routing weight w and hidden units h, let g be its token's
// grad_y after the output's dropout, and p its preactivation:
//   grad_h = g down          grad_w = h . grad_h + bias . g       grad_p = w grad_h dh/dp
//   grad_x += grad_p up      grad_down += g^T (w h)               grad_up += grad_p^T x
template <class T>
struct RowGradients {
  IndexedRows<T> g, x;
  T *grad_p;    // [slots, projections, d_ff]. Null if only down's weights want a gradient.
  T *weighted;  // [slots, d_ff]: w h. Null unless down's weights want a gradient.
  T *grad_x;    // [slots, d_model]. Null unless x wants one.
  float *dots;  // [rows, terms]: they add up to h . grad_h.
  int terms;
  const int32_t *slot_of_route;  // -1 for a dropped route.
  // [rows], written with the first term of `dots`, so that the weights' gradients look rows up with no division. There
  // are no `slots` where they are packed.
  int32_t *tokens, *slots;

  RowGradients(Call &call, const moe_experts_backward_args &wanted, Slots layout, int dot_terms) : terms(dot_terms) {
    const moe_experts_args &args = wanted.forward;
    int64_t rows = args.routes.max_rows, count = layout.count(args.routes);
    grad_p = moe_wants_only_down(&wanted) ? nullptr : call.scratch<T>(count * args.projections * args.d_ff);
    weighted = wanted.grad_down.weight ? call.scratch<T>(count * args.d_ff) : nullptr;
    grad_x = wanted.grad_x ? call.scratch<T>(count * args.d_model) : nullptr;
    dots = call.scratch<float>(rows * terms);
    slot_of_route = args.routes.row_of_route;
    tokens = call.scratch<int32_t>(rows);
    slots = layout.height ? call.scratch<int32_t>(rows) : nullptr;
    g = {static_cast<const T *>(wanted.grad_y), tokens, int(args.d_model)};
    x = {static_cast<const T *>(args.x), tokens, int(args.d_model)};
  }

  INLINE void record(const moe_routes &routes, int row, int slot, int term, float dot) const {
    dots[int64_t{row} * terms + term] = dot;
    if (term != 0) return;
    tokens[row] = token_of_row(routes, row);
    if (slots) slots[row] = slot;
  }
};

// The gradient of one projection [height, width]: for each expert, over its rows, outputs^T inputs.
template <class T>
struct WeightGradient {
  moe_projection grad;  // float32
  int height, width;
  IndexedRows<T> outputs, inputs;
  int tiles;        // For each piece; 0 if the grouped GEMM is not to make this gradient.
  float *partials;  // [partial_count, height, width]

  PORTABLE int64_t size() const { return int64_t{height} * width; }
  INLINE float *of(int expert) const { return static_cast<float *>(grad.weight) + expert * grad.weight_stride; }
};

// A block of the grouped GEMM walks an expert's rows alone, so a busy expert's are cut into pieces of `span` (split-K).
// The first piece goes to the gradient, and each other to a partial. The partials are then added to it in order.
struct Pieces {
  int span = INT32_MAX, partial_count = 0;

  INLINE int count(int rows) const { return rows > span ? (rows - 1) / span + 1 : 1; }

  // Later pieces start at least a span apart, even those of different experts.
  INLINE int partial_of(int first_row) const { return first_row / span - 1; }
};

constexpr int kMaxProjections = 1 + MOE_MAX_PROJECTIONS;

template <class T>
struct WeightGradients {
  moe_routes routes;
  WeightGradient<T> of[kMaxProjections] = {};  // down's, and then the projections'. A missing projection wants nothing.
  bool accumulate;
  Pieces pieces;

  // That of a grouped linear layer, which has no routing weights and so takes the place of an up projection.
  explicit WeightGradients(const moe_grouped_linear_backward_args &wanted)
      : routes(wanted.forward.routes), accumulate(wanted.accumulate) {
    int inputs = wanted.forward.inputs, outputs = wanted.forward.outputs;
    IndexedRows<T> grad_out = {static_cast<const T *>(wanted.grad_out), nullptr, outputs};
    IndexedRows<T> in = {static_cast<const T *>(wanted.forward.in), nullptr, inputs};
    of[1] = WeightGradient<T>{wanted.grad_projection, outputs, inputs, grad_out, in, 0, nullptr};
  }

  WeightGradients(const moe_experts_backward_args &wanted, const RowGradients<T> &rows)
      : routes(wanted.forward.routes), accumulate(wanted.accumulate) {
    int d_model = wanted.forward.d_model, d_ff = wanted.forward.d_ff, projections = wanted.forward.projections;
    IndexedRows<T> weighted = {rows.weighted, rows.slots, d_ff}, grad_p = {rows.grad_p, rows.slots, projections * d_ff};
    of[0] = WeightGradient<T>{wanted.grad_down, d_model, d_ff, rows.g, weighted, 0, nullptr};
    for (int f = 0; f < projections && rows.grad_p; f++)
      of[1 + f] = WeightGradient<T>{wanted.grad_up[f], d_ff, d_model, grad_p.from_column(f * d_ff), rows.x, 0, nullptr};
  }
};
