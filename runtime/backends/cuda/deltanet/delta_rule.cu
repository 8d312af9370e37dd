// The two passes of the gated delta rule, as the steps that problem.cuh lists.
#include "deltanet/problem.cuh"

using namespace deltanet;

namespace {

constexpr int64_t kMaxRecurrentPositions = 16;

// An entry of rows x columns for each chunk of each head.
void *matrices(Call &call, const Problem &problem, int64_t rows, int64_t columns) {
  return call.scratch<char>(problem.entries() * rows * columns * moe_dtype_size(problem.dtype));
}

// Finds the states and the updates.
Problem solve(Call &call, const moe_delta_rule_args &args) {
  Problem problem = {};
  static_cast<moe_delta_rule_args &>(problem) = args;
  problem.chunks = ceil_div(args.positions, kTile);
  problem.value_ld = round_up(args.value_dim, kChunk<bf16>);
  problem.factors = call.scratch<Factors>(problem.entries() * kTile);
  problem.decays = call.scratch<float>(problem.entries());
  problem.inverses = matrices(call, problem, kTile, kTile);
  problem.scores = matrices(call, problem, kTile, kTile);
  problem.states = matrices(call, problem, args.key_dim, problem.value_ld);
  problem.updates = matrices(call, problem, kTile, problem.value_ld);
  prepare(call, problem);
  scan(call, problem);
  return problem;
}

}  // namespace

void delta_rule(Call &call, const moe_delta_rule_args &args) {
  if (args.positions <= kMaxRecurrentPositions) return run_recurrent(call, args);
  write_outputs(call, solve(call, args));
}

void delta_rule_backward(Call &call, const moe_delta_rule_backward_args &args) {
  const Problem problem = solve(call, args.forward);
  const int64_t keys = problem.batch * problem.positions * problem.key_heads * problem.key_dim;
  const Gradients grads = {args, matrices(call, problem, problem.key_dim, problem.value_ld),
                           matrices(call, problem, kTile, problem.value_ld), call.scratch<float>(keys),
                           call.scratch<float>(keys)};
  outputs_backward(call, problem, grads);
  scan_backward(call, problem, grads);
  write_gradients(call, problem, grads);
}
