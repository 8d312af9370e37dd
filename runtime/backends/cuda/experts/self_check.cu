// The problem on which a fast path of the experts must agree with the portable kernels.
#include "runtime/self_check.cuh"

#include "experts/passes.cuh"

namespace {

// Idle experts, one with a single row, and one with more than a tile. Neither width fills its last tile or stage, and
// d_model goes round the ring of stages.
constexpr int kRowsOfExpert[] = {0, 131, 1, 0, 6}, kExperts = 5, kRows = 138;
constexpr int kDModel = 264, kDff = 72, kMatrix = kDModel * kDff;

// A route for each token, in an order that the rows do not share.
moe_routes make_routes(Call &call) {
  std::vector<int32_t> offsets = {0}, route_of_row(kRows), row_of_route(kRows);
  for (int rows : kRowsOfExpert) offsets.push_back(offsets.back() + rows);
  for (int row = 0; row < kRows; row++) row_of_route[route_of_row[row] = row * 25 % kRows] = row;
  moe_routes routes = {};
  routes.tokens = routes.routes = routes.max_rows = routes.capacity = kRows;
  routes.experts = kExperts, routes.top_k = 1;
  routes.offsets = to_device(call, offsets);
  routes.route_of_row = to_device(call, route_of_row);
  routes.row_of_route = to_device(call, row_of_route);
  routes.weights = test_values<float>(call, kRows, 1);
  return routes;
}

template <class T>
moe_projection make_matrices(Call &call, uint32_t seed) {
  return {test_values<T>(call, kExperts * kMatrix, seed, 0.125f), nullptr, kMatrix, 0, 0, 0};
}

// SwiGLU experts. The results start as other values than they should end with.
moe_experts_backward_args make_problem(Call &call) {
  moe_experts_backward_args problem = {};
  moe_experts_args &args = problem.forward;
  args.routes = make_routes(call);
  args.d_model = kDModel, args.d_ff = kDff;
  args.dtype = MOE_BFLOAT16, args.activation = MOE_SILU, args.projections = 2;
  args.weight_format = {MOE_UNQUANTIZED, MOE_BFLOAT16};
  args.up[0] = make_matrices<bf16>(call, 2);
  args.up[1] = make_matrices<bf16>(call, 3);
  args.down = make_matrices<bf16>(call, 4);
  args.x = test_values<bf16>(call, kRows * kDModel, 5);
  args.y = test_values<bf16>(call, kRows * kDModel, 6);
  args.preactivation = test_values<bf16>(call, kRows * 2 * kDff, 7);
  problem.grad_y = test_values<bf16>(call, kRows * kDModel, 8);
  problem.grad_x = test_values<bf16>(call, kRows * kDModel, 9);
  problem.grad_weights = test_values<float>(call, kRows, 10);
  for (moe_projection *grad : {&problem.grad_up[0], &problem.grad_up[1], &problem.grad_down})
    *grad = make_matrices<float>(call, 11);
  return problem;
}

// While one of these exists the device seems so small that a persistent block takes several tiles.
class SmallDevice {
 public:
  explicit SmallDevice(Device &device) : count_(device.multiprocessors), real_(count_) { count_ = lesser(real_, 2); }
  ~SmallDevice() { count_ = real_; }

 private:
  int &count_;
  int real_;
};

}  // namespace

// The weights' gradients are made afresh, and then added to.
void check_against_portable(Call &call, void (*forward)(Call &, const moe_experts_args &),
                            void (*backward)(Call &, const moe_experts_backward_args &)) {
  constexpr float kTolerance = 0.02f;  // The ways round to bfloat16 at different points.
  moe_experts_backward_args got = make_problem(call), want = make_problem(call);
  if (call.result()) return;
  SmallDevice small(call.device());
  forward_portable(call, want.forward);
  forward(call, got.forward);
  for (bool accumulate : {false, true}) {
    want.accumulate = got.accumulate = accumulate;
    backward_portable(call, want);
    backward(call, got);
  }

  auto compare = [&](const char *what, auto element, const void *actual, const void *expected, int64_t count) {
    using T = decltype(element);
    expect_close(call, what, static_cast<const T *>(actual), static_cast<const T *>(expected), count, kTolerance);
  };
  compare("the output", bf16{}, got.forward.y, want.forward.y, kRows * kDModel);
  compare("the input's gradient", bf16{}, got.grad_x, want.grad_x, kRows * kDModel);
  compare("the routing weights' gradient", 0.f, got.grad_weights, want.grad_weights, kRows);
  // Expert by expert, or a busy one's large gradient would hide a quiet one's.
  auto compare_matrices = [&](const char *what, const moe_projection &actual, const moe_projection &expected) {
    for (int at = 0; at < kExperts * kMatrix; at += kMatrix)
      compare(what, 0.f, static_cast<float *>(actual.weight) + at, static_cast<float *>(expected.weight) + at, kMatrix);
  };
  compare_matrices("w_gate's gradient", got.grad_up[0], want.grad_up[0]);
  compare_matrices("w_up's gradient", got.grad_up[1], want.grad_up[1]);
  compare_matrices("w_down's gradient", got.grad_down, want.grad_down);
}
