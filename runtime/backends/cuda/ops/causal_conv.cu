// The short causal convolution. A thread takes a few channels along a run of positions, and keeps the latest inputs in
// registers.
#include "common/activation.cuh"
#include "kernels.cuh"

namespace {

constexpr int kForwardRun = 16, kBackwardRun = 64;
constexpr int kNarrow = 4;  // Widths up to this have kernels of their own.

PORTABLE constexpr int channels_per_thread(int64_t width) { return width <= kNarrow ? 4 : 1; }

// A sequence of no positions has a run too, for its state.
PORTABLE int64_t runs_per_sequence(const moe_causal_conv_args &args, int run) {
  return greater(1, ceil_div(args.positions, run));
}

// One thread's work, for a width of at most kWidth.
template <class T, int kWidth>
struct Window {
  static constexpr int kChannels = channels_per_thread(kWidth);
  using Values = Pack<float, kChannels>;

  const moe_causal_conv_args &args;
  int64_t run, batch, first, last, channel, left;  // Runs are counted over all the sequences.
  Values taps[kWidth], bias, inputs[kWidth] = {};  // Both lists go by delay.
  int seen = 0;                                    // So many of the inputs count.

  INLINE Window(const moe_causal_conv_args &conv, int length) : args(conv) {
    int64_t across = ceil_div(args.channels, kChannels), runs = runs_per_sequence(args, length);
    run = global_thread() / across;
    batch = run / runs;
    first = (run - batch * runs) * length;
    last = lesser(first + length, args.positions);
    channel = (global_thread() - run * across) * kChannels;
    left = args.channels - channel;
  }

  // Reads the parameters, and the inputs before the run.
  INLINE void open() {
    const T *weight = static_cast<const T *>(args.weight) + (channel + 1) * args.width - 1;
#pragma unroll
    for (int d = 0; d < kWidth; d++)
      taps[d] = load_pack<kChannels>(weight - (d < args.width ? d : 0), d < args.width ? left : 0, 0.f, args.width);
    bias =
        load_pack<kChannels>(static_cast<const T *>(args.bias) + (args.bias ? channel : 0), args.bias ? left : 0, 0.f);
    for (int64_t t = greater(first - args.width + 1, args.state ? 1 - args.width : 0); t < first; t++) push(t);
  }

  INLINE int64_t state_index(int64_t delay) const {
    return ((batch + 1) * (args.width - 1) - delay) * args.channels + channel;
  }
  INLINE int64_t index(int64_t t) const { return (batch * args.positions + t) * args.channels + channel; }

  INLINE void push(int64_t t) {
    const T *from = t < 0 ? static_cast<const T *>(args.state) + state_index(-t)
                          : static_cast<const T *>(args.in.data) + batch * args.in.batch_stride +
                                t * args.in.position_stride + channel;
#pragma unroll
    for (int d = kWidth - 1; d > 0; d--) inputs[d] = inputs[d - 1];
    inputs[0] = load_pack<kChannels>(from, left, 0.f);
    bool is_start = t >= 0 && args.starts && args.starts[batch * args.positions + t];
    seen = is_start ? 1 : lesser(seen + 1, args.width);
  }

  INLINE Activated<Values> result() const {
    Values sum = bias;
#pragma unroll
    for (int d = 0; d < kWidth; d++)
      for (int i = 0; i < kChannels && d < seen; i++) sum[i] += taps[d][i] * inputs[d][i];
    return activated<T>(args.silu ? MOE_SILU : MOE_IDENTITY, sum);
  }
};

template <class T, int kWidth>
__global__ void conv_kernel(moe_causal_conv_args args) {
  Window<T, kWidth> window(args, kForwardRun);
  if (window.batch >= args.batch) return;
  window.open();
  for (int64_t t = window.first; t < window.last; t++) {
    window.push(t);
    store_pack(static_cast<T *>(args.out) + window.index(t), window.left, window.result().value);
  }
  if (window.last < args.positions) return;
#pragma unroll
  for (int d = 0; d < kWidth - 1; d++) {
    if (d >= window.seen) window.inputs[d] = {};
    if (d < args.width - 1)
      store_pack(static_cast<T *>(args.new_state) + window.state_index(d + 1), window.left, window.inputs[d]);
  }
}

// An input's gradient is complete kWidth - 1 positions later, so the thread goes that far past its run. `parts` is
// [runs, width + 1, channels]: each run's share of grad_parameters.
template <class T, int kWidth>
__global__ void conv_backward_kernel(moe_causal_conv_backward_args args, float *parts) {
  using Values = typename Window<T, kWidth>::Values;
  constexpr int kChannels = Window<T, kWidth>::kChannels;
  const moe_causal_conv_args &conv = args.forward;
  Window<T, kWidth> window(conv, kBackwardRun);
  if (window.batch >= conv.batch) return;
  window.open();
  Values pending[kWidth] = {}, grad_taps[kWidth] = {}, grad_bias = {};
  for (int64_t t = window.first; t < window.last + kWidth - 1; t++) {
#pragma unroll
    for (int d = kWidth - 1; d > 0; d--) pending[d] = pending[d - 1];
    pending[0] = {};
    if (t < conv.positions) {
      window.push(t);
      Values grad = load_pack<kChannels>(static_cast<const T *>(args.grad_out) + window.index(t), window.left, 0.f);
      Values derivative = window.result().derivative;
#pragma unroll
      for (int i = 0; i < kChannels; i++) {
        grad[i] *= derivative[i];
        if (t < window.last) grad_bias[i] += grad[i];
#pragma unroll
        for (int d = 0; d < kWidth; d++) {
          if (d < window.seen) pending[d][i] += grad[i] * window.taps[d][i];
          if (d < window.seen && t < window.last) grad_taps[d][i] += grad[i] * window.inputs[d][i];
        }
      }
    }
    if (t - kWidth + 1 >= window.first)
      store_pack(static_cast<T *>(args.grad_in) + window.index(t - kWidth + 1), window.left, pending[kWidth - 1]);
  }
  float *bias_row = parts + (window.run * (conv.width + 1) + conv.width) * conv.channels + window.channel;
  store_pack(bias_row, window.left, grad_bias);
#pragma unroll
  for (int d = 0; d < kWidth; d++)
    if (d < conv.width) store_pack(bias_row - (d + 1) * conv.channels, window.left, grad_taps[d]);
}

template <class T>
auto forward_kernel(int64_t width) -> void (*)(moe_causal_conv_args) {
  return width <= kNarrow ? conv_kernel<T, kNarrow> : conv_kernel<T, MOE_MAX_CONV_WIDTH>;
}

template <class T>
auto backward_kernel(int64_t width) -> void (*)(moe_causal_conv_backward_args, float *) {
  return width <= kNarrow ? conv_backward_kernel<T, kNarrow> : conv_backward_kernel<T, MOE_MAX_CONV_WIDTH>;
}

Grid grid_for(const moe_causal_conv_args &args, int run) {
  return one_thread_each(args.batch * runs_per_sequence(args, run) *
                         ceil_div(args.channels, channels_per_thread(args.width)));
}

}  // namespace

void causal_conv(Call &call, const moe_causal_conv_args &args) {
  call.launch(FOR_FLOAT_TYPE(args.dtype, forward_kernel)(args.width), grid_for(args, kForwardRun), args);
}

void causal_conv_backward(Call &call, const moe_causal_conv_backward_args &args) {
  const moe_causal_conv_args &conv = args.forward;
  int64_t runs = conv.batch * runs_per_sequence(conv, kBackwardRun), size = (conv.width + 1) * conv.channels;
  float *parts = call.scratch<float>(runs * size);
  call.launch(FOR_FLOAT_TYPE(conv.dtype, backward_kernel)(conv.width), grid_for(conv, kBackwardRun), args, parts);
  sum(call, {{1, runs, size}, MOE_FLOAT32, MOE_FLOAT32, parts, args.grad_parameters, 1});
}
