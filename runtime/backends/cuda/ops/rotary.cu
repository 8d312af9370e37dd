// Rotary positions. A thread turns one chunk of pairs in each of a few heads of a token, which share their angles.
#include "common/elements.cuh"
#include "kernels.cuh"

namespace {

// A token has 2^lane_bits threads along a head, for each of 2^group_bits groups of heads.
struct TokenThreads {
  int lane_bits, group_bits;
};

template <class T>
INLINE T *token_of(const moe_heads &heads, int64_t batch, int64_t position) {
  return static_cast<T *>(heads.data) + batch * heads.batch_stride + position * heads.position_stride;
}

// Two chunks hold the pairs: one from each half of the head, or if they are interleaved, two neighbours.
template <class T, bool kInterleaved>
__global__ void rotary_kernel(moe_rotary_args args, TokenThreads threads) {
  constexpr int kPairs = kChunk<T>;
  int lanes = 1 << threads.lane_bits, groups = 1 << threads.group_bits;
  int lane = global_thread() & (lanes - 1), group = global_thread() >> threads.lane_bits & (groups - 1);
  int64_t token = global_thread() >> (threads.lane_bits + threads.group_bits);
  int64_t batch = token / args.positions, position = token - batch * args.positions;
  if (batch >= args.batch) return;
  const T *token_in = token_of<T>(args.in, batch, position);
  T *token_out = token_of<T>(args.out, batch, position);

  for (int64_t j = lane * kPairs; j < args.pairs; j += lanes * kPairs) {
    int64_t left = args.pairs - j, angle = batch * args.angle_batch_stride + position * args.pairs + j;
    Chunk<T> cosine = load_pack<kPairs>(args.cosines + angle, left, 0.f);
    Chunk<T> sine = load_pack<kPairs>(args.sines + angle, left, 0.f);
    for (int i = 0; i < kPairs; i++) sine[i] = args.inverse ? -sine[i] : sine[i];
    int64_t first = kInterleaved ? 2 * j : j, second = first + (kInterleaved ? kPairs : args.pairs);
    int64_t first_left = kInterleaved ? 2 * left : left, second_left = kInterleaved ? 2 * left - kPairs : left;
#pragma unroll 1
    for (int64_t head = group; head < args.heads; head += groups) {
      const T *in = token_in + head * args.in.head_stride;
      T *out = token_out + head * args.out.head_stride;
      Chunk<T> x[2] = {load_chunk(in + first, first_left), load_chunk(in + second, second_left)};
#pragma unroll
      for (int i = 0; i < kPairs; i++) {
        float &a = kInterleaved ? x[2 * i / kPairs][2 * i % kPairs] : x[0][i];
        float &b = kInterleaved ? x[2 * i / kPairs][2 * i % kPairs + 1] : x[1][i];
        float turned = a * cosine[i] - b * sine[i];
        b = b * cosine[i] + a * sine[i];
        a = turned;
      }
      store_pack(out + first, first_left, x[0]);
      store_pack(out + second, second_left, x[1]);
    }
  }

  for (int64_t j = 2 * args.pairs + lane * kChunk<T>; j < args.head_dim; j += lanes * kChunk<T>) {
#pragma unroll 1
    for (int64_t head = group; head < args.heads; head += groups)
      store_pack(token_out + head * args.out.head_stride + j, args.head_dim - j,
                 load_chunk(token_in + head * args.in.head_stride + j, args.head_dim - j));
  }
}

template <class T>
auto choose_kernel(bool interleaved) -> void (*)(moe_rotary_args, TokenThreads) {
  return interleaved ? rotary_kernel<T, true> : rotary_kernel<T, false>;
}

}  // namespace

void rotary(Call &call, const moe_rotary_args &args) {
  constexpr int64_t kHeadsPerThread = 4;
  int lanes = power_of_two(chunks_in(args.head_dim / 2, args.dtype), kWarp);
  int groups = power_of_two(ceil_div(args.heads, kHeadsPerThread), kThreads);
  call.launch(FOR_FLOAT_TYPE(args.dtype, choose_kernel)(args.interleaved),
              one_thread_each(args.batch * args.positions * groups * lanes), args,
              TokenThreads{__builtin_ctz(lanes), __builtin_ctz(groups)});
}
