// Streams and events. Work runs as late as it may: when the host waits for it, or when its queue is full. With
// CUDA_EMU_AS_GPU it runs as early as it may instead, as on a GPU that keeps up with the host.
#include <deque>
#include <map>
#include <vector>

#include "internal.h"

// A point in a stream, reached once `count` of its items have run.
struct CUevent_st {
  cudaStream_t stream = nullptr;
  size_t count = 0;
  int device = emu::current_device;

  bool is_reached() const;
};

struct CUstream_st {
  struct Item {
    std::function<void()> work;
    CUevent_st after;
    long number;  // In the order of issue, over all streams.
  };

  int device = emu::current_device;
  std::deque<Item> queue;
  size_t finished = 0;

  bool can_run() const { return !queue.empty() && queue.front().after.is_reached(); }
  CUevent_st end() { return {this, finished + queue.size()}; }
};

bool CUevent_st::is_reached() const { return !stream || stream->finished >= count; }

namespace emu {
namespace {

constexpr size_t kQueueDepth = 1024;

std::deque<CUstream_st> streams;
std::deque<CUevent_st> events;
std::map<cudaEvent_t, long> times;  // Of the events that keep one.
long items_issued;

bool is_current(cudaStream_t stream) { return stream && stream->device == current_device; }

// Runs one item. Forward order takes only what `goal` needs; reverse, the newest item that may run; random, any.
void step_towards(CUevent_st goal) {
  cudaStream_t next = goal.stream;
  while (!next->can_run()) next = next->queue.front().after.stream;
  if (order() != Order::kForward && streams.size() > 1) {
    std::vector<unsigned> rivals(streams.size());
    arrange(rivals.data(), rivals.size());
    for (unsigned i : rivals)
      if (streams[i].can_run() &&
          (order() == Order::kRandom || streams[i].queue.front().number > next->queue.front().number))
        next = &streams[i];
  }
  next->queue.front().work();
  next->queue.pop_front();
  next->finished++;
}

void run_until(CUevent_st goal) {
  if (goal.is_reached()) return;
  DeviceAccess access;
  while (!goal.is_reached()) step_towards(goal);
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  if (!is_current(stream)) return refuse(cudaErrorInvalidResourceHandle);
  if (lasting_error) return refuse(lasting_error);
  if (capture(stream, work)) return cudaSuccess;
  // A real driver holds the host back in the same way. The device stays busy, so it does not count as a wait.
  if (stream->queue.size() >= kQueueDepth) run_until({stream, stream->finished + kQueueDepth / 4});
  stream->queue.push_back({std::move(work), {}, items_issued++});
  if (acts_as_gpu) run_until(stream->end());
  return cudaSuccess;
}

}  // namespace emu

using namespace emu;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) fail("only cudaStreamNonBlocking streams are emulated");
  if (cudaError_t error = try_to_make()) return error;
  *stream = &streams.emplace_back();
  resources++;
  return cudaSuccess;
}

// A priority is only a hint, so every order of the streams stays possible.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->device = -1;
  resources--;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (invalidates_capture(stream)) return refuse(cudaErrorStreamCaptureUnsupported);
  cudaError_t error = enqueue(stream, [] {});
  if (!error && !stream->queue.empty()) stream->queue.back().after = *event;
  return error;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (!stream) return refuse(cudaErrorInvalidResourceHandle);
  if (invalidates_capture(stream)) return refuse(cudaErrorStreamCaptureUnsupported);
  CUevent_st end = stream->end();
  return cudaEventSynchronize(&end);
}

cudaError_t cudaDeviceSynchronize() {
  if (invalidates_capture(nullptr)) return refuse(cudaErrorStreamCaptureUnsupported);
  host_syncs++;
  for (CUstream_st &stream : streams)
    if (is_current(&stream)) run_until(stream.end());
  return refuse(lasting_error);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  if (cudaError_t error = try_to_make()) return error;
  *event = &events.emplace_back();
  if (!(flags & cudaEventDisableTiming)) times[*event] = 0;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (!is_current(stream) || event->device != stream->device) return refuse(cudaErrorInvalidResourceHandle);
  if (invalidates_capture(stream)) return refuse(cudaErrorStreamCaptureUnsupported);
  if (times.count(event)) enqueue(stream, [event] { times[event] = clock_ms; });
  *event = stream->end();
  return cudaSuccess;
}

// Each poll runs an item, so that a polling loop ends. Not being ready is no error to leave behind.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->is_reached()) return refuse(lasting_error);
  is_polling = true;
  run_until({event->stream, event->stream->finished + 1});
  is_polling = false;
  return cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  host_syncs++;
  run_until(*event);
  return refuse(lasting_error);
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  if (!times.count(start) || !times.count(end) || !start->stream || !end->stream)
    return refuse(cudaErrorInvalidResourceHandle);
  if (!start->is_reached() || !end->is_reached()) return cudaErrorNotReady;
  *ms = times[end] - times[start];
  return cudaSuccess;
}
