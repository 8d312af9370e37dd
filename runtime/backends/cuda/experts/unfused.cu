// The kernels around a library's matmuls, each with a warp for each slot.
#include "experts/unfused.cuh"

#include "common/team.cuh"
#include "experts/epilogues.cuh"

namespace {

template <class T>
using AlignedEpilogues = Epilogues<T, true, false>;

Grid warp_for_each_slot(const moe_routes &routes, Slots slots) { return one_thread_each(slots.count(routes) * kWarp); }

// A warp's slot.
struct Slot {
  int64_t number;
  int expert = 0, row = -1;  // The row is -1 if the slot is empty.
  bool is_read;              // Whether the library reads it. Packed slots past the last row are left alone.

  INLINE Slot(const moe_routes &routes, Slots slots) : number(global_thread() / kWarp) {
    is_read = number < (slots.height ? slots.count(routes) : routes.offsets[routes.experts]);
    if (!is_read) return;
    expert = slots.height ? slots.expert_of_batch(routes, number / slots.height) : expert_of_row(routes, number);
    row = number - slots.padding(routes, expert);
    if (row >= routes.offsets[expert + 1]) row = -1;
  }

  // Fills this slot's line of a matrix with make(coordinate), or with zeros if the slot is empty.
  template <class T, class Make>
  INLINE void write(T *matrix, int width, Make make) const {
    for (int column = lane_index() * kChunk<T>; is_read && column < width; column += kWarp * kChunk<T>)
      store_pack(matrix + number * width + column, kChunk<T>,
                 row < 0 ? Chunk<T>{} : make(Coordinate{expert, row, column}));
  }

  template <class T>
  INLINE Chunk<T> read(const T *matrix, int64_t width, int64_t column) const {
    return load_chunk(matrix + number * width + column, kChunk<T>);
  }
};

// What the first launch of a pass gathers. Any of the three results may be null.
template <class T>
struct Gathered {
  T *x, *g;  // [slots, d_model]
  int32_t *slot_of_route;
  const void *grad_y;
};

template <class T>
__global__ void gather_kernel(const __grid_constant__ AlignedEpilogues<T> epilogues, Slots slots, Gathered<T> out) {
  const moe_experts_args &args = epilogues.args;
  const moe_routes &routes = args.routes;
  Slot slot(routes, slots);
  if (out.slot_of_route) {
    for (int64_t route = global_thread(); route < routes.routes; route += int64_t{gridDim.x} * kThreads)
      if (routes.row_of_route[route] < 0) out.slot_of_route[route] = -1;
    if (lane_index() == 0 && slot.row >= 0) out.slot_of_route[routes.route_of_row[slot.row]] = slot.number;
  }
  const T *token = static_cast<const T *>(args.x) + (slot.row < 0 ? 0 : token_of_row(routes, slot.row) * args.d_model);
  if (out.x) slot.write(out.x, args.d_model, [&](Coordinate at) { return load_chunk(token + at.column, kChunk<T>); });
  if (out.g) slot.write(out.g, args.d_model, [&](Coordinate at) { return epilogues.output_gradient(out.grad_y, at); });
}

// hidden [slots, d_ff] from products [slots, projections, d_ff].
template <class T>
__global__ void activate_kernel(const __grid_constant__ AlignedEpilogues<T> epilogues, Slots slots, const T *products,
                                T *hidden) {
  const moe_experts_args &args = epilogues.args;
  Slot slot(args.routes, slots);
  slot.write(hidden, args.d_ff, [&](Coordinate at) {
    return epilogues.hidden(
        at, [&](int f) { return slot.read(products, args.projections * args.d_ff, f * args.d_ff + at.column); });
  });
}

// The bias and the dropout of out [slots, d_model], in place.
template <class T>
__global__ void output_kernel(const __grid_constant__ AlignedEpilogues<T> epilogues, Slots slots, T *out) {
  int d_model = epilogues.args.d_model;
  Slot slot(epilogues.args.routes, slots);
  slot.write(out, d_model, [&](Coordinate at) { return epilogues.output(at, slot.read(out, d_model, at.column)); });
}

template <class T>
__global__ void differentiate_kernel(const __grid_constant__ AlignedEpilogues<T> epilogues, Slots slots,
                                     const T *grad_h, RowGradients<T> out) {
  const moe_experts_args &args = epilogues.args;
  Slot slot(args.routes, slots);
  if (slot.row < 0) {
    auto never = [](Coordinate) { return Chunk<T>{}; };
    if (out.grad_p) slot.write(out.grad_p, args.projections * args.d_ff, never);
    if (out.weighted) slot.write(out.weighted, args.d_ff, never);
    return;
  }
  float dot = 0;
  for (int unit = lane_index() * kChunk<T>; unit < args.d_ff; unit += kWarp * kChunk<T>) {
    Coordinate at = {slot.expert, slot.row, unit};
    auto saved = epilogues.load_saved(at);
    if (grad_h)
      dot += epilogues.differentiate(at, saved, slot.read(grad_h, args.d_ff, unit), out, slot.number);
    else
      epilogues.template differentiate<true>(at, saved, Chunk<T>{}, out, slot.number);
  }
  dot = sum_lanes(dot);
  if (lane_index() == 0) out.record(args.routes, slot.row, slot.number, 0, dot);
}

// Packed slots are the plan's rows, and need no table.
int32_t *new_slot_table(Call &call, const moe_routes &routes, Slots slots) {
  return slots.height ? call.scratch<int32_t>(routes.routes) : nullptr;
}

template <class T>
void forward(Call &call, const moe_experts_args &args, Slots slots, MultiplyByLibrary multiply) {
  const moe_routes &routes = args.routes;
  int64_t count = slots.count(routes);
  StackedWeights up = StackedWeights::up(args);
  AlignedEpilogues<T> epilogues = {args};
  T *x = call.scratch<T>(count * args.d_model), *out = x;  // The input is spent by then.
  T *hidden = call.scratch<T>(count * args.d_ff), *products;
  if (args.preactivation && !slots.height && !up.has(&moe_projection::bias)) {
    products = static_cast<T *>(args.preactivation);
    epilogues.args.preactivation = nullptr;  // The matmul saves it.
  } else {
    products = call.scratch<T>(count * up.outputs());
  }
  int32_t *slot_of_route = new_slot_table(call, routes, slots);

  Grid grid = warp_for_each_slot(routes, slots);
  call.launch(gather_kernel<T>, grid, epilogues, slots, Gathered<T>{x, nullptr, slot_of_route, nullptr});
  multiply(call, {args, slots, Matmul::kForward, {up, x, products}});
  call.launch(activate_kernel<T>, grid, epilogues, slots, products, hidden);
  multiply(call, {args, slots, Matmul::kForward, {StackedWeights::down(args), hidden, out}});
  if (args.down.bias || args.output_dropout.key) call.launch(output_kernel<T>, grid, epilogues, slots, out);
  sum_outputs(call, args, out, slot_of_route ? slot_of_route : routes.row_of_route);
}

template <class T>
void backward(Call &call, const moe_experts_backward_args &wanted, Slots slots, MultiplyByLibrary multiply,
              bool all_forms) {
  const moe_experts_args &args = wanted.forward;
  int64_t count = slots.count(args.routes);
  AlignedEpilogues<T> epilogues = {args};
  RowGradients<T> rows(call, wanted, slots, 1);
  T *g = call.scratch<T>(count * args.d_model), *grad_h = rows.grad_p ? call.scratch<T>(count * args.d_ff) : nullptr;
  rows.g = {g, rows.slots, rows.g.width};
  StackedWeights grad_up(wanted.grad_up, args.projections, args.d_ff, args.d_model);
  StackedWeights grad_down(&wanted.grad_down, 1, args.d_model, args.d_ff);
  bool multiplies_x = all_forms && grad_up.has(&moe_projection::weight);
  T *x = multiplies_x ? call.scratch<T>(count * args.d_model) : nullptr;
  int32_t *slot_of_route = new_slot_table(call, args.routes, slots);
  if (slot_of_route) rows.slot_of_route = slot_of_route;

  Grid grid = warp_for_each_slot(args.routes, slots);
  call.launch(gather_kernel<T>, grid, epilogues, slots, Gathered<T>{x, g, slot_of_route, wanted.grad_y});
  if (grad_h) multiply(call, {args, slots, Matmul::kInputGradient, {StackedWeights::down(args), grad_h, g}});
  call.launch(differentiate_kernel<T>, grid, epilogues, slots, grad_h, rows);
  if (rows.grad_x)
    multiply(call, {args, slots, Matmul::kInputGradient, {StackedWeights::up(args), rows.grad_x, rows.grad_p}});

  WeightGradients<T> weights(wanted, rows);
  if (!all_forms) {
    multiply_weight_gradients_portable(call, weights);
  } else {
    Matmul::Operands down = {grad_down, rows.weighted, g}, up = {grad_up, x, rows.grad_p};
    multiply(call, Matmul(args, slots, Matmul::kWeightGradient, down, wanted.accumulate));
    multiply(call, Matmul(args, slots, Matmul::kWeightGradient, up, wanted.accumulate));
  }
  sum_gradients(call, wanted, rows, weights);
}

}  // namespace

void forward_unfused(Call &call, const moe_experts_args &args, Slots slots, MultiplyByLibrary multiply) {
  FOR_FLOAT_TYPE(args.dtype, forward)(call, args, slots, multiply);
}

void backward_unfused(Call &call, const moe_experts_backward_args &args, Slots slots, MultiplyByLibrary multiply,
                      bool all_forms) {
  FOR_FLOAT_TYPE(args.forward.dtype, backward)(call, args, slots, multiply, all_forms);
}
