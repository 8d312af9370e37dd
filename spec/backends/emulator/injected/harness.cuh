// What the injected bugs share. Each case makes its mistake if `bug` is set, and is otherwise its own correct twin.
#pragma once
#include <cuda_runtime.h>
#include <emulator/control.h>
#include <stdio.h>
#include <stdlib.h>

#include <vector>

constexpr int kCount = 64;
using Floats = float[kCount];

inline bool bug;
inline cudaStream_t stream;
inline float *ones;  // kCount of them, on the device.

// Making one adds its cases to the program's.
struct Injected {
  struct Case {
    const char *name;
    void (*run)();
  };
  static inline std::vector<Case> all;

  Injected(std::initializer_list<Case> cases) { all.insert(all.end(), cases); }
};

inline void expect(bool holds, const char *failure = "wrong result") {
  if (holds) return;
  fprintf(stderr, "%s\n", failure);
  exit(1);
}

inline void ok(cudaError_t error) { expect(error == cudaSuccess, cudaGetErrorString(error)); }

inline cudaStream_t new_stream() {
  cudaStream_t made;
  ok(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
  return made;
}

inline float *unwritten() {
  void *block;
  ok(cudaMalloc(&block, sizeof(Floats)));
  return static_cast<float *>(block);
}

inline void expect_all(const float *device, float value, int count = kCount) {
  std::vector<float> host(count);
  ok(cudaMemcpyAsync(host.data(), device, count * sizeof(float), cudaMemcpyDeviceToHost, stream));
  ok(cudaStreamSynchronize(stream));
  for (float element : host) expect(element == value);
}

template <class Kernel, class... Arguments>
void launch(cudaLaunchConfig_t config, Kernel kernel, Arguments... arguments) {
  ok(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Kernel, class... Arguments>
void run(Kernel kernel, Arguments... arguments) {
  launch({1, kCount, sizeof(Floats), stream}, kernel, arguments...);
  ok(cudaStreamSynchronize(stream));
}

inline __global__ void nothing() {}
inline __global__ void add_one(float *x, int shift) { x[threadIdx.x + shift] += 1; }
inline __global__ void copy(float *to, const float *from) { to[threadIdx.x] = from[threadIdx.x]; }
