// Chooses who computes attention: cuDNN where it can, and otherwise our own kernels. Both keep the same logsumexp, so
// each pass chooses for itself.
#include "attention/cudnn/pass.cuh"
#include "attention/problem.cuh"
#include "runtime/fast_path.cuh"

namespace {

FastPath cudnn_forward("cudnn_attention", cudnn_obstacle, check_cudnn_attention);
FastPath cudnn_backward("cudnn_attention_backward", cudnn_obstacle, check_cudnn_attention_backward);

bool try_cudnn(Call &call, FastPath &path, const CudnnPass &pass) {
  if (!pass.is_suitable() || !path.is_usable(call)) return false;
  const char *refusal = pass.run(call);
  if (!refusal) path.count(call);
  return !refusal;
}

}  // namespace

void attention(Call &call, const moe_attention_args &args) {
  if (!try_cudnn(call, cudnn_forward, CudnnPass(args))) portable_attention(call, args);
}

void attention_backward(Call &call, const moe_attention_backward_args &args) {
  CudnnPass pass(args, !call.settings().allow_nondeterministic);
  if (!try_cudnn(call, cudnn_backward, pass)) portable_attention_backward(call, args);
}
