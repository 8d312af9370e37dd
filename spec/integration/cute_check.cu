// Checks the emulator's model of the tensor cores, and the back end's own descriptors, against CuTe. It runs on the
// host.
//
// CuTe makes the descriptors that its kernels give to the hardware, and says where it put each element. The model must
// find that element from the descriptor alone, and must notice a corrupted descriptor.
#include <cstdio>
#include <cute/arch/util.hpp>

alignas(1024) static char shared[1 << 18];
namespace cute {
inline uint32_t host_shared_address(const void *pointer) { return static_cast<const char *>(pointer) - shared; }
}  // namespace cute
#define cast_smem_ptr_to_uint host_shared_address  // CuTe's own works only on a device.
#include <cute/tensor.hpp>

#include "experts/gemm/wgmma_tile.cuh"
#include "layouts.h"

namespace {

using cute::GMMA::Major;
using Element = cute::bfloat16_t;
constexpr uint32_t kStart = 3072;

long checked, wrong, corrupted, unnoticed;

void expect(bool holds) { checked++, wrong += !holds; }

// Calls visit(descriptor, depth, address_of(outer, k)) for each step of 16 through an operand of 256 x 64.
template <Major kOrder, class Stored, class Visit>
void for_each_descriptor(Stored layout, Visit visit) {
  auto mma = cute::make_tiled_mma(cute::SM90_64x256x16_F32BF16BF16_SS<kOrder, kOrder>{});
  auto tile = make_tensor(cute::make_smem_ptr(reinterpret_cast<Element *>(shared + kStart)), layout);
  auto descriptors = mma.get_slice(0).make_fragment_B(mma.get_slice(0).partition_B(tile));
  for (int depth = 0; depth < 64; depth += 16)
    visit(descriptors(0, 0, depth / 16).desc_, depth,
          [&](int outer, int k) { return cute::host_shared_address(&tile(outer, depth + k)); });
}

template <Major kOrder, class Atom>
void check_model() {
  auto layout = tile_to_shape(Atom{}, cute::Shape<cute::_256, cute::_64>{});
  for_each_descriptor<kOrder>(layout, [](uint64_t descriptor, int, auto address_of) {
    auto misses = [&](uint64_t used) {
      int count = 0;
      for (int outer = 0; outer < 256; outer++)
        for (int k = 0; k < 16; k++)
          count += wgmma_address(used, kOrder == Major::MN, outer, k) != address_of(outer, k);
      return count;
    };
    expect(misses(descriptor) == 0);
    for (int bit : {0, 33, 62, 63}) corrupted++, unnoticed += misses(descriptor ^ 1ull << bit) == 0;
  });
}

// With the same order of panels, CuTe must give the bits that we do.
void check_own_descriptors() {
  using Shape = cute::Shape<cute::_256, cute::_64>;
  auto depth_last = tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<Element>{}, Shape{});
  auto depth_first =
      tile_to_shape(cute::GMMA::Layout_MN_SW128_Atom<Element>{}, Shape{}, cute::Step<cute::_2, cute::_1>{});
  for_each_descriptor<Major::K>(depth_last, [](uint64_t descriptor, int depth, auto) {
    expect(WgmmaTile<kDepthLast, 256, 64>::descriptor(kStart, 0, depth) == descriptor);
  });
  for_each_descriptor<Major::MN>(depth_first, [](uint64_t descriptor, int depth, auto) {
    expect(WgmmaTile<kDepthFirst, 64, 256>::descriptor(kStart, 0, depth) == descriptor);
  });
}

// CuTe numbers a tile's elements down its columns.
void check_registers() {
  cute::MMA_Traits<cute::SM90_64x256x16_F32BF16BF16_SS<Major::K, Major::K>>::CLayout sums;
  for (int thread = 0; thread < 128; thread++)
    for (int i = 0; i < 128; i++) expect(sums(thread, i) == sum_row(thread, i) + 64 * sum_column(thread, i));

  using Tf32 = cute::MMA_Traits<cute::SM80_16x8x8_F32TF32TF32F32_TN>;
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 4; i++) {
      expect(Tf32::ALayout{}(lane, i) == tf32_a_row(lane, i) + 16 * tf32_a_depth(lane, i));
      expect(Tf32::BLayout{}(lane, i % 2) == tf32_b_column(lane) + 8 * tf32_b_depth(lane, i % 2));
      expect(Tf32::CLayout{}(lane, i) == sum_row(lane, i) + 16 * sum_column(lane, i));
    }
}

}  // namespace

int main() {
  using namespace cute::GMMA;
  check_model<Major::K, Layout_K_INTER_Atom<Element>>();
  check_model<Major::K, Layout_K_SW32_Atom<Element>>();
  check_model<Major::K, Layout_K_SW64_Atom<Element>>();
  check_model<Major::K, Layout_K_SW128_Atom<Element>>();
  check_model<Major::MN, Layout_MN_INTER_Atom<Element>>();
  check_model<Major::MN, Layout_MN_SW32_Atom<Element>>();
  check_model<Major::MN, Layout_MN_SW64_Atom<Element>>();
  check_model<Major::MN, Layout_MN_SW128_Atom<Element>>();
  check_own_descriptors();
  check_registers();
  printf("%ld checked, %ld wrong; %ld corrupted descriptors, %ld unnoticed\n", checked, wrong, corrupted, unnoticed);
  return wrong || unnoticed;
}
