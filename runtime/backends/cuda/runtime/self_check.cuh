// What a fast path's self-check is made of: inputs that use no random stream, and a comparison on the host.
#pragma once
#include <math.h>

#include <vector>

#include "common/elements.cuh"
#include "kernels.cuh"

// A copy in scratch memory.
template <class T>
T *to_device(Call &call, const std::vector<T> &values) {
  T *copy = call.scratch<T>(values.size());
  if (copy) upload(call, copy, values.data(), values.size() * sizeof(T));
  return copy;
}

// `count` values in [-scale, scale), a hash of `seed` and their index.
template <class T>
T *test_values(Call &call, int64_t count, uint32_t seed, float scale = 1) {
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; i++) {
    uint32_t hash = (uint32_t(i) + seed * 0x9e3779b9u) * 0x85ebca6bu;
    hash = (hash ^ hash >> 15) * 0xc2b2ae35u;
    values[i] = T(scale * (float(hash >> 24) / 128 - 1));
  }
  return to_device(call, values);
}

// Waits. Empty after a failure.
template <class T>
std::vector<T> to_host(Call &call, const T *array, int64_t count) {
  std::vector<T> values(count);
  if (call.wait())
    call.check(cudaMemcpyAsync(values.data(), array, count * sizeof(T), cudaMemcpyDeviceToHost, call.device().stream));
  return call.wait() ? values : std::vector<T>();
}

// Fails the call unless each element of `got` is within `tolerance` of `want`, as a share of the largest in `want`.
template <class T>
void expect_close(Call &call, const char *what, const T *got, const T *want, int64_t count, float tolerance) {
  std::vector<T> actual = to_host(call, got, count), expected = to_host(call, want, count);
  float largest = 0;
  for (T value : expected) largest = std::max(largest, fabsf(float(value)));
  for (int64_t i = 0; i < count && !call.result(); i++)
    if (!(fabsf(float(actual[i]) - float(expected[i])) <= tolerance * largest))
      call.fail("element %lld of %s is %g, but should be %g", static_cast<long long>(i), what, float(actual[i]),
                float(expected[i]));
}
