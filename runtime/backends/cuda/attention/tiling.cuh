// How a kernel's work is cut into blocks and warps.
#pragma once
#include "attention/problem.cuh"
#include "common/tile.cuh"

constexpr int kTileThreads = 128, kTileWarps = kTileThreads / kWarp;

// The compile-time sizes of one instance of a kernel. It takes heads up to `head_dim` and `value_dim`. A block owns
// `rows` queries or keys, and meets `columns` of the other side in each stage.
//
// Warps have 16 rows each, or 32 in a tile of 128, where a fragment of the other side then serves two matmuls. In a
// tile of under 64 rows, several warps make the same scores and each keeps a slice of the result, so that a wide head
// fits in their registers.
template <class Type, int head_dim, int value_dim, int rows, int columns>
struct Tiling {
  using T = Type;
  static constexpr int kHeadDim = head_dim, kValueDim = value_dim, kRows = rows, kColumns = columns;
  static constexpr int kWarpRows = greater(kRows / kTileWarps, 16), kSlices = kTileWarps * kWarpRows / kRows;

  // Warps of 32 rows have no registers to spare for unaligned rows, dense masks, dropout and split keys.
  static constexpr bool kIsGeneral = kWarpRows == 16;

  using Scores = Sums<kWarpRows, kColumns>;

  // A warp's part of a result [kRows, kDim].
  template <int kDim>
  using Slice = Sums<kWarpRows, kDim / kSlices>;

  static bool takes(const Problem &problem) {
    return (problem.dtype == MOE_FLOAT32) == std::is_same_v<T, float> && problem.head_dim <= kHeadDim &&
           problem.value_dim <= kValueDim;
  }

  static INLINE int warp_row() { return warp_index() / kSlices * kWarpRows; }
  static INLINE int slice() { return warp_index() % kSlices; }
};

// Calls launch(tiling) with the first tiling that takes the problem, and returns whether there was one.
template <class... Tilings, class Launch>
bool with_first_tiling(const Problem &problem, Launch launch) {
  return ((Tilings::takes(problem) && (launch(Tilings{}), true)) || ...);
}

// Gives each block a KV head and one of its tiles. Tile 0 should be the longest: it starts first, so that no long block
// is left to run alone at the end. Heads are taken a section at a time, so that running blocks share their reads in L2.
class BlockOrder {
 public:
  struct Place {
    int sequence, kv_head, tile;
  };

  BlockOrder(const Problem &problem, int64_t tiles)
      : heads_(problem.batch * problem.kv_heads),
        kv_heads_(problem.kv_heads),
        tiles_(tiles),
        section_heads_(ceil_div(kSectionBlocks, greater(tiles, 1))) {}

  template <class Shared>
  Grid grid() const {
    static_assert(sizeof(Shared) <= kPortableSharedBytes);
    return {heads_ * tiles_, sizeof(Shared), kTileThreads};
  }

  INLINE int tiles() const { return tiles_; }

  INLINE Place place() const {
    unsigned first_head = blockIdx.x / (section_heads_ * tiles_) * section_heads_;
    unsigned rank = blockIdx.x - first_head * tiles_, heads = lesser(section_heads_, heads_ - first_head);
    unsigned head = first_head + rank % heads;
    return {int(head / kv_heads_), int(head % kv_heads_), int(rank / heads)};
  }

 private:
  static constexpr int kSectionBlocks = 1024;  // About four times what a large GPU runs at once.

  int64_t heads_;
  unsigned kv_heads_, tiles_, section_heads_;
};
