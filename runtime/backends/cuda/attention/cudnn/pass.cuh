// Attention by cuDNN.
#pragma once
#include "attention/cudnn/library.cuh"
#include "attention/problem.cuh"

// One pass of attention as cuDNN is asked for it.
class CudnnPass {
 public:
  explicit CudnnPass(const moe_attention_args &);
  CudnnPass(const moe_attention_backward_args &, bool is_deterministic);

  // Whether it is worth asking. That follows from the arguments alone, so a run repeats whatever came before it.
  bool is_suitable() const { return is_suitable_; }

  // Returns null if it has queued the pass or the call has failed, and otherwise why cuDNN has declined.
  const char *run(Call &) const;

 private:
  void add(int tensor, const moe_heads &, int64_t heads, int64_t positions, int64_t dim);
  void bound_workspace();

  moe_attention_backward_args args_ = {};
  moe_cudnn_spec spec_ = {};  // Its batch divides the arguments', which then takes several runs.
  void *tensors_[MOE_CUDNN_LOGSUMEXP] = {};
  bool is_suitable_;
};

// The self-checks of the two fast paths.
void check_cudnn_attention(Call &);
void check_cudnn_attention_backward(Call &);
