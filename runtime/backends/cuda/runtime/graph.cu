// CUDA graphs.
#include <string.h>

#include <memory>
#include <vector>

#include "kernels.cuh"

struct CapturedGraph {
  cudaGraphExec_t executable = nullptr;
  std::vector<void *> uploads;  // Pinned copies of what it uploads.
  CapturedGraph *next_discarded = nullptr;
};

namespace {

// Freeing pinned memory waits for the device, so it is put off until a wait does no harm.
void free_discarded(Call &call) {
  Device &device = call.device();
  while (CapturedGraph *captured = device.discarded) {
    device.discarded = captured->next_discarded;
    if (captured->executable) call.check(cudaGraphExecDestroy(captured->executable));
    for (void *bytes : captured->uploads) call.check(cudaFreeHost(bytes));
    delete captured;
  }
}

}  // namespace

// The relaxed mode lets the pool grow meanwhile. The wait is for borrowed memory, which may go back to its lender
// during the capture, when no wait is possible.
moe_result begin_capture(moe_stream *stream) {
  Call call(stream);
  Device &device = call.device();
  if (call.check(cudaStreamSynchronize(device.stream))) free_discarded(call);
  return call.guard([&] {
    auto captured = std::make_unique<CapturedGraph>();
    if (!call.result() && call.check(cudaStreamBeginCapture(device.stream, cudaStreamCaptureModeRelaxed)))
      device.capturing = captured.release();
  });
}

moe_result end_capture(moe_stream *stream, void **made) {
  Call call(stream);
  CapturedGraph *captured = call.device().capturing;
  call.device().capturing = nullptr;
  *made = captured;
  cudaGraph_t graph = nullptr;
  if (call.check(cudaStreamEndCapture(call.device().stream, &graph)))
    call.check(cudaGraphInstantiate(&captured->executable, graph, 0));
  if (graph) call.check(cudaGraphDestroy(graph));
  return call.result();
}

moe_result replay(moe_stream *stream, void *captured) {
  Call call(stream);
  call.check(cudaGraphLaunch(static_cast<CapturedGraph *>(captured)->executable, call.device().stream));
  return call.result();
}

void discard(moe_stream *stream, void *captured) {
  Device &device = *static_cast<Device *>(stream->state);
  static_cast<CapturedGraph *>(captured)->next_discarded = device.discarded;
  device.discarded = static_cast<CapturedGraph *>(captured);
}

void upload_on_each_replay(Call &call, void *to, const void *host, size_t bytes) {
  void *kept = nullptr;
  std::vector<void *> &uploads = call.device().capturing->uploads;
  uploads.reserve(uploads.size() + 1);  // So that nothing throws while `kept` has no owner.
  if (call.result() || bytes == 0 || !call.check(cudaMallocHost(&kept, bytes))) return;
  uploads.push_back(memcpy(kept, host, bytes));
  call.check(cudaMemcpyAsync(to, kept, bytes, cudaMemcpyHostToDevice, call.device().stream));
}
