// The portable kernel of the grouped GEMM, for every GPU from Ampere on. A block of four warps makes a tile of 128 x
// 128, while its operands stream through a ring of stages in shared memory.
#pragma once
#include "experts/gemm/epilogue_tile.cuh"
#include "experts/gemm/tile_loader.cuh"
#include "experts/gemm/warp_multiplier.cuh"
#include "runtime/call.cuh"

namespace mma_sync {

constexpr int kTileColumns = 128, kBlockThreads = 128, kStages = 4, kResidentBlocks = 2;

struct Options {
  bool aligned;  // Every stored row is whole chunks at an aligned address.
  bool uses_tf32;
};

// With kAligned, `Options::aligned` is known to hold, and the code for other rows is left out.
template <class T, bool kAligned, class Problem>
class Pipeline {
  template <Layout kLayout, class Operand>
  using Loader = TileLoader<T, kLayout, kTileColumns, kStageDepth<T>, kBlockThreads, Operand>;
  using LoaderA = Loader<Problem::kA, decltype(std::declval<Problem>().a({}))>;
  using LoaderB = Loader<Problem::kB, decltype(std::declval<Problem>().b({}))>;

  struct Stage {
    SwizzledTile<T, LoaderA::kStageRows, LoaderA::kStageColumns> a;
    SwizzledTile<T, LoaderB::kStageRows, LoaderB::kStageColumns> b;
  };

 public:
  struct Shared {
    Stage ring[kStages];
    EpilogueTile::Buffer buffers[kBlockThreads / kWarp];
  };

  INLINE Pipeline(const Problem &problem, Options options) : problem_(problem), options_(options) {}

  INLINE void start(const Task &task) {
    a_.begin(problem_.a(task), task.rows, task.depth);
    b_.begin(problem_.b(task), task.columns, task.depth);
#pragma unroll 1
    for (int step = 0; step < kStages - 1; step++) {
      fetch(task, step);
      cp_async_commit();  // Even with nothing in it, so that every step has a group.
    }
  }

  INLINE void multiply(const Task &task) {
    WarpMultiplier<T, Problem::kA, Problem::kB> multiplier(options_.uses_tf32);
    bool works = has_work(task);
    sums_ = {};
#pragma unroll 1
    for (int step = 0; exists(task, step); step++) {
      cp_async_wait<kStages - 2>();
      __syncthreads();  // This step's stage is full, and the last step's is free.
      int ahead = step + kStages - 1;
      if (is_aligned() && works && step > 0 && exists(task, ahead)) {
        // The usual step has no branch, so that the compiler can interleave its loads with its matmuls.
        fetch<true>(task, ahead);
        multiplier.add(sums_, stage(step), false);
      } else {
        fetch(task, ahead);
        if (works) multiplier.add(sums_, stage(step), step == 0);
      }
      cp_async_commit();
    }
    if (works) multiplier.close(sums_);
    __syncthreads();  // The ring is free.
  }

  INLINE void finish(const Task &task) const {
    if (!has_work(task)) return;
#pragma unroll 1
    for (int i = 0; i < WarpSums::kDown; i++) {
      EpilogueTile tile(shared_memory<Shared>().buffers[warp_index()],
                        task.rows.part(warp_top() + i * EpilogueTile::kRows, EpilogueTile::kRows),
                        task.columns.part(warp_left(), kWarpSide));
      if (tile.rows.count <= 0) break;
      tile.fill(sums_.at, i);
      problem_.finish(task, tile);
    }
  }

 private:
  static INLINE bool has_work(const Task &task) {
    return int(warp_top()) < task.rows.count && int(warp_left()) < task.columns.count;
  }
  static INLINE bool exists(const Task &task, int step) { return step * kStageDepth<T> < task.depth.count; }
  static INLINE Stage &stage(unsigned step) { return shared_memory<Shared>().ring[step % kStages]; }
  INLINE bool is_aligned() const { return kAligned || options_.aligned; }

  INLINE void fetch(const Task &task, int step) {
    if (exists(task, step)) is_aligned() ? fetch<true>(task, step) : fetch<false>(task, step);
  }

  template <bool kWholeChunks>
  INLINE void fetch(const Task &task, int step) {
    a_.template fetch<kWholeChunks>(stage(step).a, task.depth, step * kStageDepth<T>);
    b_.template fetch<kWholeChunks>(stage(step).b, task.depth, step * kStageDepth<T>);
  }

  const Problem &problem_;
  Options options_;
  LoaderA a_;
  LoaderB b_;
  WarpSums sums_;
};

namespace {

template <class Pipeline, class Problem>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    grouped_gemm_kernel(const __grid_constant__ Problem problem, int experts, Options options) {
  Pipeline pipeline(problem, options);
  run_tasks(pipeline, problem, experts);
}

}  // namespace

// The kernel, as a pass of the experts sees it.
template <class T, bool kKnownAligned>
struct Gemm {
  using Element = T;
  using Tiles = TileGrid<kTileColumns>;
  static constexpr bool kAligned = kKnownAligned;

  Options options;

  // `max_tasks` need only be a bound.
  template <class Problem>
  void launch(Call &call, const Problem &problem, int64_t experts, int64_t max_tasks) const {
    using Kernel = Pipeline<T, kAligned, Problem>;
    constexpr size_t kShared = sizeof(typename Kernel::Shared), kSharedForDriver = 1 << 10;
    static_assert(kShared <= kPortableSharedBytes);
    const Device &device = call.device();
    int64_t resident =
        call.free_multiprocessors() * lesser(kResidentBlocks, device.shared_bytes / (kShared + kSharedForDriver));
    call.launch(grouped_gemm_kernel<Kernel, Problem>, {lesser(resident, max_tasks), kShared, kBlockThreads}, problem,
                int(experts), options);
  }
};

}  // namespace mma_sync
