// Hopper's kernel of the grouped GEMM. A block of two warpgroups makes a tile of 128 x 256, 64 rows each, by wgmma
// straight from shared memory. The same threads gather the operands by cp.async while the tensor cores work.
//
// It has no TMA, which cannot gather rows, and so needs no barrier but __syncthreads.
#pragma once
#include "common/ptx_wgmma.cuh"
#include "experts/gemm/epilogue_tile.cuh"
#include "experts/gemm/tile_loader.cuh"
#include "experts/gemm/wgmma_tile.cuh"
#include "runtime/call.cuh"

namespace wgmma {

constexpr int kTileColumns = 256, kStepDepth = 64, kBlockThreads = 256, kWarpgroupThreads = 128, kWarpgroupRows = 64;

// While step s is issued, step s - 1 may still be reading its stage, and steps s + 1 and s + 2 are being fetched.
constexpr int kStages = 4, kStepsAhead = 2;

template <class Problem>
class Pipeline {
  template <Layout kLayout, int kOuter, class Operand>
  using Loader = TileLoader<bf16, kLayout, kOuter, kStepDepth, kBlockThreads, Operand>;
  using LoaderA = Loader<Problem::kA, kTileRows, decltype(std::declval<Problem>().a({}))>;
  using LoaderB = Loader<Problem::kB, kTileColumns, decltype(std::declval<Problem>().b({}))>;
  using TileA = WgmmaTile<Problem::kA, LoaderA::kStageRows, LoaderA::kStageColumns>;
  using TileB = WgmmaTile<Problem::kB, LoaderB::kStageRows, LoaderB::kStageColumns>;

  struct Stage {
    TileA a;
    TileB b;
  };
  struct Aligned {
    Stage ring[kStages];
    EpilogueTile::Buffer buffers[kBlockThreads / kWarp];
  };
  static constexpr unsigned kAlignment = 1024;

 public:
  using Shared = char[sizeof(Aligned) + kAlignment];

  INLINE explicit Pipeline(const Problem &problem) : problem_(problem) {}

  INLINE void start(const Task &task) {
    a_.begin(problem_.a(task), task.rows, task.depth);
    b_.begin(problem_.b(task), task.columns, task.depth);
#pragma unroll 1
    for (int step = 0; step < kStepsAhead; step++) fetch(task, step);
  }

  INLINE void multiply(const Task &task) {
    memset(sums_, 0, sizeof sums_);
#pragma unroll 1
    for (int step = 0; exists(task, step); step++) {
      cp_async_wait<kStepsAhead - 1>();
      fence_proxy_async();
      __syncthreads();  // This step's stage is full, and every warp has finished step - 2.
      wgmma_fence(sums_);
      issue(stage(step));
      wgmma_commit();
      fetch(task, step + kStepsAhead);
      wgmma_wait<1>(sums_);
    }
    wgmma_wait<0>(sums_);
    __syncthreads();  // The ring is free.
  }

  // A warp has 16 rows of all the columns.
  INLINE void finish(const Task &task) const {
    Extent rows = task.rows.part(warp_index() * EpilogueTile::kRows, EpilogueTile::kRows);
#pragma unroll 1
    for (int i = 0; rows.count > 0 && i * EpilogueTile::kColumns < task.columns.count; i++) {
      EpilogueTile tile(shared().buffers[warp_index()], rows,
                        task.columns.part(i * EpilogueTile::kColumns, EpilogueTile::kColumns));
      tile.fill(sums_, i);
      problem_.finish(task, tile);
    }
  }

 private:
  static INLINE Aligned &shared() {
    char *bytes = shared_memory<Shared>();
    return *reinterpret_cast<Aligned *>(bytes + -shared_address(bytes) % kAlignment);
  }
  static INLINE Stage &stage(unsigned step) { return shared().ring[step % kStages]; }
  static INLINE bool exists(const Task &task, int step) { return step * kStepDepth < task.depth.count; }

  // Every step has a group of copies, even if it is empty.
  INLINE void fetch(const Task &task, int step) {
    if (exists(task, step)) {
      a_.template fetch<true>(stage(step).a, task.depth, step * kStepDepth);
      b_.template fetch<true>(stage(step).b, task.depth, step * kStepDepth);
    }
    cp_async_commit();
  }

  INLINE void issue(const Stage &stage) {
    uint32_t top = threadIdx.x / kWarpgroupThreads * kWarpgroupRows;
#pragma unroll
    for (int depth = 0; depth < kStepDepth; depth += kMatmulDepth)
      wgmma_m64n256k16<Problem::kA == kDepthFirst, Problem::kB == kDepthFirst>(
          sums_, TileA::descriptor(shared_address(&stage.a), top, depth),
          TileB::descriptor(shared_address(&stage.b), 0, depth));
  }

  const Problem &problem_;
  LoaderA a_;
  LoaderB b_;
  WgmmaSums sums_ = {};
};

namespace {

template <class Problem>
__global__ void __launch_bounds__(kBlockThreads, 1)
    grouped_gemm_kernel(const __grid_constant__ Problem problem, int experts) {
  Pipeline<Problem> pipeline(problem);
  run_tasks(pipeline, problem, experts);
}

}  // namespace

// The kernel, as a pass of the experts sees it. Every stored row must be whole chunks at an aligned address.
struct Gemm {
  using Element = bf16;
  using Tiles = TileGrid<kTileColumns>;
  static constexpr bool kAligned = true;

  // `max_tasks` need only be a bound.
  template <class Problem>
  void launch(Call &call, const Problem &problem, int64_t experts, int64_t max_tasks) const {
    Grid grid = {lesser(call.free_multiprocessors(), max_tasks), sizeof(typename Pipeline<Problem>::Shared),
                 kBlockThreads};
    call.launch(grouped_gemm_kernel<Problem>, grid, problem, int(experts));
  }
};

}  // namespace wgmma
