// What a second stream needs: an order between the two, and host memory that its kernels can reach.
#include "kernels.cuh"

// A wait is for the event as it was last recorded, so one event serves them all.
moe_result wait_for(moe_stream *stream, moe_stream *other) {
  Call call(stream);
  Device &waiter = call.device();
  if (!waiter.awaited) call.check(cudaEventCreateWithFlags(&waiter.awaited, cudaEventDisableTiming));
  if (!call.result() && call.check(cudaEventRecord(waiter.awaited, static_cast<Device *>(other->state)->stream)))
    call.check(cudaStreamWaitEvent(waiter.stream, waiter.awaited));
  return call.result();
}

moe_result pin(moe_stream *stream, void *host, size_t bytes, void **address) {
  Call call(stream);
  if (call.check(cudaHostRegister(host, bytes, cudaHostRegisterMapped)) &&
      !call.check(cudaHostGetDevicePointer(address, host, 0)))
    call.check(cudaHostUnregister(host));
  return call.result();
}

void unpin(moe_stream *stream, void *host) {
  Call call(stream);
  call.check(cudaHostUnregister(host));
}
