// Mistakes in calls of the CUDA runtime.
#include "common/ptx.cuh"
#include "harness.cuh"

namespace {

struct Wrapped {
  int shift;
  float *x;
};

template <int kBytes>
struct Bytes {
  char at[kBytes];
};

Floats host_array;

__global__ void __launch_bounds__(kCount) bounded() {}
__global__ void add_one_wrapped(Wrapped in) { in.x[threadIdx.x + in.shift] += 1; }
__global__ void fill_shared_array() { shared_memory<Floats>()[threadIdx.x] = 1; }

// With the padding between them, these take 8 + kBytes.
template <int kBytes>
__global__ void take_parameters(char, int, Bytes<kBytes>) {}

// One stream copies `ones`. Another then reads the copy or overwrites `ones`, and should wait for the first.
void share_between_streams(bool overwrite) {
  cudaStream_t first = new_stream(), second = new_stream();
  cudaEvent_t copied;
  float *middle = unwritten(), *last = unwritten();
  ok(cudaEventCreateWithFlags(&copied, cudaEventDisableTiming));
  launch({1, kCount, 0, first}, copy, middle, ones);
  ok(cudaEventRecord(copied, first));
  if (!bug) ok(cudaStreamWaitEvent(second, copied));
  if (overwrite)
    launch({1, kCount, 0, second}, add_one, ones, 0);
  else
    launch({1, kCount, 0, second}, copy, last, middle);
  ok(overwrite ? cudaDeviceSynchronize() : cudaStreamSynchronize(second));
  expect_all(overwrite ? middle : last, 1);
}

void read_pinned() {
  void *host;
  ok(cudaMallocHost(&host, sizeof(Floats)));
  ok(cudaMemcpyAsync(host, ones, sizeof(Floats), cudaMemcpyDeviceToHost, stream));
  if (!bug) ok(cudaStreamSynchronize(stream));
  expect(*static_cast<float *>(host) == 1);
}

void allow_shared(int bytes) {
  ok(cudaFuncSetAttribute(reinterpret_cast<const void *>(nothing), cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

void use_large_shared() {
  if (!bug) allow_shared(49 << 10);
  launch({1, kCount, 49 << 10, stream}, nothing);
}

void hide_a_wait() {
  float pageable = 1;
  long before = cuda_emu_host_syncs();
  ok(cudaMemcpyAsync(ones, &pageable, bug ? sizeof pageable : 0, cudaMemcpyHostToDevice, stream));
  expect(cuda_emu_host_syncs() == before, "the host waited");
}

void use_other_device() {
  ok(cudaSetDevice(bug));
  float *block = unwritten();
  ok(cudaSetDevice(0));
  run(copy, block, ones);
}

void record_on_other_device() {
  cudaEvent_t event;
  ok(cudaSetDevice(bug));
  ok(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  ok(cudaSetDevice(0));
  ok(cudaEventRecord(event, stream));
}

void pin(int first, int count) {
  ok(cudaHostRegister(host_array + first, count * sizeof(float), cudaHostRegisterMapped));
}

void unpin_early() {
  pin(0, kCount);
  launch({1, kCount, 0, stream}, add_one, host_array, 0);
  if (!bug) ok(cudaStreamSynchronize(stream));
  ok(cudaHostUnregister(host_array));
  ok(cudaStreamSynchronize(stream));
}

// Taking the error does not help.
void go_on_after_crash() {
  if (bug) cuda_emu_crash();
  launch({1, kCount, 0, stream}, nothing);
  cudaStreamSynchronize(stream);
  cudaGetLastError();
  unwritten();
}

// Captures one addition to `ones`, and whatever `meanwhile` does.
template <class Meanwhile>
cudaGraphExec_t capture_addition(Meanwhile meanwhile) {
  static cudaGraphExec_t executable;
  cudaGraph_t graph;
  ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  launch({1, kCount, 0, stream}, add_one, ones, 0);
  meanwhile();
  ok(cudaStreamEndCapture(stream, &graph));
  ok(cudaGraphInstantiate(&executable, graph));
  ok(cudaGraphDestroy(graph));
  return executable;
}

// A capture does nothing, so two additions take two launches.
void replay(int launches, void *freed) {
  cudaGraphExec_t executable = capture_addition([] {});
  ok(cudaFree(freed));
  for (int i = 0; i < launches; i++) ok(cudaGraphLaunch(executable, stream));
  expect_all(ones, 3);
}

void lower_shared_in_capture() {
  capture_addition([] {
    allow_shared(60 << 10);
    launch({1, kCount, 60 << 10, stream}, nothing);
    allow_shared((60 << 10) - bug);
  });
}

const Injected injected = {
    {"host-reads-device", [] { bug ? expect(*ones == 1) : expect_all(ones, 1); }},
    {"host-pointer-argument", [] { run(add_one, bug ? host_array : ones, 0); }},
    {"host-pointer-in-struct",
     [] {
       run(add_one_wrapped, Wrapped{0, bug ? host_array : ones});
     }},
    {"use-after-free", [] { ok(cudaFree(bug ? ones : nullptr)), run(add_one, ones, 0); }},
    {"memory-of-another-device", use_other_device},
    {"stream-of-another-device", [] { ok(cudaSetDevice(bug)), run(nothing); }},
    {"no-event-before-read", [] { share_between_streams(false); }},
    {"no-event-before-overwrite", [] { share_between_streams(true); }},
    {"pinned-read-before-wait", read_pinned},
    {"hidden-host-wait", hide_a_wait},
    {"too-many-threads",
     [] {
       launch({1, 1024u + bug, 0, stream}, nothing);
     }},
    {"beyond-launch-bounds",
     [] {
       launch({1, kCount + unsigned{bug}, 0, stream}, bounded);
     }},
    {"empty-grid",
     [] {
       launch({!bug, kCount, 0, stream}, nothing);
     }},
    {"grid-too-tall",
     [] {
       launch({dim3(1, 65535 + bug), 1, 0, stream}, nothing);
     }},
    {"shared-without-opt-in", use_large_shared},
    {"too-little-shared",
     [] {
       launch({1, kCount, sizeof(Floats) - bug, stream}, fill_shared_array);
       ok(cudaDeviceSynchronize());
     }},
    {"wait-in-capture",
     [] {
       capture_addition([] {
         if (bug) cudaStreamSynchronize(stream);
       });
     }},
    {"free-in-capture", [] { capture_addition([] { cudaFree(bug ? unwritten() : nullptr); }); }},
    {"capture-taken-for-a-run", [] { replay(bug ? 1 : 2, nullptr); }},
    {"graph-after-free", [] { replay(2, bug ? ones : unwritten()); }},
    {"shared-lowered-in-capture", lower_shared_in_capture},
    {"too-many-parameter-bytes",
     [] { bug ? run(take_parameters<4089>, 0, 0, Bytes<4089>{}) : run(take_parameters<4088>, 0, 0, Bytes<4088>{}); }},
    {"event-of-another-device", record_on_other_device},
    {"pinning-nothing", [] { pin(0, !bug); }},
    {"pinning-twice", [] { pin(8, 8), pin(0, 8 + bug); }},
    {"unpinning-a-part", [] { pin(0, 8), ok(cudaHostUnregister(host_array + bug)); }},
    {"unpinning-in-use", unpin_early},
    {"going-on-after-a-crash", go_on_after_crash},
};

}  // namespace
