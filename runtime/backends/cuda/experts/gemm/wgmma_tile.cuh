// An operand of wgmma in shared memory, and the descriptors by which the instruction finds it.
#pragma once
#include "common/tile.cuh"

// A stage of kRows x kColumns, stored as panels whose rows are 128 bytes. SwizzledTile's order is then the hardware's
// 128-byte swizzle, provided that the tile's address is a multiple of 1,024.
template <Layout kLayout, int kRows, int kColumns>
class WgmmaTile {
 public:
  static constexpr int kPanelColumns = 64;

  INLINE bf16 *address(unsigned row, unsigned column) {
    return panels_[column / kPanelColumns].address(row, column % kPanelColumns);
  }

  // For a tile at the shared address `start`: the part from `outer` and `depth` on, which are multiples of 64 and 16.
  // The fields count 16 bytes. `stride` leads to the next eight rows, and `leading` to the next panel, which wgmma
  // reads only if the depth comes first.
  PORTABLE static constexpr uint64_t descriptor(uint32_t start, uint32_t outer, uint32_t depth) {
    constexpr uint32_t kRowBytes = kPanelColumns * sizeof(bf16), kPanelBytes = kRows * kRowBytes;
    constexpr uint32_t kLeading = kLayout == kDepthFirst ? kPanelBytes / 16 : 1;
    constexpr uint64_t kStride = 8 * kRowBytes / 16, kSwizzle128 = 1;
    uint32_t row = kLayout == kDepthLast ? outer : depth, column = kLayout == kDepthLast ? depth : outer;
    uint32_t offset = column / kPanelColumns * kPanelBytes + row * kRowBytes + column % kPanelColumns * sizeof(bf16);
    return ((start & 0x3ffff) / 16 + offset / 16 + (kLeading << 16)) | kStride << 32 | kSwizzle128 << 62;
  }

 private:
  SwizzledTile<bf16, kRows, kPanelColumns> panels_[kColumns / kPanelColumns];
};
