// gemm.h for the architecture MOE_CUTLASS_ARCH, which is 90 or 100. The build compiles this file once for each.
#include "experts/cutlass/gemm.h"

#include <cuda.h>
// CUTLASS 4.3 calls this one function of the driver directly, which would tie the back end to libcuda.
#define cuDriverGetVersion(version) CUresult(cudaDriverGetVersion(version))

// clang-format off
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

namespace {

using bf16 = cutlass::bfloat16_t;
using RowMajor = cutlass::layout::RowMajor;
using ColumnMajor = cutlass::layout::ColumnMajor;
using Shape = cute::Shape<int, int, int>;
template <int M, int N, int K>
using Fixed = cute::Shape<cute::Int<M>, cute::Int<N>, cute::Int<K>>;

using Cluster = Fixed<2, 1, 1>;
#if MOE_CUTLASS_ARCH == 90
#define KERNELS kCutlassSm90
using Arch = cutlass::arch::Sm90;
using Tile = Fixed<128, 256, 64>;
using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
#else
#define KERNELS kCutlassSm100
using Arch = cutlass::arch::Sm100;
using Tile = Fixed<256, 256, 64>;  // Two multiprocessors share it.
using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100;
using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm;
#endif

// `Old` is the type of what may be added to, or void.
template <class LayoutA, class LayoutB, class Old, class Out>
struct GroupedGemm {
  using Cores = cutlass::arch::OpClassTensorOp;
  static constexpr int kAlignment = 16 / sizeof(bf16), kOutAlignment = 16 / sizeof(Out);
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, Cores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, Old, RowMajor *,
      kOutAlignment, Out, RowMajor *, kOutAlignment, EpilogueSchedule,
      cutlass::epilogue::fusion::LinearCombination<Out, float, Old, float>>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<Arch, Cores, bf16, LayoutA *, kAlignment, bf16,
                                                                         LayoutB *, kAlignment, float, Tile, Cluster,
                                                                         Stages, MainloopSchedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>, Mainloop, Epilogue>;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  // Of a stride, all but the leading dimension is known at compile time.
  template <class Stride>
  static Stride *strides(int64_t *ld) {
    static_assert(sizeof(Stride) == sizeof *ld);
    return reinterpret_cast<Stride *>(ld);
  }

  template <class T>
  static T **pointers(void **data) {
    return static_cast<T **>(static_cast<void *>(data));
  }

  static typename Adapter::Arguments arguments(const GemmGroups &groups, const CutlassLaunch &launch) {
    static_assert(sizeof(Shape) == sizeof(GemmGroups::Shape));
    typename Adapter::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    args.problem_shape = {groups.count, reinterpret_cast<Shape *>(groups.shapes), nullptr};
    args.mainloop.ptr_A = pointers<const bf16>(groups.a.data);
    args.mainloop.dA = strides<typename Kernel::InternalStrideA>(groups.a.ld);
    args.mainloop.ptr_B = pointers<const bf16>(groups.b.data);
    args.mainloop.dB = strides<typename Kernel::InternalStrideB>(groups.b.ld);
    args.epilogue.ptr_D = pointers<Out>(groups.out.data);
    args.epilogue.dD = strides<typename Kernel::InternalStrideD>(groups.out.ld);
    args.epilogue.dC = args.epilogue.dD;
    if constexpr (!std::is_void_v<Old>) args.epilogue.ptr_C = pointers<const Old>(groups.out.data);
    args.epilogue.thread.alpha = 1;
    args.epilogue.thread.beta = groups.accumulate;  // With 0, the old values are not read.
    args.hw_info.device_id = launch.device;
    args.hw_info.sm_count = launch.multiprocessors;
    return args;
  }
};

// Calls visit(gemm) with an object of the form's type.
template <class Visit>
auto with_gemm(GemmGroups::Form form, Visit visit) {
  if (form == GemmGroups::kTransposedB) return visit(GroupedGemm<RowMajor, ColumnMajor, void, bf16>{});
  if (form == GemmGroups::kPlain) return visit(GroupedGemm<RowMajor, RowMajor, bf16, bf16>{});
  return visit(GroupedGemm<ColumnMajor, RowMajor, float, float>{});
}

size_t workspace_bytes(const GemmGroups &groups, const CutlassLaunch &launch) {
  return with_gemm(groups.form, [&](auto gemm) {
    return decltype(gemm)::Adapter::get_workspace_size(gemm.arguments(groups, launch));
  });
}

const char *multiply(const GemmGroups &groups, const CutlassLaunch &launch, void *workspace) {
  cutlass::Status status = with_gemm(groups.form, [&](auto gemm) {
    auto args = gemm.arguments(groups, launch);
    typename decltype(gemm)::Adapter adapter;
    cutlass::Status possible = adapter.can_implement(args);
    return possible == cutlass::Status::kSuccess ? adapter.run(args, workspace, launch.stream) : possible;
  });
  return status == cutlass::Status::kSuccess ? nullptr : cutlass::cutlassGetStatusString(status);
}

}  // namespace

const CutlassKernels KERNELS = {workspace_bytes, multiply};
