// Moving elements between memory and registers, 16 bytes at a time where the address allows.
#pragma once
#include <cuda_bf16.h>
#include <string.h>

#include <type_traits>

#include "common/grid.cuh"
#include "common/ptx.cuh"
#include "moe/dtype.h"

using bf16 = __nv_bfloat16;

// One of two values, by a float type. All code that differs between the float types chooses here or in a switch.
template <class Value>
PORTABLE Value by_float_type(moe_dtype dtype, Value for_float32, Value for_bfloat16) {
  switch (dtype) {
    case MOE_FLOAT32: return for_float32;
    case MOE_BFLOAT16:
    case MOE_ANY_NON_FLOAT: break;
  }
  return for_bfloat16;
}

// The instance of a template for a float type. Both instances must have one signature.
#define FOR_FLOAT_TYPE(dtype, function) by_float_type(dtype, &function<float>, &function<bf16>)

// moe_dtype_is_float, whose table is in the host's memory.
INLINE bool is_float(moe_dtype dtype) {
  switch (dtype) {
    case MOE_ANY_FLOAT: return true;
    case MOE_ANY_NON_FLOAT: break;
  }
  return false;
}

// Neighbouring elements, aligned so that they move as one.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];

  INLINE T &operator[](int i) { return at[i]; }
  INLINE const T &operator[](int i) const { return at[i]; }
};

// A chunk is 16 bytes of T in memory, and floats in registers.
template <class T>
constexpr int kChunk = 16 / sizeof(T);
template <class T>
using Chunk = Pack<float, kChunk<T>>;

inline int64_t chunks_in(int64_t count, moe_dtype dtype) { return ceil_div(count * moe_dtype_size(dtype), 16); }

PORTABLE bool is_aligned(const void *pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

template <class Integer>
INLINE Integer saturate(float value) {
  constexpr Integer kHighest = std::make_unsigned_t<Integer>(-1) >> std::is_signed_v<Integer>;
  constexpr Integer kLowest = Integer(~kHighest);
  if (value != value) return 0;
  return value <= float(kLowest) ? kLowest : value >= float(kHighest) ? kHighest : Integer(value);
}

// As MOE_MAP_COPY converts.
template <class To, class From>
INLINE To convert(From value) {
  if constexpr (std::is_same_v<To, bool>)
    return value != 0;
  else if constexpr (std::is_same_v<To, bf16>)
    return bf16(static_cast<float>(value));
  else if constexpr (std::is_integral_v<To> && std::is_same_v<From, float>)
    return saturate<To>(value);
  else
    return static_cast<To>(value);
}

// Two floats as a word of bfloat16, the first in the low half. One instruction rounds both.
INLINE uint32_t pack_bf16(float first, float second) {
  __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
  uint32_t word;
  memcpy(&word, &pair, sizeof word);
  return word;
}

template <class T, class Value, int N>
INLINE Pack<T, N> narrow(const Pack<Value, N> &values) {
  Pack<T, N> stored;
  if constexpr (std::is_same_v<T, bf16> && std::is_same_v<Value, float> && N % 2 == 0) {
    uint32_t words[N / 2];
    for (int i = 0; i < N / 2; i++) words[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
    memcpy(static_cast<void *>(&stored), words, sizeof stored);
  } else {
    for (int i = 0; i < N; i++) stored[i] = convert<T>(values[i]);
  }
  return stored;
}

template <class T, int N>
INLINE Pack<float, N> widen(const Pack<T, N> &stored) {
  Pack<float, N> values;
  for (int i = 0; i < N; i++) values[i] = float(stored[i]);
  return values;
}

// Reads N elements, or the `left` that there are and then `fill`.
template <int N, class Value, class T>
INLINE Pack<Value, N> load_pack(const T *from, int64_t left, Value fill, int64_t stride = 1) {
  Pack<Value, N> values;
  if (left >= N && stride == 1 && is_aligned(from, alignof(Pack<T, N>))) {
    Pack<T, N> stored = load_whole(reinterpret_cast<const Pack<T, N> *>(from));
    for (int i = 0; i < N; i++) values[i] = static_cast<Value>(stored[i]);
  } else {
    for (int i = 0; i < N; i++) values[i] = i < left ? static_cast<Value>(from[i * stride]) : fill;
  }
  return values;
}

template <class T>
INLINE Chunk<T> load_chunk(const T *from, int64_t left, float fill = 0) {
  return load_pack<kChunk<T>>(from, left, fill);
}

// Reads from element `at` on of an array of `size` that may be absent, in which case every element is `fill`.
template <class T>
INLINE Chunk<T> load_optional(const void *array, int64_t at, int64_t size, float fill) {
  return load_chunk(static_cast<const T *>(array) + (array ? at : 0), array ? size - at : 0, fill);
}

// nvcc may split a plain assignment, to share its pieces with those of store_pack's other branch.
template <class T, int N>
INLINE void store_global(Pack<T, N> *to, const Pack<T, N> &pack) {
  if constexpr (sizeof pack == sizeof(uint4)) {
    uint4 bits;
    memcpy(&bits, &pack, sizeof bits);
    __stwb(reinterpret_cast<uint4 *>(to), bits);
  } else {
    store_whole(to, pack);
  }
}

// Writes N elements to device memory, or the `left` that have room.
template <class T, class Value, int N>
INLINE void store_pack(T *to, int64_t left, const Pack<Value, N> &values, int64_t stride = 1) {
  Pack<T, N> stored = narrow<T>(values);
  if (left >= N && stride == 1 && is_aligned(to, alignof(Pack<T, N>))) {
    store_global(reinterpret_cast<Pack<T, N> *>(to), stored);
  } else {
    for (int i = 0; i < N; i++)
      if (i < left) to[i * stride] = stored[i];
  }
}

// Moves a chunk of device memory. With kAligned it is known to be whole and aligned, and `left` is not looked at.
template <class T, bool kAligned>
struct ChunkAccess {
  using Stored = Pack<T, kChunk<T>>;

  static INLINE Stored load(const T *from, int left) {
    if constexpr (kAligned)
      return load_whole(reinterpret_cast<const Stored *>(from));
    else
      return load_pack<kChunk<T>>(from, left, T(0.f));
  }

  static INLINE void store(T *to, int left, const Chunk<T> &values) {
    if constexpr (kAligned)
      store_global(reinterpret_cast<Stored *>(to), narrow<T>(values));
    else
      store_pack(to, left, values);
  }
};

// ---- Single elements of a type known only at run time

INLINE float load_float(const void *array, moe_dtype dtype, int64_t at) {
  switch (dtype) {
    case MOE_FLOAT32: return static_cast<const float *>(array)[at];
    case MOE_BFLOAT16:
    case MOE_ANY_NON_FLOAT: break;
  }
  return float(static_cast<const bf16 *>(array)[at]);
}

INLINE void store_float(void *array, moe_dtype dtype, int64_t at, float value) {
  switch (dtype) {
    case MOE_FLOAT32: static_cast<float *>(array)[at] = value; return;
    case MOE_BFLOAT16:
    case MOE_ANY_NON_FLOAT: break;
  }
  static_cast<bf16 *>(array)[at] = bf16(value);
}

INLINE int64_t load_integer(const void *array, moe_dtype dtype, int64_t at) {
  switch (dtype) {
    case MOE_INT64: return static_cast<const int64_t *>(array)[at];
    case MOE_INT32: return static_cast<const int32_t *>(array)[at];
    case MOE_UINT8:
    case MOE_BOOL:
    case MOE_ANY_FLOAT: break;
  }
  return static_cast<const uint8_t *>(array)[at];
}

INLINE void copy_element(void *to, int64_t to_at, const void *from, int64_t from_at, moe_dtype dtype) {
  auto copy = [&](auto word) {
    static_cast<decltype(word) *>(to)[to_at] = static_cast<const decltype(word) *>(from)[from_at];
  };
  switch (dtype) {
    case MOE_BOOL:
    case MOE_UINT8: return copy(uint8_t{});
    case MOE_BFLOAT16: return copy(uint16_t{});
    case MOE_INT32:
    case MOE_FLOAT32: return copy(uint32_t{});
    case MOE_INT64: return copy(uint64_t{});
  }
}

// Above the key of every other float.
constexpr uint32_t kNanKey = ~0u;

// An unsigned number that orders as the value does, with -0 equal to 0.
INLINE uint32_t float_key(float value) {
  uint32_t bits = __float_as_uint(value);
  return value != value ? kNanKey : value < 0 ? ~bits : bits | 1u << 31;
}

// The same for an element of any type.
INLINE uint64_t order_key(const void *array, moe_dtype dtype, int64_t at) {
  if (!is_float(dtype)) return static_cast<uint64_t>(load_integer(array, dtype, at)) ^ uint64_t { 1 } << 63;
  return float_key(load_float(array, dtype, at));
}

// An element's key and its place in its line. No two of a line are equal, so any sort of them is stable.
struct alignas(16) Ranked {
  uint64_t key;
  int64_t place;

  INLINE bool precedes(const Ranked &other) const { return key != other.key ? key < other.key : place < other.place; }
};
