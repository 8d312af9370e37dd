// Capture and replay. A captured stream's work goes to a list instead, with its arguments as they were. Whatever the
// real runtime refuses during a capture invalidates it here too, and so do events, which the back end has no use for
// there.
#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "internal.h"

struct CUgraph_st {
  std::vector<std::function<void()>> work;
  std::vector<const void *> pointers;           // Device and pinned memory that the work was given.
  std::map<const void *, size_t> shared_bytes;  // The most that each kernel is launched with.
  bool is_invalidated = false;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;  // A launch that is still queued keeps it.
};

namespace emu {
namespace {

cudaStream_t captured_stream;
CUgraph_st *unfinished;

}  // namespace

bool capture(cudaStream_t stream, std::function<void()> &work) {
  if (!unfinished || stream != captured_stream) return false;
  unfinished->work.push_back(std::move(work));
  return true;
}

void capture_pointer(const void *pointer) {
  if (unfinished) unfinished->pointers.push_back(pointer);
}

void capture_kernel(const void *kernel, size_t shared_bytes) {
  if (unfinished) unfinished->shared_bytes[kernel] = std::max(unfinished->shared_bytes[kernel], shared_bytes);
}

bool invalidates_capture(cudaStream_t stream) {
  if (!unfinished || (stream && stream != captured_stream)) return false;
  return unfinished->is_invalidated = true;
}

}  // namespace emu

using namespace emu;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (unfinished) fail("only one capture at a time is emulated");
  captured_stream = stream;
  unfinished = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  if (!unfinished || stream != captured_stream) return refuse(cudaErrorInvalidValue);
  std::unique_ptr<CUgraph_st> made(unfinished);
  unfinished = nullptr;
  *graph = made->is_invalidated ? nullptr : made.release();
  return refuse(*graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
  for (auto [kernel, bytes] : graph->shared_bytes)
    if (bytes > shared_limit(kernel)) return refuse(cudaErrorInvalidValue);
  if (cudaError_t error = try_to_make()) return error;
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const void *pointer : executable->graph->pointers)
    if (!is_device(pointer, 0) && !is_pinned(pointer)) fail("a graph uses memory that has been freed");
  launches++;
  return enqueue(stream, [graph = executable->graph] {
    for (const auto &work : graph->work) work();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
