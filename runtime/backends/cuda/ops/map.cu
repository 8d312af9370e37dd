// Elementwise kernels. A thread takes a few neighbours along the last dimension, so it finds its place once for all
// of them, and moves them as one wherever an operand is contiguous there. That covers broadcast rows and columns too.
#include "common/activation.cuh"
#include "kernels.cuh"

namespace {

INLINE float real_remainder(float a, float b) {
  float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE float apply(moe_map_op op, float a, float b, Faults) {
  switch (op) {
    case MOE_MAP_EXP: return expf(a);
    case MOE_MAP_EXPM1: return expm1f(a);
    case MOE_MAP_LOG: return logf(a);
    case MOE_MAP_LOG1P: return log1pf(a);
    case MOE_MAP_SQRT: return sqrtf(a);
    case MOE_MAP_RSQRT: return rsqrtf(a);
    case MOE_MAP_SIN: return sinf(a);
    case MOE_MAP_COS: return cosf(a);
    case MOE_MAP_TANH: return tanhf(a);
    case MOE_MAP_ERF: return erff(a);
    case MOE_MAP_SIGMOID: return sigmoid(a);
    case MOE_MAP_SOFTPLUS: return fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
    case MOE_MAP_GELU: return activate(MOE_GELU, a);
    case MOE_MAP_SILU: return activate(MOE_SILU, a);
    case MOE_MAP_FLOOR: return floorf(a);
    case MOE_MAP_CEIL: return ceilf(a);
    case MOE_MAP_ROUND: return rintf(a);
    case MOE_MAP_DIV: return a / b;
    case MOE_MAP_POW: return powf(a, b);
    case MOE_MAP_GELU_BACKWARD: return activation_derivative(MOE_GELU, a) * b;
    case MOE_MAP_SILU_BACKWARD: return activation_derivative(MOE_SILU, a) * b;
    case MOE_MAP_NEG: return -a;
    case MOE_MAP_ABS: return fabsf(a);
    case MOE_MAP_ADD: return a + b;
    case MOE_MAP_SUB: return a - b;
    case MOE_MAP_MUL: return a * b;
    case MOE_MAP_FLOOR_DIVIDE: return floorf(a / b);
    case MOE_MAP_REMAINDER: return real_remainder(a, b);
    case MOE_MAP_SIGN: return (a > 0) - (a < 0);
    case MOE_MAP_MINIMUM: return a < b || a != a ? a : b;
    case MOE_MAP_MAXIMUM: return a > b || a != a ? a : b;
    case MOE_MAP_EQ: return a == b;
    case MOE_MAP_NE: return a != b;
    case MOE_MAP_LT: return a < b;
    case MOE_MAP_LE: return a <= b;
    case MOE_MAP_COPY:
    case MOE_MAP_WHERE: break;  // map_kernel does these itself.
  }
  return a;
}

INLINE uint64_t wrapping(int64_t value) { return static_cast<uint64_t>(value); }

INLINE int64_t floor_divide(int64_t a, int64_t b) {
  if (b == -1) return -wrapping(a);  // INT64_MIN / -1 overflows.
  int64_t quotient = a / b;
  return quotient - (quotient * b != a && (a < 0) != (b < 0));
}

INLINE int64_t apply(moe_map_op op, int64_t a, int64_t b, Faults faults) {
  switch (op) {
    case MOE_MAP_NEG: return -wrapping(a);
    case MOE_MAP_ABS: return a < 0 ? -wrapping(a) : a;
    case MOE_MAP_ADD: return wrapping(a) + b;
    case MOE_MAP_SUB: return wrapping(a) - b;
    case MOE_MAP_MUL: return wrapping(a) * b;
    case MOE_MAP_FLOOR_DIVIDE:
    case MOE_MAP_REMAINDER: {
      if (b == 0) {
        faults.raise(MOE_FAULT_DIVISION);
        return 0;
      }
      uint64_t quotient = floor_divide(a, b);
      return op == MOE_MAP_REMAINDER ? a - quotient * b : quotient;
    }
    case MOE_MAP_SIGN: return (a > 0) - (a < 0);
    case MOE_MAP_MINIMUM: return a < b ? a : b;
    case MOE_MAP_MAXIMUM: return a > b ? a : b;
    case MOE_MAP_EQ: return a == b;
    case MOE_MAP_NE: return a != b;
    case MOE_MAP_LT: return a < b;
    case MOE_MAP_LE: return a <= b;
    case MOE_MAP_COPY:
    case MOE_MAP_WHERE:
    case MOE_ANY_FLOAT_OP: break;
  }
  return a;
}

// Where a thread's elements start in the output and in each input, and how many the last dimension still has.
struct Place {
  int64_t out = 0, in[3] = {}, left;

  INLINE Place(const moe_map_args &args, int64_t thread, int64_t threads_per_row, int per_thread) {
    int d = args.ndim - 1;
    int64_t rest = d ? thread / threads_per_row : 0, first = (thread - rest * threads_per_row) * per_thread;
    left = args.shape[d] - first;
    advance(args, d, first);
    for (d--; d >= 0; d--) {
      int64_t above = d ? rest / args.shape[d] : 0;
      advance(args, d, rest - above * args.shape[d]);
      rest = above;
    }
  }

  INLINE void advance(const moe_map_args &args, int d, int64_t steps) {
    out += steps * args.out.strides[d];
    for (int i = 0; i < 3; i++) in[i] += steps * args.in[i].strides[d];
  }
};

// Missing elements are ones, which divide without a fault.
template <class T, class Value, int N>
INLINE Pack<Value, N> read(const moe_map_args &args, const Place &place, int input) {
  const moe_operand &in = args.in[input];
  if (input < args.inputs && in.data)
    return load_pack<N, Value>(static_cast<const T *>(in.data) + place.in[input], place.left, 1,
                               in.strides[args.ndim - 1]);
  Pack<Value, N> same;
  for (int i = 0; i < N; i++) same[i] = std::is_same_v<Value, float> ? Value(in.real) : Value(in.integer);
  return same;
}

template <class Value, int N>
INLINE void write(const moe_map_args &args, const Place &place, const Pack<Value, N> &values) {
  auto store = [&](auto *out) { store_pack(out + place.out, place.left, values, args.out.strides[args.ndim - 1]); };
  switch (args.out.dtype) {
    case MOE_BOOL: return store(static_cast<bool *>(args.out.data));
    case MOE_UINT8: return store(static_cast<uint8_t *>(args.out.data));
    case MOE_INT32: return store(static_cast<int32_t *>(args.out.data));
    case MOE_INT64: return store(static_cast<int64_t *>(args.out.data));
    case MOE_BFLOAT16: return store(static_cast<bf16 *>(args.out.data));
    case MOE_FLOAT32: return store(static_cast<float *>(args.out.data));
  }
}

// Given a constant, this has no branch.
template <class Value, int N>
INLINE void apply_to_all(moe_map_op op, Pack<Value, N> &a, const Pack<Value, N> &b, Faults faults) {
#pragma unroll
  for (int i = 0; i < N; i++) a[i] = apply(op, a[i], b[i], faults);
}

// Reads T, and computes N elements in Value.
template <class T, class Value, int N>
__global__ void map_kernel(const __grid_constant__ moe_map_args args, int64_t threads, int64_t threads_per_row,
                           Faults faults) {
  if (global_thread() >= threads) return;
  Place place(args, global_thread(), threads_per_row, N);
  Pack<Value, N> a = read<T, Value, N>(args, place, 0), b = read<T, Value, N>(args, place, 1);
  // What a training step is made of is chosen once here, and the rest for each element.
  switch (args.op) {
    case MOE_MAP_COPY: break;
    case MOE_MAP_ADD: apply_to_all(MOE_MAP_ADD, a, b, faults); break;
    case MOE_MAP_SUB: apply_to_all(MOE_MAP_SUB, a, b, faults); break;
    case MOE_MAP_MUL: apply_to_all(MOE_MAP_MUL, a, b, faults); break;
    case MOE_MAP_DIV: apply_to_all(MOE_MAP_DIV, a, b, faults); break;
    case MOE_MAP_SILU: apply_to_all(MOE_MAP_SILU, a, b, faults); break;
    case MOE_MAP_SILU_BACKWARD: apply_to_all(MOE_MAP_SILU_BACKWARD, a, b, faults); break;
    case MOE_MAP_GELU: apply_to_all(MOE_MAP_GELU, a, b, faults); break;
    case MOE_MAP_GELU_BACKWARD: apply_to_all(MOE_MAP_GELU_BACKWARD, a, b, faults); break;
    case MOE_MAP_WHERE: {
      Pack<int, N> condition = read<uint8_t, int, N>(args, place, 2);
      for (int i = 0; i < N; i++) a[i] = condition[i] ? a[i] : b[i];
      break;
    }
    default: apply_to_all(args.op, a, b, faults);
  }
  write(args, place, a);
}

template <class T, class Value, int N>
void map_as(Call &call, const moe_map_args &args) {
  int64_t threads_per_row = ceil_div(args.shape[args.ndim - 1], N), threads = threads_per_row;
  for (int d = 0; d < args.ndim - 1; d++) threads *= args.shape[d];
  call.launch(map_kernel<T, Value, N>, one_thread_each(threads), args, threads, threads_per_row, call.faults());
}

}  // namespace

void map(Call &call, const moe_map_args &args) {
  switch (args.in[0].dtype) {
    case MOE_BOOL:
    case MOE_UINT8: return map_as<uint8_t, int64_t, 4>(call, args);
    case MOE_INT32: return map_as<int32_t, int64_t, 4>(call, args);
    case MOE_INT64: return map_as<int64_t, int64_t, 2>(call, args);
    case MOE_BFLOAT16: return map_as<bf16, float, 8>(call, args);
    case MOE_FLOAT32: return map_as<float, float, 4>(call, args);
  }
}
