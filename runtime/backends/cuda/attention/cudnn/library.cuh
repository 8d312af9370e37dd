// cuDNN as the back end sees it: a plug-in that may be missing, and a cache of its graphs.
#pragma once
#include <string>

#include "attention/cudnn/plugin.h"
#include "runtime/call.cuh"

// A FastPath's obstacle. The first call for a suitable GPU loads the plug-in.
const char *cudnn_obstacle(Call &);

struct CudnnGraph {
  moe_cudnn_spec spec;
  void *built = nullptr;  // Null if cuDNN has declined the spec, and then `refusal` says why.
  std::string refusal;
  int64_t workspace_bytes = 0;
  bool is_captured = false;
};

// The graph for a spec, which is valid until the next is asked for. Null after a failure, and where it would have to be
// built during a capture. There must be no obstacle.
const CudnnGraph *find_cudnn_graph(Call &, const moe_cudnn_spec &);

void execute_cudnn_graph(Call &, const CudnnGraph &, void *const tensors[MOE_CUDNN_TENSORS], void *workspace);
