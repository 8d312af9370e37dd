// A warp's share of the portable grouped GEMM: 64 x 64 sums, to which it adds a stage at a time.
#pragma once
#include "common/ptx_tf32.cuh"
#include "common/tile.cuh"

constexpr int kWarpSide = 64;
using WarpSums = Sums<kWarpSide, kWarpSide>;

template <class T>
constexpr int kStageDepth = 4 * kChunk<T>;

INLINE unsigned warp_top() { return threadIdx.x / kWarp / 2 * kWarpSide; }
INLINE unsigned warp_left() { return threadIdx.x / kWarp % 2 * kWarpSide; }

// Call `add` for each stage, after which the stage may be overwritten, and then `close`.
template <class T, Layout kA, Layout kB>
class WarpMultiplier;

template <Layout kA, Layout kB>
class WarpMultiplier<float, kA, kB> {
 public:
  INLINE explicit WarpMultiplier(bool uses_tf32) : uses_tf32_(uses_tf32) {}

  template <class Stage>
  INLINE void add(WarpSums &sums, const Stage &stage, bool) {
    if (uses_tf32_)
      add_in_tf32(sums, stage);
    else
      warp_multiply<kA, kB>(sums, stage.a, warp_top(), stage.b, warp_left(), 0);
  }
  INLINE void close(WarpSums &) {}

 private:
  template <Layout kLayout, class Tile>
  static INLINE uint32_t load_tf32(const Tile &tile, int outer, int depth) {
    outer += WarpSums::group(), depth += WarpSums::pair();
    return round_to_tf32(*(kLayout == kDepthLast ? tile.address(outer, depth) : tile.address(depth, outer)));
  }

  template <class Stage>
  static INLINE void add_in_tf32(WarpSums &sums, const Stage &stage) {
#pragma unroll 1
    for (int depth = 0; depth < kStageDepth<float>; depth += 8) {
      uint32_t a[WarpSums::kDown][4];
#pragma unroll
      for (int i = 0; i < 4 * WarpSums::kDown; i++)
        a[i / 4][i % 4] = load_tf32<kA>(stage.a, warp_top() + i / 4 * 16 + i % 2 * 8, depth + i / 2 % 2 * 4);
#pragma unroll
      for (int j = 0; j < WarpSums::kAcross; j++) {
        uint32_t b0 = load_tf32<kB>(stage.b, warp_left() + 8 * j, depth);
        uint32_t b1 = load_tf32<kB>(stage.b, warp_left() + 8 * j, depth + 4);
#pragma unroll
        for (int i = 0; i < WarpSums::kDown; i++) mma_m16n8k8_tf32(sums.at[i][j], a[i], b0, b1);
      }
    }
  }

  bool uses_tf32_;
};

// A stage has two halves. The fragments of each load while the tensor cores work on those of the one before.
template <Layout kA, Layout kB>
class WarpMultiplier<bf16, kA, kB> {
 public:
  INLINE explicit WarpMultiplier(bool) {}

  template <class Stage>
  INLINE void add(WarpSums &sums, const Stage &stage, bool is_first) {
    Fragments front;
    front.load(stage, 0);
    if (!is_first) back_.add_to(sums);
    back_.load(stage, kMatmulDepth);
    front.add_to(sums);
  }
  INLINE void close(WarpSums &sums) { back_.add_to(sums); }

 private:
  static_assert(kStageDepth<bf16> == 2 * kMatmulDepth);

  struct Fragments {
    uint32_t a[WarpSums::kDown][4], b[WarpSums::kAcross / 2][4];

    template <class Stage>
    INLINE void load(const Stage &stage, int depth) {
#pragma unroll
      for (int i = 0; i < WarpSums::kDown; i++) {
        load_fragment<kA, kLeft>(a[i], stage.a, warp_top() + 16 * i, depth);
        load_fragment<kB, kRight>(b[i], stage.b, warp_left() + 16 * i, depth);
      }
    }

    INLINE void add_to(WarpSums &sums) const {
#pragma unroll
      for (int j = 0; j < WarpSums::kAcross; j++)
#pragma unroll
        for (int i = 0; i < WarpSums::kDown; i++)
          mma_m16n8k16(sums.at[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  } back_ = {};  // Left unset, it would seem to be live in the epilogue too, and spill.
};
