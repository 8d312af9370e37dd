// Where the tensor cores find their operands and leave their sums. This uses nothing of CuTe, so that CuTe can check
// it: see spec/integration/cute_check.cu.
#pragma once
#include <stdint.h>

// The swizzle works on the address, in lines of 32, 64 or 128 bytes.
inline uint32_t swizzled(uint32_t address, uint32_t line) { return address ^ (address >> 7 & (line / 16 - 1)) << 4; }

// The shared address of element (outer, k) of a 16-bit operand of wgmma; k < 16. The descriptor's base offset is 0.
inline uint32_t wgmma_address(uint64_t descriptor, bool transposed, uint32_t outer, uint32_t k) {
  auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) << 4; };
  uint32_t start = field(0), leading = field(16), stride = field(32), swizzle = descriptor >> 62;
  if (!swizzle) {
    uint32_t inside = transposed ? k % 8 * 16 + outer % 8 * 2 : outer % 8 * 16 + k % 8 * 2;
    return start + inside + outer / 8 * stride + k / 8 * leading;
  }
  uint32_t line = 256 >> swizzle, in_line = outer & (line / 2 - 1), lines_across = outer >> (7 - swizzle);
  if (!transposed) return swizzled(start + outer % 8 * line + outer / 8 * stride + k * 2, line);
  return swizzled(start + in_line * 2 + lines_across * leading + k % 8 * line + k / 8 * stride, line);
}

// Which sum a thread of a warpgroup holds in its register i. A warp's first four are also those of mma.
inline int sum_row(int thread, int i) { return thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8; }
inline int sum_column(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

// Which elements of mma's TF32 operands a lane holds in its register i.
inline int tf32_a_row(int lane, int i) { return lane / 4 + i % 2 * 8; }
inline int tf32_a_depth(int lane, int i) { return lane % 4 + i / 2 * 4; }
inline int tf32_b_column(int lane) { return lane / 4; }
inline int tf32_b_depth(int lane, int i) { return lane % 4 + i * 4; }
