// cuDNN against our own kernel, on sizes that fill no tile.
#include "runtime/self_check.cuh"

#include "attention/cudnn/pass.cuh"

namespace {

struct Case {
  int64_t batch, heads, kv_heads, queries, keys, head_dim, window;
  bool causal, has_sinks;
  bool is_deterministic;  // For the backward pass.
};

constexpr Case kCases[] = {
    {2, 2, 1, 35, 35, 128, 0, true, false, true},
    {1, 1, 1, 150, 150, 64, 0, true, false, true},
    {1, 4, 2, 65, 131, 64, 19, true, true, false},
    {2, 1, 1, 17, 17, 24, 0, false, false, false},
};

constexpr float kTolerance = 0.02f, kLogsumexpTolerance = 0.002f;

// A case's arguments. Every array starts with values of its own, so a result that is left unwritten is noticed.
class Arrays {
 public:
  Arrays(Call &call, const Case &problem) : call_(call), case_(problem) {}

  int64_t rows() const { return case_.batch * case_.heads * case_.queries; }
  int64_t key_rows() const { return case_.batch * case_.kv_heads * case_.keys; }

  moe_heads like_q() { return heads(case_.heads, case_.queries); }
  moe_heads like_k() { return heads(case_.kv_heads, case_.keys); }
  float *floats(int64_t count) { return test_values<float>(call_, count, seed_++, 3); }

  moe_attention_args inputs() {
    moe_attention_args args = {};
    args.batch = case_.batch, args.heads = case_.heads, args.kv_heads = case_.kv_heads;
    args.queries = case_.queries, args.keys = case_.keys, args.head_dim = args.value_dim = case_.head_dim;
    args.dtype = MOE_BFLOAT16, args.scale = 0.3f, args.causal = case_.causal, args.window = case_.window;
    args.q = like_q(), args.k = like_k(), args.v = like_k();
    args.sinks = case_.has_sinks ? floats(case_.heads) : nullptr;
    return args;
  }

  moe_attention_args with_outputs(moe_attention_args args) {
    args.out = like_q(), args.logsumexp = floats(rows());
    return args;
  }

  moe_attention_backward_args with_gradients(const moe_attention_args &forward, moe_heads grad_out) {
    return {forward, grad_out, like_q(), like_k(), like_k(), floats(rows())};
  }

  void compare(const char *what, moe_heads got, moe_heads want, int64_t row_count) {
    expect_close(call_, what, static_cast<const bf16 *>(got.data), static_cast<const bf16 *>(want.data),
                 row_count * case_.head_dim, kTolerance);
  }

 private:
  // Stored as [batch, positions, heads, head_dim], as a model's are.
  moe_heads heads(int64_t count, int64_t positions) {
    int64_t row = count * case_.head_dim;
    return {test_values<bf16>(call_, case_.batch * positions * row, seed_++), positions * row, case_.head_dim, row};
  }

  Call &call_;
  Case case_;
  uint32_t seed_ = 1;
};

// check(case, arrays) returns cuDNN's refusal, if any. It may decline some cases, as it will then decline their like.
template <class Check>
void check_cases(Call &call, Check check) {
  bool has_run = false;
  const char *refusal = nullptr;
  for (const Case &problem : kCases) {
    Arrays arrays(call, problem);
    refusal = check(problem, arrays);
    has_run |= !refusal;
  }
  if (!has_run) call.fail("cuDNN has declined every problem: %s", refusal);
}

}  // namespace

void check_cudnn_attention(Call &call) {
  check_cases(call, [&](const Case &, Arrays &arrays) -> const char * {
    moe_attention_args want = arrays.with_outputs(arrays.inputs()), got = arrays.with_outputs(want);
    if (const char *refusal = CudnnPass(got).run(call)) return refusal;
    portable_attention(call, want);
    arrays.compare("the output", got.out, want.out, arrays.rows());
    expect_close(call, "the logsumexp", got.logsumexp, want.logsumexp, arrays.rows(), kLogsumexpTolerance);
    return nullptr;
  });
}

void check_cudnn_attention_backward(Call &call) {
  check_cases(call, [&](const Case &problem, Arrays &arrays) -> const char * {
    moe_attention_args forward = arrays.with_outputs(arrays.inputs());
    moe_heads grad_out = arrays.like_q();
    moe_attention_backward_args want = arrays.with_gradients(forward, grad_out);
    moe_attention_backward_args got = arrays.with_gradients(forward, grad_out);
    portable_attention(call, forward);
    if (const char *refusal = CudnnPass(got, problem.is_deterministic).run(call)) return refusal;
    portable_attention_backward(call, want);
    arrays.compare("q's gradient", got.grad_q, want.grad_q, arrays.rows());
    arrays.compare("k's gradient", got.grad_k, want.grad_k, arrays.key_rows());
    arrays.compare("v's gradient", got.grad_v, want.grad_v, arrays.key_rows());
    expect_close(call, "the deltas", got.deltas, want.deltas, arrays.rows(), kTolerance);
    return nullptr;
  });
}
