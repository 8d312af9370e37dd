// The grouped GEMM: one persistent grid walks the tiles of all the experts' matmuls, whose sizes only the device knows.
// mma_sync.cuh and wgmma.cuh each have a kernel for it.
//
// What a launch computes is a problem, a struct with:
//   kA, kB                       the operands' layouts
//   int tasks(expert)            how many tiles an expert has
//   Task task(expert, index)
//   a(task), b(task)             the operands; see tile_loader.cuh
//   void finish(task, tile)      the epilogue, which a whole warp calls with an EpilogueTile
#pragma once
#include "common/grid.cuh"

constexpr int kTileRows = 128;

struct Extent {
  int first, count;

  // What is left after `skipped`, up to `most`. Its count may be negative.
  INLINE Extent part(int skipped, int most) const {
    return {first + skipped, count - skipped < most ? count - skipped : most};
  }
};

// One tile of one matmul: out(r, c) = the sum over d of a(r, d) * b(c, d).
struct Task {
  int expert;
  Extent rows, columns, depth;
  int matmul = 0;  // Which, if a launch makes several for each expert.
};

// How a result [rows, columns] is cut into tiles.
template <int kTileColumns>
struct TileGrid {
  static constexpr int kColumns = kTileColumns;

  PORTABLE static int down(unsigned rows) { return (rows + kTileRows - 1) / kTileRows; }
  PORTABLE static int across(unsigned columns) { return (columns + kTileColumns - 1) / kTileColumns; }
  PORTABLE static int count(int rows, int columns) { return down(rows) * across(columns); }

  // Tiles are numbered down the columns of bands, so that those in the works at one time share rows of both operands,
  // which then stay in L2.
  static INLINE Task task(int expert, Extent rows, int columns, Extent depth, unsigned index) {
    constexpr unsigned kBand = 8;
    unsigned in_band = kBand * across(columns), band = index / in_band * kBand, place = index % in_band;
    unsigned height = lesser(kBand, down(rows.count) - band);
    return {expert, rows.part((band + place % height) * kTileRows, kTileRows),
            Extent{0, columns}.part(place / height * kTileColumns, kTileColumns), depth};
  }
};

// The tasks of all the experts in a row, of which a block takes every gridDim.x-th.
class TileScheduler {
 public:
  template <class Problem>
  INLINE bool next(const Problem &problem, int experts, Task &task) {
    for (; expert_ < experts; expert_++) {
      int tasks = problem.tasks(expert_);
      if (index_ < tasks) {
        task = problem.task(expert_, index_);
        index_ += gridDim.x;
        return true;
      }
      index_ -= tasks;
    }
    return false;
  }

 private:
  int expert_ = 0, index_ = blockIdx.x;
};

// A block's whole work. The next tile's first stages are on their way before this one's results are written.
template <class Pipeline, class Problem>
INLINE void run_tasks(Pipeline &pipeline, const Problem &problem, int experts) {
  TileScheduler scheduler;
  Task task = {};  // The first round has nothing to finish.
  for (;;) {
    Task done = task;
    bool more = scheduler.next(problem, experts, task);
    if (more) pipeline.start(task);
    pipeline.finish(done);
    if (!more) return;
    pipeline.multiply(task);
  }
}
