// Uploads that do not wait: the bytes go into a pinned buffer, and the device fetches them in its own time.
#include <string.h>

#include "kernels.cuh"

namespace {

// Puts a new buffer into the ring at `place`, or leaves all as it was.
cudaError_t grow(Staging &staging, int place) {
  void *bytes = nullptr;
  cudaEvent_t drained = nullptr;
  if (cudaError_t error = cudaMallocHost(&bytes, Staging::kBufferBytes)) return error;
  if (cudaError_t error = cudaEventCreateWithFlags(&drained, cudaEventDisableTiming)) {
    cudaFreeHost(bytes);
    return error;
  }
  for (int i = staging.count++; i > place; i--) staging.ring[i] = staging.ring[i - 1];
  staging.ring[place] = {static_cast<char *>(bytes), drained};
  return cudaSuccess;
}

// Moves on to the oldest buffer if the device has drained it, or else to a new one. Only a ring that cannot grow waits.
void advance(Call &call) {
  Staging &staging = call.device().staging;
  int next = 0;
  if (staging.count == 0) {
    call.check(grow(staging, next));
  } else {
    call.check(cudaEventRecord(staging.ring[staging.current].drained, call.device().stream));
    next = (staging.current + 1) % staging.count;
    cudaError_t state = cudaEventQuery(staging.ring[next].drained);
    if (state != cudaErrorNotReady) {
      call.check(state);
    } else if (staging.count == Staging::kMaxBuffers || grow(staging, next) != cudaSuccess) {
      cudaGetLastError();
      call.check(cudaEventSynchronize(staging.ring[next].drained));
    }
  }
  if (call.result()) return;
  staging.current = next;
  staging.room = Staging::kBufferBytes;
}

}  // namespace

void upload(Call &call, void *to, const void *host, size_t bytes) {
  constexpr int64_t kAlignment = 64;
  if (call.device().capturing) return upload_on_each_replay(call, to, host, bytes);
  Staging &staging = call.device().staging;
  for (size_t done = 0; done < bytes;) {
    if (staging.room == 0 && !call.result()) advance(call);
    if (call.result()) return;
    int64_t piece = lesser(staging.room, bytes - done);
    char *staged = staging.ring[staging.current].bytes + Staging::kBufferBytes - staging.room;
    memcpy(staged, static_cast<const char *>(host) + done, piece);
    call.check(
        cudaMemcpyAsync(static_cast<char *>(to) + done, staged, piece, cudaMemcpyHostToDevice, call.device().stream));
    staging.room -= round_up(piece, kAlignment);
    done += piece;
  }
}
